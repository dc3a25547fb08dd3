"""Mutations for the reservation, outcome and recovery of a dispatch.

Most agents process a repeated message again. A reservation is therefore released only if the agent
definitely did not process the message. In every other case the outcome is unknown, and the message
is resent only at the application's request, or to an idempotent agent.
"""

from typing import Any, NamedTuple

from ..binding.mutations import request_binding_check
from ..errors import EARLY_REPLY_CODES, INVALID_PARAMS, AgentError, DispatchUnknown, NotApplicable
from ..state_machine import compute_digest
from ..task.change import Change
from ..task.credentials import compute_credential_digests
from ..task.dispatch import (
    clear_agent_outage,
    get_reserved_dispatch,
    is_reply_rejected,
    release_reservation,
)
from ..task.events import ReceivedEvent, apply_event, fail_task
from ..task.record import Cancel, Content, Dispatch, TaskRecord, WebhookSupport
from ..task.schedule import compute_backoff
from ..task.values import FailureReason, Source, StallReason
from ..task.webhook_support import record_webhook_support, suspect_private_webhook
from ..wire.models import Event, Message, StatusUpdate

_COMMIT_GRACE_PERIOD = 4
"""Seconds allowed for committing the response, in addition to `request_timeout`."""
MAX_SEARCH_INTERVAL = 300
_RESENDS_BEFORE_STALL = 3


class AlreadyReservedError(Exception):
    """Nothing was sent, because the task has changed since this call read it."""


class Envelope(NamedTuple):
    """A message, and the values that a resend must repeat."""

    message: Message
    options: dict[str, Any]
    question: str | None = None
    """The key of the question, if the message is a reply."""
    is_credential: bool = False


def get_dispatch_timeout(request_timeout: float) -> float:
    """Return `request_timeout` plus the seconds allowed for committing the response."""
    return request_timeout + _COMMIT_GRACE_PERIOD


# Reservation


def reserve_dispatch(
    change: Change,
    token: str,
    envelope: Envelope,
    *,
    is_idempotent: bool,
    has_push_config: bool = False,
) -> None:
    """Reserve the dispatch of `envelope` under `token`, before the request is written."""
    record, message = change.record, envelope.message
    record.sent_at = change.now
    record.dispatch = Dispatch(
        deadline=change.now + get_dispatch_timeout(change.settings.request_timeout),
        question=envelope.question,
        reservation_token=token,
        message_id=message.message_id,
        context_id=message.context_id,
        text_digest=compute_digest(message.text),
        is_idempotent=is_idempotent and not envelope.is_credential,
        has_push_config=has_push_config,
    )
    if has_push_config:
        record.webhook_sent_at = change.now
    if envelope.is_credential:
        record.credential_digests += compute_credential_digests(message)
        change.delete_content(Content.OUTGOING)
    else:
        document = {"message": message.to_dict(), "options": envelope.options}
        change.set_content(Content.OUTGOING, document)


def reserve_resend(change: Change, token: str, previous_token: str | None) -> None:
    """Move the reservation from `previous_token` to `token`, or raise `AlreadyReservedError`."""
    record, dispatch = change.record, change.record.unconfirmed_dispatch
    if not (
        dispatch and dispatch.reservation_token == previous_token and record.may_send(change.now)
    ):
        raise AlreadyReservedError
    record.sent_at = change.now
    dispatch.deadline = change.now + get_dispatch_timeout(change.settings.request_timeout)
    dispatch.reservation_token, dispatch.resend_count = token, dispatch.resend_count + 1
    dispatch.is_outcome_unknown = dispatch.has_push_config = False
    dispatch.status = dispatch.code = dispatch.search_at = dispatch.resend_at = None


def abort_dispatch(change: Change, token: str) -> None:
    """Undo the reservation with `token`, whose request the agent definitely did not process."""
    dispatch = get_reserved_dispatch(change.record, token)
    if dispatch and dispatch.resend_count:  # An earlier attempt may have been processed.
        mark_outcome_unknown(change)
    else:
        release_reservation(change, token)


# Outcome


