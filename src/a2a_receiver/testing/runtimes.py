"""The runtimes of `Harness` and `AsyncHarness`, which use the simulated clock and no threads.

`FakeBlockingRuntime` runs a spawned coroutine immediately, until it waits. A timer resumes it.
A foreground call, made by the test, cannot suspend, so it runs the timers while it waits.

`FakeAsyncRuntime` spawns tasks on the test's event loop. `FakeClockDriver` runs the next timer
whenever all of them are idle.
"""

import asyncio
import math
import types
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from functools import partial
from typing import Any

from ..runtime.aio import AsyncRuntime, call_on_event_loop
from ..runtime.base import AnyCoroutine, CoroutineHandle, OneShotEvent, Runtime
from ..runtime.blocking import BlockingRuntime
from .environment import FakeEnvironment


class FakeClockRuntime(Runtime):
    is_simulated = True
    scan_interval = 10

    def __init__(self, environment: FakeEnvironment) -> None:
        super().__init__()
        self._environment = environment

    def now(self) -> float:
        return self._environment.now

    def monotonic(self) -> float:
        return self._environment.now


class FakeBlockingRuntime(FakeClockRuntime):
    """The runtime of `Harness`, which steps each spawned coroutine until it waits."""

    async def wait(self, event: OneShotEvent, timeout: float) -> None:
        if not self._environment.may_suspend:
            self._environment.wait_without_suspending(event, timeout)
        elif not event.is_set:
            with self._environment.create_timeout_event(event, timeout) as wakeup_event:
                await _suspend_until(wakeup_event)

    def spawn(
        self, coroutine: AnyCoroutine[None], context: Context | None = None
    ) -> CoroutineHandle:
        done_event = OneShotEvent()
        self._resume_coroutine(coroutine, context or Context(), done_event)
        return CoroutineHandle(done_event, cancel=lambda: None)

    async def call_function(self, function: Callable[[Any], Any], argument: object) -> Any:
        # `function` may make blocking calls to the receiver.
        with self._environment.override_suspension(allowed=False):
            return await BlockingRuntime().call_function(function, argument)

    def _resume_coroutine(
        self, coroutine: AnyCoroutine[None], context: Context, done_event: OneShotEvent
    ) -> None:
        """Run `coroutine` until it waits, or until it exits, which sets `done_event`."""
        environment = self._environment
        try:
            with environment.override_suspension(allowed=True):
                wakeup_event: OneShotEvent = context.run(coroutine.send, None)
        except BaseException as error:
            if not isinstance(error, StopIteration):
                environment.background_error = error
            done_event.set()
        else:
            resume = partial(self._resume_coroutine, coroutine, context, done_event)
            wakeup_event.add_callback(partial(environment.call_later, 0, resume))


@types.coroutine
def _suspend_until(event: OneShotEvent) -> Generator[OneShotEvent]:
    yield event


_IDLE_ITERATION_THRESHOLD = 8
"""Event loop iterations that suffice for a task to be woken by the completion of another."""

_spawned_coroutine: ContextVar[object] = ContextVar("a2a_receiver_spawned", default=None)


