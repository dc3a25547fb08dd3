"""A total deadline for one exchange. httpx's timeouts restart with each read."""

import asyncio
import math
import socket
import threading
import time
from collections.abc import Awaitable
from contextlib import suppress

from ..runtime.base import OneShotEvent, Runtime

_READ_GRACE_PERIOD = 0.05
"""Seconds after a deadline in which the event loop can read a response that already arrived."""
_MAX_EXTENSIONS = 5


class RequestAbortedError(Exception):
    """The receiver aborted the request."""


class Deadline:
    """The remaining time of one exchange. Subclasses interrupt its I/O."""

    def __init__(self) -> None:
        self.timeout = self._expires_at = math.inf
        self.abort_event = OneShotEvent()

    @property
    def remaining_seconds(self) -> float:
        return self._expires_at - time.monotonic()

    def reset(self, timeout: float) -> None:
        """Expire `timeout` seconds from now. With `math.inf`, nothing is interrupted."""
        self.timeout, self._expires_at = timeout, time.monotonic() + timeout

    def abort(self) -> None:
        """End the exchange now. Thread-safe."""
        self.abort_event.set()

    def raise_if_ended(self) -> None:
        """Raise if the exchange must end, for I/O that `enforce` cannot interrupt."""
        if self.abort_event.is_set:
            raise RequestAbortedError

    def set_socket(self, connected_socket: socket.socket | None) -> None:
        """Register the socket that the exchange uses, or None before it returns to a pool."""

    async def enforce[T](self, operation: Awaitable[T]) -> T:
        """Return the result of `operation`, or raise TimeoutError or RequestAbortedError."""
        return await operation


class SocketDeadline(Deadline):
    """For blocking I/O, which is interrupted by shutting down its socket."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None

    def abort(self) -> None:
        with self._lock, suppress(OSError):
            super().abort()
            if self._socket:
                # SSLSocket.shutdown would first disable encryption for a concurrent writer.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def set_socket(self, connected_socket: socket.socket | None) -> None:
        with self._lock:
            self._socket = connected_socket

    def raise_if_ended(self) -> None:
        super().raise_if_ended()
        if self.remaining_seconds <= 0:
            raise TimeoutError


class LoopDeadline(Deadline):
    """For asyncio. Time in which the application blocked the event loop is not counted."""

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._scope: asyncio.Timeout | None = None
        self._has_expired = False

    def reset(self, timeout: float) -> None:
        super().reset(timeout)
        self._has_expired = False
        if self._timer:
            self._timer.cancel()
        if self._scope and not self._scope.expired():
            self._scope.reschedule(None)
        if timeout < math.inf:
            self._set_timer(timeout, extension_count=0)

    def abort(self) -> None:
        super().abort()
        with suppress(RuntimeError):  # The event loop is closed.
            self._loop.call_soon_threadsafe(self._interrupt)

    async def enforce[T](self, operation: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(None) as self._scope:
                if self.abort_event.is_set or self._has_expired:
                    self._interrupt()
                return await operation
        finally:
            self._scope = None

    def _set_timer(self, delay: float, extension_count: int) -> None:
        due_at = self._loop.time() + delay
        self._timer = self._loop.call_at(due_at, self._on_timer, due_at, extension_count)

    def _on_timer(self, due_at: float, extension_count: int) -> None:
        lag = self._loop.time() - due_at
        was_blocked = lag > _READ_GRACE_PERIOD and extension_count < _MAX_EXTENSIONS
        if extension_count == 0 or was_blocked:
            self._set_timer(max(_READ_GRACE_PERIOD, min(lag, self.timeout)), extension_count + 1)
        else:
            self._has_expired = True
            self._interrupt()

    def _interrupt(self) -> None:
        if self._scope and not self._scope.expired() and self.timeout < math.inf:
            self._scope.reschedule(0)


def create_deadline(runtime: Runtime) -> Deadline:
    if runtime.is_simulated:
        return Deadline()  # The fake agents time out on the fake clock.
    return LoopDeadline() if runtime.is_async else SocketDeadline()
