"""The runtime for asyncio applications. It is not bound to one event loop."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from .base import AnyCoroutine, CallbackError, CoroutineHandle, OneShotEvent, Runtime
from .django_orm import aclosing_connections, call_closing_connections

_MAX_THREADS = 256


class AsyncRuntime(Runtime):
    is_async = True
    may_block = False

    def __init__(self) -> None:
        super().__init__()
        # Slow handlers would exhaust the loop's default executor, which the application shares.
        self._executor = ThreadPoolExecutor(_MAX_THREADS, "a2a-call")
        self._tasks: set[asyncio.Task[Any]] = set()

    async def wait(self, event: OneShotEvent, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        callback = _ThreadSafeCall(_resolve_future, future)
        timer = None if timeout == math.inf else loop.call_later(timeout, _resolve_future, future)
        event.add_callback(callback)
        try:
            await future
        finally:
            event.remove_callback(callback)
            if timer:
                timer.cancel()

    def spawn(
        self, coroutine: AnyCoroutine[None], context: Context | None = None
    ) -> CoroutineHandle:
        done_event, task = OneShotEvent(), self._create_task(coroutine, context or Context())
        task.add_done_callback(lambda _: done_event.set())
        return CoroutineHandle(
            done_event, _ThreadSafeCall(task.cancel), lambda: not task.get_loop().is_running()
        )

    async def shield[T](self, coroutine: AnyCoroutine[T]) -> T:
        task = self._create_task(coroutine, copy_context())
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            # Retrieve the exception, or asyncio logs that it was never retrieved.
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
            raise
        return task.result()

    async def call_function(self, function: Callable[[Any], Any], argument: object) -> Any:
        return await call_on_event_loop(self, function, argument)

    async def run_in_executor[T](self, function: Callable[[], T]) -> T:
        is_abandoned = False

        def run_function() -> T:
            if is_abandoned:
                raise RuntimeError("no thread could be started")
            try:
                return function()
            except (StopIteration, SystemExit, KeyboardInterrupt) as error:
                # A future rejects StopIteration, and the other two would stop the event loop.
                raise RuntimeError(repr(error)) from error

        try:
            future = asyncio.wrap_future(self._executor.submit(copy_context().run, run_function))
        except RuntimeError:
            # The executor has queued the call, although it failed to start a thread.
            is_abandoned = True
            raise
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            # A thread cannot be cancelled, and the lease must be held until the handler returns.
            await asyncio.wait([future])
            future.exception()
            raise
        return future.result()

    async def close(self) -> None:
        await super().close()
        self._executor.shutdown(wait=False)

    def _create_task[T](self, coroutine: AnyCoroutine[T], context: Context) -> asyncio.Task[T]:
        def on_task_done(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            coroutine.close()  # In case the task was cancelled before it started.

        task = asyncio.get_running_loop().create_task(coroutine, context=context)
        self._tasks.add(task)  # The loop keeps only weak references to tasks.
        task.add_done_callback(on_task_done)
        return task


async def call_on_event_loop(
    runtime: Runtime, function: Callable[[Any], Any], argument: object
) -> Any:
    """Await an async `function`, or run a synchronous one in the executor of `runtime`."""
    try:
        if inspect.iscoroutinefunction(function):
            async with aclosing_connections():
                return await function(argument)
        result = await runtime.run_in_executor(
            partial(call_closing_connections, function, argument)
        )
        if not inspect.isawaitable(result):
            return result
        async with aclosing_connections():
            return await result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and not task.cancelling():
            raise CallbackError("the function awaited a cancelled future") from error
        raise
    except Exception, GeneratorExit, KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:
        raise CallbackError(repr(error)) from error


class _ThreadSafeCall:
    """A call that runs on the event loop that created it, and can be invoked from any thread.

    A closure would add five objects per waiting coroutine for the garbage collector to track.
    """

    __slots__ = ("_arguments", "_function", "_loop", "_thread_id")

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._function, self._arguments = function, arguments
        self._loop, self._thread_id = asyncio.get_running_loop(), threading.get_ident()

    def __call__(self) -> None:
        if threading.get_ident() == self._thread_id and self._loop.is_running():
            self._function(*self._arguments)
        else:
            with suppress(RuntimeError):  # The loop is closed, so there is no waiter.
                self._loop.call_soon_threadsafe(self._function, *self._arguments)


def _resolve_future(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
