"""One HTTP exchange: the auth flow, the request, the bounded response, and its errors."""

import math
import ssl
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing, suppress
from functools import lru_cache
from typing import Any

import httpcore
import httpx
from httpx_sse import EventSource

from ..errors import AgentError
from ..redaction import format_error_location, quote_redacted, redact_url
from ..runtime.base import Runtime
from .auth import AsyncAuthError, AuthFlow, start_auth_flow
from .deadline import RequestAbortedError, create_deadline
from .message_request import MessageReplayError, Payload, SingleUseRequest, classify_payload
from .messages import (
    REJECTION_STATUSES,
    Auth,
    HttpRequest,
    HttpResponse,
    RequestTimeoutError,
    ResponseTooLargeError,
    Transport,
)
from .pool import CONNECT_TIMEOUT, CONTEXT_EXTENSION, RequestContext
from .route import ProxyConfigurationError, Route

_MAX_AUTH_REQUESTS = 20
_DEFAULT_HEADERS = {"Accept": "application/json", "User-Agent": "a2a-receiver"}
_EVENT_STREAM = "text/event-stream"
_TLS_HINT = "; pass a private CA or a client certificate as Agent(ssl_context=...)"

# The default transport raises httpcore's errors, and other transports raise httpx's.
_CONNECT_TIMEOUTS = (httpx.ConnectTimeout, httpcore.ConnectTimeout, httpx.PoolTimeout)
_CONNECT_ERRORS = (
    *(httpx.ConnectError, httpx.ProxyError, httpcore.ConnectError, httpcore.ProxyError),
    *_CONNECT_TIMEOUTS,
)
_TIMEOUTS = (TimeoutError, httpx.TimeoutException, httpcore.TimeoutException)
_ERRORS_WITHOUT_SECRETS = (
    *(httpx.NetworkError, httpx.RemoteProtocolError, httpx.ProxyError, ssl.SSLError),
    *(httpcore.NetworkError, httpcore.RemoteProtocolError, httpcore.ProxyError),
)

_parse_url = lru_cache(maxsize=256)(httpx.URL)


async def fetch_response(
    runtime: Runtime, default_transport: Transport, request: HttpRequest
) -> HttpResponse:
    """Send `request` and return its response. Errors of its callbacks propagate unchanged.

    Raises:
        AgentError: The exchange failed. `refused` is True if the server cannot have acted on it.
        TypeError: The transport or the auth is for the other kind of receiver.
    """
    exchange = _Exchange(runtime, default_transport, request)
    abort_events = list(filter(None, (runtime.abort_event, request.abort_event)))
    for event in abort_events:
        event.add_callback(exchange.deadline.abort)
    try:
        return await exchange.run()
    finally:
        exchange.deadline.reset(math.inf)
        for event in abort_events:
            event.remove_callback(exchange.deadline.abort)


class _BeforeWriteError(Exception):
    """Wraps an error of `before_write`, whose cause httpcore would overwrite."""


