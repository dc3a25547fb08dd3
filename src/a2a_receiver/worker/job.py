"""Job types and job state. A job is one operation on one task, run under a lease."""

import math
from collections.abc import Callable
from functools import partial

from msgspec import Struct, field

from ..runtime.base import AnyCoroutine, CoroutineHandle, OneShotEvent
from ..store.database import Mode
from ..store.jobs import Lease, Queue
from ..store.store import Mutation, Store
from ..store.tasks import TaskRow, UpdateRow
from ..task.values import Task


class JobType(Struct, frozen=True):
    """The function and the scheduling limits of one job kind."""

    run: Callable[[Job], AnyCoroutine[None]]
    max_per_queue: int
    """The maximum number of concurrent executions for one agent."""
    max_per_process: int
    """The maximum number of concurrent executions in the process."""
    rate: float | None = None
    """The maximum number of executions started per second for one agent."""
    is_long_running: bool = False
    """Whether the job runs until its task ends, so that a tick must not wait for it."""
    finishes_on_close: bool = False
    slow_threshold: float = math.inf
    """Seconds after which a warning is logged if the job is still running."""


class JobExecution(Struct, eq=False):
    """One run of a coroutine whose lease the worker renews."""

    started_at: float
    finishes_on_close: bool
    lease: Lease | None = None
    """None before the lease is acquired, and after it is released or lost."""
    leased_at: float = 0
    """When the lease was acquired, on the store's clock."""
    queue: Queue | None = None
    """None if the execution was started by `Worker.start_caller_job`."""
    is_nested_in_job: bool = False
    """Whether it was started from within another job, such as a handler that calls `reply`."""
    stop_event: OneShotEvent = field(default_factory=OneShotEvent)
    """Set when the job is deleted, its lease is lost, or the worker is stopping."""
    done_event: OneShotEvent = field(default_factory=OneShotEvent)
    has_finished: bool = False
    """Whether `Job.finish` committed, so the lease was valid and the store was available."""
    handle: CoroutineHandle | None = None
    warn_at: float = math.inf
    log_fields: dict[str, str] = field(default_factory=dict)
    """Fields for log records."""


class Job(Struct, frozen=True):
    """The argument of `JobType.run`."""

    row: TaskRow
    """The task row at the time of the claim."""
    attempt_count: int
    """The number of claims since the last release. Over 1 if a worker died during this job."""
    updates: list[UpdateRow]
    """For a delivery, the rows of the next undelivered updates."""
    remaining_seconds: float
    """Seconds remaining of the tick `budget` when the job started. Infinite in the background."""
    _lease: Lease
    _execution: JobExecution
    _store: Store

    @property
    def task(self) -> Task:
        """The task in `row`, as `auth_for` receives it."""
        return self._store.build_lazy_task(self.row)

    @property
    def stop_event(self) -> OneShotEvent:
        """Set when the job is deleted, its lease is lost, or the worker is stopping."""
        return self._execution.stop_event

    async def commit[T](self, mutation: Mutation[T], mode: Mode = Mode.WRITE) -> T:
        """Apply `mutation`, keep the lease, and return the result of `mutation`.

        Raise `LeaseLostError` or `TaskDeletedError` if the lease or the task no longer exists.
        """
        result = await self._store.mutate_task(self._lease, mutation, mode)
        return result.value

    async def finish[T](self, mutation: Mutation[T]) -> T:
        """Apply `mutation` and release the lease in one transaction. Otherwise like `commit`."""
        self._execution.lease = None
        write = partial(self._store.mutate_task, self._lease, mutation, release_delay=0)
        result = await self._store.retry_queue.write_or_enqueue(write)
        self._execution.has_finished = True
        return result.value
