"""Handle webhook requests (pushes and validation challenges), and reverify deferred pushes."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from .. import telemetry
from ..binding.mutations import confirm_binding
from ..binding_cache import CachedBinding
from ..context import ReceiverContext
from ..errors import StoreError
from ..outcomes import (
    BaseOutcome,
    Challenge,
    Invalid,
    Malformed,
    Outcome,
    PolicyRejected,
    Rejection,
    Unverifiable,
    VerificationResult,
)
from ..redaction import quote_redacted
from ..store.unit_of_work import TaskDeletedError
from ..task.rows import DeferredPush
from ..verifier.jwt import Jwt, read_jwt
from ..verifier.request import Request, build_too_large_outcome, read_body
from ..wire.models import Event
from ..worker.job import Job
from .mutations import (
    SUPERSEDED,
    AuthenticatedPush,
    apply_deferred_push,
    apply_push,
    record_rejection,
    schedule_reverification,
    should_stay_deferred,
)

_UNKNOWN_BINDING = PolicyRejected(
    "unknown_binding",
    "No task has this binding ID. The task was deleted by forget or prune, "
    "or this process uses a different store.",
)
_METHOD_NOT_ALLOWED = Malformed(
    "method_not_allowed", "The method must be POST for a push or GET for a validation challenge."
)
_RATE_LIMITED = PolicyRejected("rate_limited", "The pushes for this task exceed push_rate.")
_BAD_TOKEN = Invalid("bad_token", "The notification token does not match the binding's token.")
_NON_FORGERY_REJECTIONS = Unverifiable | PolicyRejected


async def _process_push(
    context: ReceiverContext, binding_id: str, request: Request, method: str, query: Query
) -> Outcome:
    bindings = context.bindings
    if method not in ("GET", "POST"):
        return _METHOD_NOT_ALLOWED

    # An unknown binding ID or a wrong token is rejected before any store write or key fetch.
    cached_binding = await bindings.find_binding(binding_id)
    if cached_binding is None:
        return _UNKNOWN_BINDING
    if method == "GET":
        return await _handle_challenge(context, cached_binding, query)
    has_token = any(map(cached_binding.has_token, request.tokens))
    if request.tokens and not has_token:
        return _BAD_TOKEN

    if request.size > (max_body_bytes := context.settings.max_body_bytes):
        verification = VerificationResult(build_too_large_outcome(max_body_bytes))
    else:
        verification = await bindings.verify_push(
            cached_binding, request.jwt, request.body, has_token
        )

    # An unauthenticated request can only set `last_refusal` and request a poll, at the rate that
    # `should_record_rejection` allows.
    result, now = verification.result, context.runtime.monotonic()
    if isinstance(result, Rejection) and not (has_token or verification.is_signed):
        may_be_from_agent = request.jwt and not isinstance(result, Invalid | Malformed)
        if may_be_from_agent and cached_binding.should_record_rejection(now):
            await context.store.mutate_task(
                cached_binding.task_ref, partial(record_rejection, rejection=result)
            )
        return result

    # The same restriction applies to pushes that exceed `push_rate`.
    if not cached_binding.consume_rate_token(now):
        if not cached_binding.should_record_rejection(now):
            return _RATE_LIMITED
        verification = VerificationResult(_RATE_LIMITED)

    # The response is sent only after this mutation has committed.
    push = AuthenticatedPush(binding_id, has_token, request.jwt, request.body, verification)
    if has_token and isinstance(verification.result, _NON_FORGERY_REJECTIONS):
        push.unverified_event = _parse_unverified_event(request)
    outcome, _ = await context.store.mutate_task(
        cached_binding.task_ref,
        lambda change: apply_push(change, push),
        deduplication_key=verification.deduplication_key,
    )
    return outcome


async def handle_push(
    context: ReceiverContext, binding_id: str, request: Request, method: str, query: Query
) -> Outcome:
    """Process `request`, convert any exception to an outcome, and record telemetry and logs."""
    log, started_at_ns = context.log, time.time_ns()
    try:
        outcome = await _process_push(context, binding_id, request, method, query)
    except TaskDeletedError:
        outcome = _UNKNOWN_BINDING
    except StoreError as error:
        outcome = Unverifiable("store_unavailable", f"The push was not stored: {error}.")
    except Exception as error:
        fields = _build_log_fields(context, binding_id)
        log.warn("fault", "unexpected error while handling a push", exc_info=True, fields=fields)
        detail = f"The push was not stored: {type(error).__name__}."
        outcome = Unverifiable("store_unavailable", detail)
    if telemetry.is_enabled():
        telemetry.record_push(
            outcome, context.bindings.get_task_identity(binding_id), started_at_ns
        )
    if isinstance(outcome, Rejection) and not log.count_if_suppressed(outcome.reason):
        message = f"webhook {quote_redacted(binding_id[:64])}: {outcome.reason}: {outcome.detail}"
        log.warn(outcome.reason, message, fields=_build_log_fields(context, binding_id))
    return outcome


def _build_log_fields(context: ReceiverContext, binding_id: str) -> dict[str, str]:
    task_identity = context.bindings.get_task_identity(binding_id)
    return {"task_id": task_identity.id, "agent": task_identity.agent} if task_identity else {}


def _parse_unverified_event(request: Request) -> Event | None:
    event = read_body(request.body)
    return None if isinstance(event, BaseOutcome) else event


type Query = Mapping[str, Any] | str | bytes | None

MAX_CHALLENGE_LENGTH = 1024


async def _handle_challenge(
    context: ReceiverContext, cached_binding: CachedBinding, query: Query
) -> Outcome:
    """Echo the `validationToken` in `query`. If it is the binding's token, confirm the binding."""
    binding = cached_binding.binding
    record = (await context.store.get_task_row(cached_binding.task_ref)).record
    if not record.bindings.is_live(binding.id):
        return SUPERSEDED
    challenge = _parse_challenge(query)
    if isinstance(challenge, Challenge) and binding.has_token(challenge.echo):
        await context.store.mutate_task(
            cached_binding.task_ref, partial(confirm_binding, binding_id=binding.id)
        )
    return challenge


