"""Dispatch mutations and predicates shared by sending and polling."""

from ..errors import CONTENT_TYPE_NOT_SUPPORTED, INVALID_PARAMS, UNSUPPORTED_OPERATION
from ..state_machine import compute_digest
from ..wire.models import TaskSnapshot
from .change import Change
from .events import cancel_unsent_task
from .questions import normalize_status
from .record import Dispatch, TaskRecord
from .values import StallReason

_REPLY_REJECTION_CODES = (INVALID_PARAMS, UNSUPPORTED_OPERATION, CONTENT_TYPE_NOT_SUPPORTED)


def release_reservation(change: Change, token: str | None) -> None:
    """Release the reservation with `token`, after its message is known to have had no effect."""
    record, dispatch = change.record, get_reserved_dispatch(change.record, token)
    if dispatch and dispatch.question:
        record.machine.answer(dispatch.question, answered=False)
        record.reply_digests.pop(dispatch.question, None)
        record.dispatch = None
    elif dispatch and record.cancel_requested:
        cancel_unsent_task(change)
    elif dispatch:
        change.removal = "forget"


def clear_agent_outage(change: Change) -> None:
    """Reset the poll failure count and the outage stalls after a successful request."""
    change.record.polls.failure_count = 0
    change.clear_stalls(StallReason.TASK_NOT_FOUND, StallReason.AGENT_UNREACHABLE)


def is_reply_rejected(dispatch: Dispatch | None) -> bool:
    """Return True if `dispatch` is a reply that the agent rejected as invalid or unsupported."""
    return bool(dispatch and dispatch.question and dispatch.code in _REPLY_REJECTION_CODES)


def reconcile_reply(change: Change, snapshot: TaskSnapshot, *, is_revision_current: bool) -> None:
    """Resolve a reply with an unknown outcome from a polled `snapshot`.

    `is_revision_current` is True if the task was not updated while the poll was in flight.
    """
    record, dispatch = change.record, change.record.unconfirmed_dispatch
    if dispatch is None or dispatch.question is None or not dispatch.is_outcome_unknown:
        return
    if not is_reply_rejected(dispatch):
        if is_in_history(dispatch, snapshot):
            record.dispatch = None
    elif is_revision_current and record.machine.is_current_status(
        normalize_status(snapshot.status)
    ):
        # The question is still open, so allow a different reply but never the same one again.
        reply_digest = record.reply_digests.get(dispatch.question, "")
        record.rejected_reply_digests.setdefault(dispatch.question, []).append(reply_digest)
        release_reservation(change, dispatch.reservation_token)


def is_in_history(dispatch: Dispatch, snapshot: TaskSnapshot) -> bool:
    """Return True if the history of `snapshot` contains the message of `dispatch`."""
    return dispatch.message_id is not None and any(
        message.message_id == dispatch.message_id
        # A caller may reuse message IDs, and some agents return the entire context's history.
        and compute_digest(message.text) == dispatch.text_digest
        and message.task_id in (None, snapshot.id)
        for message in snapshot.history
    )


def get_reserved_dispatch(record: TaskRecord, token: str | None) -> Dispatch | None:
    return (
        record.dispatch if record.dispatch and record.dispatch.reservation_token == token else None
    )
