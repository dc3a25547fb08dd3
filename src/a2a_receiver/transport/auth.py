"""Runs any supported form of `auth` as one async generator of httpx requests."""

import inspect
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing, suppress
from types import ModuleType
from typing import Any

import httpx

from .messages import Auth, HttpResponse

type AuthFlow = AsyncGenerator[httpx.Request, HttpResponse]

_FRAMING_HEADERS = (b"content-length", b"transfer-encoding")


class AsyncAuthError(TypeError):
    """An async auth function was passed to a blocking receiver."""


def start_auth_flow(auth: Auth, request: httpx.Request, *, is_async: bool) -> AuthFlow:
    """Return a generator that yields each request to send, and receives its response."""
    if isinstance(auth, tuple):
        auth = httpx.BasicAuth(*auth)
    if hasattr(auth, "auth_flow"):
        return _run_auth_class(auth, request, is_async)
    return _run_auth_function(auth, request, is_async)


async def _run_auth_function(function: Any, request: httpx.Request, is_async: bool) -> AuthFlow:
    result = function(request)
    if inspect.iscoroutine(result) and not is_async:
        result.close()
        raise AsyncAuthError("auth is an async function, which needs AsyncReceiver")
    yield await _convert_request(await result if inspect.isawaitable(result) else result, httpx)


async def _run_auth_class(auth: Any, request: httpx.Request, is_async: bool) -> AuthFlow:
    library = _get_library(auth)
    request = await _convert_request(request, library)
    flow = auth.async_auth_flow(request) if is_async else _wrap_blocking_flow(auth, request)
    async with aclosing(flow):
        with suppress(StopAsyncIteration):
            request = await anext(flow)
            while True:
                response = yield await _convert_request(request, httpx)
                request = await flow.asend(_convert_response(response, request, library))


async def _wrap_blocking_flow(auth: Any, request: Any) -> AsyncGenerator[Any, Any]:
    with closing(auth.sync_auth_flow(request)) as flow, suppress(StopIteration):
        request = next(flow)
        while True:
            request = flow.send((yield request))


def _get_library(auth: object) -> ModuleType:
    """Return httpx2 if `auth` is one of its classes, and otherwise httpx."""
    httpx2 = sys.modules.get("httpx2")
    return httpx2 if httpx2 and isinstance(auth, httpx2.Auth) else httpx


async def _convert_request(request: Any, library: ModuleType) -> Any:
    """Return a copy of an httpx or httpx2 `request` as a `Request` of `library`."""
    body = request.read() if hasattr(request.stream, "__iter__") else await request.aread()
    # A flow that replaces the body often copies the headers of the original.
    headers = [pair for pair in request.headers.raw if pair[0].lower() not in _FRAMING_HEADERS]
    return library.Request(
        request.method,
        str(request.url),
        headers=headers,
        content=body,
        extensions=request.extensions,
    )


def _convert_response(response: HttpResponse, request: object, library: ModuleType) -> object:
    # The body is already decompressed.
    headers = [pair for pair in response.headers.raw if pair[0].lower() != b"content-encoding"]
    return library.Response(
        response.status, headers=headers, content=response.body, request=request
    )
