"""The FastAPI adapter: a router and a response function for the webhook."""

import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import product
from urllib.parse import urlsplit

from .binding_cache import BINDING_ID
from .receiver import AsyncReceiver
from .verifier.request import parse_content_length

try:
    from fastapi import APIRouter, Request, Response
    from starlette.convertors import StringConvertor, register_url_convertor
    from starlette.requests import ClientDisconnect
except ImportError as error:
    raise ImportError("a2a_receiver.fastapi needs the extra a2a-receiver[fastapi]") from error

__all__ = ["respond", "router"]


class _BindingIdConvertor(StringConvertor):
    regex = BINDING_ID


register_url_convertor("a2a_binding", _BindingIdConvertor())


def router(receiver: AsyncReceiver) -> APIRouter:
    """Return a router for the webhook, whose lifespan starts and closes `receiver`.

    Include it with the path of `receiver.url` as the prefix.
    """
    _require_async_receiver(receiver)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        async with receiver:
            yield

    async def a2a_webhook(request: Request) -> Response:
        return await respond(receiver, request, request.path_params["binding_id"])

    api_router = APIRouter(lifespan=lifespan)
    prefixes = sorted({"", urlsplit(receiver.url or "").path})
    # Senders neither follow redirects nor retry, so a trailing slash or an omitted prefix would
    # lose every push. The binding ID pattern keeps these routes from shadowing the application's.
    for prefix, slash in product(prefixes, ("", "/")):
        path = f"{prefix}/{{binding_id:a2a_binding}}{slash}"
        api_router.add_api_route(
            path, a2a_webhook, methods=["GET", "POST"], include_in_schema=False
        )
    return api_router


async def respond(receiver: AsyncReceiver, request: Request, binding_id: str) -> Response:
    """Return the response to `request`, for a custom route. Reading stops at `max_body_bytes`."""
    _require_async_receiver(receiver)
    max_body_bytes, body = receiver.settings.max_body_bytes, io.BytesIO()
    if parse_content_length(request.headers.get("content-length", "")) <= max_body_bytes:
        try:
            async for chunk in request.stream():
                body.write(chunk)
                if body.tell() > max_body_bytes:
                    break
        except ClientDisconnect:
            return Response(status_code=400)
    outcome = await receiver.handle(
        binding_id,
        request.scope["headers"],
        body.getvalue(),
        method=request.method,
        query=request.scope["query_string"],
    )
    return Response(outcome.body, outcome.status, outcome.headers)


def _require_async_receiver(receiver: object) -> None:
    if not isinstance(receiver, AsyncReceiver):
        raise TypeError("FastAPI requires an AsyncReceiver; a Receiver would block its event loop")
