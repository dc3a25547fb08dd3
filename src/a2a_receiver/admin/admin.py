"""`Admin`, which runs queries and recovery operations directly on the store."""

import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Self

from ..delivery.mutations import (
    abandon_task,
    is_delivery_failing,
    is_hanging,
    redeliver_updates,
    skip_updates,
)
from ..redaction import redact_url
from ..runtime.base import run_blocking
from ..runtime.blocking import BlockingRuntime
from ..send.mutations import request_resend
from ..settings import Settings
from ..store.connection_string import create_database
from ..store.content_cache import StoredTask
from ..store.database import STORE_TIMEOUT, Mode
from ..store.stats import BoundedCount, Delivery, StatsRow
from ..store.store import Store
from ..store.tasks import UpdateRow
from ..task.change import Change
from ..task.diagnosis import build_explanation
from ..task.record import to_datetime
from ..task.schedule import JobKind
from ..task.values import StallReason, Task
from ..validation import TaskId, build_task_filter, translate_task_errors, validate_namespace
from ..wire.models import TaskState
from .results import Backlog, HandlerTrouble, Stats, Step, TaskReport

_MAX_STEP_TEXT_LENGTH = 200


class Admin:
    """Inspects a store and recovers its tasks. It starts no worker and sends no agent requests.

    `tasks`, `show` and `stats` are read-only. Only `migrate` creates or upgrades a store.
    """

    def __init__(self, store: str | os.PathLike[str], namespace: str | None = None) -> None:
        """Pass the same `store` and `namespace` as to the application's receiver."""
        self._connection_string = store
        self._namespace = validate_namespace(namespace)
        database = create_database(store, time.time, may_upgrade=False)
        self._store = Store(BlockingRuntime(), database, self._namespace, Settings())

    def close(self) -> None:
        """Close the connections to the store."""
        run_blocking(self._store.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def tasks(
        self,
        *,
        state: TaskState | str | None = None,
        agent: str | None = None,
        labels: Mapping[str, str] | None = None,
        stalled: StallReason | str | bool | None = None,
        before: TaskId | None = None,
        limit: int | None = None,
    ) -> list[Task]:
        """Return the stored tasks, newest first. The parameters are those of `Receiver.tasks`."""
        task_filter = build_task_filter(state, agent, labels, stalled, before, limit)
        return run_blocking(self._store.list_tasks(task_filter))

    def show(self, id: TaskId) -> TaskReport:
        """Return the diagnosis, handler failure and timeline of the task `id`."""
        with translate_task_errors(id) as task_id:
            row, jobs, updates = run_blocking(
                self._store.get_task_details(task_id, with_updates=True)
            )
            now, record, handler_failure = self._store.now(), row.record, None
            stored_task = run_blocking(self._store.load_task(row))
            for update in updates[record.outbox.delivered :][:1]:
                delivery = Delivery(record, jobs.get(JobKind.DELIVER), update.id, update.created_at)
                handler_failure = _build_handler_failure(delivery, now)
            return TaskReport(
                at=to_datetime(now),
                task=stored_task.task,
                explanation=build_explanation(record, jobs, now),
                handler=handler_failure,
                timeline=self._load_steps(stored_task, updates, record.outbox.delivered),
            )

    def stats(self) -> Stats:
        """Return task, handler and worker statistics. The cost is low enough for a health check."""
        return _build_stats(run_blocking(self._store.get_stats()))

    def skip(self, id: TaskId, *, through: str | None = None) -> tuple[Step, ...]:
        """Skip the update on which the handler fails or hangs, and return the skipped updates.

        If `through` is an update ID, skip all undelivered updates up to and including that one.
        Raises `NotApplicable` if there is no update to skip.
        """
        with translate_task_errors(id) as task_id:
            return self._move_delivery_cursor(task_id, skip_updates, through)

    def redeliver(self, id: TaskId, *, start: str | None = None) -> tuple[Step, ...]:
        """Deliver the updates of the task `id` again, from the update ID `start` or the first.

        The updates keep their IDs. Returns those now pending, or raises `NotApplicable`.
        """
        with translate_task_errors(id) as task_id:
            return self._move_delivery_cursor(task_id, redeliver_updates, start)

    def resend_message(self, id: TaskId) -> Task:
        """Have a worker resend the message of the task `id`, if its outcome is unknown.

        The agent may run the work twice. See `Receiver.resend_message`.
        """
        return self._mutate_task(id, request_resend)

    def abandon(self, id: TaskId) -> Task:
        """Mark the task `id` as failed, and prevent reuse of its ID. The agent is not notified.

        Raises `NotApplicable` if the task has already finished for another reason.
        """
        return self._mutate_task(id, abandon_task)

    def migrate(self) -> None:
        """Create or upgrade the tables, so that the application's role needs no DDL privileges."""
        with closing(create_database(self._connection_string, time.time)) as database:
            database.run(lambda tx: None, Mode.READ, time.monotonic() + STORE_TIMEOUT)

    def _mutate_task(self, id: TaskId, mutation: Callable[[Change], None]) -> Task:
        with translate_task_errors(id) as task_id:
            task_ref = run_blocking(self._store.get_task_row(task_id)).ref
            run_blocking(self._store.mutate_task(task_ref, mutation, Mode.DURABLE))
            return run_blocking(self._store.load_task(task_ref)).task

    def _move_delivery_cursor(
        self, task_id: str, mutation: Callable[[Change, int | None], range], update_id: str | None
    ) -> tuple[Step, ...]:
        """Apply `mutation` with the sequence number of `update_id`. Return the affected updates."""
        store, sequence = self._store, None
        stored_task = run_blocking(store.load_task(task_id))
        if update_id is not None:
            sequence = run_blocking(store.get_update_sequence(stored_task.ref, update_id))
            if sequence is None:
                raise ValueError(f"{update_id!r} is not the id of an update of task {task_id!r}")
        sequences, commit = run_blocking(
            store.mutate_task(
                stored_task.ref, lambda change: mutation(change, sequence), Mode.DURABLE
            )
        )
        rows = run_blocking(store.list_updates(stored_task.ref, sequences[0], sequences[-1]))
        return self._load_steps(stored_task, rows, commit.record.outbox.delivered)

    def _load_steps(
        self, stored_task: StoredTask, rows: list[UpdateRow], delivered_sequence: int
    ) -> tuple[Step, ...]:
        updates = (run_blocking(self._store.load_update(stored_task.ref, row)) for row in rows)
        return tuple(
            Step(
                id=update.id,
                at=to_datetime(update.created_at),
                kind=update.kind,
                state=update.state,
                source=update.source,
                text=update.to_update(stored_task.task).text[:_MAX_STEP_TEXT_LENGTH],
                is_delivered=update.sequence <= delivered_sequence,
            )
            for update in updates
        )


def _build_stats(row: StatsRow) -> Stats:
    state_counts, stall_counts, agent_counts = Counter[str](), Counter[str](), Counter[str]()
    for agent, state, stall, count in row.counts:
        state_counts[state] += count
        stall_counts[stall] += count
        agent_counts[redact_url(agent)] += count
    failures = (_build_handler_failure(delivery, row.now) for delivery in row.failing_deliveries)
    return Stats(
        at=to_datetime(row.now),
        by_state={state: state_counts[state] for state in TaskState if state_counts[state]},
        by_stall={stall: stall_counts[stall] for stall in StallReason if stall_counts[stall]},
        by_agent=dict(agent_counts.most_common()),
        has_handler=row.has_handler,
        undelivered=_build_backlog(_merge_oldest_timestamp(row.undelivered, row.failing.oldest_at)),
        troubled=_build_backlog(row.failing),
        handlers=tuple(filter(None, failures)),
        overdue=_build_backlog(row.overdue),
        worker_seen_at=to_datetime(row.worker_seen_at) if row.worker_seen_at else None,
    )


def _merge_oldest_timestamp(count: BoundedCount, oldest_at: float | None) -> BoundedCount:
    """Return `count` with the earlier of `count.oldest_at` and `oldest_at`.

    A failing delivery is last in its queue, so a count that stops at its limit can omit it.
    """
    timestamps = filter(None, (count.oldest_at, oldest_at))
    return count._replace(oldest_at=min(timestamps, default=None))


def _build_backlog(count: BoundedCount) -> Backlog:
    oldest = to_datetime(count.oldest_at) if count.oldest_at else None
    return Backlog(count=count.total, is_exact=count.is_exact, oldest=oldest)


def _build_handler_failure(delivery: Delivery, now: float) -> HandlerTrouble | None:
    outbox, job = delivery.record.outbox, delivery.job
    if not is_delivery_failing(outbox, job, now):
        return None
    hanging_since = job.started_at if job and is_hanging(job, now) else None
    return HandlerTrouble(
        task_id=delivery.record.id,
        update_id=delivery.update_id,
        attempts=outbox.failure_count + (job.attempt_count if job else 0),
        error=outbox.error,
        hanging_since=to_datetime(hanging_since) if hanging_since else None,
        retry_at=to_datetime(job.due_at) if job and not job.is_running(now) else None,
    )
