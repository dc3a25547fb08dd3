"""Mutations that apply a stream's events and record its closure."""

from ..task.change import Change
from ..task.events import UNKNOWN_REVISION, ReceivedEvent, apply_event
from ..task.schedule import compute_backoff
from ..task.values import Source
from ..wire.models import Event, TaskSnapshot

_MIN_STABLE_DURATION = 30
"""Seconds. A stream that stays open this long resets the backoff, however it closes."""
_INITIAL_RETRY_DELAY = 2


def apply_stream_event(change: Change, event: Event, base_revision: int | None = None) -> None:
    """Apply `event`. Pass `base_revision` if the event is the response to a request."""
    record = change.record
    if event.task_id not in (None, record.remote_id):
        return
    apply_event(change, ReceivedEvent(event, Source.STREAM, base_revision))
    if isinstance(event, TaskSnapshot):
        record.previews.start_stream(event.artifacts)
    if record.stream:
        record.stream.is_open, record.stream.was_rejected = True, False
    change.restart_polling()


def record_stream_end(change: Change, *, duration: float, was_rejected: bool) -> None:
    """Schedule a poll for any missed events, and the next subscription with backoff."""
    stream = change.record.stream
    if stream:
        stream.early_close_count = (
            0 if duration >= _MIN_STABLE_DURATION else stream.early_close_count + 1
        )
        retry_delay = (
            compute_backoff(stream.early_close_count - 1, _INITIAL_RETRY_DELAY)
            if stream.early_close_count
            else 0
        )
        stream.is_open, stream.was_rejected = False, was_rejected
        stream.not_before = change.now + retry_delay
    change.restart_polling()
    change.request_poll(change.now)


def postpone_stream(change: Change, delay: float) -> None:
    """Use only polling for `delay` seconds, because the agent rejects subscriptions."""
    if stream := change.record.stream:
        stream.is_open, stream.was_rejected = False, False
        stream.not_before = change.now + delay


def apply_streaming_send_event(change: Change, event: Event) -> None:
    """Apply an event after the first of a streaming send. Every such event is a response."""
    apply_stream_event(change, event, UNKNOWN_REVISION)
    change.record.polls.scheduled_at = change.now + change.settings.poll_after


def record_streaming_send_end(change: Change, terminal_event: Event | None) -> None:
    """Apply the deferred `terminal_event` of a closed streaming send, and request a poll."""
    if terminal_event:
        apply_stream_event(change, terminal_event)
    change.request_poll(change.now)
