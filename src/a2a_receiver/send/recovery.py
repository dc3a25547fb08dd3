"""Recovery of a dispatch with an unknown outcome, by a search or by a resend."""

from contextlib import suppress
from functools import partial

from .. import telemetry
from ..context import ReceiverContext
from ..errors import AgentError, DispatchUnknown, NotApplicable
from ..poll.poller import refresh_task
from ..store.content_cache import StoredTask
from ..store.database import Mode
from ..store.jobs import NewLease
from ..store.tasks import TaskRef
from ..task.change import Change
from ..task.dispatch import get_reserved_dispatch
from ..task.record import Dispatch
from ..task.values import Task
from ..worker.job import Job
from .dispatcher import OutgoingMessage, dispatch_message, wait_for_dispatch
from .mutations import (
    AlreadyReservedError,
    allow_rejected_replies,
    apply_search_result,
    enforce_deadline,
    mark_outcome_unknown,
    postpone_resend,
    prepare_resend,
    record_search_outage,
    reserve_resend,
)
from .search import MessageSearch, SearchResult


async def resend_message(context: ReceiverContext, task_id: str) -> Task:
    """Resend the message of `task_id` if its outcome is unknown, and return the task."""
    await context.store.retry_queue.flush_task_writes(task_id)  # One may be the agent's response.
    stored = await context.store.load_task(task_id)
    telemetry.set_current_task(stored.record)
    if (dispatch := stored.record.unconfirmed_dispatch) is None:
        if stored.record.rejected_reply_digests:
            await context.store.mutate_task(stored.ref, allow_rejected_replies)
        return stored.task
    if not dispatch.is_outcome_unknown:
        with suppress(DispatchUnknown):
            return (await wait_for_dispatch(context, stored.ref, dispatch.question)).task
    return await _resend(context, stored, dispatch)


async def run_dispatch_job(context: ReceiverContext, job: Job, search: MessageSearch) -> None:
    """Recover a dispatch whose sender failed, timed out or crashed.

    A reply needs no search, because the task's next poll finds it in the history.
    """
    dispatch = job.row.record.unconfirmed_dispatch
    if dispatch is None or not dispatch.is_outcome_unknown:
        await job.finish(mark_outcome_unknown)
    elif dispatch.resend_at is None:
        await _search_for_message(context, job, dispatch, search)
    else:
        try:
            # The attempt takes over the lease and records its own outcome, so the job can end.
            await _resend(
                context, await context.store.load_task(job.row), dispatch, has_caller=False
            )
        except AgentError as error:
            await job.finish(partial(postpone_resend, error=error))
        except NotApplicable:
            await job.finish(enforce_deadline)
        except DispatchUnknown:
            pass  # The attempt has recorded its outcome.


async def _resend(
    context: ReceiverContext, stored: StoredTask, dispatch: Dispatch, *, has_caller: bool = True
) -> Task:
    store, previous_token = context.store, dispatch.reservation_token

    def mark_sender_stopped(change: Change) -> None:
        if get_reserved_dispatch(change.record, previous_token):
            mark_outcome_unknown(change)

    async def reserve(lease: NewLease) -> tuple[TaskRef, int]:
        mutation = partial(reserve_resend, token=lease.token, previous_token=previous_token)
        _, commit = await store.mutate_task(stored.ref, mutation, Mode.DURABLE, new_lease=lease)
        return stored.ref, commit.record.machine.revision

    if not dispatch.is_outcome_unknown:
        await store.mutate_task(stored.ref, mark_sender_stopped)
    if dispatch.question:  # Otherwise the reply could answer a later question.
        await refresh_task(context, stored)
    mutation = partial(prepare_resend, token=previous_token)
    if envelope := (await store.mutate_task(stored.ref, mutation)).value:
        with suppress(AlreadyReservedError):
            agent = await context.agents.resolve_agent(stored.record.agent)
            outgoing = OutgoingMessage(
                agent,
                stored.task,
                stored.record,
                envelope,
                reserve,
                is_resend=True,
                has_caller=has_caller,
            )
            return await dispatch_message(context, outgoing)
    return (await store.load_task(stored.ref)).task


async def _search_for_message(
    context: ReceiverContext, job: Job, dispatch: Dispatch, search: MessageSearch
) -> None:
    result, now = SearchResult(), context.store.now()
    try:
        if dispatch.message_id:
            client = await context.agents.create_client(
                job.task, job.row.record, job.remaining_seconds
            )
            if client.can_list_tasks:
                result = await search.find_message(client, job.row.record, dispatch, now)
    except AgentError as error:
        # After 401 or 403, renewed credentials may succeed. Other errors are permanent.
        if error.is_outage or error.status in (401, 403):
            await job.finish(partial(record_search_outage, error=error))
            return
    await job.finish(partial(apply_search_result, **result._asdict()))
