"""At-most-once dispatch of one message.

A dispatch has three outcomes: accepted; definitely rejected, which releases the reservation; or
unknown. The reservation is committed immediately before the first byte is written, to minimize the
window in which a crash leaves an unknown outcome. The request runs as a worker job, so it continues
after the caller stops waiting.
"""

import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..agent.client import AgentClient
from ..agent.remote import RemoteAgent
from ..agent.sending import send_message
from ..binding.mutations import NewBinding
from ..binding.registration import register_binding
from ..context import ReceiverContext
from ..delivery.waiting import wait_until
from ..errors import AgentError, ReceiverError, StoreError, UnknownTask
from ..poll.poller import try_refresh_task
from ..runtime.base import AnyCoroutine, OneShotEvent
from ..store.content_cache import StoredTask
from ..store.database import Mode
from ..store.jobs import Lease, NewLease
from ..store.retry_queue import Write
from ..store.store import Mutation
from ..store.tasks import TaskRef
from ..store.unit_of_work import TaskDeletedError
from ..stream.mutations import apply_streaming_send_event, record_streaming_send_end
from ..task.change import Change
from ..task.diagnosis import JobState
from ..task.record import TaskRecord
from ..task.schedule import JobKind
from ..task.values import FailureReason, Task
from ..wire.models import TERMINAL_STATES, Event, StatusUpdate
from ..worker.job import JobExecution
from .mutations import (
    AlreadyReservedError,
    Envelope,
    abort_dispatch,
    apply_send_response,
    build_unknown_error,
    build_unknown_error_for,
    get_dispatch_timeout,
    record_send_failure,
)


@dataclass(repr=False)
class OutgoingMessage:
    """A message and the parameters of its dispatch."""

    agent: RemoteAgent
    task: Task
    record: TaskRecord
    envelope: Envelope
    reserve: Callable[[NewLease], AnyCoroutine[tuple[TaskRef, int]]]
    """Commit the reservation. Return `(task_ref, revision)` or raise `AlreadyReservedError`."""
    push_config: dict[str, Any] | None = None
    """The push config to send with the message."""
    unregistered_binding: NewBinding | None = None
    """The binding to register after the response, if the agent might reject its push config."""
    is_resend: bool = False
    has_caller: bool = True
    """False if a job sends it, which neither waits for the response nor can report a rejection."""


async def dispatch_message(context: ReceiverContext, outgoing: OutgoingMessage) -> Task:
    """Send `outgoing` and return its task.

    If no response arrives within `request_timeout` and the worker outlives this call, return the
    task's current state while the request continues in the background.
    """
    runtime = context.runtime
    semaphore = outgoing.agent.send_semaphore
    await semaphore.acquire()
    try:
        # Create the client here, so that `auth_for` runs in the caller's thread and database
        # transaction.
        attempt = _DispatchAttempt(
            context, await context.agents.create_client(outgoing.task, outgoing.record), outgoing
        )
    except BaseException:
        semaphore.release()
        raise
    try:
        await context.worker.start_caller_job(attempt.run, on_done=semaphore.release)
        await runtime.wait(
            OneShotEvent.create_any([attempt.reserved_event, attempt.result_event]), math.inf
        )
        timeout = context.settings.request_timeout if outgoing.has_caller else 0
        await runtime.wait(
            attempt.result_event, timeout if context.worker.has_background_execution else math.inf
        )
        attempt.has_caller_timed_out = not attempt.result_event.is_set
        if attempt.has_caller_timed_out:
            with suppress(RuntimeError):  # Without a thread, `response_timeout` ends the request.
                runtime.spawn(attempt.abort_when_finished())
        if attempt.is_recording_failure:
            await runtime.wait(attempt.result_event, math.inf)
    finally:
        attempt.has_caller_exited = True
    if attempt.error:
        raise attempt.error
    return (attempt.result or await context.store.load_task(attempt.task_ref)).task