class FakeClockDriver:
    """Advances the clock while the test is waiting and every spawned coroutine is idle."""

    def __init__(self, environment: FakeEnvironment) -> None:
        self._environment = environment
        self._background_events: dict[object, list[OneShotEvent]] = {}
        """The events awaited by each spawned coroutine, and by the tasks that it creates."""
        self._foreground_events: list[OneShotEvent] = []
        self._idle_iteration_count = 0
        self._scheduled_loop: asyncio.AbstractEventLoop | None = None
        """The event loop on which `_advance_if_idle` is scheduled, if any."""

    def register_coroutine(self, coroutine: object) -> None:
        self._background_events[coroutine] = []

    def unregister_coroutine(self, coroutine: object) -> None:
        # Tasks that outlive `coroutine` become foreground tasks.
        self._foreground_events += self._background_events.pop(coroutine)
        self.record_activity()

    @contextmanager
    def track_wait(self, event: OneShotEvent, timeout: float) -> Iterator[OneShotEvent]:
        """Yield a timeout event for `event`, and count the caller as idle until it is set."""
        coroutine = _spawned_coroutine.get()
        awaited_events = self._background_events.get(coroutine, self._foreground_events)
        create_event = (
            self._environment.create_foreground_timeout_event
            if awaited_events is self._foreground_events
            else self._environment.create_timeout_event
        )
        with create_event(event, timeout) as wakeup_event:
            awaited_events.append(wakeup_event)
            self.record_activity()
            try:
                yield wakeup_event
            finally:
                self._background_events.get(coroutine, self._foreground_events).remove(wakeup_event)
                self.record_activity()

    def record_activity(self) -> None:
        """Reset the idle count, so that tasks woken by the caller run before the clock advances."""
        self._idle_iteration_count = 0
        if not self._foreground_events:
            return
        if (loop := asyncio.get_running_loop()) is not self._scheduled_loop:
            self._scheduled_loop = loop
            loop.call_soon(self._advance_if_idle, context=Context())

    def _advance_if_idle(self) -> None:
        loop, self._scheduled_loop = self._scheduled_loop, None
        event_lists = (self._foreground_events, *self._background_events.values())
        # A handler that awaits anything outside the simulation is not idle, and stops the clock.
        if not (loop and all(map(_is_idle, event_lists))):
            return
        self._scheduled_loop = loop
        self._idle_iteration_count += 1
        loop.call_soon(self._advance_if_idle)
        if self._idle_iteration_count > _IDLE_ITERATION_THRESHOLD:
            self._idle_iteration_count = 0
            self._environment.run_next_timer()


def _is_idle(awaited_events: list[OneShotEvent]) -> bool:
    return bool(awaited_events) and not any(event.is_set for event in awaited_events)


class FakeAsyncRuntime(FakeClockRuntime):
    """The runtime of `AsyncHarness`, which reports each wait to `clock_driver`."""

    is_async = True

    def __init__(self, environment: FakeEnvironment, clock_driver: FakeClockDriver) -> None:
        super().__init__(environment)
        self._async_runtime = AsyncRuntime()
        self._clock_driver = clock_driver

    async def wait(self, event: OneShotEvent, timeout: float) -> None:
        if not self._environment.may_suspend:
            self._environment.wait_without_suspending(event, timeout)
            return
        with self._clock_driver.track_wait(event, timeout) as wakeup_event:
            await self._async_runtime.wait(wakeup_event, math.inf)

    def spawn(
        self, coroutine: AnyCoroutine[None], context: Context | None = None
    ) -> CoroutineHandle:
        async def run_coroutine() -> None:
            _spawned_coroutine.set(coroutine)
            try:
                await coroutine
            except asyncio.CancelledError, GeneratorExit:
                raise
            except BaseException as error:
                self._environment.background_error = error

        self._clock_driver.register_coroutine(coroutine)
        handle = self._async_runtime.spawn(run_coroutine(), context)
        # `coroutine` is never awaited if its task is cancelled before it starts.
        handle.done_event.add_callback(coroutine.close)
        handle.done_event.add_callback(partial(self._clock_driver.unregister_coroutine, coroutine))
        return handle

    async def shield[T](self, coroutine: AnyCoroutine[T]) -> T:
        if self._environment.may_suspend:
            return await self._async_runtime.shield(coroutine)
        return await coroutine

    async def call_function(self, function: Callable[[Any], Any], argument: object) -> Any:
        return await call_on_event_loop(self, function, argument)

    async def run_in_executor[T](self, function: Callable[[], T]) -> T:
        """Call `function` inline, then yield to the event loop, as a real executor call does."""
        try:
            return function()
        finally:
            if self._environment.may_suspend:
                self._clock_driver.record_activity()
                await asyncio.sleep(0)
