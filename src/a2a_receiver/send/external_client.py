"""`bind`, `attach` and `follow`: tracking of tasks that an external client sends or has sent."""

import json
from functools import partial

from ..binding.mutations import add_binding
from ..binding.registration import register_binding
from ..context import ReceiverContext
from ..errors import TaskExists
from ..poll.poller import try_refresh_task
from ..task.change import Change
from ..task.events import UNKNOWN_REVISION, ReceivedEvent, apply_event
from ..task.record import Dispatch, RequestDigests, TaskSpec
from ..task.values import Binding, Source, Task
from ..wire.models import Event, TaskSnapshot
from .reply_mutations import record_external_reply
from .start import find_existing_task, prepare_task

_BOUND_REQUEST = RequestDigests("bound")


async def bind_task(context: ReceiverContext, spec: TaskSpec) -> Binding:
    if await find_existing_task(context, spec, _BOUND_REQUEST) is None:
        agent = await context.agents.resolve_agent(spec.agent)
        record, binding = await prepare_task(context, agent, spec, _BOUND_REQUEST)

        def initialize_task(change: Change) -> None:
            if binding:
                add_binding(change, binding.stored)
                change.record.webhook_sent_at = change.now
            change.record.dispatch = Dispatch(change.now + change.settings.binding_timeout)

        if await context.store.create_task(record, spec.data, initialize_task):
            if binding is None:
                return Binding(spec.id, None, None, None)
            return Binding(spec.id, binding.stored.id, binding.stored.url, binding.push_config)
    raise TaskExists(spec.id, "already exists")


async def attach_event(context: ReceiverContext, task_id: str, event: Event | None) -> Task:
    store = context.store
    row = await store.get_task_row(task_id)
    if event is None:
        return (await store.load_task(row)).task
    mutation = partial(_apply_attached_event, event=event)
    _, commit = await store.mutate_task(row.ref, mutation, returns_row=True)
    stored = await store.load_task(commit.row)
    if stored.record.has_standalone_message:
        stored = await try_refresh_task(context, stored)
    return stored.task


async def follow_task(context: ReceiverContext, spec: TaskSpec, remote_id: str) -> Task:
    request = RequestDigests(f"follow {remote_id}")
    while (task_ref := await find_existing_task(context, spec, request)) is None:
        await _adopt_remote_task(context, spec, request, remote_id)
    return (await context.store.load_task(task_ref)).task


async def _adopt_remote_task(
    context: ReceiverContext, spec: TaskSpec, request: RequestDigests, remote_id: str
) -> None:
    agent = await context.agents.resolve_agent(spec.agent)
    record, binding = await prepare_task(context, agent, spec, request, remote_id=remote_id)
    client = await context.agents.create_client(record.to_task(json.loads(spec.data)), record)
    snapshot = await client.get_task(remote_id)
    binding = None if snapshot.has_ended else binding

    def initialize_task(change: Change) -> None:
        if binding:
            add_binding(change, binding.stored)
            change.record.webhook_sent_at = change.now
        _adopt_task(change, snapshot)
        change.set_routing(client.get_routing())

    commit = await context.store.create_task(record, spec.data, initialize_task)
    if commit and binding:
        await context.store.mutate_task(
            commit.ref, await register_binding(client, remote_id, binding)
        )


def _adopt_task(change: Change, snapshot: TaskSnapshot) -> None:
    """Initialize the record from the `snapshot` of a task that already exists on the agent."""
    change.record.has_response = True
    change.restart_polling()
    apply_event(change, ReceivedEvent(snapshot, Source.POLL, change.record.machine.revision))


def _apply_attached_event(change: Change, event: Event) -> None:
    """Apply `event` from an external client. Raise `ValueError` if it is for another task."""
    record = change.record
    if record.remote_id and event.task_id not in (None, record.remote_id):
        raise ValueError(f"the response is for a different task than {record.id!r}")
    if record.stream and not isinstance(event, TaskSnapshot):
        record.stream = None  # The external client has its own stream.
    record_external_reply(change, event)
    apply_event(change, ReceivedEvent(event, Source.RESPONSE, UNKNOWN_REVISION))
