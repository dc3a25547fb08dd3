"""Mutations that apply, defer or reject a push according to its verification result."""

from dataclasses import replace

from msgspec import Struct

from ..binding.mutations import acknowledge_task
from ..outcomes import (
    Accepted,
    Ignored,
    Outcome,
    PolicyRejected,
    Rejection,
    Unverifiable,
    VerificationResult,
)
from ..redaction import quote_redacted
from ..settings import MIB
from ..task.change import Change
from ..task.events import ReceivedEvent, apply_event, fail_task
from ..task.record import WebhookSupport
from ..task.rows import DeferredPush
from ..task.values import FailureReason, Source, StallReason, UpdateKind
from ..task.webhook_support import record_webhook_support
from ..wire.models import Event

DEFERRED_PUSH_TTL = 90
MAX_DEFERRED_PUSHES = 100
MAX_DEFERRED_BYTES = 32 * MIB
_MAX_REVERIFICATION_DELAY = 15

SUPERSEDED = PolicyRejected("superseded_binding", "A newer binding has replaced this binding.")


class AuthenticatedPush(Struct):
    """A push with the binding's token, a valid signature, or both."""

    binding_id: str
    has_token: bool
    jwt: str | None
    body: bytes
    verification: VerificationResult
    unverified_event: Event | None = None
    """The event of a rejected push that has the token. It is used only to set `remote_id`."""


def apply_push(change: Change, push: AuthenticatedPush) -> Outcome:
    """Apply `push` and return its outcome.

    A rejection on a live binding requests a poll, so that the event is not lost. An
    `Unverifiable` push with a JWT is also deferred.
    """
    outcome = _apply_verification_result(change, push)
    if not isinstance(outcome, Rejection) or outcome is SUPERSEDED:
        return outcome
    if push.unverified_event and change.record.remote_id is None:
        change.set_remote_id_from_event(push.unverified_event)
    record_rejection(change, outcome)
    if isinstance(outcome, Unverifiable) and push.jwt is not None:
        return _defer_push(change, push, push.jwt, outcome)
    return outcome


def record_rejection(change: Change, rejection: Rejection) -> None:
    """Set `last_rejection`, and request a poll in case the rejected push contained an event."""
    change.record.last_rejection = change.prefix_timestamp(
        f"{rejection.reason}: {rejection.detail}"
    )
    change.request_immediate_poll()


def _apply_verification_result(change: Change, push: AuthenticatedPush) -> Outcome:
    record, verification, event = change.record, push.verification, push.verification.result
    if not record.bindings.is_live(push.binding_id):
        return SUPERSEDED
    if push.has_token and record.dispatch:
        record.dispatch.has_received_push = True
    if isinstance(event, Rejection):
        if event.reason == "bad_signature" and push.has_token and not record.machine.terminal:
            remediation = (
                "The push had a valid token, so stop using this agent until the cause is known."
            )
            fail_task(change, FailureReason.SIGNATURE_INVALID, f"{event.detail} {remediation}")
        return event
    if isinstance(event, Ignored):
        change.request_immediate_poll()
        return event

    # A signature authenticates the agent, not the task: any client of the agent can configure
    # its own task to push to this webhook URL.
    if record.remote_id is None:
        if not push.has_token:
            return Unverifiable("task_not_pinned", "The task's remote_id is not yet known.")
        change.set_remote_id_from_event(event)
    elif verification.task_id != record.remote_id and (verification.task_id or not push.has_token):
        return PolicyRejected(
            "wrong_task",
            f"The push is for task {quote_redacted(verification.task_id)}, "
            "which is not the remote_id of this binding's task.",
        )
    if verification.deduplication_key and not change.stored.add_deduplication_key(
        verification.deduplication_key
    ):
        return Ignored("duplicate", "A push with this jti was already accepted.")

    _record_authentic_push(change, push.binding_id)
    ignored_outcome = apply_event(change, ReceivedEvent(event, Source.PUSH))
    acknowledge_task(change)
    return ignored_outcome or Accepted(event, record.id)