class _Exchange:
    def __init__(
        self, runtime: Runtime, default_transport: Transport, request: HttpRequest
    ) -> None:
        self.deadline = create_deadline(runtime)
        self._runtime = runtime
        self._request = request
        self._is_default_transport = request.transport is None or runtime.is_simulated
        self._transport: Any = default_transport
        self._is_async_transport = isinstance(default_transport, httpx.AsyncBaseTransport)
        if not self._is_default_transport:
            self._transport, self._is_async_transport = request.transport, runtime.is_async
            _validate_transport(request.transport, runtime.is_async)
        self._response: HttpResponse | None = None
        """The latest response, other than one to a request for credentials."""
        self._unconfirmed_rejection: HttpResponse | None = None
        self._may_have_acted = False
        self._remaining_bytes = request.max_bytes

    async def run(self) -> HttpResponse:
        request = self._build_request()
        self.deadline.reset(self._request.timeout)
        if self._request.auth is None:
            return await self._send_request(request, is_primary=True)
        return await self._run_auth_flow(self._request.auth, request)

    # The request

    def _build_request(self) -> httpx.Request:
        request = self._request
        try:
            url = _parse_url(request.url)
        except httpx.InvalidURL, ValueError:
            raise self._build_error("the URL is invalid") from None
        # httpx takes twice as long if it adds Host and Content-Length itself.
        pairs = [("Host", url.netloc.decode()), *_DEFAULT_HEADERS.items(), *request.headers.items()]
        pairs.append(("Accept-Encoding", "gzip"))
        if request.body is not None:
            pairs.append(("Content-Length", str(len(request.body))))
        # The last value of a duplicate header name takes precedence.
        headers = list({pair[0].lower(): pair for pair in pairs}.values())
        stream = httpx.ByteStream(request.body or b"")
        http_request = httpx.Request(
            request.method, url, headers=headers, stream=stream, extensions=request.extensions
        )
        http_request.read()
        return http_request

    async def _run_auth_flow(self, auth: Auth, original: httpx.Request) -> HttpResponse:
        """Send the requests that `auth` yields, stopping before one could duplicate the message."""
        is_message = self._request.before_write is not None
        response, payload, sent_payload = None, Payload.MESSAGE, None
        flow = start_auth_flow(auth, original, is_async=self._runtime.is_async)
        async with aclosing(flow):
            for _ in range(_MAX_AUTH_REQUESTS):
                if (request := await self._advance_auth_flow(flow, response)) is None:
                    break
                if is_message:
                    payload = classify_payload(request, original)
                    if payload is Payload.MESSAGE and sent_payload is Payload.UNKNOWN:
                        self._may_have_acted = False  # The opaque body was not the message.
                    if payload is not Payload.CREDENTIALS:
                        if self._may_have_acted:
                            break
                        sent_payload = payload
                is_primary = payload is not Payload.CREDENTIALS
                response = await self._send_request(request, is_primary=is_primary)
        if self._response is None:
            raise self._build_error("the auth did not send the request")
        return self._response

    async def _advance_auth_flow(
        self, flow: AuthFlow, response: HttpResponse | None
    ) -> httpx.Request | None:
        """Return the next request of `flow`. If the flow retries, confirm the rejection first."""
        try:
            request = await self._enforce_deadline(
                _get_next_request(flow, response), "the auth raised "
            )
        except AgentError as error:
            await self._confirm_rejection()
            error.refused = not self._may_have_acted
            raise
        if request:
            await self._confirm_rejection()
        return request

    async def _confirm_rejection(self) -> None:
        response, self._unconfirmed_rejection = self._unconfirmed_rejection, None
        confirm_rejection = self._request.confirm_rejection
        if response and (confirm_rejection is None or await confirm_rejection(response)):
            self._may_have_acted = False

    async def _send_request(self, request: httpx.Request, *, is_primary: bool) -> HttpResponse:
        """Send the caller's request, or else a request for credentials, and read the response."""
        raw_response = await self._open_response(request, is_primary)
        response = HttpResponse(request, raw_response.status_code, raw_response.headers)
        if is_primary:
            self._response = response
        try:
            await self._read_response(response, raw_response, is_primary)
        finally:
            self.deadline.set_socket(None)
            if self._is_async_transport:
                await raw_response.aclose()
            else:
                raw_response.close()
        if is_primary and response.status in REJECTION_STATUSES:
            self._unconfirmed_rejection = response
        return response

    async def _open_response(self, request: httpx.Request, is_primary: bool) -> httpx.Response:
        had_acted = self._may_have_acted
        if is_primary and self._request.before_write and not self._is_default_transport:
            request = SingleUseRequest(request)
        try:
            self.deadline.raise_if_ended()
            return await self.deadline.enforce(self._call_transport(request, is_primary))
        except _BeforeWriteError as wrapper:
            failure = wrapper.args[0]
        except Exception as error:
            # A transport that retries can fail to connect after an attempt that sent the body.
            was_read = isinstance(request, SingleUseRequest) and request.was_read
            if isinstance(error, _CONNECT_ERRORS) and not was_read:
                self._may_have_acted = had_acted
            failure = self._translate_error(error)
        raise failure  # Outside the handler, so that its context holds no secret.

    async def _call_transport(self, request: httpx.Request, is_primary: bool) -> httpx.Response:
        options, url = self._request, request.url
        has_callback = is_primary and bool(options.before_write or options.read_timeout)
        if self._is_default_transport:
            route = Route(url.scheme, url.host, url.port, options.ssl_context, options.proxy)
            before_write = self._prepare_write if has_callback else None
            context = RequestContext(route, self.deadline, before_write)
            request.extensions[CONTEXT_EXTENSION] = context
        else:
            if has_callback:
                await self._prepare_write()
            timeout = max(0.001, self.deadline.remaining_seconds)
            timeouts = httpx.Timeout(timeout, connect=min(timeout, CONNECT_TIMEOUT))
            request.extensions["timeout"] = timeouts.as_dict()
        self._may_have_acted |= is_primary and not has_callback

        if self._is_async_transport:
            response: httpx.Response = await self._transport.handle_async_request(request)
        else:
            response = self._transport.handle_request(request)
        # An HTTP/2 connection is shared, so aborting one request must not shut down its socket.
        network_stream = response.extensions.get("network_stream")
        if network_stream and response.http_version != "HTTP/2":
            self.deadline.set_socket(network_stream.get_extra_info("socket"))
        return response

    async def _prepare_write(self) -> None:
        request, deadline = self._request, self.deadline
        deadline.raise_if_ended()
        if request.before_write:
            deadline.reset(math.inf)
            try:
                await request.before_write()
            except Exception as error:
                raise _BeforeWriteError(error) from None
        deadline.reset(request.read_timeout or request.timeout)
        deadline.raise_if_ended()
        self._may_have_acted = True

    # The response

    async def _read_response(
        self, response: HttpResponse, raw_response: httpx.Response, is_primary: bool
    ) -> None:
        request = self._request
        self._remaining_bytes = request.max_bytes
        is_stream = response.headers.get("Content-Type", "").lower().startswith(_EVENT_STREAM)
        async with aclosing(self._read_chunks(raw_response)) as chunks:
            if is_primary and is_stream and response.status < 300 and request.on_event:
                response.was_streamed = True
                await self._dispatch_events(response, chunks)
                return
            body = bytearray()
            is_waiting = is_primary and request.read_timeout is not None
            if is_waiting and response.status >= 300:
                is_waiting = False
                self.deadline.reset(request.timeout)
            async for chunk in chunks:
                # Some servers send whitespace to keep the connection open until they can respond.
                if is_waiting and not chunk.isspace():
                    is_waiting = False
                    self.deadline.reset(request.timeout)
                body += chunk
            response.body = bytes(body)

    async def _dispatch_events(self, response: HttpResponse, chunks: AsyncIterator[bytes]) -> None:
        request = self._request
        assert request.on_event

        async def read_with_timeout() -> AsyncIterator[bytes]:
            async for chunk in chunks:
                self.deadline.reset(math.inf)  # The timeout excludes time in `on_event`.
                yield chunk
                self.deadline.reset(request.read_timeout or request.timeout)

        stream = httpx.Response(
            200,
            headers={"Content-Type": _EVENT_STREAM},
            content=read_with_timeout(),
            default_encoding="utf-8-sig",
        )
        async with aclosing(EventSource(stream).aiter_sse()) as events:
            async for event in events:
                self._remaining_bytes = request.max_bytes
                if self.deadline.abort_event.is_set:
                    raise self._translate_error(RequestAbortedError())
                data = event.data.encode()
                await request.on_event(
                    HttpResponse(response.request, response.status, response.headers, data)
                )

    async def _read_chunks(self, response: httpx.Response) -> AsyncGenerator[bytes]:
        """Yield the decompressed body, and raise AgentError once it exceeds `max_bytes`."""
        # httpx's decoder has no limit, and expands one read of 64 KiB to 64 MiB.
        is_compressed = response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate")
        decompressor = None
        if is_compressed and not response.is_stream_consumed:
            decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)
        async with aclosing(_iterate_body(response, self._is_async_transport)) as chunks:
            while (chunk := await self._enforce_deadline(self._read_chunk(chunks))) is not None:
                try:
                    if decompressor and chunk:
                        if decompressor.eof:
                            raise zlib.error("data follows the end of the compressed body")
                        chunk = decompressor.decompress(chunk, self._remaining_bytes + 1)
                except zlib.error as error:
                    reason = f"the response cannot be decompressed: {error}"
                    raise self._build_error(reason) from None
                self._remaining_bytes -= len(chunk)
                if self._remaining_bytes < 0:
                    reason = f"the response exceeds the limit of {self._request.max_bytes} bytes"
                    raise self._build_error(reason, ResponseTooLargeError)
                if chunk:
                    yield chunk

    async def _read_chunk(self, chunks: AsyncIterator[bytes]) -> bytes | None:
        chunk = await anext(chunks, None)
        self.deadline.raise_if_ended()  # A socket that was shut down reads as the end of the body.
        return chunk

    # Errors

    async def _enforce_deadline[T](self, operation: Awaitable[T], error_prefix: str = "") -> T:
        """Await `operation` within the deadline, and raise its failure as an AgentError."""
        try:
            return await self.deadline.enforce(operation)
        except AsyncAuthError:
            raise
        except Exception as error:
            raise self._translate_error(error, error_prefix) from None

    def _translate_error(self, error: Exception, prefix: str = "") -> AgentError:
        if self.deadline.abort_event.is_set:
            return self._build_error("the receiver aborted the request")
        if isinstance(error, _CONNECT_TIMEOUTS):
            return self._build_error("connecting timed out")
        if isinstance(error, _TIMEOUTS):
            timeout = self.deadline.timeout
            reason = f"the response was incomplete after the timeout of {timeout:.4g} s"
            return self._build_error(reason, RequestTimeoutError)
        if isinstance(error, AgentError | ProxyConfigurationError | MessageReplayError):
            return self._build_error(str(error))
        if isinstance(error, _ERRORS_WITHOUT_SECRETS):
            text = str(error) or repr(error.__context__ or "")
            hint = _TLS_HINT if "CERTIFICATE" in text else ""
            return self._build_error(f"{prefix}{type(error).__name__} {quote_redacted(text)}{hint}")
        return self._build_error(prefix + format_error_location(error))

    def _build_error(self, reason: str, error_type: type[AgentError] = AgentError) -> AgentError:
        response = self._response
        status = response.status if response and response.status >= 300 else None
        after_status = f" after HTTP {status}" if status else ""
        return error_type(
            f"{self._request.method} {redact_url(self._request.url)} failed{after_status}: "
            f"{reason}",
            refused=not self._may_have_acted,
            status=status,
        )


def _validate_transport(transport: object, is_async: bool) -> None:
    expected = httpx.AsyncBaseTransport if is_async else httpx.BaseTransport
    if not isinstance(transport, expected):
        raise TypeError(
            f"Agent.transport must be an httpx.{expected.__name__} for "
            f"{'async' if is_async else 'blocking'} calls, not {type(transport).__name__}"
        )


async def _get_next_request(flow: AuthFlow, response: HttpResponse | None) -> httpx.Request | None:
    with suppress(StopAsyncIteration):
        return await (flow.asend(response) if response else anext(flow))
    return None


async def _iterate_body(response: httpx.Response, is_async: bool) -> AsyncGenerator[bytes]:
    stream: Any = response.stream
    if response.is_stream_consumed:  # A mock or a logging transport has read and decoded it.
        yield response.content
    elif is_async:
        async for chunk in stream:
            yield chunk
    else:
        for chunk in stream:
            yield chunk
