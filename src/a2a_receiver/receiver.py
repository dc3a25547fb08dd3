"""The facade: `AsyncReceiver` and its blocking equivalent, `Receiver`."""

import functools
import inspect
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from . import telemetry
from .agent.card_model import AgentCard
from .agent.config import Agent
from .agent.registry import Agents, get_agent_url
from .agent.urls import normalize_agent_url
from .context import ReceiverContext
from .delivery.deliverer import current_update
from .delivery.mutations import forget_task
from .delivery.waiting import UpdateCursor, explain_task, list_updates, wait_for_task
from .factory import Configuration, create_context
from .lifecycle import CLOSE_TIMEOUT, ReceiverLifecycle
from .outcomes import Outcome
from .poll.poller import refresh_task
from .push.handler import Query, handle_push
from .runtime.aio import AsyncRuntime
from .runtime.base import Runtime, make_blocking, run_blocking
from .runtime.blocking import BlockingRuntime
from .send.cancel import cancel_task
from .send.external_client import attach_event, bind_task, follow_task
from .send.recovery import resend_message
from .send.reply import send_reply
from .send.start import send_task
from .settings import Settings
from .store.connection_string import create_database
from .task.questions import Question
from .task.values import Binding, Explanation, StallReason, Task, Update
from .transport.pool import create_default_transport
from .validation import (
    Deadline,
    SendArguments,
    TaskId,
    build_message,
    build_send_options,
    build_task_filter,
    build_task_spec,
    parse_attached_event,
    translate_task_errors,
    validate_task_id,
)
from .verifier.request import Body, Headers, read_request
from .wire.models import Message, Part, TaskState

type MessageLike = str | Part | Sequence[str | Part] | Message | dict[str, Any]


class _BaseReceiver:
    def __init__(
        self,
        url: str | None = None,
        *,
        store: str | os.PathLike[str],
        agents: Agents = (),
        on_update: Callable[[Update], object] | None = None,
        settings: Settings | None = None,
        background: bool = True,
        namespace: str | None = None,
    ) -> None:
        """Validate the arguments. The store is opened and the worker started on first use.

        Args:
            url: The public base URL of the webhook route, or None to run without a webhook.
            store: The path of a SQLite file, ":memory:", or a postgresql:// URL.
            agents: The agents with a non-default configuration, or a function from URL to `Agent`.
            on_update: Called at least once with each update, in order within each task.
            settings: Durations and limits.
            background: False to start no background worker; the application then calls `tick`.
            namespace: Isolates this application's tasks from others in the same store.
        """
        self._check_handler(on_update)
        configuration = Configuration.from_arguments(
            url, namespace, agents, on_update, settings, background
        )
        database, create_runtime = create_database(store, time.time), self._create_runtime

        def create_process_context() -> ReceiverContext:
            runtime = create_runtime(background)
            transport = create_default_transport(runtime)
            return create_context(configuration, runtime, database, transport)

        self._lifecycle = ReceiverLifecycle(configuration, database, create_process_context)

    @classmethod
    def _from_lifecycle(cls, lifecycle: ReceiverLifecycle) -> Self:
        """Return a receiver that uses an existing `lifecycle`."""
        receiver = cls.__new__(cls)
        receiver._lifecycle = lifecycle
        return receiver

    @property
    def url(self) -> str | None:
        """The base URL of the webhooks, or None if the receiver has no webhook."""
        return self._lifecycle.configuration.url

    @property
    def settings(self) -> Settings:
        """The effective durations and limits."""
        return self._lifecycle.configuration.settings

    def _get_agent_url(self, agent: str | Agent) -> str:
        return get_agent_url(agent, self._lifecycle.configuration.agents)

    @classmethod
    def _check_handler(cls, on_update: object) -> None:
        if on_update is not None and not callable(on_update):
            raise TypeError("on_update must be a callable that accepts an Update")

    @staticmethod
    def _create_runtime(background: bool) -> Runtime:
        return AsyncRuntime()


