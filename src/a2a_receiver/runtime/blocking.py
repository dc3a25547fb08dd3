"""The runtime for blocking applications, which uses threads for concurrency."""

import inspect
import threading
import weakref
from collections.abc import Callable
from contextvars import Context
from typing import Any

from .base import AnyCoroutine, CallbackError, CoroutineHandle, OneShotEvent, Runtime, run_blocking
from .django_orm import call_closing_connections


class BlockingRuntime(Runtime):
    def __init__(self, *, threads: bool = False) -> None:
        super().__init__()
        self.is_concurrent = threads
        self._lock = threading.Lock()
        self._threads = weakref.WeakSet[threading.Thread]()

    async def wait(self, event: OneShotEvent, timeout: float) -> None:
        if event.is_set:
            return
        wakeup_lock = threading.Lock()
        wakeup_lock.acquire()
        event.add_callback(wakeup_lock.release)
        wakeup_lock.acquire(timeout=min(max(0, timeout), threading.TIMEOUT_MAX))
        event.remove_callback(wakeup_lock.release)

    def spawn(
        self, coroutine: AnyCoroutine[None], context: Context | None = None
    ) -> CoroutineHandle:
        done_event = OneShotEvent()

        def run_coroutine() -> None:
            try:
                run_blocking(coroutine)
            finally:
                done_event.set()

        # The non-daemon threads of a pool would block interpreter exit while a request hangs.
        thread = threading.Thread(
            target=run_coroutine, name="a2a-worker", daemon=True, context=context or Context()
        )
        try:
            thread.start()
        except RuntimeError:
            coroutine.close()
            raise
        with self._lock:
            self._threads.add(thread)
        return CoroutineHandle(done_event, cancel=lambda: None)

    async def call_function(self, function: Callable[[Any], Any], argument: object) -> Any:
        try:
            result = call_closing_connections(function, argument)
        except Exception:
            raise
        except BaseException as error:
            is_exit = isinstance(error, KeyboardInterrupt | SystemExit)
            if is_exit and threading.current_thread() is threading.main_thread():
                raise
            raise CallbackError(repr(error)) from error
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                "the callback returned a coroutine; an async function needs AsyncReceiver"
            )
        return result

    async def close(self) -> None:
        await super().close()
        with self._lock:
            threads = set(self._threads) - {threading.current_thread()}
        for thread in threads:
            thread.join(0.1)  # The coroutines have ended, unless a handler is blocked.
