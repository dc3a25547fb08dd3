"""At-most-once dispatch of the reply to a task's question."""

from contextlib import suppress
from typing import Any

from .. import telemetry
from ..context import ReceiverContext
from ..poll.poller import refresh_task
from ..store.content_cache import StoredTask
from ..store.database import Mode
from ..store.jobs import NewLease
from ..store.tasks import TaskRef
from ..task.change import Change
from ..task.questions import convert_reply, requires_blocking_reply
from ..task.record import TaskRecord
from ..task.values import Task
from ..wire.models import Message
from .digests import compute_request_digest
from .dispatcher import OutgoingMessage, dispatch_message, wait_for_dispatch
from .mutations import AlreadyReservedError, Envelope, reserve_dispatch
from .reply_mutations import (
    may_be_withdrawn,
    needs_refresh_before_reply,
    record_reply,
    resolve_question,
    should_send_reply,
)

_MAX_REFRESH_ATTEMPTS = 3


async def send_reply(
    context: ReceiverContext,
    task_id: str,
    message: Message,
    options: dict[str, Any],
    to: str | None,
    *,
    is_retry: bool,
) -> Task:
    """Send `message` as the reply to question `to`. `is_retry` is true in a retried handler."""
    # An earlier attempt may have queued the release of its reservation.
    await context.store.retry_queue.flush_task_writes(task_id)
    stored = await context.store.load_task(task_id)
    reply_digest = compute_request_digest(message)
    telemetry.set_current_task(stored.record)
    stored = await _refresh_before_reply(context, stored, to)
    question = resolve_question(stored.record, to, reply_digest)

    def should_send(record: TaskRecord) -> bool:
        now = context.store.now()
        return should_send_reply(record, question, reply_digest, now, is_retry=is_retry)

    while True:
        if should_send(stored.record):
            with suppress(AlreadyReservedError):
                outgoing = await _build_outgoing_reply(
                    context, stored, message, reply_digest, options, question, is_retry
                )
                return await dispatch_message(context, outgoing)
        # Another call reserved the reply, or a push appears to have withdrawn the question. The
        # question reopens if the agent rejects that call, or if a poll still returns the question.
        stored = await wait_for_dispatch(context, stored.ref, question)
        stored = await _refresh_before_reply(context, stored, question)
        if not should_send(stored.record):
            return stored.task


async def _refresh_before_reply(
    context: ReceiverContext, stored: StoredTask, to: str | None
) -> StoredTask:
    """Poll if the question state is uncertain, and poll again after a concurrent update."""
    for _ in range(_MAX_REFRESH_ATTEMPTS):
        if not needs_refresh_before_reply(stored.record, to):
            break
        base_revision, stored = stored.record.machine.revision, await refresh_task(context, stored)
        if stored.record.machine.revision == base_revision:
            break
    return stored


async def _build_outgoing_reply(
    context: ReceiverContext,
    stored: StoredTask,
    original_message: Message,
    reply_digest: str,
    options: dict[str, Any],
    question: str,
    is_retry: bool,
) -> OutgoingMessage:
    task = stored.task
    message = convert_reply(task.question, original_message) if task.question else original_message
    message = message.model_copy(update={"task_id": task.remote_id, "context_id": task.context_id})
    if stored.record.is_unpollable or (task.question and requires_blocking_reply(task.question)):
        options = options | {"returnImmediately": False}
    is_credential = task.question is not None and task.question.kind == "auth"
    envelope = Envelope(message, options, question, is_credential)
    agent = await context.agents.resolve_agent(task.agent)
    is_idempotent = agent.config.idempotent

    async def commit_reservation(lease: NewLease) -> tuple[TaskRef, int]:
        def mark_answered(change: Change) -> int:
            record = change.record
            if may_be_withdrawn(record, question):
                raise AlreadyReservedError
            if not should_send_reply(record, question, reply_digest, change.now, is_retry=is_retry):
                raise AlreadyReservedError
            record_reply(change, question, reply_digest)
            reserve_dispatch(change, lease.token, envelope, is_idempotent=is_idempotent)
            change.restart_polling()
            return record.machine.revision

        revision, _ = await context.store.mutate_task(
            stored.ref, mark_answered, Mode.DURABLE, new_lease=lease
        )
        return stored.ref, revision

    return OutgoingMessage(agent, task, stored.record, envelope, commit_reservation)
