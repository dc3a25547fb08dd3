"""The poll job and explicit refreshes, which synchronize a task even if pushes are lost."""

from contextlib import suppress
from functools import partial

from .. import telemetry
from ..binding_tracker import BindingState
from ..context import ReceiverContext
from ..errors import AgentError
from ..store.content_cache import StoredTask
from ..task.diagnosis import format_no_push_hint
from ..task.record import TaskRecord
from ..task.values import Task
from ..worker.job import Job
from .mutations import (
    PollResponse,
    PollStart,
    apply_poll_response,
    record_aborted_poll,
    record_poll_failure,
    record_refresh_failure,
)

_MIN_POLL_TIMEOUT = 5
"""Seconds. A poll aborted sooner by the tick `budget` does not increment `failure_count`."""


async def run_poll_job(context: ReceiverContext, job: Job) -> None:
    """Run a scheduled poll or a reconciliation poll."""
    record, started_at = job.row.record, context.runtime.monotonic()
    start = PollStart.from_record(record)

    try:
        response = await _fetch_snapshot(context, job.task, record, job.remaining_seconds)
    except AgentError as error:
        elapsed_seconds = context.runtime.monotonic() - started_at
        if (
            job.stop_event.is_set
            or 0.9 * job.remaining_seconds <= elapsed_seconds < _MIN_POLL_TIMEOUT
        ):
            await job.finish(record_aborted_poll)
        else:
            await job.finish(partial(record_poll_failure, start=start, error=error))
        return

    # This also schedules the next poll.
    await job.finish(partial(apply_poll_response, start=start, response=response))

    # A webhook that received no push before the terminal state is probably misconfigured.
    is_awaiting_first_push = record.bindings.state in (BindingState.PENDING, BindingState.CONFIRMED)
    # At the first poll after a separate registration, the task may have ended before that.
    was_push_expected = record.polls.last_poll_at or not record.polls.request_count
    if (
        is_awaiting_first_push
        and was_push_expected
        and response.snapshot.has_ended
        and not record.finished
    ):
        message = f"task {record.id!r} is terminal, and {format_no_push_hint(record)}"
        context.log.warn("no_push", message, fields={"task_id": record.id, "agent": record.agent})


async def refresh_task(context: ReceiverContext, stored: StoredTask) -> StoredTask:
    """Poll the agent now and return the updated task. Raise `AgentError` if the poll fails."""
    if not stored.record.needs_polling:
        return stored
    store, start = context.store, PollStart.from_record(stored.record)
    try:
        response = await _fetch_snapshot(context, stored.task, stored.record)
    except AgentError as error:
        await store.mutate_task(stored.ref, partial(record_refresh_failure, error=error))
        raise
    mutation = partial(apply_poll_response, start=start, response=response)
    _, commit = await store.mutate_task(stored.ref, mutation, returns_row=True)
    return await store.load_task(commit.row)


async def try_refresh_task(context: ReceiverContext, stored: StoredTask) -> StoredTask:
    """Like `refresh_task`, but return the stored task if the poll fails."""
    with suppress(AgentError):
        return await refresh_task(context, stored)
    return await context.store.load_task(stored.ref)


async def _fetch_snapshot(
    context: ReceiverContext, task: Task, record: TaskRecord, timeout: float | None = None
) -> PollResponse:
    assert task.remote_id is not None
    try:
        with telemetry.trace_operation("poll", task):
            client = await context.agents.create_client(task, record, timeout)
            return PollResponse(await client.get_task(task.remote_id), client.get_routing())
    except AgentError:
        context.agents.expire_card_early(task.agent)
        raise