def _record_authentic_push(change: Change, binding_id: str) -> None:
    record = change.record
    record.last_push_at, record.unverifiable_since = change.now, None
    record.bindings.deliver(binding_id)
    record_webhook_support(change, WebhookSupport.DELIVERING)
    if record.dispatch:
        record.dispatch.has_received_push = True
    change.clear_stalls(StallReason.WEBHOOK_UNVERIFIABLE)
    if change.clear_provisional_failure():
        change.append_update(UpdateKind.STATUS, Source.PUSH)
    change.restart_polling()


def _defer_push(
    change: Change, push: AuthenticatedPush, jwt: str, rejection: Unverifiable
) -> Unverifiable:
    record, deferred, now = change.record, change.record.deferred_pushes, change.now
    if push.has_token:
        record.unverifiable_since = record.unverifiable_since or now
    if record.credential_digests:
        detail = f"{rejection.detail} The push was not deferred: it may echo a credential."
        return replace(rejection, detail=detail)
    if deferred.count >= MAX_DEFERRED_PUSHES or deferred.size + len(push.body) > MAX_DEFERRED_BYTES:
        limit_text = f"{MAX_DEFERRED_PUSHES} pushes or {MAX_DEFERRED_BYTES // MIB} MiB"
        detail = f"{rejection.detail} The push was not deferred: the limit is {limit_text}."
        return replace(rejection, detail=detail)
    deferred.written += 1
    deferred.count += 1
    deferred.size += len(push.body)
    deferred.reverify_at = min(deferred.reverify_at or now + 1, now + 1)
    change.deferred_pushes.append(
        DeferredPush(
            deferred.written, push.binding_id, now, rejection.reason, push.has_token, jwt, push.body
        )
    )
    return replace(rejection, held=True)


def should_stay_deferred(result: object, push: DeferredPush, now: float) -> bool:
    """Return True if `result` is `Unverifiable` and `push` has not expired at `now`."""
    return isinstance(result, Unverifiable) and now < push.arrived_at + DEFERRED_PUSH_TTL


def apply_deferred_push(
    change: Change, push: DeferredPush, verification: VerificationResult
) -> None:
    """Apply or discard the reverified `push`, unless it should stay deferred."""
    outcome = _apply_verification_result(
        change,
        AuthenticatedPush(push.binding_id, push.has_token, push.jwt, push.body, verification),
    )
    if should_stay_deferred(outcome, push, change.now):
        return
    if isinstance(outcome, Unverifiable):
        if push.has_token and not change.record.machine.terminal:
            detail = f"A push could not be verified for {DEFERRED_PUSH_TTL} s. {outcome.detail}"
            change.add_stall(StallReason.WEBHOOK_UNVERIFIABLE, detail)
    elif isinstance(outcome, Rejection):
        record_rejection(change, outcome)
    elif isinstance(outcome, Accepted):
        # The delayed event may have been applied after a newer one.
        change.request_immediate_poll()
    change.released_pushes.append(push)
    change.record.deferred_pushes.count -= 1
    change.record.deferred_pushes.size -= len(push.body)


def schedule_reverification(change: Change, reverified_pushes: list[DeferredPush]) -> None:
    deferred, now = change.record.deferred_pushes, change.now
    if not deferred.count:
        deferred.reverify_at = None
    elif not reverified_pushes or deferred.written > reverified_pushes[-1].sequence_number:
        deferred.reverify_at = now + 1
    else:
        # Using the age of the newest push as the delay gives exponential backoff.
        delay = min(max(now - reverified_pushes[-1].arrived_at, 1), _MAX_REVERIFICATION_DELAY)
        expiry_times = [push.arrived_at + DEFERRED_PUSH_TTL for push in reverified_pushes]
        deferred.reverify_at = min(
            [now + delay, *(expires_at for expires_at in expiry_times if expires_at > now)]
        )
