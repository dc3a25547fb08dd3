"""Derives a task's jobs and their due times from its record."""

import zlib
from enum import StrEnum

from ..binding_tracker import BindingState
from ..settings import Settings
from .record import TaskRecord
from .values import StallReason

_MIN_POLL_INTERVAL = 0.5
_MIN_IDLE_TIMEOUT = 2
_MAX_BACKOFF = 300
_MAX_FINISHED_BACKOFF = 3600
_FIRST_PUSH_GRACE_PERIOD = 1
"""Seconds to wait for the first push before opening a stream."""


class JobKind(StrEnum):
    """The kinds of background job. A task has at most one job of each kind."""

    RECONCILE = "settle"
    """Fetch the snapshot of a task after a pushed question or terminal state."""
    DELIVER = "deliver"
    CANCEL = "cancel"
    REVERIFY = "recheck"
    """Retry the verification of deferred pushes."""
    DISPATCH = "dispatch"
    """Track a dispatch. The sender holds the lease; after it expires, a worker recovers it."""
    STREAM = "stream"
    BIND = "bind"
    POLL = "poll"
    PRUNE = "prune"


def compute_backoff(
    attempt_count: int, initial_delay: float = 1, max_delay: float = _MAX_BACKOFF
) -> float:
    """Return `initial_delay` doubled `attempt_count` times, up to `max_delay`."""
    if not attempt_count:
        return initial_delay
    return min(initial_delay * 2.0 ** min(attempt_count, 32), max(initial_delay, max_delay))


def get_due_times(record: TaskRecord) -> dict[JobKind, float]:
    """Return the due time of each job that `record` requires."""
    due_times: dict[JobKind, float] = {}
    outbox = record.outbox
    if outbox.delivered < outbox.last_ready_sequence:
        due_times[JobKind.DELIVER] = outbox.retry_at or record.updated_at
    if record.deferred_pushes.reverify_at is not None:
        due_times[JobKind.REVERIFY] = record.deferred_pushes.reverify_at
    if record.prune_at is not None:
        due_times[JobKind.PRUNE] = record.prune_at

    dispatch = record.unconfirmed_dispatch
    # While a reply is in flight, a poll could return the next question without its data.
    suspended_until = dispatch.deadline if dispatch and not dispatch.is_outcome_unknown else 0
    if record.needs_polling and (poll_due_at := record.polls.due_at) is not None:
        if record.is_reconciled:
            due_times[JobKind.POLL] = max(poll_due_at, suspended_until)
        else:
            due_times[JobKind.RECONCILE] = poll_due_at
    if record.machine.terminal:
        return due_times

    if dispatch and not dispatch.is_outcome_unknown:
        # Due immediately, so that a worker claims it as soon as the sender's lease expires.
        due_times[JobKind.DISPATCH] = (
            record.sent_at if dispatch.reservation_token else dispatch.deadline
        )
    elif dispatch and dispatch.next_attempt_at is not None:
        due_times[JobKind.DISPATCH] = dispatch.next_attempt_at
    if record.cancel and record.remote_id:
        due_times[JobKind.CANCEL] = record.cancel.due_at
    elif record.deadline is not None:
        due_times[JobKind.CANCEL] = record.deadline
    if record.remote_id and record.bindings.deadline is not None:
        due_times[JobKind.BIND] = min(
            record.bindings.deadline, record.config_check_at or float("inf")
        )
    if record.stream and needs_stream(record):
        grace_period = (
            0 if record.bindings.state is BindingState.UNSUPPORTED else _FIRST_PUSH_GRACE_PERIOD
        )
        due_times[JobKind.STREAM] = max(
            record.sent_at + grace_period, record.stream.not_before, suspended_until
        )
    return due_times


def needs_stream(record: TaskRecord) -> bool:
    """Return True if the task is running and its webhook is not delivering pushes."""
    return (
        record.bindings.state is not BindingState.DELIVERING
        and record.remote_id is not None
        and not (
            record.machine.terminal or record.is_awaiting_reply or record.has_standalone_message
        )
    )


def has_event_channel(record: TaskRecord) -> bool:
    """Return True if events arrive by push or stream, so that only an idle task needs a poll."""
    is_streaming = record.stream is not None and record.stream.is_open
    return is_streaming or record.bindings.state is BindingState.DELIVERING


def get_next_poll_time(record: TaskRecord, settings: Settings, now: float) -> float:
    """Return the time of the next poll, assuming that no event arrives before it."""
    scheduled_at = now + _compute_poll_interval(record, settings, now - record.sent_at)
    if record.unverifiable_since is not None:
        expires_at = record.unverifiable_since + settings.give_up_after
        if now < expires_at < scheduled_at:
            return expires_at
    if (
        record.pending_terminal_state
        and now < record.pending_terminal_state.received_at + settings.give_up_after < scheduled_at
    ):
        return record.pending_terminal_state.received_at + settings.give_up_after
    return scheduled_at


def _compute_poll_interval(record: TaskRecord, settings: Settings, age: float) -> float:
    polls, max_interval = record.polls, settings.poll_after
    # Derived from the task ID, so that polls are spread out but deterministic.
    jitter = 0.1 * zlib.crc32(record.id.encode()) / 2**32
    if polls.failure_count:
        max_backoff = _MAX_FINISHED_BACKOFF if record.finished else _MAX_BACKOFF
        return compute_backoff(polls.failure_count - 1, min(1, max_interval), max_backoff) * (
            1 - jitter
        )
    if record.is_awaiting_reply or StallReason.NO_PROGRESS in record.stalls:
        return compute_backoff(polls.idle_poll_count, max_interval) * (1 - jitter)
    if has_event_channel(record):
        idle_timeout = min(max(age / 2, _MIN_IDLE_TIMEOUT), max_interval)
        return compute_backoff(polls.idle_poll_count, idle_timeout) * (1 + jitter)
    return min(max(age / 10, _MIN_POLL_INTERVAL), max_interval) * (1 - jitter)
