"""Test harnesses that run a real receiver with a simulated clock, network and process."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Self

from ..agent.registry import Agents
from ..agent.urls import normalize_agent_url
from ..errors import StoreError
from ..factory import Configuration
from ..outcomes import Outcome
from ..receiver import AsyncReceiver, Receiver
from ..runtime.base import OneShotEvent, Runtime, run_blocking
from ..settings import Settings
from ..store.connection_string import create_database
from ..task.values import Update
from .agent import FakeAgent
from .environment import FakeEnvironment
from .process import FakeProcess
from .runtimes import FakeAsyncRuntime, FakeBlockingRuntime, FakeClockDriver

_MIN_CLOCK_STEP = 0.001
_MAX_CLOCK_STEP = 12 * 3600
"""Seconds. Less than the foreground timeout of one day, so that `advance` never exceeds it."""


class _Webhook:
    """Passes a fake agent's requests to the receiver, and returns each outcome synchronously."""

    def __init__(self, environment: FakeEnvironment, process: FakeProcess) -> None:
        self._run_coroutine = environment.run_without_suspending
        self._process = process
        self._handle_request = AsyncReceiver._from_lifecycle(process.lifecycle).handle

    def post_push(self, binding_id: str, headers: dict[str, str], body: bytes) -> Outcome:
        return self._run_coroutine(self._handle_request(binding_id, headers, body))

    def send_challenge(self, binding_id: str, token: str) -> Outcome:
        query = {"validationToken": token}
        return self._run_coroutine(
            self._handle_request(binding_id, {}, b"", method="GET", query=query)
        )

    def get_correlation_ids(self, task_id: str) -> set[str]:
        record = self._run_coroutine(self._process.context.store.get_task_row(task_id)).record
        message_id = record.dispatch and record.dispatch.message_id
        return {record.remote_id or message_id or "", *record.bindings.states}


