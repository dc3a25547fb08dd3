"""Mutations for delivery progress, operator recovery commands and task removal."""

from ..errors import NotApplicable
from ..task.change import Change
from ..task.diagnosis import SLOW_HANDLER_THRESHOLD, JobState
from ..task.events import fail_task
from ..task.record import Outbox
from ..task.schedule import JobKind, compute_backoff
from ..task.values import FailureReason

_PRUNE_RETRY_DELAY = 3600


def mark_delivered(change: Change, sequence: int) -> None:
    """Mark all updates up to and including `sequence` as delivered."""
    outbox = change.record.outbox
    if sequence > outbox.delivered:
        outbox.delivered, outbox.failure_count, outbox.error, outbox.retry_at = sequence, 0, None, 0


def record_handler_failure(change: Change, attempt: int, error: str) -> None:
    """Record `error` for the first undelivered update, and schedule a retry with backoff."""
    outbox = change.record.outbox
    outbox.failure_count, outbox.error = attempt, error
    outbox.retry_at = change.now + compute_backoff(attempt - 1)
    change.record_error(f"on_update raised {error}")


def is_hanging(job: JobState | None, now: float) -> bool:
    """Return True if `job` has been running for more than `SLOW_HANDLER_THRESHOLD` seconds."""
    return bool(
        job and job.is_running(now) and now > (job.started_at or now) + SLOW_HANDLER_THRESHOLD
    )


def is_delivery_failing(outbox: Outbox, job: JobState | None, now: float) -> bool:
    """Return True if the handler raises, hangs or crashes its process."""
    return outbox.failure_count > 0 or is_hanging(job, now) or bool(job and job.attempt_count > 1)


def skip_updates(change: Change, through: int | None) -> range:
    """Mark the updates up to sequence `through` as delivered, and return their sequences.

    If `through` is None, skip only the failing update. Raise `NotApplicable` if nothing can be
    skipped.
    """
    task_id, outbox = change.record.id, change.record.outbox
    job, first_sequence = change.stored.lock_job(JobKind.DELIVER), outbox.delivered + 1
    last_sequence = through or first_sequence
    if not first_sequence <= last_sequence <= outbox.written:
        reason = "has already delivered that update" if through else "has no undelivered update"
        raise NotApplicable(task_id, reason)
    if last_sequence > outbox.last_ready_sequence:
        raise NotApplicable(task_id, "has a question that is blocked until the task is reconciled")
    # A repeated skip must not also skip the next update, which has not failed.
    if not (through or is_delivery_failing(outbox, job, change.now)):
        raise NotApplicable(
            task_id, "has no failing or hanging handler; specify the update to skip"
        )
    mark_delivered(change, last_sequence)
    # Revoke the job, so that a hanging handler neither blocks delivery nor has its error recorded
    # for the next update.
    change.revoked_job = JobKind.DELIVER if job else None
    return range(first_sequence, last_sequence + 1)


def redeliver_updates(change: Change, start: int | None) -> range:
    """Redeliver the updates from sequence `start` (default 1), and return their sequences.

    Raise `NotApplicable` if `start` is past the next undelivered update, or no update is ready.
    """
    record, outbox, first_sequence = change.record, change.record.outbox, start or 1
    change.stored.lock_job(JobKind.DELIVER)
    if first_sequence > min(outbox.delivered + 1, outbox.last_ready_sequence):
        reason = "has not yet delivered that update" if start else "has no update to deliver"
        raise NotApplicable(record.id, reason)
    outbox.delivered, outbox.failure_count, outbox.error = first_sequence - 1, 0, None
    outbox.retry_at, outbox.redelivery_count = change.now, outbox.redelivery_count + 1
    return range(first_sequence, outbox.last_ready_sequence + 1)


def abandon_task(change: Change) -> None:
    """Fail the task locally, regardless of its state on the agent, and keep its ID reserved."""
    record = change.record
    if record.finished and record.failure is not FailureReason.ABANDONED:
        raise NotApplicable(record.id, f"has already finished as {record.state}")
    fail_task(change, FailureReason.ABANDONED)
    record.dispatch = None  # Otherwise an in-flight rejection would release the task ID.


def prune_task(change: Change, *, has_handler: bool) -> None:
    """Prune the task, or postpone that if `has_handler` is true and updates are undelivered."""
    record = change.record
    if has_handler and record.outbox.delivered < record.outbox.written:
        record.prune_at = change.now + min(change.settings.retention, _PRUNE_RETRY_DELAY)
    else:
        change.removal = "prune"


def forget_task(change: Change) -> None:
    change.removal = "forget"
