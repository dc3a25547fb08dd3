"""A simulated receiver process, which the harness can kill and restart."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..context import ReceiverContext
from ..delivery.deliverer import Handler
from ..errors import DispatchUnknown, StaleQuestion, StoreError
from ..factory import Configuration, create_context
from ..lifecycle import ReceiverLifecycle
from ..runtime.base import CallbackError, OneShotEvent, Runtime, run_blocking
from ..store.agents import AgentTable
from ..store.database import STORE_TIMEOUT, Database, Mode, Transaction, TransactionFunction
from ..store.unit_of_work import CommitResult
from ..task.record import WebhookSupport
from ..task.values import Update
from .environment import FakeEnvironment, Timer
from .transport import FakeTransport


class FakeProcess:
    """Owns the receiver's lifecycle and replaces its context. Jobs start only during a tick."""

    def __init__(
        self,
        environment: FakeEnvironment,
        configuration: Configuration,
        database: Database,
        create_runtime: Callable[[], Runtime],
    ) -> None:
        self.handler_errors: list[BaseException] = []
        self.duplicates_updates = False
        """Whether the handler is called twice for each update."""
        self._configuration = configuration
        self._create_runtime = create_runtime
        self._is_async = environment.may_suspend
        self._job_scheduled_event = OneShotEvent()
        self._environment = environment
        self._renewal_timer: Timer | None = None
        self._database_proxy = _DatabaseProxy(environment, database)
        self.lifecycle = ReceiverLifecycle(configuration, database, self._create_context)

    @property
    def context(self) -> ReceiverContext:
        return self.lifecycle.get_context()

    def get_job_scheduled_event(self) -> OneShotEvent:
        """Return an event that is set when the next job is scheduled, or on a restart."""
        if self._job_scheduled_event.is_set:
            self._job_scheduled_event = OneShotEvent()
        return self._job_scheduled_event

    def record_accepted_webhook(self, agent: str) -> None:
        """Store that `agent` has accepted the webhook, as an earlier task would have."""
        configuration = self._configuration

        def write_support(tx: Transaction) -> None:
            table = AgentTable(tx, configuration.namespace)
            table.put_webhook_support(agent, configuration.url, WebhookSupport.ACCEPTED)

        deadline = time.monotonic() + STORE_TIMEOUT
        self._database_proxy.database.run(write_support, Mode.WRITE, deadline)

    def restart(self) -> None:
        """Disconnect the context from the store and the network, and create a new one."""
        old_context = self.context
        self._database_proxy.is_disconnected = True
        self._database_proxy = _DatabaseProxy(self._environment, self._database_proxy.database)
        self.lifecycle.reset()
        old_context.runtime.abort_event.set()
        for execution in old_context.worker.executions.list_other_executions():
            if execution.queue and execution.handle:
                execution.handle.cancel()
        self._job_scheduled_event.set()

    def _create_context(self) -> ReceiverContext:
        configuration, runtime = self._configuration, self._create_runtime()
        if configuration.on_update:
            handler = partial(self._call_handler, configuration.on_update, self._database_proxy)
            on_update = handler if self._is_async else lambda update: run_blocking(handler(update))
            configuration = replace(configuration, on_update=on_update)
        transport = FakeTransport(self._environment, runtime)
        context = create_context(configuration, runtime, self._database_proxy, transport)
        context.store.add_commit_listener(self._on_commit)
        return context

    async def _call_handler(self, handler: Handler, proxy: _DatabaseProxy, update: Update) -> None:
        """Call `handler` unless `proxy` is disconnected, and add its error to `handler_errors`."""
        try:
            for _ in range(1 + self.duplicates_updates):
                proxy.check_connected()
                await self.context.runtime.call_function(handler, update)
        except Exception as error:
            # These errors are not handler failures: the delivery is not retried.
            is_other_dispatch = (
                isinstance(error, DispatchUnknown) and error.task_id != update.task_id
            )
            if not (proxy.is_disconnected or is_other_dispatch or isinstance(error, StaleQuestion)):
                # `pytest.fail` raises a `BaseException`, which the runtime wraps.
                is_wrapped = isinstance(error, CallbackError)
                self.handler_errors.append(error.__cause__ or error if is_wrapped else error)
            raise

    def _on_commit(self, result: CommitResult) -> None:
        if result.jobs.scheduled:  # Wake the callers that run the worker's ticks, to scan again.
            self._job_scheduled_event.set()
            self.context.store.watcher.notify_change(result.task_key)
        self._schedule_lease_renewal()

    def _schedule_lease_renewal(self) -> None:
        if self._renewal_timer is None:
            self._renewal_timer = self._environment.call_later(
                self._configuration.settings.lease / 4, self._renew_leases
            )

    def _renew_leases(self) -> None:
        """Renew the leases of slow sends between ticks, as a background worker would."""
        self._renewal_timer = None
        executions = self.context.worker.executions
        if executions.list_other_executions():
            self._schedule_lease_renewal()
            with suppress(StoreError):
                self._environment.run_without_suspending(executions.renew_leases())


class _DatabaseProxy:
    """One context's access to `database`. It fails during `store_down` and after a restart."""

    def __init__(self, environment: FakeEnvironment, database: Database) -> None:
        self.database = database
        self.max_writers = database.max_writers
        self.is_disconnected = False
        self._environment = environment

    @property
    def is_closed(self) -> bool:
        return self.database.is_closed

    @is_closed.setter
    def is_closed(self, is_closed: bool) -> None:
        self.database.is_closed = is_closed

    def check_connected(self) -> None:
        if self.is_disconnected:
            raise StoreError("the harness restarted the receiver during this call")

    def now(self) -> float:
        return self.database.now()

    def run[T](self, function: TransactionFunction[T], mode: Mode, deadline: float) -> T:
        if not self.is_disconnected:
            self._environment.check_store_available()
        self.check_connected()
        return self.database.run(function, mode, deadline)

    def listen(self, on_change: Callable[[int], None]) -> float:
        return self.database.listen(on_change)

    def close(self) -> None:
        if not self.is_disconnected:
            self.database.close()
