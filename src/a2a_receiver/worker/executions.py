"""The job executions of this process, and the leases that exclude other processes.

A lease is renewed during its execution. If the process dies, the lease expires and another process
claims the job.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial

from ..errors import StoreError
from ..log import RateLimitedLog, logger
from ..runtime.base import AnyCoroutine, Runtime
from ..store.jobs import Lease, Queue
from ..store.retry_queue import Write
from ..store.store import Store
from ..store.unit_of_work import LeaseLostError, TaskDeletedError
from ..task.schedule import JobKind
from .job import JobExecution

_ERROR_RETRY_DELAY = 5
_THREAD_RETRY_DELAY = 1

_current_execution: ContextVar[JobExecution | None] = ContextVar(
    "a2a_receiver_running", default=None
)


def is_in_job() -> bool:
    return _current_execution.get() is not None


class ExecutionRegistry:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        lease_duration: float,
        log: RateLimitedLog,
        on_capacity_released: Callable[[Queue], None],
    ) -> None:
        self.lease_duration = lease_duration
        self.running_counts: dict[Queue | JobKind, int] = {}
        """The number of running jobs per queue and per job kind. Zero counts are omitted."""
        self._runtime = runtime
        self._store = store
        self._log = log
        self._on_capacity_released = on_capacity_released
        self._lock = threading.Lock()
        self._executions: set[JobExecution] = set()
        self._executions_by_job: dict[tuple[int, JobKind], JobExecution] = {}
        self._renewed_at = -math.inf

    def list_other_executions(self) -> list[JobExecution]:
        """Return all executions except the one in which this call runs."""
        with self._lock:
            return list(self._executions - {_current_execution.get()})

    def add_execution(self, execution: JobExecution) -> JobExecution:
        """Count `execution` as running, before it is started, and return it."""
        with self._lock:
            self._executions.add(execution)
            for queue_or_kind in (execution.queue, execution.queue.kind) if execution.queue else ():
                self.running_counts[queue_or_kind] = self.running_counts.get(queue_or_kind, 0) + 1
        return execution

    async def start_execution(
        self,
        execution: JobExecution,
        coroutine_function: Callable[[], AnyCoroutine[None]],
        context: Context | None = None,
    ) -> bool:
        """Spawn `coroutine_function`, or run it inline if the runtime is not concurrent.

        Return False if no thread could be started.
        """
        if not self._runtime.is_concurrent:
            await self.run_inline(execution, coroutine_function)
            return True
        try:
            execution.handle = self._runtime.spawn(
                self._run_execution(execution, coroutine_function), context
            )
        except RuntimeError as error:
            message = f"a background job could not start a thread and is delayed: {error}"
            self._log.warn("thread", message, fields=execution.log_fields)
            return False
        execution.handle.done_event.add_callback(partial(self._remove_execution, execution))
        return True

    async def run_inline(
        self, execution: JobExecution, coroutine_function: Callable[[], AnyCoroutine[None]]
    ) -> None:
        try:
            await self._run_execution(execution, coroutine_function)
        finally:
            self._remove_execution(execution)

    async def requeue_job(self, execution: JobExecution) -> None:
        """Release the lease of an `execution` that could not start, so that it is retried."""
        try:
            await self._release_lease(execution, _THREAD_RETRY_DELAY)
        finally:
            self._remove_execution(execution)

    def set_lease(self, execution: JobExecution, lease: Lease) -> None:
        execution.lease, execution.leased_at = lease, self._store.now()
        with self._lock:
            self._executions_by_job[lease.task_key, lease.kind] = execution
        execution.done_event.add_callback(partial(self._remove_job_entry, execution, lease))

    def on_job_deleted(self, task_key: int, kind: JobKind, deleted_at: float) -> None:
        """Stop the execution of a deleted job, unless it was leased after `deleted_at`."""
        execution = self._executions_by_job.get((task_key, kind))
        if execution and execution.leased_at <= deleted_at:
            execution.lease = None
            execution.stop_event.set()

    async def renew_leases(self) -> None:
        """Renew all leases in one statement, if due. Stop the executions that lost theirs."""
        # Leases expire on the store's clock. The monotonic clock stops during system suspend.
        store_time = self._store.now()
        if abs(store_time - self._renewed_at) < self.lease_duration / 4:
            return
        with self._lock:
            executions = list(self._executions)
        executions_by_lease = {
            execution.lease: execution for execution in executions if execution.lease
        }
        if executions_by_lease:
            renewed_leases = await self._store.jobs.renew_leases(
                executions_by_lease, self.lease_duration
            )
            for lease in executions_by_lease.keys() - renewed_leases:
                executions_by_lease[lease].stop_event.set()
        self._renewed_at, now = store_time, self._runtime.monotonic()
        for execution in executions:
            if now >= execution.warn_at and execution.queue:
                elapsed_seconds = now - execution.started_at
                execution.warn_at = now + elapsed_seconds
                logger.warning(
                    "the %s job of task %r has been running for %.0f s",
                    *(execution.queue.kind, execution.log_fields["task_id"], elapsed_seconds),
                    extra=execution.log_fields | {"reason": "slow"},
                )

    async def release_suspended_executions(self) -> None:
        """Cancel the executions whose event loop has stopped, so another loop can claim them."""
        for execution in self.list_other_executions():
            if execution.handle and execution.handle.is_suspended():
                execution.handle.cancel()
                self._remove_execution(execution)
                await self._release_lease(execution, 0)

    async def interrupt_executions(self, executions: list[JobExecution], timeout: float) -> None:
        """Cancel `executions`, and release the leases of those that end within `timeout`."""
        for execution in executions:
            execution.stop_event.set()
            if execution.handle:
                execution.handle.cancel()
        await self._runtime.wait_for_all(
            [execution.done_event for execution in executions], timeout
        )
        for execution in executions:
            if execution.done_event.is_set:
                # If it was cancelled before it started, it still holds its lease.
                await self._release_lease(execution, 0)
            else:
                message = "a job is still running after cancellation; its lease will expire"
                logger.warning(message, extra=execution.log_fields | {"reason": "still_running"})

    async def _run_execution(
        self, execution: JobExecution, coroutine_function: Callable[[], AnyCoroutine[None]]
    ) -> None:
        context_token, retry_delay = _current_execution.set(execution), 0
        try:
            await coroutine_function()
        except TaskDeletedError, LeaseLostError:
            pass
        except StoreError as error:
            retry_delay = _ERROR_RETRY_DELAY
            message = f"a background job is delayed by a store error: {error}"
            self._log.warn("store", message, fields=execution.log_fields)
        except Exception:
            retry_delay = _ERROR_RETRY_DELAY
            self._log.warn(
                "fault", "a background job failed", exc_info=True, fields=execution.log_fields
            )
        finally:
            _current_execution.reset(context_token)
            await self._release_lease(execution, retry_delay)

    async def _release_lease(self, execution: JobExecution, retry_delay: float) -> None:
        lease, execution.lease = execution.lease, None
        if lease:
            with suppress(TaskDeletedError, LeaseLostError, StoreError):
                await self._store.retry_queue.write_or_enqueue(
                    self._build_release_write(lease, retry_delay)
                )

    def _build_release_write(self, lease: Lease, retry_delay: float) -> Write[object]:
        return partial(
            self._store.mutate_task, lease, lambda change: None, release_delay=retry_delay
        )

    def _remove_job_entry(self, execution: JobExecution, lease: Lease) -> None:
        with self._lock:
            if self._executions_by_job.get((lease.task_key, lease.kind)) is execution:
                del self._executions_by_job[lease.task_key, lease.kind]

    def _remove_execution(self, execution: JobExecution) -> None:
        with self._lock:
            if execution not in self._executions:
                return
            self._executions.remove(execution)
            for queue_or_kind in (execution.queue, execution.queue.kind) if execution.queue else ():
                self.running_counts[queue_or_kind] -= 1
                if not self.running_counts[queue_or_kind]:
                    del self.running_counts[queue_or_kind]
        execution.done_event.set()
        if execution.queue:
            self._on_capacity_released(execution.queue)