async def wait_for_dispatch(
    context: ReceiverContext, task_ref: TaskRef, question: str | None = None
) -> StoredTask:
    """Wait until another call's dispatch for `question` is confirmed, and return the task.

    `question` is None for the task's first message. Raise `DispatchUnknown` if the sender timed out
    or crashed. If the sender is still waiting for a slow response, return the task's current state,
    as `dispatch_message` does.
    """

    def is_resolved(record: TaskRecord) -> bool:
        dispatch = record.unconfirmed_dispatch
        return dispatch is None or dispatch.question != question or dispatch.is_outcome_unknown

    record = (await context.store.get_task_row(task_ref)).record
    if record.dispatch and not is_resolved(record):
        remaining_seconds = record.dispatch.deadline - context.store.now()
        if not await wait_until(context, task_ref, is_resolved, remaining_seconds, runs_jobs=False):
            jobs = await _get_jobs(context, record.id)
            dispatch_job = jobs.get(JobKind.DISPATCH)
            if dispatch_job and dispatch_job.is_running(context.store.now()):
                return await context.store.load_task(task_ref)
    stored = await context.store.load_task(task_ref)
    if stored.record.failure is FailureReason.DISPATCH_UNKNOWN:
        raise build_unknown_error(stored.record)
    dispatch = stored.record.unconfirmed_dispatch
    if dispatch and dispatch.question == question:
        will_be_resent = dispatch.resend_at is not None or not dispatch.is_outcome_unknown
        if not (dispatch.is_idempotent and will_be_resent):
            raise build_unknown_error(stored.record)
    return stored


async def _get_jobs(context: ReceiverContext, task_id: str) -> dict[JobKind, JobState]:
    try:
        return (await context.store.get_task_details(task_id)).jobs
    except UnknownTask:  # The agent rejected the message, which deleted the task.
        raise TaskDeletedError from None