class AsyncReceiver(_BaseReceiver):
    """Sends tasks to A2A agents and tracks them to a terminal state, by push and by polling."""

    async def start(self) -> None:
        """Open the store and start the background worker. This reopens a closed receiver."""
        await self._lifecycle.start()

    async def close(self, *, timeout: float = CLOSE_TIMEOUT) -> None:
        """Stop the worker and close all connections.

        Due updates, running handlers and pending responses have `timeout` seconds to complete.
        """
        await self._lifecycle.close(timeout)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def send(
        self,
        agent: str | Agent,
        message: MessageLike,
        *,
        id: TaskId | None = None,
        context_id: str | None = None,
        data: Any = None,
        labels: Mapping[str, str] | None = None,
        deadline: Deadline = None,
        metadata: Mapping[str, Any] | None = None,
        accepted_output_modes: Sequence[str] | None = None,
    ) -> Task:
        """Start a task. An `id` is sent at most once: repeating the call returns the same task.

        Raises `AgentError` if the agent definitely did not process `message`, `DispatchUnknown` if
        the outcome is unknown, and `TaskExists` if `id` is in use for a different request.

        Args:
            data: A JSON value that is stored with the task for the application.
            labels: String key-value pairs by which `tasks` can filter.
            deadline: When to request cancellation: seconds or a timedelta from now, or a datetime.
            metadata: Sent to the agent, as is `accepted_output_modes`.
        """
        arguments = SendArguments(
            self._get_agent_url(agent),
            message,
            id,
            context_id,
            data,
            labels,
            deadline,
            metadata,
            accepted_output_modes,
        )
        with telemetry.trace_operation("send"):
            return await send_task(self._lifecycle.ensure_worker_started(), arguments)

    async def reply(
        self,
        id: TaskId,
        message: MessageLike,
        *,
        to: str | Question | None = None,
        metadata: Mapping[str, Any] | None = None,
        accepted_output_modes: Sequence[str] | None = None,
    ) -> Task:
        """Reply to the question `to`, by default the open one. A repeated call sends nothing.

        Raises `StaleQuestion` if the question is no longer open or has a different reply, and
        otherwise the errors of `send`. `question.answer(value)` builds a `message` in the format
        that the agent requires.
        """
        outgoing_message = build_message(message)
        options = build_send_options(metadata, accepted_output_modes)
        to = to.id if isinstance(to, Question) else to
        active_update = current_update.get()
        is_retry = active_update is not None and active_update.attempt > 1
        with translate_task_errors(id) as task_id, telemetry.trace_operation("reply"):
            context = self._lifecycle.ensure_worker_started()
            return await send_reply(
                context, task_id, outgoing_message, options, to, is_retry=is_retry
            )

    async def resend_message(self, id: TaskId) -> Task:
        """Send again the message or reply of the task `id` whose outcome is unknown.

        The agent may run the work twice. If the outcome is known, this only returns the task. If
        the reply was a credential, which is not stored, this reopens its question. Raises
        `NotApplicable` if the task is being canceled, and otherwise the errors of `send`.
        """
        with translate_task_errors(id) as task_id, telemetry.trace_operation("resend"):
            return await resend_message(self._lifecycle.ensure_worker_started(), task_id)

    async def cancel(self, id: TaskId) -> Task:
        """Request cancellation of the task `id`. The worker retries if the agent is unreachable."""
        with translate_task_errors(id) as task_id, telemetry.trace_operation("cancel"):
            return await cancel_task(self._lifecycle.ensure_worker_started(), task_id)

    async def bind(
        self,
        agent: str | Agent,
        *,
        id: TaskId | None = None,
        data: Any = None,
        labels: Mapping[str, str] | None = None,
        deadline: Deadline = None,
    ) -> Binding:
        """Create a task and its webhook for an external client. Pass its response to `attach`."""
        spec = build_task_spec(self._get_agent_url(agent), id, data, labels, deadline)
        return await bind_task(self._lifecycle.ensure_worker_started(), spec)

    async def attach(self, id: TaskId, response: object) -> Task:
        """Apply an external client's send response or stream event, a dict or an SDK object."""
        event = parse_attached_event(response)
        with translate_task_errors(id) as task_id:
            return await attach_event(self._lifecycle.ensure_worker_started(), task_id, event)

    async def follow(
        self,
        agent: str | Agent,
        remote_id: str,
        *,
        id: TaskId | None = None,
        data: Any = None,
        labels: Mapping[str, str] | None = None,
        deadline: Deadline = None,
    ) -> Task:
        """Track the agent's existing task `remote_id`, which may be running or finished."""
        spec = build_task_spec(self._get_agent_url(agent), id, data, labels, deadline)
        with translate_task_errors(spec.id):
            return await follow_task(self._lifecycle.ensure_worker_started(), spec, remote_id)

    async def handle(
        self,
        binding_id: str,
        headers: Headers,
        body: Body,
        *,
        method: str = "POST",
        query: Query = None,
    ) -> Outcome:
        """Process a webhook request. Respond with the outcome's `status`, `headers` and `body`.

        `binding_id` is the last path segment of the URL, and `body` is the raw request body.
        No request content causes an exception.
        """
        request, context = read_request(headers, body), self._lifecycle.ensure_worker_started()
        return await handle_push(context, binding_id.strip("/"), request, method.upper(), query)

    async def get(self, id: TaskId, *, refresh: bool = False) -> Task:
        """Return the stored task `id`.

        With `refresh`, poll the agent first, and raise `AgentError` if the poll fails.
        """
        with translate_task_errors(id) as task_id:
            context = self._lifecycle.get_context()
            stored_task = await context.store.load_task(task_id)
            return (await refresh_task(context, stored_task) if refresh else stored_task).task

    async def get_card(self, agent: str | Agent) -> AgentCard:
        """Return the cached card of `agent`, or raise `AgentError` if it cannot be fetched."""
        url, context = (
            normalize_agent_url(self._get_agent_url(agent)),
            self._lifecycle.get_context(),
        )
        remote = await context.agents.resolve_agent(url)
        return (await remote.get_card(context.settings.request_timeout)).to_model()

    async def tasks(
        self,
        *,
        state: TaskState | str | None = None,
        agent: str | Agent | None = None,
        labels: Mapping[str, str] | None = None,
        stalled: StallReason | str | bool | None = None,
        before: TaskId | None = None,
        limit: int | None = None,
    ) -> list[Task]:
        """Return the stored tasks that match the filters, newest first.

        For the next page, pass the ID of the last task as `before`. `stalled` is a stall reason,
        or True for any reason. Content over 64 KiB is loaded on first access by a blocking read;
        on an event loop, load the task with `get` first.
        """
        task_filter = build_task_filter(
            state, agent.url if isinstance(agent, Agent) else agent, labels, stalled, before, limit
        )
        return await self._lifecycle.get_context().store.list_tasks(task_filter)

    async def updates(self, id: TaskId) -> list[Update]:
        """Return all updates of the task `id`, delivered or not, oldest first."""
        with translate_task_errors(id) as task_id:
            return await list_updates(self._lifecycle.get_context(), task_id)

    async def wait(
        self, id: TaskId, *, timeout: float | None = None, until: Literal["finished"] | None = None
    ) -> Task:
        """Return the task `id` once it has finished or has an open question.

        With `until="finished"`, questions are ignored. After `timeout` seconds, this raises
        `TimeoutError` with the diagnosis, and the task is unchanged.
        """
        if until not in (None, "finished"):
            raise ValueError(f'until must be "finished" or None, not {until!r}')
        with translate_task_errors(id) as task_id:
            context = self._lifecycle.ensure_worker_started()
            return await wait_for_task(context, task_id, timeout, for_questions=not until)

    async def watch(
        self, id: TaskId, *, after: str | None = None, timeout: float | None = None
    ) -> AsyncIterator[Update]:
        """Yield the stored and then the new updates of the task `id`, up to `finished`.

        This includes updates written by other processes. `after` is the ID of the last update
        already received. Raises `TimeoutError` if the task is unfinished after `timeout` seconds.
        """
        with translate_task_errors(id) as task_id:
            cursor = UpdateCursor(self._lifecycle.ensure_worker_started(), task_id, after, timeout)
            while update := await cursor.get_next():
                yield update

    async def explain(self, id: TaskId) -> Explanation:
        """Return a diagnosis of why the task `id` has not finished."""
        with translate_task_errors(id) as task_id:
            return await explain_task(self._lifecycle.get_context(), task_id)

    async def forget(self, id: TaskId) -> None:
        """Delete the task `id` if it exists, and release its ID. The agent is not notified."""
        store = self._lifecycle.get_context().store
        await store.forget_task(validate_task_id(id), forget_task)

    async def tick(self, *, budget: float | None = None) -> float | None:
        """Run the due jobs for at most `budget` seconds. A running handler is never interrupted.

        Returns the seconds until the next job is due, or None if no job is scheduled.
        """
        return await self._lifecycle.get_context().worker.tick(budget)


