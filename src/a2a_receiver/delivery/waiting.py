"""Reads of a task's updates and explanation, and waits for a task state or the next update."""

import math
from collections import deque
from collections.abc import Callable

from ..context import ReceiverContext
from ..store.tasks import TaskRef, TaskRow, UpdateRow
from ..task.diagnosis import build_explanation
from ..task.record import TaskRecord
from ..task.values import Explanation, Task, Update, UpdateKind

_PAGE_SIZE = 100


async def list_updates(context: ReceiverContext, task_id: str) -> list[Update]:
    row, _, rows = await context.store.get_task_details(task_id, with_updates=True)
    task_ref, _, task = await context.store.load_task(row)
    return [
        (await context.store.load_update(task_ref, update_row)).to_update(task)
        for update_row in rows
    ]


async def wait_for_task(
    context: ReceiverContext, task_id: str, timeout: float | None, *, for_questions: bool
) -> Task:
    def is_ready(record: TaskRecord) -> bool:
        return record.finished or bool(
            for_questions and record.is_reconciled and record.open_question
        )

    timeout = math.inf if timeout is None else timeout
    deadline = context.runtime.monotonic() + timeout
    task: str | TaskRef = task_id
    while row := await wait_until(context, task, is_ready, deadline - context.runtime.monotonic()):
        # The question may be withdrawn while large content is loaded.
        stored = await context.store.load_task(row)
        if is_ready(stored.record):
            return stored.task
        task = stored.ref
    raise TimeoutError(f"timed out after {timeout:g} s: {await explain_task(context, task_id)}")


async def explain_task(context: ReceiverContext, task_id: str) -> Explanation:
    row, jobs, _ = await context.store.get_task_details(task_id)
    return build_explanation(row.record, jobs, context.store.now())


async def wait_until(
    context: ReceiverContext,
    task: str | TaskRef,
    predicate: Callable[[TaskRecord], object],
    timeout: float,
    *,
    runs_jobs: bool = True,
) -> TaskRow | None:
    """Return the row of `task` once it satisfies `predicate`, or None on timeout.

    If `runs_jobs` is true and no background worker is running, run due jobs while waiting.
    """
    runtime, watcher, worker = context.runtime, context.store.watcher, context.worker
    deadline = runtime.monotonic() + timeout
    while True:
        version = watcher.get_change_version()
        row = await context.store.get_task_row(task)
        if predicate(row.record):
            return row
        if runtime.monotonic() >= deadline:
            return None
        task, delay = row.ref, runtime.scan_interval
        # Without a worker, any change may schedule a job that this call has to run.
        with watcher.watch_task(row, version, predicate if worker.is_running else None) as watch:
            if worker.is_running:
                delay = math.inf if watcher.start() else delay
            elif runs_jobs:
                due_in = await worker.tick(deadline - runtime.monotonic())
                delay = delay if due_in is None else min(delay, max(due_in, 0.001))
            await runtime.wait(watch.change_event, min(delay, deadline - runtime.monotonic()))
        if watch.matching_row and watch.matching_row.ref == task:
            return watch.matching_row


class UpdateCursor:
    """A cursor over one task's stored and future updates."""

    def __init__(
        self, context: ReceiverContext, task_id: str, after: str | None, timeout: float | None
    ) -> None:
        self._context = context
        self._task_id = task_id
        self._after = after
        self._timeout = math.inf if timeout is None else timeout
        self._deadline = context.runtime.monotonic() + self._timeout
        self._task_ref: TaskRef | None = None
        self._sequence = 0
        self._page = deque[tuple[UpdateRow, Task]]()
        self._has_ended = False

    async def get_next(self) -> Update | None:
        """Wait for the next update and return it. Return None after the `finished` update."""
        task_ref = self._task_ref = self._task_ref or await self._initialize_cursor()
        if self._has_ended or not (self._page or await self._read_page(task_ref)):
            return None
        row, task = self._page.popleft()
        stored = await self._context.store.load_update(task_ref, row)
        self._sequence, self._has_ended = stored.sequence, stored.kind is UpdateKind.FINISHED
        return stored.to_update(task)

    async def _initialize_cursor(self) -> TaskRef:
        store, after = self._context.store, self._after
        task_ref = (await store.get_task_row(self._task_id)).ref
        if after:
            sequence = await store.get_update_sequence(task_ref, after)
            if sequence is None:
                raise ValueError(f"after is not the id of an update of task {self._task_id!r}")
            self._sequence = sequence
        return task_ref

    async def _read_page(self, task_ref: TaskRef) -> bool:
        context, first_sequence = self._context, self._sequence + 1
        row = await wait_until(
            context,
            task_ref,
            lambda record: record.outbox.last_ready_sequence >= first_sequence or record.finished,
            self._deadline - context.runtime.monotonic(),
        )
        if row is None:
            raise TimeoutError(
                f"timed out after {self._timeout:g} s: {await explain_task(context, self._task_id)}"
            )
        last_sequence = min(row.record.outbox.last_ready_sequence, first_sequence + _PAGE_SIZE)
        task = (await context.store.load_task(row)).task
        rows = await context.store.list_updates(task_ref, first_sequence, last_sequence)
        self._page.extend((update, task) for update in rows)
        return bool(rows)
