"""The SQL for jobs and their leases, within one transaction and one namespace.

A task's record determines which jobs it needs. `a2a_jobs` is an index derived from the records,
which workers use to find and lease due jobs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct

from ..agent.urls import get_agent_key
from ..task.diagnosis import SLOW_HANDLER_THRESHOLD, JobState
from ..task.record import TaskRecord
from ..task.schedule import JobKind, get_due_times
from .database import Transaction
from .tasks import UPDATE_COLUMNS, TaskRow, TaskTables, UpdateRow

SLOW_OR_RECLAIMED_JOB = f"(attempts > 1 OR due_at > started_at + {SLOW_HANDLER_THRESHOLD})"
"""Matches reclaimed jobs and long-held leases. Only these jobs are indexed for `stats`."""
_LOCAL_KINDS = (JobKind.DELIVER, JobKind.PRUNE)
_MAX_CLAIMED_UPDATES = 64


class Queue(NamedTuple):
    """The jobs of one kind for one agent. A concurrency limit per queue prevents starvation."""

    kind: JobKind
    agent: str = ""
    """Empty for jobs that send no request to an agent."""

    def __str__(self) -> str:
        return f"{self.kind} {self.agent}".rstrip()


@lru_cache(maxsize=4096)
def get_queue(kind: JobKind, agent: str) -> Queue:
    return Queue(kind, "" if kind in _LOCAL_KINDS else get_agent_key(agent))


class Lease(NamedTuple):
    """The exclusive right to run one job. It expires unless it is renewed."""

    task_key: int
    kind: JobKind
    token: str


class NewLease(NamedTuple):
    """A lease to acquire in the transaction that creates its job."""

    kind: JobKind
    token: str
    duration: float


class Claim(NamedTuple):
    """A newly leased job, with the rows needed to start it."""

    lease: Lease
    row: TaskRow
    attempt_count: int
    """The number of claims since the last release. Above 1 if a worker crashed during the job."""
    updates: list[UpdateRow]
    """For a delivery, the rows of the next undelivered updates."""


class JobChanges(Struct):
    """The jobs that a change scheduled or deleted."""

    scheduled: dict[Queue, float] = {}
    deleted: list[JobKind] = []
    """The jobs that are no longer needed, except one whose lease the change released."""


class JobTable(Struct):
    _tx: Transaction
    _namespace: str

    def reschedule_jobs(
        self,
        task_key: int,
        record: TaskRecord,
        released_lease: Lease | None = None,
        release_delay: float = 0,
    ) -> JobChanges:
        """Synchronize a task's jobs with `record`, and release `released_lease`.

        The released job is not due again for at least `release_delay` seconds.
        """
        tx, now = self._tx, self._tx.now
        stored_due_times, due_times = record.job_due_times, get_due_times(record)
        changes, released_kind = JobChanges(), released_lease and released_lease.kind
        if released_kind:
            stored_due_times.setdefault(released_kind, now)
            if release_delay and released_kind in due_times:
                due_times[released_kind] = max(due_times[released_kind], now + release_delay)
        for name in list(stored_due_times):
            if name not in due_times:
                tx.execute("DELETE FROM a2a_jobs WHERE task = ? AND kind = ?", task_key, str(name))
                del stored_due_times[name]
                if name != released_kind:
                    changes.deleted.append(JobKind(name))
        for kind, due_at in due_times.items():
            must_write = kind is released_kind or kind not in stored_due_times
            if not must_write and _can_keep_due_time(stored_due_times[kind], due_at, now):
                continue
            queue, stored_due_times[kind] = get_queue(kind, record.agent), due_at
            changes.scheduled[queue] = due_at
            if kind is released_kind:
                tx.execute(
                    "UPDATE a2a_jobs SET due_at = ?, lease = NULL, started_at = NULL, attempts = 0"
                    " WHERE task = ? AND kind = ?",
                    *(due_at, task_key, str(kind)),
                )
            else:  # A leased job is rescheduled when its lease is released.
                tx.execute(
                    "INSERT INTO a2a_jobs (task, kind, namespace, queue, due_at)"
                    " VALUES (?, ?, ?, ?, ?) ON CONFLICT (task, kind)"
                    " DO UPDATE SET due_at = excluded.due_at WHERE a2a_jobs.lease IS NULL",
                    *(task_key, str(kind), self._namespace, str(queue), due_at),
                )
        return changes

    def insert_leased_job(self, task_key: int, record: TaskRecord, lease: NewLease) -> None:
        """Insert a job that is already leased, replacing any existing job of the same kind."""
        now, queue = self._tx.now, get_queue(lease.kind, record.agent)
        self._tx.execute(
            "INSERT INTO a2a_jobs VALUES (?, ?, ?, ?, ?, ?, ?, 1) ON CONFLICT (task, kind)"
            " DO UPDATE SET due_at = excluded.due_at, lease = excluded.lease,"
            " started_at = excluded.started_at, attempts = 1",
            *(task_key, str(lease.kind), self._namespace, str(queue)),
            *(now + lease.duration, lease.token, now),
        )
        record.job_due_times[lease.kind] = get_due_times(record).get(lease.kind, self._tx.now)

    def claim_jobs(
        self, queue: Queue, due_by: float, limit: int, token: str, lease_duration: float
    ) -> Callable[[], list[Claim]]:
        """Lease up to `limit` jobs of `queue` that are due by `due_by`, earliest first."""
        tx, queue_name, expires_at = self._tx, str(queue), self._tx.now + lease_duration
        tx.execute(
            """WITH due AS MATERIALIZED (
                SELECT task FROM a2a_jobs WHERE namespace = ? AND queue = ? AND due_at <= ?
                ORDER BY due_at LIMIT ? FOR UPDATE SKIP LOCKED
            )
            UPDATE a2a_jobs SET lease = ?, due_at = ?, started_at = ?, attempts = attempts + 1
            WHERE kind = ? AND task IN (SELECT task FROM due)""",
            *(self._namespace, queue_name, min(due_by, tx.now), limit),
            *(token, expires_at, tx.now, str(queue.kind)),
        )
        condition = "j.namespace = ? AND j.queue = ? AND j.due_at = ? AND j.lease = ?"
        parameters = self._namespace, queue_name, expires_at, token
        from_clause = "a2a_jobs j JOIN a2a_task_records r USING (task)"
        attempt_rows = tx.query(
            f"SELECT task, attempts FROM a2a_jobs j WHERE {condition}", *parameters
        )
        rows = TaskTables(tx, self._namespace).select_tasks(
            f"{from_clause} WHERE {condition}", *parameters
        )
        updates: Callable[[], list[Any]] = list
        if queue.kind is JobKind.DELIVER:
            updates = tx.query(
                f"SELECT u.task, {UPDATE_COLUMNS} FROM {from_clause}"
                " JOIN a2a_updates u ON u.task = j.task"
                f" AND u.sequence BETWEEN r.delivered + 1 AND r.delivered + {_MAX_CLAIMED_UPDATES}"
                f" WHERE {condition}",
                *parameters,
            )

        def get_claims() -> list[Claim]:
            attempt_counts, updates_by_task = dict(attempt_rows()), defaultdict(list)
            for task_key, *update in updates():
                updates_by_task[task_key].append(UpdateRow(*update))
            return [
                Claim(
                    Lease(row.task_key, queue.kind, token),
                    row,
                    attempt_counts[row.task_key],
                    sorted(updates_by_task[row.task_key]),
                )
                for row in rows()
            ]

        return get_claims

    def lock_lease(self, lease: Lease) -> Callable[[], list[Any]]:
        """Lock the job and return one row if `lease` is still held. The lock permits renewal."""
        sql = "SELECT 1 FROM a2a_jobs WHERE task = ? AND kind = ? AND lease = ? FOR KEY SHARE"
        return self._tx.query(sql, lease.task_key, str(lease.kind), lease.token)

    def renew_leases(
        self, leases: Collection[Lease], lease_duration: float
    ) -> Callable[[], set[Lease]]:
        """Extend `leases`, and return those that are still held."""
        condition = "task = ANY(?) AND lease = ANY(?)"
        parameters = [lease.task_key for lease in leases], list({lease.token for lease in leases})
        # A locked row is being committed, and waiting for it could deadlock.
        self._tx.execute(
            "UPDATE a2a_jobs SET due_at = ? WHERE (task, kind) IN"
            f" (SELECT task, kind FROM a2a_jobs WHERE {condition} FOR NO KEY UPDATE SKIP LOCKED)",
            *(self._tx.now + lease_duration, *parameters),
        )
        rows = self._tx.query(
            f"SELECT task, kind, lease FROM a2a_jobs WHERE {condition}", *parameters
        )
        return lambda: {Lease(task_key, JobKind(kind), token) for task_key, kind, token in rows()}

    def get_next_due_time(self, queue: Queue, token: str) -> Callable[[], float | None]:
        """Return the earliest due time in `queue`, excluding jobs leased with `token`."""
        rows = self._tx.query(
            "SELECT due_at FROM a2a_jobs WHERE namespace = ? AND queue = ?"
            " AND coalesce(lease, '') <> ? ORDER BY due_at LIMIT 1",
            *(self._namespace, str(queue), token),
        )
        return lambda: next((due_at for (due_at,) in rows()), None)

    def get_queue_due_times(self) -> Callable[[], dict[Queue, float]]:
        """Return the earliest due time of each queue, using two index probes per queue."""
        rows = self._tx.query_cached(
            """WITH RECURSIVE queues (name) AS (
                SELECT min(queue) FROM a2a_jobs WHERE namespace = ?
                UNION ALL
                SELECT (SELECT min(queue) FROM a2a_jobs WHERE namespace = ? AND queue > name)
                FROM queues WHERE name IS NOT NULL
            )
            SELECT name, (SELECT min(due_at) FROM a2a_jobs WHERE namespace = ? AND queue = name)
            FROM queues WHERE name IS NOT NULL""",
            *[self._namespace] * 3,
        )
        return lambda: {_parse_queue_name(name): due_at for name, due_at in rows()}

    def count_backlog(self, kinds: Collection[JobKind]) -> dict[str, int]:
        """Count the due jobs of each of `kinds`. Running and delayed deliveries are included."""
        sql = "SELECT count(*) FROM a2a_jobs WHERE namespace = ? AND queue = ? AND due_at <= ?"
        counts = dict.fromkeys(map(str, kinds), 0)
        for queue, first_due_at in self.get_queue_due_times()().items():
            due_by = math.inf if queue.kind is JobKind.DELIVER else self._tx.now
            if queue.kind in kinds and first_due_at <= due_by:
                [(count,)] = self._tx.query(sql, self._namespace, str(queue), due_by)()
                counts[queue.kind] += count
        return counts

    def list_task_jobs(self, task: int | str) -> Callable[[], dict[JobKind, JobState]]:
        """Return the jobs of `task`, which is a task key or a task ID."""
        sql = "SELECT kind, due_at, started_at, attempts FROM a2a_jobs WHERE task = "
        if isinstance(task, int):
            rows = self._tx.query(f"{sql}?", task)
        else:
            key_subquery = "(SELECT task FROM a2a_ids WHERE namespace = ? AND id = ?)"
            rows = self._tx.query(sql + key_subquery, self._namespace, task)
        return lambda: {JobKind(kind): JobState(*state) for kind, *state in rows()}

    def record_heartbeat(self, *, has_handler: bool, is_working: bool) -> None:
        """Record whether this process has a handler, and set `worker_seen_at` if `is_working`."""
        self._tx.execute(
            "INSERT INTO a2a_namespaces VALUES (?, ?, ?) ON CONFLICT (namespace) DO UPDATE SET"
            " has_handler = a2a_namespaces.has_handler OR excluded.has_handler,"
            " worker_seen_at = coalesce(excluded.worker_seen_at, a2a_namespaces.worker_seen_at)",
            *(self._namespace, has_handler, self._tx.now if is_working else None),
        )

    def has_handler(self) -> bool:
        """Return True if any process has used the namespace with an `on_update` handler."""
        sql = "SELECT 1 FROM a2a_namespaces WHERE namespace = ? AND has_handler"
        return bool(self._tx.query(sql, self._namespace)())


def _can_keep_due_time(stored_due_at: float, due_at: float, now: float) -> bool:
    """Return True if `stored_due_at` is close enough to `due_at` to skip the update.

    Every push postpones its task's poll slightly. Writing each new due time would cost more than
    occasionally running the job early.
    """
    if stored_due_at > due_at:
        return False
    midpoint = (now + due_at) / 2
    return due_at <= now or stored_due_at >= midpoint


@lru_cache(maxsize=4096)
def _parse_queue_name(name: str) -> Queue:
    kind, _, agent = name.partition(" ")
    return Queue(JobKind(kind), agent)
