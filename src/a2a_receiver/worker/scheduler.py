"""Claiming and starting due jobs within concurrency and rate limits, and the state of a tick."""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from cachetools import LRUCache

from .. import telemetry
from ..runtime.base import OneShotEvent, Runtime
from ..runtime.primitives import TokenBucket
from ..store.jobs import Claim, Queue
from ..store.store import Store
from ..task.schedule import JobKind, get_due_times
from .executions import ExecutionRegistry
from .job import Job, JobExecution, JobType


class Scheduler:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        executions: ExecutionRegistry,
        job_types: Mapping[JobKind, JobType],
    ) -> None:
        """`job_types` contains the job kinds that this process runs, highest priority first."""
        self.job_types = job_types
        self.executions = executions
        self._runtime = runtime
        self._store = store
        self._lock = threading.Lock()
        self._token_buckets = LRUCache[Queue, TokenBucket](4096)

    def get_priority(self, queue: Queue) -> int:
        return list(self.job_types).index(queue.kind)

    def get_free_capacity(self, queue: Queue) -> int:
        """Return the number of additional jobs of `queue` that may run now."""
        if not self._runtime.is_concurrent:
            return 1
        job_type, running_counts = self.job_types[queue.kind], self.executions.running_counts
        return min(
            job_type.max_per_queue - running_counts.get(queue, 0),
            job_type.max_per_process - running_counts.get(queue.kind, 0),
        )

    def get_rate_delay(self, queue: Queue) -> float:
        """Return the seconds until the rate limit of `queue` allows claiming a batch of jobs."""
        token_bucket = self._get_token_bucket(queue)
        return token_bucket.get_delay(4, self._runtime.monotonic()) if token_bucket else 0

    async def start_due_jobs(
        self,
        queue: Queue,
        due_by: float = math.inf,
        deadline: float = math.inf,
        *,
        may_run_inline: bool = False,
    ) -> tuple[list[JobExecution], float | None]:
        """Start the jobs of `queue` that are due by `due_by`, up to its free capacity.

        Return their executions and the next due time of `queue`. If no thread can be started for a
        job, run it inline if `may_run_inline` is true, and requeue it otherwise.
        """
        # Otherwise a process that was suspended could claim a job that it is still running.
        await self.executions.renew_leases()
        claims, next_due_at = await self._claim_jobs(queue, due_by)
        executions = [
            await self._start_job(queue, claim, deadline, may_run_inline) for claim in claims
        ]
        return executions, next_due_at

    async def _start_job(
        self, queue: Queue, claim: Claim, deadline: float, may_run_inline: bool
    ) -> JobExecution:
        """Start the job of `claim`, and return its execution."""
        execution = self._add_execution(queue)
        lease, row, attempt_count, updates = claim
        execution.log_fields = {"task_id": row.record.id, "agent": row.record.agent}
        self.executions.set_lease(execution, lease)
        remaining_seconds = max(0.001, deadline - execution.started_at)
        job = Job(row, attempt_count, updates, remaining_seconds, lease, execution, self._store)
        run_job = partial(self._run_if_due, lease.kind, job)
        if not await self.executions.start_execution(execution, run_job):
            if may_run_inline:
                await self.executions.run_inline(execution, run_job)
            else:
                await self.executions.requeue_job(execution)
        return execution

    async def _claim_jobs(self, queue: Queue, due_by: float) -> tuple[list[Claim], float | None]:
        limit, token_bucket = self.get_free_capacity(queue), self._get_token_bucket(queue)
        if token_bucket:
            limit = min(limit, token_bucket.count_tokens(self._runtime.monotonic()))
        lease_token, lease_duration = os.urandom(8).hex(), self.executions.lease_duration
        claims, next_due_at = await self._store.jobs.claim_jobs(
            queue, due_by, max(0, limit), lease_token, lease_duration
        )
        if token_bucket:
            token_bucket.consume_tokens(len(claims))
        return claims, next_due_at

    def _add_execution(self, queue: Queue) -> JobExecution:
        job_type, now = self.job_types[queue.kind], self._runtime.monotonic()
        execution = JobExecution(
            now, job_type.finishes_on_close, queue=queue, warn_at=now + job_type.slow_threshold
        )
        return self.executions.add_execution(execution)

    async def _run_if_due(self, kind: JobKind, job: Job) -> None:
        # A job can be claimed before it is due. Releasing its lease then reschedules it.
        if get_due_times(job.row.record).get(kind, math.inf) <= self._store.now():
            with telemetry.resume_trace(job.row.record):
                await self.job_types[kind].run(job)

    def _get_token_bucket(self, queue: Queue) -> TokenBucket | None:
        if (rate := self.job_types[queue.kind].rate) is None:
            return None
        with self._lock:
            if queue not in self._token_buckets:
                self._token_buckets[queue] = TokenBucket(rate, max(1, rate))
            return self._token_buckets[queue]


