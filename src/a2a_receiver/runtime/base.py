"""The `Runtime` interface, which separates the library's logic from the concurrency model.

The logic is written once, as coroutines that await only a `Runtime`. Under asyncio the runtime
suspends them. In a blocking application it blocks instead, so they never suspend, and
`run_blocking` can run them to completion without an event loop.
"""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Any, Concatenate, NamedTuple


class OneShotEvent:
    """A flag that is set once, from any thread, for waiters on any thread or event loop."""

    __slots__ = ("_callbacks", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._callbacks: list[Callable[[], object]] = []

    @classmethod
    def create_any(cls, events: Iterable[OneShotEvent]) -> OneShotEvent:
        any_event = cls()
        for event in events:
            event.add_callback(any_event.set)
        return any_event

    def set(self) -> None:
        self.is_set = True
        while self._callbacks:
            try:
                callback = self._callbacks.pop()
            except IndexError:  # A concurrent `set` call removed the last callback.
                return
            callback()

    def add_callback(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.is_set:
            self.set()

    def remove_callback(self, callback: Callable[[], object]) -> None:
        with suppress(ValueError):
            self._callbacks.remove(callback)


type AnyCoroutine[T] = Coroutine[Any, Any, T]


def run_blocking[T](coroutine: AnyCoroutine[T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop_iteration:
        result: T = stop_iteration.value
        return result
    coroutine.close()
    raise RuntimeError("the coroutine passed to run_blocking suspended; it needs an event loop")


def make_blocking[**P, T](
    method: Callable[Concatenate[Any, P], AnyCoroutine[T]],
) -> Callable[Concatenate[Any, P], T]:
    """Return a blocking wrapper of the async `method`, with the same signature and docstring.

    The wrapper calls `method` on `self._async_delegate`, which must use a blocking runtime.
    """

    @functools.wraps(method)
    def call_blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(method(self._async_delegate, *args, **kwargs))

    return call_blocking


class CoroutineHandle(NamedTuple):
    """A handle to a spawned coroutine."""

    done_event: OneShotEvent
    cancel: Callable[[], object]
    """Cancels an asyncio task. A thread cannot be cancelled, and runs to completion."""
    is_suspended: Callable[[], bool] = lambda: False
    """Returns True if the coroutine's event loop has stopped."""

    @property
    def is_active(self) -> bool:
        return not (self.done_event.is_set or self.is_suspended())


class CallbackError(RuntimeError):
    """An application callback raised a `BaseException`, such as `gevent.Timeout`.

    Without this wrapper, it would terminate a thread or a task and not be recorded as a failure.
    """


class Runtime(ABC):
    """The clock, waiting and concurrency operations of one concurrency model."""

    is_async = False
    """Whether the application's functions, auth flows and transports may be async."""
    is_simulated = False
    """Whether the test harness simulates the clock and the network."""
    is_concurrent = True
    """Whether `spawn` is available. If False, callers run each coroutine inline."""
    may_block = True
    """Whether a coroutine may block on a lock or on disk I/O. If False, it must use a thread."""
    scan_interval: float = 0.2
    """Seconds between queue scans, which detect the jobs that other processes scheduled."""

    def __init__(self) -> None:
        self.abort_event = OneShotEvent()
        """When set, aborts the HTTP requests in flight and all later ones."""

    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    @abstractmethod
    async def wait(self, event: OneShotEvent, timeout: float) -> None:
        """Wait until `event` is set or `timeout` seconds elapse. `timeout` may be `math.inf`."""

    async def wait_for_all(self, events: Iterable[OneShotEvent], timeout: float) -> None:
        deadline = self.monotonic() + timeout
        for event in events:
            if not event.is_set:
                await self.wait(event, deadline - self.monotonic())

    @abstractmethod
    def spawn(
        self, coroutine: AnyCoroutine[None], context: Context | None = None
    ) -> CoroutineHandle:
        """Run `coroutine` concurrently. Raise `RuntimeError` if no thread can be started.

        `context` defaults to an empty context, so that a background job does not inherit the
        context variables of the request that started it.
        """

    async def shield[T](self, coroutine: AnyCoroutine[T]) -> T:
        """Run `coroutine` to completion, even if the caller is cancelled."""
        return await coroutine

    @abstractmethod
    async def call_function(self, function: Callable[[Any], Any], argument: object) -> Any:
        """Call an application callback, such as the update handler, with `argument`."""

    async def run_in_executor[T](self, function: Callable[[], T]) -> T:
        """Call the blocking `function` without blocking an event loop."""
        return function()

    async def close(self) -> None:
        self.abort_event.set()
