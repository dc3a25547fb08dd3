"""The worker, which runs jobs continuously in the background or during a `tick`."""

import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from functools import partial

from .. import telemetry
from ..errors import StoreError
from ..log import RateLimitedLog
from ..runtime.base import AnyCoroutine, CoroutineHandle, OneShotEvent, Runtime
from ..store.jobs import Queue
from ..store.store import Store
from ..store.unit_of_work import CommitResult
from ..task.schedule import JobKind
from .executions import ExecutionRegistry, is_in_job
from .job import JobExecution, JobType
from .scheduler import Scheduler, Tick

_HEARTBEAT_INTERVAL = 15
"""Seconds between the heartbeats that a worker records in the store."""
_SHUTDOWN_GRACE_PERIOD = 3
"""Seconds that an interrupted execution has to record its outcome."""


class Worker:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        job_types: Mapping[JobKind, JobType],
        lease_duration: float,
        log: RateLimitedLog,
    ) -> None:
        """`job_types` contains the job kinds that this process runs, highest priority first."""
        self.executions = ExecutionRegistry(
            runtime, store, lease_duration, log, on_capacity_released=self._on_capacity_released
        )
        self._scheduler = Scheduler(runtime, store, self.executions, job_types)
        self._runtime = runtime
        self._store = store
        self._log = log
        self._scan_interval = min(runtime.scan_interval, lease_duration / 4)
        self._lock = threading.Lock()
        self._upcoming_due_times: dict[Queue, float] = {}
        """The due times of the queues that are due before the next scan."""
        self._schedule_version = 0
        """Incremented by each commit of this process that may change the due time of a queue."""
        self._wakeup_event = OneShotEvent()
        self._background_handle: CoroutineHandle | None = None
        self.is_stopping = False
        self._next_heartbeat_at = -math.inf
        store.add_commit_listener(self._on_commit)

    @property
    def is_running(self) -> bool:
        """Whether the background loop is active. False once its event loop has stopped."""
        return self._background_handle is not None and self._background_handle.is_active

    @property
    def has_background_execution(self) -> bool:
        """Whether an execution started by a call continues after that call returns.

        The test harness runs no background loop, and renews leases itself.
        """
        return self.is_running or self._runtime.is_simulated

    def start(self) -> None:
        """Start the background loop, unless it is running or the worker is stopping."""
        if not self.is_running:
            # If no thread can be started, the next call retries.
            with self._lock, suppress(RuntimeError):
                if not (self.is_running or self.is_stopping):
                    if self._background_handle:
                        self._background_handle.cancel()  # In case its event loop resumes.
                    self._background_handle = self._runtime.spawn(self._run_background_loop())

    async def open(self) -> None:
        """Access the store, so that a store error is raised now and not at the first push."""
        if JobKind.DELIVER in self._scheduler.job_types:
            await self._record_heartbeat(is_working=False)
        else:
            await self._store.jobs.get_queue_due_times()

    async def start_caller_job(
        self,
        coroutine_function: Callable[[JobExecution], AnyCoroutine[None]],
        on_done: Callable[[], None],
    ) -> None:
        """Run `coroutine_function` as a job that acquires its own lease and calls `set_lease`.

        The job inherits the caller's context variables, and continues if the caller stops waiting.
        `on_done` is called when it ends, whatever the outcome.
        """
        execution = JobExecution(
            self._runtime.monotonic(), finishes_on_close=True, is_nested_in_job=is_in_job()
        )
        self.executions.add_execution(execution).done_event.add_callback(on_done)
        if not await self.executions.start_execution(
            execution, partial(coroutine_function, execution), copy_context()
        ):
            await self.executions.run_inline(execution, partial(coroutine_function, execution))

    async def tick(self, budget: float | None) -> float | None:
        """Run the due jobs, and return the seconds until the next is due, or None if none is."""
        tick, clock = Tick(self._runtime, self._scheduler, budget), self._runtime.monotonic
        next_scan_at, schedule_version = -math.inf, self._schedule_version
        try:
            while True:
                # A claim returns its queue's next due time, so consecutive claims need one scan.
                if schedule_version != self._schedule_version or clock() >= next_scan_at:
                    next_scan_at = clock() + self._scan_interval
                    schedule_version = self._schedule_version
                    tick.due_times = await self._scan_queues()
                now = self._store.now()
                ready_queues = [] if self.is_stopping else tick.list_ready_queues(now)
                if ready_queues and await tick.start_next_jobs(ready_queues):
                    continue
                if not (
                    (ready_queues or tick.pending_executions)
                    and await tick.wait_for_progress(ready_queues, self._scan_interval)
                ):
                    return self._get_next_tick_delay(tick.due_times, now)
                next_scan_at = -math.inf
        except BaseException:
            await self.executions.interrupt_executions(
                tick.pending_executions, _SHUTDOWN_GRACE_PERIOD
            )
            raise

    async def stop(self, timeout: float) -> None:
        """Wait `timeout` seconds for handlers and sends, cancel the rest, and release leases."""
        with self._lock:
            self.is_stopping = True
        self._wakeup_event.set()
        try:
            loop_done_events = (
                [self._background_handle.done_event]
                if self._background_handle and self.is_running
                else []
            )
            await self.executions.release_suspended_executions()
            await self._runtime.wait_for_all(loop_done_events, _SHUTDOWN_GRACE_PERIOD)
            await self._drain_executions(timeout)
        finally:
            await self._abort_executions()

    def count_backlog(self) -> tuple[str, dict[str, int]]:
        """Return the namespace and the number of waiting jobs per job kind. This blocks."""
        return self._store.jobs.count_backlog(() if self.is_stopping else self._scheduler.job_types)

    async def _run_background_loop(self) -> None:
        runtime, next_scan_at = self._runtime, -math.inf
        while True:
            wakeup_event = self._wakeup_event = OneShotEvent()
            if self.is_stopping:
                return
            try:
                if runtime.monotonic() >= next_scan_at:
                    next_scan_at = runtime.monotonic() + self._scan_interval
                    self._upcoming_due_times = {}
                    for queue, due_at in (await self._scan_queues()).items():
                        self._record_due_time(queue, due_at)
                delay = await self._start_due_jobs()
            except StoreError as error:
                self._log.warn("store", f"background jobs are delayed by a store error: {error}")
                wakeup_event, delay = OneShotEvent(), math.inf
            except Exception:
                self._log.warn(
                    "fault", "the background worker failed to schedule jobs", exc_info=True
                )
                wakeup_event, delay = OneShotEvent(), math.inf
            await runtime.wait(wakeup_event, min(delay, next_scan_at - runtime.monotonic()))

    async def _start_due_jobs(self) -> float:
        """Start the jobs of each due queue. Return the seconds until a queue is next due."""
        scheduler, delay = self._scheduler, math.inf
        for queue in sorted(self._upcoming_due_times.copy(), key=scheduler.get_priority):
            if self.is_stopping or scheduler.get_free_capacity(queue) <= 0:
                continue  # `_wakeup_event` is set when one of its jobs ends.
            if self._get_queue_delay(queue) <= 0:
                self._upcoming_due_times.pop(queue)
                _, next_due_at = await scheduler.start_due_jobs(queue)
                self._record_due_time(queue, next_due_at)
            # A minimum delay avoids a busy loop while another process has the due job locked.
            delay = min(delay, max(0.001, self._get_queue_delay(queue)))
        return delay

    def _get_queue_delay(self, queue: Queue) -> float:
        due_delay = self._upcoming_due_times.get(queue, math.inf) - self._store.now()
        return max(due_delay, self._scheduler.get_rate_delay(queue))

    def _record_due_time(self, queue: Queue, due_at: float | None) -> bool:
        """Record `due_at` if it is within one scan interval and earlier than the recorded time.

        Return True if it was recorded.
        """
        if due_at is None or due_at > self._store.now() + self._scan_interval:
            return False
        with self._lock:
            is_earlier = due_at < self._upcoming_due_times.get(queue, math.inf)
            if is_earlier:
                self._upcoming_due_times[queue] = due_at
        return is_earlier

    def _on_commit(self, commit: CommitResult) -> None:
        if commit.jobs.scheduled or commit.jobs.deleted or commit.is_deleted:
            self._schedule_version += 1
        for kind in commit.jobs.deleted:
            self.executions.on_job_deleted(commit.task_key, kind, commit.committed_at)
        for queue, due_at in commit.jobs.scheduled.items():
            if (
                self._background_handle
                and queue.kind in self._scheduler.job_types
                and self._record_due_time(queue, due_at)
            ):
                self._wakeup_event.set()

    def _on_capacity_released(self, queue: Queue) -> None:
        if self._upcoming_due_times:
            self._wakeup_event.set()

    async def _scan_queues(self) -> dict[Queue, float]:
        """Run periodic maintenance, and return the due time of each queue of this worker."""
        await self.executions.release_suspended_executions()
        await self.executions.renew_leases()
        await self._store.retry_queue.flush_writes()
        telemetry.observe_backlog(self)
        if self._runtime.monotonic() >= self._next_heartbeat_at:
            self._store.expire_cached_content()
            await self._record_heartbeat(is_working=True)
            self._next_heartbeat_at = self._runtime.monotonic() + _HEARTBEAT_INTERVAL
        due_times = await self._store.jobs.get_queue_due_times()
        return {
            queue: due_at
            for queue, due_at in due_times.items()
            if queue.kind in self._scheduler.job_types
        }

    async def _record_heartbeat(self, *, is_working: bool) -> None:
        has_handler = JobKind.DELIVER in self._scheduler.job_types
        await self._store.jobs.record_heartbeat(has_handler=has_handler, is_working=is_working)

    def _get_next_tick_delay(self, due_times: dict[Queue, float], now: float) -> float | None:
        if self.is_stopping:
            return None  # A stopping worker starts no jobs, even if some are due.
        scheduler, running_counts = self._scheduler, self.executions.running_counts
        delays = [
            max(0, due_at - now, scheduler.get_rate_delay(queue))
            for queue, due_at in due_times.items()
            if scheduler.get_free_capacity(queue) > 0
        ]
        if running_counts and any(
            kind in running_counts
            for kind, job_type in scheduler.job_types.items()
            if job_type.is_long_running
        ):
            # The next tick must renew the leases of the long-running jobs.
            delays.append(self.executions.lease_duration / 4)
        return min(delays, default=None)

    async def _drain_executions(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for handlers and sends.

        During the first fifth of `timeout`, also start the deliveries that were already due: a
        script that closes immediately after `wait` returns expects its handler to be called.
        """
        clock, due_by = self._runtime.monotonic, self._store.now()
        deadline, start_deadline = clock() + timeout, clock() + timeout / 5
        job_types = self._scheduler.job_types if self._background_handle else {}
        queues = [Queue(kind) for kind, job_type in job_types.items() if job_type.finishes_on_close]
        while (remaining_seconds := deadline - clock()) > 0:
            executions = [
                execution
                for execution in self.executions.list_other_executions()
                if execution.finishes_on_close
            ]
            with suppress(StoreError):
                await self.executions.renew_leases()
                for queue in queues if clock() < start_deadline else ():
                    started_executions, _ = await self._scheduler.start_due_jobs(
                        queue, due_by, may_run_inline=True
                    )
                    executions += started_executions
            if not executions:
                return
            any_done_event = OneShotEvent.create_any(
                execution.done_event for execution in executions
            )
            await self._runtime.wait(
                any_done_event, min(remaining_seconds, self.executions.lease_duration / 4)
            )

    async def _abort_executions(self) -> None:
        runtime, registry = self._runtime, self.executions
        for execution in registry.list_other_executions():
            execution.stop_event.set()
        runtime.abort_event.set()
        send_done_events = [
            execution.done_event
            for execution in registry.list_other_executions()
            if execution.queue is None
        ]
        await runtime.wait_for_all(send_done_events, _SHUTDOWN_GRACE_PERIOD)
        await registry.interrupt_executions(
            registry.list_other_executions(), _SHUTDOWN_GRACE_PERIOD
        )
        await self._store.retry_queue.flush_writes()