class Tick:
    def __init__(self, runtime: Runtime, scheduler: Scheduler, budget: float | None) -> None:
        self.pending_executions: list[JobExecution] = []
        """The executions that this tick must wait for before it checks for follow-up jobs."""
        self.due_times: dict[Queue, float] = {}
        """The next due time of each queue, from the last scan and this tick's later claims."""
        self._runtime = runtime
        self._scheduler = scheduler
        self._deadline = runtime.monotonic() + (math.inf if budget is None else budget)
        self._started_at = math.inf
        self._seconds_by_agent = defaultdict[str, float](float)

    def list_ready_queues(self, now: float) -> list[Queue]:
        """Return the queues with due jobs and free capacity, the slowest agent's last."""
        self._started_at = min(self._started_at, now)
        if self._get_remaining_seconds() <= 0:
            return []
        scheduler, due_times = self._scheduler, self.due_times
        ready_queues = [
            queue
            for queue, due_at in due_times.items()
            if due_at <= now
            and due_at <= self._get_due_time_cutoff(queue)
            and scheduler.get_free_capacity(queue) > 0
        ]
        if len(ready_queues) > 1:
            ready_queues.sort(
                key=lambda queue: (
                    self._seconds_by_agent[queue.agent],
                    scheduler.get_priority(queue),
                    due_times[queue],
                )
            )
        return ready_queues

    async def start_next_jobs(self, ready_queues: list[Queue]) -> bool:
        """Start jobs from the first of `ready_queues` that has any. Return True if any started."""
        for queue in ready_queues:
            # Shielded, so that a cancelled tick still records every job that it claimed.
            if not self._scheduler.get_rate_delay(queue) and await self._runtime.shield(
                self._start_queue_jobs(queue)
            ):
                return True
        return False

    async def wait_for_progress(self, ready_queues: list[Queue], timeout: float) -> bool:
        """Wait up to `timeout` seconds for an execution to end or a rate limit to allow a job.

        Return False if there is nothing to wait for within the tick budget.
        """
        delay = min(
            filter(None, map(self._scheduler.get_rate_delay, ready_queues)), default=math.inf
        )
        if not self.pending_executions and delay >= self._get_remaining_seconds():
            return False
        any_done_event = OneShotEvent.create_any(
            execution.done_event for execution in self.pending_executions
        )
        await self._runtime.wait(any_done_event, min(timeout, delay))
        self.pending_executions = [
            execution for execution in self.pending_executions if not execution.done_event.is_set
        ]
        return True

    async def _start_queue_jobs(self, queue: Queue) -> bool:
        started_at = self._runtime.monotonic()
        started_executions, next_due_at = await self._scheduler.start_due_jobs(
            queue, self._get_due_time_cutoff(queue), self._deadline
        )
        if next_due_at is None:
            del self.due_times[queue]
        else:
            self.due_times[queue] = next_due_at
        self._seconds_by_agent[queue.agent] += self._runtime.monotonic() - started_at
        if not self._scheduler.job_types[queue.kind].is_long_running:
            self.pending_executions += [
                execution
                for execution in started_executions
                if not (execution.done_event.is_set and execution.has_finished)
            ]
        return bool(started_executions)

    def _get_due_time_cutoff(self, queue: Queue) -> float:
        """Return the latest due time of the jobs that this tick runs from `queue`.

        Agent requests that become due during the tick are excluded. Otherwise a slow agent would
        prevent the tick from ending.
        """
        return self._started_at if queue.agent else math.inf

    def _get_remaining_seconds(self) -> float:
        return self._deadline - self._runtime.monotonic()
