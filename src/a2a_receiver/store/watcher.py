"""Wakes the waiters of a task when any process changes it.

One coroutine per process polls the store for all waiters.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct, field

from ..errors import StoreError
from ..runtime.base import AnyCoroutine, CoroutineHandle, OneShotEvent, Runtime
from ..task.record import TaskRecord
from ..task.rows import StoredUpdate
from .database import Database
from .tasks import TaskRow
from .unit_of_work import CommitResult

_BUCKET_COUNT = 1024


class Watch(Struct, eq=False):
    predicate: Callable[[TaskRecord], object] | None
    """Selects the changes by this process that wake the waiter. None selects all."""
    version: int
    """The last task version that the waiter observed."""
    change_event: OneShotEvent = field(default_factory=OneShotEvent)
    matching_row: TaskRow | None = None
    """The row that matched `predicate`, if this process committed it."""
    updates: list[StoredUpdate] = []
    """The updates that this process has committed since the watch began."""


class Watcher:
    def __init__(
        self,
        runtime: Runtime,
        database: Database,
        read_versions: Callable[[list[int]], AnyCoroutine[dict[int, int]]],
    ) -> None:
        self._runtime = runtime
        self._database = database
        self._read_versions = read_versions
        self._lock = threading.Lock()
        self._watches: dict[int, list[Watch]] = {}
        self._change_counter = itertools.count(1)
        self._change_versions = [0] * _BUCKET_COUNT
        """The last change version per task key bucket. A collision costs only an extra read."""
        self._poller: CoroutineHandle | None = None
        self._closed_event = OneShotEvent()

    def get_change_version(self) -> int:
        """Return the `change_version` for `watch_task`. Call this before reading the task."""
        return next(self._change_counter)

    @contextmanager
    def watch_task(
        self, row: TaskRow, change_version: int, predicate: Callable[[TaskRecord], object] | None
    ) -> Iterator[Watch]:
        task_key, watch = row.task_key, Watch(predicate, row.record.version)
        with self._lock:
            self._watches[task_key] = [*self._watches.get(task_key, ()), watch]
        if self._change_versions[task_key % _BUCKET_COUNT] > change_version:
            watch.change_event.set()
        try:
            yield watch
        finally:
            with self._lock:
                if remaining := [other for other in self._watches[task_key] if other is not watch]:
                    self._watches[task_key] = remaining
                else:
                    del self._watches[task_key]

    def has_matching_watch(self, task_key: int, record: TaskRecord) -> bool:
        """Return True if the predicate of a watch on the task matches `record`."""
        watches = self._watches.get(task_key)
        return watches is not None and any(
            watch.predicate and watch.predicate(record) for watch in watches
        )

    def notify_change(self, task_key: int, commit: CommitResult | None = None) -> None:
        """Wake the waiters of a task. `commit`, if made by this process, saves them a read."""
        with self._lock:
            self._change_versions[task_key % _BUCKET_COUNT] = next(self._change_counter)
        for watch in self._watches.get(task_key, ()):
            watch.updates += commit.updates if commit else ()
            if not (commit and not commit.is_deleted and watch.predicate):
                watch.change_event.set()
            elif watch.predicate(commit.record):
                watch.matching_row = commit.get_rows()[0] if commit.get_rows else None
                watch.change_event.set()
            else:
                watch.version = commit.record.version

    def start(self) -> bool:
        """Poll for changes by other processes while there are waiters.

        Return False if no thread could be started.
        """
        with self._lock:
            if self._poller is None or not self._poller.is_active:
                self._poller = None
                with suppress(RuntimeError):
                    self._poller = self._runtime.spawn(self._poll_versions())
            return self._poller is not None

    def close(self) -> None:
        self._closed_event.set()

    async def _poll_versions(self) -> None:
        interval = self._database.listen(self.notify_change)
        while True:
            await self._runtime.wait(self._closed_event, interval)
            with self._lock:
                watches = dict(self._watches)
                if not watches or self._closed_event.is_set:
                    self._poller = None
                    break
            observed_versions = [
                (task_key, watch, watch.version)
                for task_key, task_watches in watches.items()
                for watch in task_watches
            ]
            try:
                versions = await self._read_versions(list(watches))
            except StoreError:
                versions = {}  # Each waiter then reads the task itself, and gets the error.
            for task_key, watch, version in observed_versions:
                if versions.get(task_key) != version:
                    watch.change_event.set()
        for task_key in watches:
            self.notify_change(task_key)
