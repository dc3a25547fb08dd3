"""The Django adapter: URL patterns and views for the webhook, and ASGI lifespan support."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, overload
from urllib.parse import unquote, urlsplit

from .binding_cache import BINDING_ID
from .outcomes import Outcome
from .receiver import AsyncReceiver, Receiver
from .verifier.request import parse_content_length

try:
    from django.conf import settings
    from django.contrib.auth.decorators import login_not_required
    from django.core.exceptions import ImproperlyConfigured
    from django.core.handlers.wsgi import WSGIRequest
    from django.db.transaction import non_atomic_requests
    from django.http import HttpRequest, HttpResponse
    from django.urls import URLPattern, re_path
    from django.views.decorators.csrf import csrf_exempt
except ImportError as error:
    raise ImportError("a2a_receiver.django needs the extra a2a-receiver[django]") from error

__all__ = ["respond", "urls", "with_lifespan"]

type AsgiApplication = Callable[[Any, Any, Any], Awaitable[None]]


def urls(receiver: Receiver | AsyncReceiver) -> list[URLPattern]:
    """Return the webhook's URL patterns, which match with or without the path of `receiver.url`.

    The view authenticates each request itself, so it is exempt from CSRF and login checks.
    """
    _require_receiver(receiver)

    def blocking_view(request: HttpRequest, binding_id: str, **_: object) -> HttpResponse:
        assert isinstance(receiver, Receiver)
        return _respond_blocking(receiver, request, binding_id)

    async def async_view(request: HttpRequest, binding_id: str, **_: object) -> HttpResponse:
        assert isinstance(receiver, AsyncReceiver)
        return await _respond_async(receiver, request, binding_id)

    view: Callable[..., Any] = blocking_view if isinstance(receiver, Receiver) else async_view
    view = login_not_required(csrf_exempt(view))
    # A push uses no Django database, so it must not block on an ATOMIC_REQUESTS transaction.
    for alias in settings.DATABASES:
        view = non_atomic_requests(alias)(view)

    # Senders neither follow redirects nor retry, so the prefix and trailing slash are optional.
    prefix = re.escape(unquote(urlsplit(receiver.url or "").path).strip("/"))
    return [re_path(rf"^(?:{prefix}/)?(?P<binding_id>{BINDING_ID})/?$", view)]


@overload
def respond(receiver: Receiver, request: HttpRequest, binding_id: str) -> HttpResponse: ...
@overload
def respond(
    receiver: AsyncReceiver, request: HttpRequest, binding_id: str
) -> Coroutine[Any, Any, HttpResponse]: ...
def respond(
    receiver: Receiver | AsyncReceiver, request: HttpRequest, binding_id: str
) -> HttpResponse | Coroutine[Any, Any, HttpResponse]:
    """Return the response to `request`, for a custom view. With an `AsyncReceiver`, await it."""
    _require_receiver(receiver)
    if isinstance(receiver, Receiver):
        return _respond_blocking(receiver, request, binding_id)
    return _respond_async(receiver, request, binding_id)


def with_lifespan(
    application: AsgiApplication, receiver: Receiver | AsyncReceiver
) -> AsgiApplication:
    """Wrap the ASGI `application` to start and close `receiver` with the server."""
    _require_receiver(receiver)

    async def call_method(method: Callable[[], Any]) -> None:
        await (asyncio.to_thread(method) if isinstance(receiver, Receiver) else method())

    async def serve_asgi(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan":
            return await application(scope, receive, send)
        for phase, method in ("startup", receiver.start), ("shutdown", receiver.close):
            await receive()
            try:
                await call_method(method)
            except Exception as error:
                # An exception alone means that lifespan is unsupported, and the server continues.
                await send({"type": f"lifespan.{phase}.failed", "message": repr(error)})
                raise
            await send({"type": f"lifespan.{phase}.complete"})
        return None

    return serve_asgi


def _respond_blocking(receiver: Receiver, request: HttpRequest, binding_id: str) -> HttpResponse:
    if (arguments := _read_request(request, receiver.settings.max_body_bytes)) is None:
        return HttpResponse(status=400)
    return _build_response(receiver.handle(binding_id, **arguments))


async def _respond_async(
    receiver: AsyncReceiver, request: HttpRequest, binding_id: str
) -> HttpResponse:
    if isinstance(request, WSGIRequest):
        raise ImproperlyConfigured(
            "an AsyncReceiver requires an ASGI server, because under WSGI its worker stops with "
            "each request's event loop; use Receiver, which supports both WSGI and ASGI"
        )
    if (arguments := _read_request(request, receiver.settings.max_body_bytes)) is None:
        return HttpResponse(status=400)
    return _build_response(await receiver.handle(binding_id, **arguments))


def _read_request(request: HttpRequest, max_body_bytes: int) -> dict[str, Any] | None:
    """Return the keyword arguments for `handle`, or None if the client disconnected."""
    meta, body = request.META, b""
    content_length = request.headers.get("Content-Length", "")
    # Under WSGI, Django treats a chunked body as empty, although the server can read it.
    is_chunked = not content_length and meta.get("wsgi.input_terminated")
    stream = meta["wsgi.input"] if is_chunked else request
    if parse_content_length(content_length) <= max_body_bytes:
        try:
            # `request.body` would be subject to DATA_UPLOAD_MAX_MEMORY_SIZE.
            body = stream.read(max_body_bytes + 1)
        except OSError:
            return None
    query = meta.get("QUERY_STRING", "")
    return {"headers": request.headers, "body": body, "method": request.method, "query": query}


def _build_response(outcome: Outcome) -> HttpResponse:
    return HttpResponse(outcome.body, status=outcome.status, headers=dict(outcome.headers))


def _require_receiver(receiver: object) -> None:
    if not isinstance(receiver, Receiver | AsyncReceiver):
        raise TypeError(f"expected a Receiver or an AsyncReceiver, not {type(receiver).__name__}")
