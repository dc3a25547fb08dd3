"""The simulated clock, network and store availability shared by a harness and its fake agents."""

import heapq
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx

from ..errors import StoreError
from ..runtime.base import AnyCoroutine, OneShotEvent, run_blocking

type WaitFunction = Callable[[OneShotEvent, float], Awaitable[None]]

_FOREGROUND_TIMEOUT = 24 * 3600
"""Simulated seconds that foreground calls, which are those made by the test, may wait in total."""


@dataclass(order=True)
class Timer:
    due_at: float
    sequence_number: int
    callback: Callable[[], object] | None = field(compare=False)

    def cancel(self) -> None:
        self.callback = None


class FakeEnvironment:
    def __init__(self, *, may_suspend: bool) -> None:
        self.now = float(int(time.time()))
        self.agents: dict[str, Callable[[httpx.Request], httpx.Response]] = {}
        """The request handler of each fake agent, by base URL."""
        self.is_store_unavailable = False
        self.may_suspend = may_suspend
        """False while the running coroutine is driven by a synchronous caller."""
        self.foreground_wait_seconds = 0.0
        """Total wait of foreground calls since the last step of `drain` or `advance`."""
        self.background_error: BaseException | None = None
        """An exception from a spawned coroutine, such as `pytest.fail`, to re-raise in the test."""
        self._timers: list[Timer] = []
        self._timer_sequence = itertools.count()

    # Clock

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(self.now + max(0, delay), next(self._timer_sequence), callback)
        if delay < math.inf:
            heapq.heappush(self._timers, timer)
        return timer

    def run_next_timer(self, deadline: float = math.inf) -> bool:
        """Advance the clock to the next timer and run it.

        Return False if no timer is due by `deadline`.
        """
        while self._timers and self._timers[0].due_at <= deadline:
            timer = heapq.heappop(self._timers)
            if timer.callback:
                self.now = max(self.now, timer.due_at)
                timer.callback()
                return True
        return False

    @contextmanager
    def create_timeout_event(self, event: OneShotEvent, timeout: float) -> Iterator[OneShotEvent]:
        """Yield an event that is set when `event` is set, or after `timeout` seconds."""
        wakeup_event = OneShotEvent()
        timer = self.call_later(timeout, wakeup_event.set)
        event.add_callback(wakeup_event.set)
        try:
            yield wakeup_event
        finally:
            timer.cancel()
            event.remove_callback(wakeup_event.set)

    @contextmanager
    def create_foreground_timeout_event(
        self, event: OneShotEvent, timeout: float
    ) -> Iterator[OneShotEvent]:
        """Yield an event as `create_timeout_event` does, for a foreground call.

        On exit, raise `background_error` if there is one. Raise `TimeoutError` if the total wait
        reaches `_FOREGROUND_TIMEOUT`, so that a test fails instead of hanging.
        """
        started_at = self.now
        remaining_seconds = _FOREGROUND_TIMEOUT - self.foreground_wait_seconds
        with self.create_timeout_event(event, min(timeout, remaining_seconds)) as wakeup_event:
            yield wakeup_event
        self.raise_background_error()
        self.foreground_wait_seconds += self.now - started_at
        if self.foreground_wait_seconds >= _FOREGROUND_TIMEOUT and not event.is_set:
            self.foreground_wait_seconds = 0
            raise TimeoutError(
                f"timed out after {_FOREGROUND_TIMEOUT} s of simulated time; "
                "change the state of the RemoteTask before waiting"
            )

    def wait_without_suspending(self, event: OneShotEvent, timeout: float) -> None:
        """Run timers until `event` is set or `timeout` seconds pass, then any that are due."""
        is_done = event.is_set
        with self.create_foreground_timeout_event(event, timeout) as wakeup_event:
            while not is_done:
                deadline = self.now if wakeup_event.is_set else math.inf
                is_done = not self.run_next_timer(deadline)

    def raise_background_error(self) -> None:
        error, self.background_error = self.background_error, None
        if error:
            raise error

    # Synchronous callers

    @contextmanager
    def override_suspension(self, *, allowed: bool) -> Iterator[None]:
        previous_value, self.may_suspend = self.may_suspend, allowed
        try:
            yield
        finally:
            self.may_suspend = previous_value

    def run_without_suspending[T](self, coroutine: AnyCoroutine[T]) -> T:
        """Run `coroutine` to completion synchronously, even if the receiver is async."""
        with self.override_suspension(allowed=False):
            return run_blocking(coroutine)

    # Network and store

    def route_request(self, wait: WaitFunction, request: httpx.Request) -> httpx.Response:
        """Pass `request` to the agent with the longest matching base URL, or raise `ConnectError`.

        A delayed response body calls `wait` to wait on the sender's runtime.
        """
        request.extensions["wait"] = wait
        for base_url in sorted(self.agents, key=len, reverse=True):
            if str(request.url).startswith(f"{base_url}/"):
                with self.override_suspension(allowed=False):
                    return self.agents[base_url](request)
        raise httpx.ConnectError("no fake agent is registered for the request URL")

    def check_store_available(self) -> None:
        if self.is_store_unavailable:
            raise StoreError("the store is unavailable inside the harness's store_down() block")
