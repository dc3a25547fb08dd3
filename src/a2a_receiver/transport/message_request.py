"""Detects when a transport or an auth flow sends an A2A message, and prevents a second send."""

import re
from collections.abc import AsyncIterator, Iterator
from enum import Enum, auto

import httpx

_MESSAGE_ID_KEY = re.compile(rb"message_?id", re.IGNORECASE)


class Payload(Enum):
    """The classification of the body of a request that an auth flow yields."""

    MESSAGE = auto()
    UNKNOWN = auto()
    """The body is opaque, and may be the message in another encoding."""
    CREDENTIALS = auto()


def classify_payload(request: httpx.Request, original: httpx.Request) -> Payload:
    """Classify the body of `request` by comparing it with the `original` message request."""
    if request is original:
        return Payload.MESSAGE
    body = request.content
    is_same_endpoint = request.url.copy_with(query=None) == original.url.copy_with(query=None)
    if is_same_endpoint or _MESSAGE_ID_KEY.search(body + request.url.query):
        return Payload.MESSAGE
    is_readable = body.isascii() and len(body) < len(original.content)
    return Payload.CREDENTIALS if is_readable or b"grant_type" in body else Payload.UNKNOWN


class MessageReplayError(httpx.StreamError):
    def __init__(self) -> None:
        super().__init__(
            "the transport read the message twice, and a retry could execute it twice; "
            "to inspect the body again, use request.content"
        )


class SingleUseRequest(httpx.Request):
    """A request whose body can be streamed once and buffered once.

    httpx's own `read` would make the stream replayable for a transport that retries.
    """

    def __init__(self, request: httpx.Request) -> None:
        self._body, self._was_buffered = request.content, False
        self._single_use_stream = _SingleUseStream(self._body)
        super().__init__(
            request.method,
            request.url,
            headers=request.headers,
            stream=self._single_use_stream,
            extensions=request.extensions,
        )

    @property
    def was_read(self) -> bool:
        """False proves that the transport did not send the body."""
        return self._was_buffered or self._single_use_stream.was_read

    def read(self) -> bytes:
        if self._was_buffered:
            raise MessageReplayError
        self._was_buffered, self._content = True, self._body
        return self._body

    async def aread(self) -> bytes:
        return self.read()


class _SingleUseStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, body: bytes) -> None:
        self.was_read = False
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        if self.was_read:
            raise MessageReplayError
        self.was_read = True
        yield self._body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
