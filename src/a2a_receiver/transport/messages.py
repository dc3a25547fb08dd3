"""The input and the output of one HTTP exchange."""

import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

import httpx
from msgspec import Struct

from ..errors import AgentError
from ..runtime.base import AnyCoroutine, OneShotEvent


class AuthClass(Protocol):
    """An `Auth` of httpx or httpx2."""

    def auth_flow(self, request: Any) -> Any: ...


type Auth = AuthClass | tuple[str, str] | Callable[[Any], Any]
type Transport = httpx.BaseTransport | httpx.AsyncBaseTransport
type BeforeWrite = Callable[[], AnyCoroutine[None]]

TOKEN_URL_EXTENSION = "a2a_receiver.token_url"
"""The request extension with the card's OAuth token URL, or None if it has no allowed one."""
REJECTION_STATUSES = frozenset({401, 402, 403, 404, 405, 407, 413, 415, 429})
"""Statuses that middleware and gateways return before the agent's code runs.

The agent's code can return them too, so a status alone does not prove a rejection.
"""


class RequestTimeoutError(AgentError):
    """The request's deadline passed."""


class ResponseTooLargeError(AgentError):
    """The response exceeds the request's `max_bytes`."""


class _OpaqueStruct(Struct):
    """Omits its fields from `repr`, because error reporters print local variables."""

    __repr__ = object.__repr__
    __rich_repr__ = None  # type: ignore[assignment]


class HttpRequest(_OpaqueStruct):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes | None
    max_bytes: int
    """The maximum size of the response, or of one of its events, after decompression."""
    timeout: float = 30
    """Seconds for the entire exchange, unless `read_timeout` is set."""
    read_timeout: float | None = None
    """Seconds until the response starts, and between the events of a stream.

    `timeout` then applies twice: to connecting, and to reading a response that has started.
    """
    auth: Auth | None = None
    ssl_context: ssl.SSLContext | None = None
    proxy: str | None = None
    transport: Transport | None = None
    """The application's transport. None selects the default transport."""
    before_write: BeforeWrite | None = None
    """Set for an A2A message. Awaited before each write of the message, so it is idempotent."""
    confirm_rejection: Callable[[HttpResponse], Awaitable[bool]] | None = None
    """Returns True if the agent did not process the message, so that `auth` may repeat it."""
    on_event: Callable[[HttpResponse], Awaitable[None]] | None = None
    """Awaited with each event as the `body`, if the response is an event stream."""
    abort_event: OneShotEvent | None = None
    extensions: dict[str, Any] = {}
    """httpx request extensions, for `auth`."""


class HttpResponse(_OpaqueStruct):
    request: httpx.Request
    """The request as it was sent, including its credentials."""
    status: int
    headers: httpx.Headers
    body: bytes = b""
    was_streamed: bool = False
    """True if the content was passed to `on_event`, which leaves `body` empty."""
