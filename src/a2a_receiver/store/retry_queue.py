"""Keeps failed writes in memory, and retries them until the store is available.

It is for data that only this process has, such as an agent's response to a message, which could not
be recovered if it were dropped during an outage.
"""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..errors import StoreError
from ..runtime.base import AnyCoroutine
from .unit_of_work import LeaseLostError, TaskDeletedError

type Write[T] = Callable[[], AnyCoroutine[T]]

_RETRY_DELAY_FACTOR = 5
"""The delay after a failed flush, as a multiple of the duration of that flush."""


class WriteRetryQueue:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._writes = deque[tuple[Write[Any], str | None]]()
        self._retry_at = -math.inf

    async def write_or_enqueue[T](self, write: Write[T], task_id: str | None = None) -> T:
        """Run `write` and return its result. On StoreError, enqueue it for a retry and re-raise."""
        try:
            return await write()
        except StoreError:
            self.enqueue_write(write, task_id)
            raise

    def enqueue_write(self, write: Write[Any], task_id: str | None = None) -> None:
        self._writes.append((write, task_id))

    async def flush_writes(self) -> None:
        """Run writes until one fails. It is requeued last, so a locked task blocks no other."""
        if not self._writes or (started_at := self._clock()) < self._retry_at:
            return
        try:
            with suppress(IndexError):
                while True:
                    await self._retry_write(*self._writes.popleft())
        except StoreError:
            elapsed = self._clock() - started_at
            self._retry_at = self._clock() + _RETRY_DELAY_FACTOR * elapsed

    async def flush_task_writes(self, task_id: str) -> None:
        """Run the queued writes for `task_id`, or raise StoreError."""
        for entry in [entry for entry in self._writes.copy() if entry[1] == task_id]:
            with suppress(ValueError):  # Another thread has dequeued it.
                self._writes.remove(entry)
                await self._retry_write(*entry)

    async def _retry_write(self, write: Write[Any], task_id: str | None) -> None:
        with suppress(TaskDeletedError, LeaseLostError):
            await self.write_or_enqueue(write, task_id)