class Receiver(_BaseReceiver):
    """The blocking equivalent of `AsyncReceiver`. It runs with or without an event loop."""

    start = make_blocking(AsyncReceiver.start)
    close = make_blocking(AsyncReceiver.close)
    send = make_blocking(AsyncReceiver.send)
    reply = make_blocking(AsyncReceiver.reply)
    resend_message = make_blocking(AsyncReceiver.resend_message)
    cancel = make_blocking(AsyncReceiver.cancel)
    bind = make_blocking(AsyncReceiver.bind)
    attach = make_blocking(AsyncReceiver.attach)
    follow = make_blocking(AsyncReceiver.follow)
    handle = make_blocking(AsyncReceiver.handle)
    get = make_blocking(AsyncReceiver.get)
    get_card = make_blocking(AsyncReceiver.get_card)
    tasks = make_blocking(AsyncReceiver.tasks)
    updates = make_blocking(AsyncReceiver.updates)
    wait = make_blocking(AsyncReceiver.wait)
    explain = make_blocking(AsyncReceiver.explain)
    forget = make_blocking(AsyncReceiver.forget)
    tick = make_blocking(AsyncReceiver.tick)

    def watch(
        self, id: TaskId, *, after: str | None = None, timeout: float | None = None
    ) -> Iterator[Update]:
        """Yield the stored and then the new updates of the task `id`, up to `finished`.

        This includes updates written by other processes. `after` is the ID of the last update
        already received. Raises `TimeoutError` if the task is unfinished after `timeout` seconds.
        """
        with translate_task_errors(id) as task_id:
            cursor = UpdateCursor(self._lifecycle.ensure_worker_started(), task_id, after, timeout)
            while update := run_blocking(cursor.get_next()):
                yield update

    @functools.cached_property
    def _async_delegate(self) -> AsyncReceiver:
        """Implements the methods. On a `BlockingRuntime`, its coroutines never suspend."""
        return AsyncReceiver._from_lifecycle(self._lifecycle)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @classmethod
    def _check_handler(cls, on_update: object) -> None:
        super()._check_handler(on_update)
        if inspect.iscoroutinefunction(on_update):
            raise TypeError("on_update is async; use AsyncReceiver, or pass a synchronous function")

    @staticmethod
    def _create_runtime(background: bool) -> Runtime:
        return BlockingRuntime(threads=background)
