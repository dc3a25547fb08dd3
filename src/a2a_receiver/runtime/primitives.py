"""A semaphore, a token bucket and single-flight calls, for threads and event loops."""

import math
import threading
from collections.abc import Callable

from .base import AnyCoroutine, OneShotEvent, Runtime


class Semaphore:
    """A FIFO semaphore with `permit_count` permits, which threads and event loops can share."""

    def __init__(self, runtime: Runtime, permit_count: int) -> None:
        self._runtime = runtime
        self._lock = threading.Lock()
        self._free_permits = permit_count
        # An ordered set, so that a cancelled waiter is removed in constant time.
        self._waiters: dict[OneShotEvent, None] = {}

    async def acquire(self, *, cancel_event: OneShotEvent | None = None) -> bool:
        """Acquire a permit. Return False, without a permit, if `cancel_event` is set first."""
        with self._lock:
            if self._free_permits:
                self._free_permits -= 1
                return True
            waiter = OneShotEvent()
            self._waiters[waiter] = None
        if cancel_event:
            cancel_event.add_callback(waiter.set)
        try:
            await self._runtime.wait(waiter, math.inf)
        except BaseException:
            if not self._remove_waiter(waiter):
                self.release()
            raise
        return not (cancel_event and self._remove_waiter(waiter))

    def release(self) -> None:
        with self._lock:
            if not self._waiters:
                self._free_permits += 1
                return
            waiter = next(iter(self._waiters))
            del self._waiters[waiter]
        waiter.set()

    def _remove_waiter(self, waiter: OneShotEvent) -> bool:
        """Remove `waiter` from the queue. Return False if it was already granted a permit."""
        with self._lock:
            return self._waiters.pop(waiter, True) is None

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()


class TokenBucket:
    """A rate limiter that starts full and adds `rate` tokens per second, up to `burst`."""

    __slots__ = ("_burst", "_rate", "_refilled_at", "_tokens")

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._tokens, self._refilled_at = 0.0, -math.inf

    def count_tokens(self, now: float) -> int:
        tokens = self._tokens + (now - self._refilled_at) * self._rate
        self._tokens, self._refilled_at = tokens if tokens < self._burst else self._burst, now
        return int(self._tokens)

    def consume_tokens(self, token_count: int) -> None:
        self._tokens -= token_count

    def get_delay(self, token_count: int, now: float) -> float:
        self.count_tokens(now)
        missing_tokens = min(token_count, self._burst) - self._tokens
        return max(0.001, missing_tokens / self._rate) if missing_tokens > 0 else 0


class SingleFlight:
    """Deduplicates concurrent fetches: the first caller runs the fetch, and the others wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._done_event: OneShotEvent | None = None

    async def run_once(
        self, runtime: Runtime, fetch: Callable[[], AnyCoroutine[None]], timeout: float
    ) -> None:
        with self._lock:
            is_first = self._done_event is None
            done_event = self._done_event = self._done_event or OneShotEvent()
        if is_first:
            await runtime.shield(self._run_fetch(fetch, done_event))
        else:
            await runtime.wait(done_event, timeout + 1)
            # The first caller's event loop may have stopped before the fetch started.
            with self._lock:
                self._done_event = None if self._done_event is done_event else self._done_event

    async def _run_fetch(
        self, fetch: Callable[[], AnyCoroutine[None]], done_event: OneShotEvent
    ) -> None:
        try:
            await fetch()
        finally:
            self._done_event = None
            done_event.set()
