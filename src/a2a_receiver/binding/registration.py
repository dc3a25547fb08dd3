"""The job that checks a task's push config on the agent, and replaces a missing one."""

from contextlib import suppress
from functools import partial

from ..agent.client import AgentClient
from ..context import ReceiverContext
from ..errors import AgentError
from ..store.database import Mode
from ..store.store import Mutation
from ..store.unit_of_work import TaskDeletedError
from ..worker.job import Job
from .mutations import (
    NewBinding,
    apply_push_configs,
    create_binding,
    postpone_binding_check,
    record_registration,
)


async def run_binding_job(context: ReceiverContext, job: Job) -> None:
    """Check the push config of a task that has received no push, and rebind if necessary."""
    record = job.row.record
    assert record.remote_id is not None
    latest_binding_id = list(record.bindings.states)[-1]
    if (binding_row := await context.store.find_binding(latest_binding_id)) is None:
        raise TaskDeletedError
    configs = None
    try:
        client = await context.agents.create_client(job.task, record, job.remaining_seconds)
        try:
            configs = await client.list_push_configs(record.remote_id)
        except AgentError as error:
            if error.status is None or record.polls.failure_count:
                raise
    except AgentError:
        # An outage must not consume a rebind attempt.
        await job.finish(postpone_binding_check)
        return

    # The new binding inherits `jwks_uri`, so a changed card cannot disable signature checks.
    fallback_binding = create_binding(record, binding_row[1].jwks_uri)
    mutation = partial(
        apply_push_configs, configs=configs, fallback_binding=fallback_binding.stored
    )
    if await job.commit(mutation, Mode.DURABLE):
        await job.commit(await register_binding(client, record.remote_id, fallback_binding))
        bindings = (await context.store.get_task_row(job.row.ref)).record.bindings
        for binding_id in set(record.bindings.live_binding_ids) - set(bindings.live_binding_ids):
            with suppress(AgentError):  # Pushes to a superseded binding are rejected anyway.
                await client.delete_push_config(record.remote_id, binding_id)


async def register_binding(
    client: AgentClient, remote_id: str, binding: NewBinding
) -> Mutation[None]:
    """Send a stored `binding` to the agent. Return the mutation that records the result."""
    try:
        await client.create_push_config(remote_id, binding.push_config)
    except AgentError as error:
        return partial(record_registration, binding_id=binding.stored.id, error=error)
    return partial(record_registration, binding_id=binding.stored.id, error=None)
