"""Task cancellation: an immediate `CancelTask` request, retried by a job after an outage."""

from functools import partial

from .. import telemetry
from ..context import ReceiverContext
from ..errors import (
    METHOD_NOT_FOUND,
    NOT_CANCELABLE,
    TASK_NOT_FOUND,
    UNSUPPORTED_OPERATION,
    AgentError,
)
from ..poll.poller import try_refresh_task
from ..store.database import Mode
from ..task.change import Change
from ..task.events import ReceivedEvent, apply_event
from ..task.record import Cancel, TaskRecord
from ..task.schedule import compute_backoff
from ..task.values import Source, Task
from ..wire.models import TaskSnapshot
from ..worker.job import Job
from .mutations import enforce_deadline, get_dispatch_timeout, request_cancel, withdraw_cancel
from .start import cancel_pending_send


async def cancel_task(context: ReceiverContext, task_id: str) -> Task:
    store = context.store
    await cancel_pending_send(context, task_id)
    stored = await store.load_task(task_id)
    telemetry.set_current_task(stored.record)
    if stored.record.machine.terminal:
        return stored.task
    # Commit the cancel request first, so that the worker sends it if this call is interrupted.
    job_delay = (
        get_dispatch_timeout(context.settings.request_timeout) if stored.record.remote_id else 0
    )
    await store.mutate_task(stored.ref, partial(request_cancel, delay=job_delay), Mode.DURABLE)
    if stored.record.remote_id is None:
        return (await store.load_task(stored.ref)).task

    base_revision = stored.record.machine.revision
    try:
        snapshot = await _send_cancel_request(context, stored.task, stored.record)
    except AgentError as error:
        record_failure = _record_cancel_failure if error.is_outage else _record_cancel_rejection
        await store.mutate_task(stored.ref, partial(record_failure, error=error))
        stored = await store.load_task(stored.ref)
        if error.code == NOT_CANCELABLE:  # Usually the task has just become terminal.
            stored = await try_refresh_task(context, stored)
        if error.is_outage or stored.task.finished:
            return stored.task
        raise
    response_mutation = partial(
        _apply_cancel_response, snapshot=snapshot, base_revision=base_revision
    )
    _, commit = await store.mutate_task(stored.ref, response_mutation, returns_row=True)
    return (await store.load_task(commit.row)).task


async def run_cancel_job(context: ReceiverContext, job: Job) -> None:
    """Send `CancelTask` for a task that has an expired deadline or a pending cancel request."""
    record = job.row.record
    if record.cancel is None or record.remote_id is None:
        await job.commit(enforce_deadline)
        if record.remote_id is None:
            return
    try:
        snapshot = await _send_cancel_request(context, job.task, record, job.remaining_seconds)
    except AgentError as error:
        await job.finish(partial(_record_cancel_failure, error=error))
    else:
        await job.finish(
            partial(
                _apply_cancel_response, snapshot=snapshot, base_revision=record.machine.revision
            )
        )


async def _send_cancel_request(
    context: ReceiverContext, task: Task, record: TaskRecord, timeout: float | None = None
) -> TaskSnapshot:
    assert task.remote_id is not None
    client = await context.agents.create_client(task, record, timeout)
    return await client.cancel_task(task.remote_id)


_NON_RETRYABLE_CODES = (NOT_CANCELABLE, TASK_NOT_FOUND, UNSUPPORTED_OPERATION, METHOD_NOT_FOUND)


def _apply_cancel_response(change: Change, snapshot: TaskSnapshot, base_revision: int) -> None:
    change.record.cancel = None
    change.record.has_response = True
    if snapshot.id == change.record.remote_id:
        apply_event(change, ReceivedEvent(snapshot, Source.RESPONSE, base_revision))
    change.restart_polling()
    change.request_poll(change.now + 1)  # Some agents cancel asynchronously and send no push.


def _record_cancel_failure(change: Change, error: AgentError) -> None:
    record = change.record
    change.record_error(f"the task could not be canceled: {error}")
    if error.code in _NON_RETRYABLE_CODES or record.cancel is None:
        record.cancel = None
        change.request_immediate_poll()  # Usually the task has just become terminal.
    else:
        retry_delay = max(
            compute_backoff(record.cancel.failure_count, max_delay=60), error.retry_after
        )
        record.cancel = Cancel(change.now + retry_delay, record.cancel.failure_count + 1)


def _record_cancel_rejection(change: Change, error: AgentError) -> None:
    """Record an `error` that `cancel` raises, after which the task continues."""
    withdraw_cancel(change)
    _record_cancel_failure(change, error)
