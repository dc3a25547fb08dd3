"""The transactions of a worker: claiming jobs, renewing leases and recording its heartbeat."""

from collections.abc import Callable, Collection

from ..task.schedule import JobKind
from .database import Mode
from .executor import TransactionExecutor
from .jobs import Claim, Lease, Queue
from .unit_of_work import Tables


class JobStore:
    """The jobs of one namespace."""

    def __init__(self, transactions: TransactionExecutor) -> None:
        self._transactions = transactions

    async def get_queue_due_times(self) -> dict[Queue, float]:
        """Return the time at which the first job of each queue is due."""
        return await self._transactions.run_batch(lambda tables: tables.jobs.get_queue_due_times())

    async def claim_jobs(
        self, queue: Queue, due_by: float, limit: int, token: str, lease_duration: float
    ) -> tuple[list[Claim], float | None]:
        """Lease up to `limit` jobs. Return them, and the time at which the next job is due."""

        def claim_due_jobs(tables: Tables) -> Callable[[], tuple[list[Claim], float | None]]:
            get_claims = tables.jobs.claim_jobs(queue, due_by, limit, token, lease_duration)
            get_next_due_time = tables.jobs.get_next_due_time(queue, token)
            return lambda: (get_claims(), get_next_due_time())

        return await self._transactions.run_batch(claim_due_jobs, Mode.WRITE)

    async def renew_leases(self, leases: Collection[Lease], lease_duration: float) -> set[Lease]:
        """Extend `leases`, and return those that are still held."""
        return await self._transactions.run_batch(
            lambda tables: tables.jobs.renew_leases(leases, lease_duration), Mode.WRITE
        )

    async def record_heartbeat(self, *, has_handler: bool, is_working: bool) -> None:
        await self._transactions.run(
            lambda tables: tables.jobs.record_heartbeat(
                has_handler=has_handler, is_working=is_working
            ),
            Mode.WRITE,
        )

    async def has_handler(self) -> bool:
        """Return True if any process has used the namespace with an `on_update` handler."""
        return await self._transactions.run(lambda tables: tables.jobs.has_handler())

    def count_backlog(self, kinds: Collection[JobKind]) -> tuple[str, dict[str, int]]:
        """Return the namespace, and the number of due jobs of each of `kinds`. This blocks."""
        transactions = self._transactions
        if not kinds:
            return transactions.namespace, {}
        counts = transactions.read_blocking(lambda tables: tables.jobs.count_backlog(kinds))
        return transactions.namespace, counts