def apply_send_response(
    change: Change,
    token: str,
    response: Event,
    base_revision: int,
    *,
    is_resend: bool,
    routing: dict[str, str],
) -> None:
    record = change.record
    # A reply to a later question may have been reserved while this request was in flight.
    if get_reserved_dispatch(record, token):
        record.dispatch = None
    elif is_resend and response.task_id != record.remote_id:
        return  # The first attempt has been found, and this response is for a second run.
    change.set_routing(routing)
    change.has_new_routing = bool(routing)  # The response may also be the first to name a context.
    clear_agent_outage(change)
    change.restart_polling()
    apply_event(change, ReceivedEvent(response, Source.RESPONSE, base_revision))
    if isinstance(response, StatusUpdate):  # A stream is open and will deliver the later events.
        record.polls.scheduled_at = change.now + change.settings.poll_after
    if is_resend:
        request_binding_check(change)
    elif record.webhook and record.webhook_sent_at is None:
        record.webhook_sent_at = change.now  # The sender registers the webhook next.


def record_send_failure(
    change: Change, token: str, error: AgentError, *, may_release: bool
) -> Exception | None:
    """Record `error`. Return the exception for the caller, or None if it gets the task.

    If `may_release` is true, a definite rejection releases the reservation.
    """
    record, dispatch = change.record, get_reserved_dispatch(change.record, token)
    change.record_error(error)
    change.request_immediate_poll()
    if dispatch is None:
        return None  # The task has advanced, so the agent received the message.
    # A rejection without a response means that no connection was made.
    was_written = error.status is not None or not error.refused
    if was_written and dispatch.has_push_config and not dispatch.has_received_push:
        _suspect_push_config(change, error)
    dispatch.status, dispatch.code = error.status, error.code
    # After a push, a rejection is not definite, unless the request had no HTTP response.
    # If the reply was too early, the push is that of the run which asked the question.
    is_early_reply = dispatch.question is not None and error.code in EARLY_REPLY_CODES
    has_contrary_evidence = was_written and dispatch.has_received_push and not is_early_reply
    if may_release and error.refused and not has_contrary_evidence:
        abort_dispatch(change, token)
        return None if record.finished else error
    if not record.unconfirmed_dispatch:
        # The task has advanced, so the caller has no reason to retry.
        record.last_reply_digest = None
        return None
    mark_outcome_unknown(change)
    if dispatch.resend_count and error.refused and not may_release:
        _retry_resend(change, dispatch)
    return build_unknown_error(record) if dispatch.resend_at is None else None


def _suspect_push_config(change: Change, error: AgentError) -> None:
    """Omit the push config from later messages, since any `error` may be its rejection."""
    if error.code == INVALID_PARAMS:
        # The Rust SDK accepts some URLs only when they are registered separately.
        suspect_private_webhook(change)
    if change.record.webhook_support is not WebhookSupport.HARMFUL:
        record_webhook_support(change, WebhookSupport.UNKNOWN)


def mark_outcome_unknown(change: Change) -> None:
    """Schedule the recovery of a dispatch for which no sender is waiting any longer."""
    dispatch = change.record.unconfirmed_dispatch
    if dispatch and not dispatch.is_outcome_unknown:
        dispatch.is_outcome_unknown = True
        _schedule_recovery(change, dispatch)


def _schedule_recovery(change: Change, dispatch: Dispatch) -> None:
    record = change.record
    if dispatch.question:
        change.request_immediate_poll()
    if dispatch.is_idempotent and record.may_send(change.now) and not is_reply_rejected(dispatch):
        dispatch.resend_at = change.now + compute_backoff(dispatch.resend_count)
        if dispatch.resend_count < _RESENDS_BEFORE_STALL:
            return
        next_step = "The worker continues to resend it."
    else:
        dispatch.resend_at = None
        if not dispatch.question and (dispatch.message_id or record.cancel_requested):
            dispatch.search_at = change.now
        next_step = "It will not be resent unless you request that."
    cause = f" ({record.last_error})" if dispatch.status else ""
    change.add_stall(
        StallReason.DISPATCH_UNKNOWN,
        f"The agent may or may not have acted on the {'reply' if dispatch.question else 'message'}"
        f"{cause}. {next_step}",
    )


def build_unknown_error(record: TaskRecord) -> DispatchUnknown:
    """Return the `DispatchUnknown` for the unconfirmed dispatch of `record`."""
    error = build_unknown_error_for(
        record.id, record.last_error or "the sender stopped before it recorded a response"
    )
    if record.dispatch:
        error.status, error.code = record.dispatch.status, record.dispatch.code
    return error


def build_unknown_error_for(task_id: str, cause: object) -> DispatchUnknown:
    return DispatchUnknown(
        task_id,
        f"has a message that the agent may or may not have acted on ({cause}). A retry will not "
        "send it: wait for the task to be recovered, cancel it, or call resend_message",
    )


# Recovery


