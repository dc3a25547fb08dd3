"""The jobs that deliver updates to the handler, in order and at least once, and prune tasks."""

from collections.abc import Callable
from contextlib import aclosing
from contextvars import ContextVar
from functools import partial

from .. import telemetry
from ..context import ReceiverContext
from ..errors import DispatchUnknown, StaleQuestion
from ..log import logger
from ..redaction import quote_redacted
from ..store.unit_of_work import LeaseLostError
from ..task.change import Change
from ..task.record import TaskRecord
from ..task.values import StallReason, Update
from ..worker.job import Job
from .batch import read_batch
from .mutations import mark_delivered, prune_task, record_handler_failure

type Handler = Callable[[Update], object]

current_update: ContextVar[Update | None] = ContextVar("a2a_receiver_update", default=None)


async def run_delivery_job(context: ReceiverContext, job: Job, handler: Handler) -> None:
    """Call `handler` for one batch of the task's undelivered updates."""
    record = job.row.record
    delivered_sequence = record.outbox.delivered
    attempt, error = record.outbox.failure_count + job.attempt_count, None

    def record_progress(change: Change, *, has_lease: bool = True) -> None:
        if change.record.outbox.redelivery_count != record.outbox.redelivery_count:
            return
        mark_delivered(change, delivered_sequence)
        if error and has_lease:
            record_handler_failure(change, attempt, error)

    try:
        async with aclosing(read_batch(context, job)) as batch:
            async for stored_update, stored_task in batch:
                update = stored_update.to_update(stored_task.task, attempt)
                if error := await _call_handler(context, handler, update, stored_task.record):
                    break
                # After a crash, any update in the batch may already have been delivered.
                delivered_sequence, attempt = stored_update.sequence, job.attempt_count
    finally:
        try:
            await job.finish(record_progress)
        except LeaseLostError:
            # Commit without the lease, or two slow workers would redeliver one update forever.
            await context.store.mutate_task(job.row.ref, partial(record_progress, has_lease=False))


async def run_prune_job(context: ReceiverContext, job: Job) -> None:
    """Prune a finished task whose `retention` period has expired."""
    outbox = job.row.record.outbox
    has_undelivered_updates = outbox.delivered < outbox.written
    has_handler = not has_undelivered_updates or await context.store.jobs.has_handler()
    await job.finish(partial(prune_task, has_handler=has_handler))


async def _call_handler(
    context: ReceiverContext, handler: Handler, update: Update, record: TaskRecord
) -> str | None:
    """Call `handler`. Return the error text if `update` must be retried, otherwise None."""
    reset_token = current_update.set(update)
    try:
        with telemetry.trace_handler(update, context.store.now()):
            await context.runtime.call_function(handler, update)
    except Exception as error:
        fields = {"task_id": record.id, "agent": record.agent, "reason": "handler_error"}
        if not _is_permanent_error(error, record):
            message = "on_update raised for task %r in attempt %d, and will be retried"
            logger.exception(message, record.id, update.attempt, extra=fields)
            return f"{type(error).__name__} {quote_redacted(error)}"
        logger.warning("on_update is not retried for update %s: %s", update.id, error, extra=fields)
    finally:
        current_update.reset(reset_token)
    return None


def _is_permanent_error(error: Exception, record: TaskRecord) -> bool:
    """Return True if a message failed permanently, so that retries would block later updates."""
    if isinstance(error, StaleQuestion):
        return error.task_id == record.id
    if not isinstance(error, DispatchUnknown):
        return False
    # Another task reports its own stall. This task's reply is retried until it has reported one.
    return (
        error.task_id != record.id
        or StallReason.DISPATCH_UNKNOWN in record.stalls
        or bool(record.rejected_reply_digests)
    )