class _DispatchAttempt:
    """The reservation, request and response of one message."""

    def __init__(
        self, context: ReceiverContext, client: AgentClient, outgoing: OutgoingMessage
    ) -> None:
        self.reserved_event = OneShotEvent()
        self.result_event = OneShotEvent()
        """Set when `result` or `error` is available to the caller."""
        self.result: StoredTask | None = None
        self.error: BaseException | None = None
        self.has_caller_exited = False
        """The call has returned or was cancelled, so nothing may be reserved."""
        self.has_caller_timed_out = False
        """The call has already returned the task, so a rejection must be reported as an update."""
        self.is_recording_failure = False
        """The call must wait for the failure, which may release the task ID."""
        self.task_ref = TaskRef(0, "")
        self._context = context
        self._store = context.store
        self._outgoing = outgoing
        self._client = client
        self._token = secrets.token_hex(8)
        self._base_revision = 0
        self._is_streamed = False
        self._terminal_event: StatusUpdate | None = None
        self._abort_event = OneShotEvent()

    async def run(self, execution: JobExecution) -> None:
        try:
            try:
                await self._send_request(execution)
            except AgentError as error:
                await self._record_failure(error)
        except StoreError as store_error:
            self.error = (
                self._build_unknown_error(store_error)
                if self.reserved_event.is_set
                else store_error
            )
        except Exception as error:
            self.error = error
            is_unexpected = not isinstance(error, ReceiverError | AlreadyReservedError)
            if is_unexpected and (self.has_caller_exited or self.result):
                raise  # No caller receives it, so the worker logs it.
        finally:
            if not (self.result or self.error):
                self.error = self._build_unknown_error("the call was interrupted")
            self.result_event.set()

    async def abort_when_finished(self) -> None:
        """Free the connection once the task has finished by push, since the response may be lost.

        An earlier abort could stop the work, on an agent that ties it to the request.
        """
        runtime = self._context.runtime
        while not (self.result_event.is_set or self._abort_event.is_set):
            try:
                with suppress(StoreError):
                    if (await self._store.get_task_row(self.task_ref)).record.finished:
                        self._abort_event.set()
            except TaskDeletedError:
                return
            await runtime.wait(self.result_event, self._context.settings.request_timeout)

    async def _send_request(self, execution: JobExecution) -> None:
        outgoing = self._outgoing
        try:
            await send_message(
                self._client,
                outgoing.envelope.message,
                outgoing.envelope.options,
                outgoing.push_config,
                before_write=partial(self._reserve_dispatch, execution),
                on_event=self._record_event,
                abort_event=self._abort_event,
            )
        finally:
            if self._is_streamed:
                await self._mutate_task(
                    partial(record_streaming_send_end, terminal_event=self._terminal_event)
                )

    async def _reserve_dispatch(self, execution: JobExecution) -> None:
        context = self._context
        if self.reserved_event.is_set:  # An auth flow repeats a rejected request.
            record = (await self._store.get_task_row(self.task_ref)).record
            if not record.may_send(self._store.now()):
                raise AgentError("the task was canceled while its credentials were renewed")
            return
        if self.has_caller_exited:
            raise AgentError("the call was cancelled before the message was sent")
        if context.worker.is_stopping and not execution.is_nested_in_job:
            raise StoreError("the receiver is closing; the message was not sent")
        lease_duration = context.settings.lease
        if not context.worker.has_background_execution:  # No worker will renew the lease.
            lease_duration = get_dispatch_timeout(context.settings.request_timeout)
        try:
            self.task_ref, self._base_revision = await self._outgoing.reserve(
                NewLease(JobKind.DISPATCH, self._token, lease_duration)
            )
        except StoreError:
            # The commit may have succeeded, and only this process knows that nothing was sent.
            self._store.retry_queue.enqueue_write(
                self._release_if_committed, self._outgoing.task.id
            )
            raise
        context.worker.executions.set_lease(
            execution, Lease(self.task_ref.task_key, JobKind.DISPATCH, self._token)
        )
        self.reserved_event.set()

    async def _record_event(self, event: Event) -> None:
        if self.result:
            await self._record_later_event(event)
            return
        mutation = partial(
            apply_send_response,
            token=self._token,
            response=event,
            base_revision=self._base_revision,
            is_resend=self._outgoing.is_resend,
            routing=self._client.get_routing(),
        )
        write = partial(self._store.mutate_task, self.task_ref, mutation, returns_row=True)
        stored = await self._store.load_task((await self._write_or_enqueue(write)).commit.row)
        if binding := self._outgoing.unregistered_binding:
            stored = await self._register_binding(stored, binding)
        if stored.record.has_standalone_message:
            stored = await try_refresh_task(self._context, stored)
        self.result = stored
        self.result_event.set()

    async def _register_binding(self, stored: StoredTask, binding: NewBinding) -> StoredTask:
        """Register `binding`, also for a terminal task, to learn whether the agent accepts it."""
        if stored.record.remote_id is None:
            return stored
        mutation = await register_binding(self._client, stored.record.remote_id, binding)
        with suppress(StoreError):  # The response is stored, and the binding job checks the rest.
            _, commit = await self._store.mutate_task(self.task_ref, mutation, returns_row=True)
            return await self._store.load_task(commit.row)
        return stored

    async def _record_later_event(self, event: Event) -> None:
        """Record an event after the first, from an agent that supports only the streaming send."""
        self._is_streamed = True
        if isinstance(event, StatusUpdate) and event.status.state in TERMINAL_STATES:
            # Agno sends the result after the terminal status, and does not implement GetTask.
            self._terminal_event = event
        else:
            await self._mutate_task(partial(apply_streaming_send_event, event=event))

    async def _record_failure(self, error: AgentError) -> None:
        if not self.reserved_event.is_set:
            raise error
        if self._abort_event.is_set:
            return
        self.is_recording_failure = True
        envelope = self._outgoing.envelope
        may_release = self._outgoing.has_caller and not self.has_caller_timed_out
        if envelope.is_credential and error.status is not None:  # The agent's text may quote it.
            error.args = (f"the reply got HTTP {error.status}, error {error.code}",)
        if envelope.question and error.status is not None and not error.refused:
            # Some agents run a reply and then return an error, which a poll can reveal.
            with suppress(StoreError):
                await try_refresh_task(self._context, await self._store.load_task(self.task_ref))

        def mutation(change: Change) -> Exception | None:
            change.set_routing(self._client.get_routing())  # The search needs it.
            return record_send_failure(change, self._token, error, may_release=may_release)

        try:
            caller_error = await self._write_or_enqueue(partial(self._mutate_task, mutation))
        except StoreError:
            if not (may_release and error.refused):
                raise
            caller_error = error  # The queued write releases the reservation.
        if caller_error:
            raise caller_error
        self.result = self.result or await self._store.load_task(self.task_ref)

    async def _release_if_committed(self) -> None:
        if task_ref := await self._store.find_committed_task(self._outgoing.task.id):
            mutation = partial(abort_dispatch, token=self._token)
            await self._store.mutate_task(task_ref, mutation, Mode.DURABLE)

    async def _mutate_task[T](self, mutation: Mutation[T]) -> T:
        return (await self._store.mutate_task(self.task_ref, mutation)).value

    async def _write_or_enqueue[T](self, write: Write[T]) -> T:
        return await self._store.retry_queue.write_or_enqueue(write, self._outgoing.task.id)

    def _build_unknown_error(self, cause: object) -> Exception:
        if isinstance(cause, StoreError):
            cause = f"the agent's response is not yet stored: {cause}"
        return build_unknown_error_for(self._outgoing.task.id, cause)
