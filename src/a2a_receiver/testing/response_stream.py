"""A response body that a fake agent writes incrementally."""

import json
from typing import Any, Self

import httpx

from ..runtime.base import OneShotEvent
from ..transport.deadline import Deadline
from ..transport.pool import CONTEXT_EXTENSION
from .environment import WaitFunction


class FakeResponseStream(httpx.AsyncByteStream):
    """A buffer that the agent writes synchronously and the receiver reads asynchronously."""

    def __init__(self, request: httpx.Request) -> None:
        self._deadline: Deadline = request.extensions[CONTEXT_EXTENSION].deadline
        self._wait: WaitFunction = request.extensions["wait"]
        self._request_id = json.loads(request.content or "{}").get("id")
        self._buffer = b""
        self._is_closed = False
        self._bytes_until_abort: int | None = None
        self._change_event = OneShotEvent()
        self._deadline.abort_event.add_callback(self.close)
        request.extensions["response_streams"].append(self)

    @property
    def is_open(self) -> bool:
        return not self._is_closed

    def write(self, data: bytes) -> None:
        if self.is_open:
            self._buffer += data
            self._change_event.set()

    def write_and_close(self, data: bytes) -> None:
        self.write(data)
        self.close()

    def write_response(self, result: dict[str, Any]) -> None:
        """Write `result` as a complete JSON-RPC response, and close the stream."""
        self.write_and_close(self._encode_response(result).encode())

    def write_event(self, result: dict[str, Any]) -> None:
        """Write `result` as one server-sent event."""
        self.write(f"data: {self._encode_response(result)}\r\n\r\n".encode())

    def close(self) -> None:
        self._is_closed = True
        self._change_event.set()

    def abort_connection(self, after_bytes: int) -> None:
        """Raise `ReadError` in the reader after it has read `after_bytes` more bytes."""
        self._bytes_until_abort = after_bytes
        self._change_event.set()

    async def aclose(self) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._buffer or self._bytes_until_abort == 0:
            if self._bytes_until_abort == 0:
                self.close()
                raise httpx.ReadError("the fake agent aborted the connection")
            if self._is_closed:
                raise StopAsyncIteration
            change_event = self._change_event = OneShotEvent()
            timeout = self._deadline.timeout
            await self._wait(change_event, timeout)
            if not change_event.is_set:
                self.close()
                raise httpx.ReadTimeout(f"the fake agent sent no data for {timeout:.4g} s")
        data = self._buffer[: self._bytes_until_abort]
        self._buffer = self._buffer[len(data) :]
        if self._bytes_until_abort:
            self._bytes_until_abort -= len(data)
        return data

    def _encode_response(self, result: dict[str, Any]) -> str:
        return json.dumps(
            {"jsonrpc": "2.0", "id": self._request_id, "result": result}, ensure_ascii=False
        )
