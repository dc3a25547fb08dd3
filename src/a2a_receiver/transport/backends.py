"""httpcore network backends for the default transport.

Both buffer writes until the next read, so a request leaves in one write after its reservation.
"""

import encodings.idna  # noqa: F401  The first connection would import it, possibly during a fork.
import math
import ssl
from contextlib import suppress
from typing import Any

import httpcore

from .deadline import Deadline

_WRITE_SIZE = 16 * 1024


class BlockingBackend(httpcore.NetworkBackend):
    """Limits each socket operation of one connection to the time that remains of `deadline`."""

    deadline: Deadline

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **options: Any
    ) -> httpcore.NetworkStream:
        timeout = self.get_timeout(None, timeout)
        stream = httpcore.SyncBackend().connect_tcp(host, port, timeout, *args, **options)
        return _BlockingStream(stream, self)

    def get_timeout(
        self, stream: httpcore.NetworkStream | None, max_timeout: float | None = None
    ) -> float | None:
        """Return the timeout of the next operation on `stream`, or raise if no time remains."""
        self.deadline.set_socket(stream.get_extra_info("socket") if stream else None)
        self.deadline.raise_if_ended()
        timeout = max(0.001, min(self.deadline.remaining_seconds, max_timeout or math.inf))
        return None if timeout == math.inf else timeout


class _BlockingStream(httpcore.NetworkStream):
    def __init__(self, stream: httpcore.NetworkStream, backend: BlockingBackend) -> None:
        self._stream = stream
        self._backend = backend
        self._write_buffer = b""

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        data, self._write_buffer = self._write_buffer, b""
        with suppress(httpcore.WriteError):  # The server may have responded early and closed.
            for start in range(0, len(data), _WRITE_SIZE):
                chunk = data[start : start + _WRITE_SIZE]
                self._stream.write(chunk, self._backend.get_timeout(self))
        return self._stream.read(max_bytes, self._backend.get_timeout(self))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._write_buffer += buffer

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        timeout = self._backend.get_timeout(self, timeout)
        stream = self._stream.start_tls(ssl_context, server_hostname, timeout)
        return _BlockingStream(stream, self._backend)

    def close(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)


class AsyncBackend(httpcore.AsyncNetworkBackend):
    """httpcore's anyio backend, which runs on any asyncio event loop."""

    async def connect_tcp(self, *arguments: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        return _AsyncStream(await httpcore.AnyIOBackend().connect_tcp(*arguments, **options))


class _AsyncStream(httpcore.AsyncNetworkStream):
    def __init__(self, stream: httpcore.AsyncNetworkStream) -> None:
        self._stream = stream
        self._write_buffer = b""

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        data, self._write_buffer = self._write_buffer, b""
        with suppress(httpcore.WriteError):
            await self._stream.write(data)
        return await self._stream.read(max_bytes)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._write_buffer += buffer

    async def start_tls(self, *arguments: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        return _AsyncStream(await self._stream.start_tls(*arguments, **options))

    async def aclose(self) -> None:
        await self._stream.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)
