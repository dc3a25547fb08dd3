"""The SQL for the health statistics of a namespace. Each query reads a bounded number of tasks."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from ..task.diagnosis import OVERDUE_THRESHOLD, SLOW_HANDLER_THRESHOLD, JobState
from ..task.record import TaskRecord
from ..task.schedule import JobKind
from .database import Transaction
from .jobs import SLOW_OR_RECLAIMED_JOB, JobTable, Queue
from .tasks import decode_record

MAX_COUNTED_ROWS = 1000
MAX_LISTED_DELIVERIES = 20
_MAX_COUNTED_QUEUES = 10

_FAILING_RECORDS = "a2a_task_records r WHERE namespace = ? AND failures > 0 ORDER BY task LIMIT ?"
# Use subqueries, because the planner could execute a join as a full table scan.
_FIRST_UNDELIVERED = (
    "(SELECT {} FROM a2a_updates u WHERE u.task = r.task AND u.sequence = r.delivered + 1)"
)


class BoundedCount(NamedTuple):
    """A count of pending items. If it stopped at a limit, `total` is a lower bound."""

    total: int
    is_exact: bool
    oldest_at: float | None


class Delivery(NamedTuple):
    """A task with undelivered updates."""

    record: TaskRecord
    job: JobState | None
    update_id: str
    oldest_at: float


class StatsRow(NamedTuple):
    """The health statistics of one namespace."""

    now: float
    counts: list[tuple[str, str, str, int]]
    """The number of tasks for each agent, state and stall reason."""
    has_handler: bool
    worker_seen_at: float | None
    undelivered: BoundedCount
    failing: BoundedCount
    failing_deliveries: list[Delivery]
    overdue: BoundedCount


class StatsTables(Struct):
    _tx: Transaction
    _namespace: str

    def read_all(self) -> StatsRow:
        counts = self.count_tasks()
        heartbeat = self.get_heartbeat()
        undelivered = self.count_undelivered()
        failing, failing_deliveries = self.list_failing_deliveries()
        has_handler, worker_seen_at = heartbeat()
        return StatsRow(
            now=self._tx.now,
            counts=counts(),
            has_handler=has_handler,
            worker_seen_at=worker_seen_at,
            undelivered=undelivered(),
            failing=failing,
            failing_deliveries=failing_deliveries,
            overdue=self.count_overdue(has_handler=has_handler),
        )

    def count_tasks(self) -> Callable[[], list[tuple[str, str, str, int]]]:
        """Count the tasks for each agent, state and stall reason."""
        return self._tx.query(
            "SELECT agent, state, stalled, CAST(sum(tasks) AS BIGINT) FROM a2a_counts"
            " WHERE namespace = ? GROUP BY agent, state, stalled HAVING sum(tasks) > 0",
            self._namespace,
        )

    def get_heartbeat(self) -> Callable[[], tuple[bool, float | None]]:
        """Return whether the application has a handler, and the time of the last heartbeat."""
        sql = "SELECT has_handler, worker_seen_at FROM a2a_namespaces WHERE namespace = ?"
        rows = self._tx.query(sql, self._namespace)
        return lambda: next(((bool(flag), seen_at) for flag, seen_at in rows()), (False, None))

    def count_undelivered(self) -> Callable[[], BoundedCount]:
        """Count the updates that have not been delivered to the handler."""
        record_subquery = "(SELECT {} FROM a2a_task_records r WHERE r.task = j.task)"
        count_column = record_subquery.format("written - delivered")
        oldest_at_column = record_subquery.format(_FIRST_UNDELIVERED.format("at"))
        pending_rows = self._tx.query(
            f"SELECT {count_column}, {oldest_at_column}"
            " FROM a2a_jobs j WHERE namespace = ? AND queue = ? ORDER BY due_at LIMIT ?",
            *(self._namespace, str(Queue(JobKind.DELIVER)), MAX_COUNTED_ROWS + 1),
        )

        def get_result() -> BoundedCount:
            rows = pending_rows()
            oldest_at = min((created_at for _, created_at in rows if created_at), default=None)
            total = sum(count for count, _ in rows)
            return BoundedCount(total, len(rows) <= MAX_COUNTED_ROWS, oldest_at)

        return get_result

    def count_overdue(self, *, has_handler: bool) -> BoundedCount:
        """Count the jobs that have been due for more than `OVERDUE_THRESHOLD` seconds."""
        cutoff = self._tx.now - OVERDUE_THRESHOLD
        # Stream jobs run only in a background worker, and skipping them loses no data.
        optional_kinds = {JobKind.STREAM} if has_handler else {JobKind.STREAM, JobKind.DELIVER}
        due_times = JobTable(self._tx, self._namespace).get_queue_due_times()()
        queues = [
            queue
            for queue, due_at in due_times.items()
            if due_at < cutoff and queue.kind not in optional_kinds
        ]
        sql = (
            "SELECT count(*) FROM (SELECT 1 FROM a2a_jobs"
            " WHERE namespace = ? AND queue = ? AND due_at < ? ORDER BY due_at LIMIT ?) AS few"
        )
        queries = [
            self._tx.query(sql, self._namespace, str(queue), cutoff, MAX_COUNTED_ROWS + 1)
            for queue in queues[:_MAX_COUNTED_QUEUES]
        ]
        counts = [rows()[0][0] for rows in queries]
        uncounted_queues = len(queues) - len(queries)
        is_exact = not uncounted_queues and max(counts, default=0) <= MAX_COUNTED_ROWS
        oldest_at = min(map(due_times.__getitem__, queues), default=None)
        return BoundedCount(sum(counts) + uncounted_queues, is_exact, oldest_at)

    def list_failing_deliveries(self) -> tuple[BoundedCount, list[Delivery]]:
        """Count the failing or slow deliveries, and list up to `MAX_LISTED_DELIVERIES`."""
        tx, now = self._tx, self._tx.now
        failing_rows = tx.query(
            f"SELECT task FROM {_FAILING_RECORDS}", self._namespace, MAX_COUNTED_ROWS + 1
        )
        slow_rows = tx.query(
            "SELECT task FROM a2a_jobs WHERE namespace = ? AND queue = ?"
            f" AND {SLOW_OR_RECLAIMED_JOB}"
            " AND (attempts > 1 OR (started_at < ? AND due_at > ?)) ORDER BY started_at LIMIT ?",
            *(self._namespace, str(Queue(JobKind.DELIVER))),
            *(now - SLOW_HANDLER_THRESHOLD, now, MAX_COUNTED_ROWS + 1),
        )
        task_keys = list(dict.fromkeys(task_key for (task_key,) in slow_rows() + failing_rows()))
        queries = [self.get_delivery(task_key) for task_key in task_keys[:MAX_LISTED_DELIVERIES]]
        deliveries = [delivery for get_result in queries if (delivery := get_result())]
        oldest_at = min((delivery.oldest_at for delivery in deliveries), default=None)
        is_exact = len(task_keys) <= MAX_COUNTED_ROWS
        return BoundedCount(len(task_keys), is_exact, oldest_at), deliveries

    def get_delivery(self, task_key: int) -> Callable[[], Delivery | None]:
        """Return the delivery state of a task, or None if all its updates are delivered."""
        columns = ", ".join(map(_FIRST_UNDELIVERED.format, ("id", "at")))
        rows = self._tx.query(
            f"SELECT record, {columns} FROM a2a_task_records r WHERE task = ?", task_key
        )
        jobs = JobTable(self._tx, self._namespace).list_task_jobs(task_key)

        def get_result() -> Delivery | None:
            for record, update_id, oldest_at in rows():
                if update_id:
                    job = jobs().get(JobKind.DELIVER)
                    return Delivery(decode_record(record), job, update_id, oldest_at)
            return None

        return get_result
