"""Task creation: the task is stored first, and its message is then sent at most once."""

import json
from contextlib import suppress
from datetime import datetime

from .. import telemetry
from ..agent.config import get_allowed_origins
from ..agent.remote import RemoteAgent
from ..agent.urls import get_agent_key
from ..binding.mutations import NewBinding, add_binding, create_binding
from ..context import ReceiverContext
from ..errors import TaskExists
from ..store.jobs import NewLease
from ..store.tasks import TaskRef
from ..store.unit_of_work import TaskDeletedError
from ..task.change import Change
from ..task.diagnosis import format_harmful_webhook_warning
from ..task.events import cancel_unsent_task
from ..task.record import RequestDigests, TaskRecord, TaskSpec, WebhookSupport, build_task_record
from ..task.values import FailureReason, Task
from ..validation import SendArguments, translate_task_errors
from .digests import compute_send_digests, find_difference
from .dispatcher import OutgoingMessage, dispatch_message, wait_for_dispatch
from .mutations import AlreadyReservedError, Envelope, reserve_dispatch


async def send_task(context: ReceiverContext, arguments: SendArguments) -> Task:
    """Create a task and send its message, or return the task of an identical earlier call."""
    call_key = object()
    context.pending_sends[call_key] = arguments
    try:
        while (task := await _try_send_task(context, arguments)) is None:
            pass
    finally:
        del context.pending_sends[call_key]
    return task


async def cancel_pending_send(context: ReceiverContext, task_id: str) -> None:
    """If this process is preparing to send `task_id`, store the task first, as canceled."""
    for arguments in context.pending_sends.copy().values():
        if arguments.id is not None and str(arguments.id) == task_id:
            spec, message, options = arguments.validate()
            await _create_canceled_task(context, spec, compute_send_digests(message, options))
            return


async def _try_send_task(context: ReceiverContext, arguments: SendArguments) -> Task | None:
    """Return the task, or None if a concurrent call created or deleted it."""
    # Without the semaphore, thousands of concurrent sends would block the loop for seconds.
    async with context.agents.get_send_semaphore(arguments.agent):
        spec, message, options = arguments.validate()
        telemetry.set_current_task(spec)
        request = compute_send_digests(message, options)
        task_ref = (
            None if arguments.id is None else await find_existing_task(context, spec, request)
        )
        if task_ref is None and _is_past_deadline(spec, context.store.now()):
            task_ref = await _create_canceled_task(context, spec, request)
        elif task_ref is None:
            with suppress(AlreadyReservedError), translate_task_errors(spec.id):
                return await _dispatch_new_task(context, spec, request, Envelope(message, options))

    # A duplicate call returns the first call's task. If the agent rejected that call, the task is
    # deleted and the ID is available again.
    with suppress(TaskDeletedError):
        return task_ref and (await wait_for_dispatch(context, task_ref)).task
    return None


async def _dispatch_new_task(
    context: ReceiverContext, spec: TaskSpec, request: RequestDigests, envelope: Envelope
) -> Task:
    # A new task fetches the agent card first, so a failed fetch stores nothing.
    agent = await context.agents.resolve_agent(spec.agent)
    record, binding = await prepare_task(
        context, agent, spec, request, context_id=envelope.message.context_id
    )
    if record.is_unpollable:
        envelope = envelope._replace(options=envelope.options | {"returnImmediately": False})
    is_idempotent = agent.config.idempotent
    # An agent may reject a message because of its push config, with an error that proves nothing.
    has_push_config = binding is not None and record.webhook_support is not WebhookSupport.UNKNOWN

    async def reserve(lease: NewLease) -> tuple[TaskRef, int]:
        def initialize_task(change: Change) -> None:
            if not change.record.may_send(change.now):
                cancel_unsent_task(change)
                return
            if binding:
                add_binding(change, binding.stored)
            reserve_dispatch(
                change,
                lease.token,
                envelope,
                is_idempotent=is_idempotent,
                has_push_config=has_push_config,
            )

        commit = await context.store.create_task(record, spec.data, initialize_task, lease)
        if commit is None:
            raise AlreadyReservedError
        if commit.record.finished:
            raise _DeadlinePassedError(commit.ref)
        return commit.ref, record.machine.revision

    outgoing = OutgoingMessage(
        agent, record.to_task(json.loads(spec.data)), record, envelope, reserve
    )
    if binding and has_push_config:
        outgoing.push_config = binding.push_config
    else:
        outgoing.unregistered_binding = binding
    try:
        return await dispatch_message(context, outgoing)
    except _DeadlinePassedError as error:
        return (await context.store.load_task(error.args[0])).task


class _DeadlinePassedError(AlreadyReservedError):
    """The deadline passed while the send was prepared. The argument is the canceled task."""


def _is_past_deadline(spec: TaskSpec, now: float) -> bool:
    return (
        spec.deadline.timestamp() <= now
        if isinstance(spec.deadline, datetime)
        else spec.deadline == 0
    )


async def _create_canceled_task(
    context: ReceiverContext, spec: TaskSpec, request: RequestDigests
) -> TaskRef | None:
    record = build_task_record(
        spec, request, context.store.now(), webhook=None, supports_streaming=False
    )
    commit = await context.store.create_task(record, spec.data, cancel_unsent_task)
    return commit.ref if commit else None


async def find_existing_task(
    context: ReceiverContext, spec: TaskSpec, request: RequestDigests
) -> TaskRef | None:
    """Return the task from an identical request, or None if `spec.id` is unused.

    Raise `TaskExists` if the task was pruned, abandoned or created by a different request.
    """
    # An earlier attempt may have queued the release of its reservation.
    await context.store.retry_queue.flush_task_writes(spec.id)
    task_key, row = await context.store.find_task(spec.id)
    if task_key is None:
        return None
    if row is None:
        problem = "has finished and been pruned; forget() it to reuse the id"
        raise TaskExists(spec.id, problem, "pruned")
    if row.record.failure is FailureReason.ABANDONED:
        problem = "was abandoned by an operator, and will not be resent"
        raise TaskExists(spec.id, problem, "abandoned")
    is_same_agent = get_agent_key(row.record.agent) == get_agent_key(spec.agent)
    if (
        argument := find_difference(row.record, row.data, spec, request)
        if is_same_agent
        else "agent"
    ):
        raise TaskExists(spec.id, f"already exists, with a different value for {argument}")
    return row.ref


async def prepare_task(
    context: ReceiverContext,
    agent: RemoteAgent,
    spec: TaskSpec,
    request: RequestDigests,
    *,
    remote_id: str | None = None,
    context_id: str | None = None,
) -> tuple[TaskRecord, NewBinding | None]:
    """Return a new record, and a binding if the agent can use the webhook. Store neither."""
    card = await agent.get_card(context.settings.request_timeout)
    webhook = context.url if card.supports_push else None
    facts = await context.store.get_agent_facts(spec.agent, webhook, context_id)
    if facts.webhook_support is WebhookSupport.HARMFUL:
        fields = {"task_id": spec.id, "agent": spec.agent}
        context.log.warn("webhook_disabled", format_harmful_webhook_warning(webhook), fields=fields)
        webhook = None
    record = build_task_record(
        spec,
        request,
        context.store.now(),
        webhook=webhook,
        supports_streaming=card.supports_subscription(get_allowed_origins(agent.config)),
        remote_id=remote_id,
    )
    record.webhook_support, record.is_unpollable, record.routing = facts
    return record, create_binding(record, agent.get_jwks_uri()) if webhook else None
