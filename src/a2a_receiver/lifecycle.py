"""Starts and closes a receiver, and creates a new context in a forked process."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable

from .context import ReceiverContext
from .errors import StoreError
from .factory import Configuration
from .runtime.base import run_blocking
from .store.database import Database

CLOSE_TIMEOUT = 25
"""Seconds. By default, gunicorn and Kubernetes kill a process 30 s after SIGTERM."""


class ReceiverLifecycle:
    def __init__(
        self,
        configuration: Configuration,
        database: Database,
        create_context: Callable[[], ReceiverContext],
    ) -> None:
        self.configuration = configuration
        self._database = database
        self._create_context = create_context
        self._lock = threading.Lock()
        self._context, self._pid = create_context(), os.getpid()
        self._inherited_contexts: list[ReceiverContext] = []

    def get_context(self) -> ReceiverContext:
        """Return this process's context, without starting its worker."""
        if self._pid != os.getpid():
            with self._lock:
                if self._pid != os.getpid():
                    # Threads and locks do not survive a fork. The parent's context stays
                    # referenced, because its finalizers would close the parent's connections.
                    self._inherited_contexts.append(self._context)
                    self._context, self._pid = self._create_context(), os.getpid()
        return self._context

    def ensure_worker_started(self) -> ReceiverContext:
        """Start the background worker if one is configured, and return the context."""
        context = self.get_context()
        if self.configuration.background and not context.worker.is_running:
            context.worker.start()
            if context.runtime.may_block:
                _LIFECYCLES_TO_CLOSE.add(self)
        return context

    async def start(self) -> None:
        if self._database.is_closed:
            self.reset()
        await self.get_context().worker.open()
        worker = self.ensure_worker_started().worker
        if worker.is_stopping:
            raise StoreError("the receiver is still closing")
        if self.configuration.background and not worker.is_running:
            raise RuntimeError("no thread could be started for the background worker")

    async def close(self, timeout: float) -> None:
        if self._database.is_closed:
            return
        context = self.get_context()
        try:
            await context.worker.stop(timeout)
        finally:
            await context.store.close()
            await context.runtime.close()
            await context.agents.close()

    def reset(self) -> None:
        """Replace the context with a new one, and reopen the database."""
        self._context, self._pid = self._create_context(), os.getpid()
        self._database.is_closed = False


_LIFECYCLES_TO_CLOSE = weakref.WeakSet[ReceiverLifecycle]()


@atexit.register
def _close_at_exit() -> None:
    """Close the blocking receivers that are still open, so that their handlers can finish.

    A process such as a gunicorn worker may exit without calling `close`.
    """
    for lifecycle in list(_LIFECYCLES_TO_CLOSE):
        run_blocking(lifecycle.close(CLOSE_TIMEOUT))