def apply_search_result(
    change: Change, remote_id: str | None, next_search_at: float, *, is_conclusive: bool = True
) -> None:
    """Record the task that contains the message, or else continue the search until it expires."""
    record, dispatch = change.record, change.record.unconfirmed_dispatch
    if dispatch is None or dispatch.search_at is None:
        return
    expires_at = record.sent_at + change.settings.response_timeout
    if remote_id:
        record.has_response = True
        change.set_remote_id(remote_id)
        change.request_poll(change.now)  # A listed task lacks its artifacts.
        request_binding_check(change)
    elif not is_conclusive:
        dispatch.search_at = next_search_at
    elif change.now < expires_at:
        dispatch.search_at = min(next_search_at, expires_at)
    elif record.cancel_requested:
        fail_task(change, FailureReason.DISPATCH_UNKNOWN)
    else:
        dispatch.search_at = None


def record_search_outage(change: Change, error: AgentError) -> None:
    """Retry the search for as long as the outage lasts, unless the task must finish."""
    record, dispatch = change.record, change.record.unconfirmed_dispatch
    delay = max(min(max(change.now - record.sent_at, 1), MAX_SEARCH_INTERVAL), error.retry_after)
    if record.cancel_requested:
        apply_search_result(change, None, change.now + delay)
    elif dispatch and dispatch.search_at is not None:
        dispatch.search_at = change.now + delay


def request_resend(change: Change) -> None:
    """Have a worker resend the message, if its outcome is unknown."""
    allow_rejected_replies(change)
    dispatch = change.record.unconfirmed_dispatch
    if (
        dispatch
        and dispatch.is_outcome_unknown
        and prepare_resend(change, dispatch.reservation_token)
    ):
        dispatch.resend_at = change.now


def allow_rejected_replies(change: Change) -> None:
    """Let `reply` repeat an answer to the open question that the agent has rejected."""
    change.record.rejected_reply_digests.pop(change.record.open_question or "", None)


def prepare_resend(change: Change, token: str | None) -> Envelope | None:
    """Return the message reserved with `token`, or reopen the question of an unstored reply.

    Raise `NotApplicable` if the task is being canceled, or its first message was not stored.
    """
    record, dispatch = change.record, change.record.unconfirmed_dispatch
    allow_rejected_replies(change)
    if dispatch is None or dispatch.reservation_token != token:
        return None
    if not record.may_send(change.now):
        raise NotApplicable(record.id, "is being canceled, so its message is not resent")
    if document := change.get_content(Content.OUTGOING):
        message = Message.model_validate(document["message"])
        return Envelope(message, document["options"], dispatch.question)
    if dispatch.question is None:
        raise NotApplicable(record.id, "has no stored message; forget() it and send it again")
    release_reservation(change, token)
    return None


def postpone_resend(change: Change, error: AgentError) -> None:
    """Record that a resend by the worker failed before its request was written."""
    change.record_error(error)
    dispatch = change.record.unconfirmed_dispatch
    if dispatch and dispatch.is_outcome_unknown:
        dispatch.resend_count += 1
        _schedule_recovery(change, dispatch)
        _retry_resend(change, dispatch)


def _retry_resend(change: Change, dispatch: Dispatch) -> None:
    """Keep a requested resend pending, given that the agent did not process this attempt."""
    if change.record.may_send(change.now):
        dispatch.resend_at = change.now + compute_backoff(dispatch.resend_count)


# Cancellation


def request_cancel(change: Change, *, delay: float = 0) -> None:
    """Stop sending, and schedule the cancel job in `delay` seconds or when `remote_id` is set."""
    record = change.record
    if record.machine.terminal:
        return
    record.cancel, record.cancel_requested = Cancel(change.now + delay), True
    if (dispatch := record.unconfirmed_dispatch) and dispatch.is_outcome_unknown:
        _schedule_recovery(change, dispatch)


def withdraw_cancel(change: Change) -> None:
    """Undo `request_cancel`, unless the deadline caused it, so that the task can continue."""
    record = change.record
    record.cancel, record.cancel_requested = None, StallReason.DEADLINE_EXCEEDED in record.stalls
    if (dispatch := record.unconfirmed_dispatch) and dispatch.is_outcome_unknown:
        _schedule_recovery(change, dispatch)


def enforce_deadline(change: Change) -> None:
    record = change.record
    if record.deadline is not None and change.now >= record.deadline:
        record.deadline = None
        detail = "The task exceeded its deadline, so cancellation is requested from the agent."
        change.add_stall(StallReason.DEADLINE_EXCEEDED, detail)
        request_cancel(change)