def _parse_challenge(query: Query) -> Challenge | Malformed:
    if isinstance(query, bytes):
        query = query.decode(errors="replace")
    if isinstance(query, str):
        query = dict(parse_qsl(query.removeprefix("?")))
    value = query.get("validationToken") if query else None
    if isinstance(value, list) and value:  # `urllib.parse.parse_qs` returns lists.
        value = value[0]
    if isinstance(value, str) and 0 < len(value) <= MAX_CHALLENGE_LENGTH and value.isprintable():
        return Challenge(value)
    return Malformed(
        "invalid_challenge",
        f"A GET requires a validationToken of 1 to {MAX_CHALLENGE_LENGTH} printable characters.",
    )


async def run_reverify_job(context: ReceiverContext, job: Job) -> None:
    """Reverify the deferred pushes of `job`'s task, and reschedule the job if any remain."""
    store, bindings = context.store, context.bindings
    deferred_pushes = await store.list_deferred_pushes(job.row.ref)
    for push in deferred_pushes:
        cached_binding = await bindings.find_binding(push.binding_id)
        if cached_binding is None:
            raise TaskDeletedError
        age = store.now() - push.arrived_at
        verification = await bindings.verify_push(
            cached_binding, push.jwt, push.body, push.has_token, age
        )
        result = verification.result
        if isinstance(result, Invalid) and not _had_key_on_arrival(cached_binding, push, age):
            verification = VerificationResult(Unverifiable("key_not_found", result.detail))
        if not should_stay_deferred(verification.result, push, store.now()):
            await job.commit(partial(apply_deferred_push, push=push, verification=verification))
    await job.finish(partial(schedule_reverification, reverified_pushes=deferred_pushes))


def _had_key_on_arrival(cached_binding: CachedBinding, push: DeferredPush, age: float) -> bool:
    """Return True if the `kid` of `push` is known to have had its current key `age` seconds ago."""
    jwt = read_jwt(push.jwt)
    if (
        push.reason == "key_not_found"
        or cached_binding.verifier is None
        or not isinstance(jwt, Jwt)
    ):
        return False
    return cached_binding.verifier.keys.had_key(jwt.kid, seconds_ago=age)