class _Harness[R: (Receiver, AsyncReceiver)]:
    _receiver_type: type[R]

    def __init__(
        self,
        on_update: Callable[[Update], object] | None = None,
        *,
        url: str | None = "https://receiver.test/a2a",
        store: str | os.PathLike[str] = ":memory:",
        agents: Agents = (),
        settings: Settings | None = None,
    ) -> None:
        """Create a receiver with these arguments.

        Its jobs start only during `drain`, `advance`, `receiver.wait` and `receiver.watch`.
        """
        self._receiver_type._check_handler(on_update)
        is_async = self._receiver_type is AsyncReceiver
        environment = self._environment = FakeEnvironment(may_suspend=is_async)
        configuration = Configuration.from_arguments(
            url, None, agents, on_update, settings, background=False
        )
        create_runtime: Callable[[], Runtime] = partial(FakeBlockingRuntime, environment)
        if is_async:
            create_runtime = partial(FakeAsyncRuntime, environment, FakeClockDriver(environment))
        database = create_database(store, lambda: environment.now)
        self._process = FakeProcess(
            environment, replace(configuration, opens_streams=True), database, create_runtime
        )
        self.receiver: R = self._receiver_type._from_lifecycle(self._process.lifecycle)

    @property
    def now(self) -> float:
        """The simulated time, in seconds since the epoch. It starts at the system time."""
        return self._environment.now

    def agent(
        self,
        url: str | None = None,
        *,
        signed: bool = False,
        pushes: bool = True,
        streams: bool = False,
        answers_when_done: bool = False,
        lists_tasks: bool = True,
        whole_tasks: bool = False,
        validate_after: float | None = None,
        idempotent: bool = False,
        webhook_error: int | None = None,
        first_contact: bool = False,
    ) -> FakeAgent:
        """Create a fake agent.

        Args:
            url: The agent's base URL, for an application that hard-codes one.
            signed: Sign each push, and declare the JWKS URL in the card.
            pushes: The value of the card's `pushNotifications` capability.
            streams: Support `SubscribeToTask`.
            answers_when_done: Respond to a message only in a terminal or interrupted state.
            lists_tasks: Support `ListTasks`, which recovers a send whose response was lost.
            whole_tasks: Push a full snapshot for each event, as A2A 0.3 agents do.
            validate_after: Seconds until the validation callback that activates a push config.
                With `math.inf`, the agent accepts the config and never uses it.
            idempotent: Ignore a repeated `messageId`, and return its task.
            webhook_error: Reject every request that has a push config, with this JSON-RPC code.
            first_contact: The agent has not yet accepted the receiver's webhook, so its first
                task registers the webhook after the response. `webhook_error` implies this.
        """
        url = normalize_agent_url(url or f"https://agent-{len(self._environment.agents) + 1}.test")
        agent = FakeAgent(
            self._environment,
            _Webhook(self._environment, self._process),
            url,
            signed=signed,
            pushes=pushes,
            streams=streams,
            answers_when_done=answers_when_done,
            lists_tasks=lists_tasks,
            whole_tasks=whole_tasks,
            validate_after=validate_after,
            idempotent=idempotent,
            webhook_error=webhook_error,
        )
        self._environment.agents[url] = agent.handle_request
        if self.receiver.url and not (first_contact or webhook_error):
            self._process.record_accepted_webhook(url)
        return agent

    def sleep(self, seconds: float) -> None:
        """Advance the clock by `seconds` without running jobs, like a slow handler or agent."""
        self._environment.now += seconds

    def restart(self) -> None:
        """Simulate a crash: discard the receiver's memory and connections, but keep the store."""
        self._process.restart()

    @contextmanager
    def store_down(self) -> Iterator[None]:
        """Make every transaction raise `StoreError` inside the `with` block."""
        self._environment.is_store_unavailable = True
        try:
            yield
        finally:
            self._environment.is_store_unavailable = False

    async def _run_due_jobs(self, duplicate: bool) -> None:
        self._process.duplicates_updates = duplicate
        try:
            await self._advance_clock(0, 0, 0, 0)
        finally:
            self._process.duplicates_updates = False

    async def _advance_clock(
        self, seconds: float, minutes: float, hours: float, days: float
    ) -> None:
        environment, process = self._environment, self._process
        deadline = environment.now + seconds + 60 * (minutes + 60 * (hours + 24 * days))
        await process.context.runtime.wait(OneShotEvent(), 0)  # Run the timers that are due.
        while True:
            job_scheduled_event, context = process.get_job_scheduled_event(), process.context
            environment.foreground_wait_seconds = 0
            try:
                due_in = await context.worker.tick(None)
            except StoreError:
                if context is process.context:
                    raise
                continue  # The receiver was restarted during the tick.
            if due_in == 0:
                continue
            is_last_step = environment.now >= deadline
            remaining_seconds = deadline - environment.now
            delay = min(
                remaining_seconds, max(due_in or math.inf, _MIN_CLOCK_STEP), _MAX_CLOCK_STEP
            )
            await context.runtime.wait(job_scheduled_event, delay)
            if is_last_step and not job_scheduled_event.is_set:
                break
        environment.foreground_wait_seconds = 0
        errors, process.handler_errors = process.handler_errors, []
        if errors:
            raise errors[0]


class AsyncHarness(_Harness[AsyncReceiver]):
    """Runs an `AsyncReceiver` on the caller's event loop, with fake agents and a fake clock."""

    _receiver_type = AsyncReceiver

    async def drain(self, *, duplicate: bool = False) -> None:
        """Run the jobs that are due, then raise the first error of the handler, if any.

        With `duplicate`, the handler is called twice for each update.
        """
        await self._run_due_jobs(duplicate)

    async def advance(
        self, seconds: float = 0, *, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> None:
        """Advance the clock by the sum of the arguments, running each job when it is due.

        Then raise the first error of the handler, if any.
        """
        await self._advance_clock(seconds, minutes, hours, days)

    async def close(self) -> None:
        """Close the receiver."""
        await self.receiver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Harness(_Harness[Receiver]):
    """Runs a `Receiver` with fake agents and a fake clock."""

    _receiver_type = Receiver

    def drain(self, *, duplicate: bool = False) -> None:
        """Run the jobs that are due, then raise the first error of the handler, if any.

        With `duplicate`, the handler is called twice for each update.
        """
        run_blocking(self._run_due_jobs(duplicate))

    def advance(
        self, seconds: float = 0, *, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> None:
        """Advance the clock by the sum of the arguments, running each job when it is due.

        Then raise the first error of the handler, if any.
        """
        run_blocking(self._advance_clock(seconds, minutes, hours, days))

    def close(self) -> None:
        """Close the receiver."""
        self.receiver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
