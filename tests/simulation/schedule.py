"""One seeded simulation: a fault injection phase, then a recovery phase that checks invariants.

Odd seeds run on asyncio, where application calls and pushes are concurrent tasks. Half of those
use the background worker. For all other seeds, the harness runs the ticks. In one seed in seven
the store loses commits, after which only the isolation of tasks is guaranteed.
"""

import asyncio
import inspect
import math
import random
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from a2a_receiver import (
    Agent,
    AgentError,
    AsyncReceiver,
    DispatchUnknown,
    StaleQuestion,
    StoreError,
    UnknownTask,
)
from a2a_receiver.admin import NotApplicable
from a2a_receiver.runtime.base import OneShotEvent, run_blocking
from a2a_receiver.store.database import Mode
from a2a_receiver.testing import AsyncHarness, Harness

from .agents import SimulatedAgents
from .backup import Backup
from .forged_pushes import send_forged_push
from .invariants import (
    InvariantViolationError,
    check_isolation,
    check_no_internal_errors,
    check_safety,
    find_divergence,
)

SECONDS_PER_DAY = 24 * 3600


class InjectedHandlerError(Exception):
    pass


EXPECTED_ERRORS = (
    AgentError,
    DispatchUnknown,
    NotApplicable,
    StaleQuestion,
    StoreError,
    UnknownTask,
    InjectedHandlerError,
)


async def maybe_await(result):
    """Await `result` if it is awaitable, so that the same code drives both receiver types."""
    return await result if inspect.isawaitable(result) else result


class Schedule:
    def __init__(self, seed, store=":memory:"):
        self.random, self.is_async = random.Random(seed), seed % 2 == 1
        options = {"store": store, "agents": self.get_agent_config}
        if self.is_async:
            self.harness = AsyncHarness(self.on_update, **options)
        else:
            self.harness = Harness(lambda update: run_blocking(self.on_update(update)), **options)
        # Start at midnight UTC, so that a seed is reproducible.
        self.harness.sleep(SECONDS_PER_DAY - self.harness.now % SECONDS_PER_DAY)
        self.receiver = self.harness.receiver
        self.is_injecting_faults = False
        self.store_outage = ExitStack()
        self.concurrent_calls = []
        self.previous_contexts = []
        self.has_worker = seed % 4 == 3
        self.loses_commits = seed % 7 == 6 and store == ":memory:"
        self.backup = Backup(self.harness._process._database_proxy.database)
        self.install_store_faults()

        self.agents = SimulatedAgents(self)
        task_count = self.random.randint(1, 3)
        self.agents_by_task_id = {
            f"order-{index}": self.random.choice(self.agents.fake_agents)
            for index in range(task_count)
        }
        self.unanswered_task_ids = {
            task_id for task_id in self.agents_by_task_id if self.sample_bool(0.15)
        }
        self.deadlines = {
            task_id: self.random.choice([5, 60, 400])
            for task_id in self.agents_by_task_id
            if self.sample_bool(0.1)
        }

        # The results that the application has observed.
        self.delivered_updates = defaultdict(list)
        self.watched_updates = defaultdict(list)
        self.canceled_tasks = set()
        self.conflicting_replies = []
        self.accepted_replies = set()
        self.attempted_replies = set()
        self.forbidden_replies = set()
        """The replies that were first attempted after a cancel or the deadline."""
        self.resend_counts = Counter()

    def get_agent_config(self, url):
        (agent,) = (agent for agent in self.agents.fake_agents if agent.url == url)
        return Agent(url, idempotent=agent.options["idempotent"])

    def run(self):
        with check_no_internal_errors():
            if self.is_async:  # The timeout is in real time, to report the seed of a hang.
                asyncio.run(asyncio.wait_for(self.run_phases(), 120))
            else:
                run_blocking(self.run_phases())

    async def run_phases(self):
        try:
            self.is_injecting_faults = True
            self.start_worker()
            steps, weights = zip(*self.get_step_weights().items(), strict=True)
            step_count = self.random.randint(15, 60)
            for step in (self.send_task, *self.random.choices(steps, weights, k=step_count)):
                await self.run_step(step)
            await self.recover_and_check()
        finally:
            self.is_injecting_faults = False
            self.store_outage.close()
            self.kill_contexts(self.previous_contexts)
            await maybe_await(self.harness.close())

    def get_step_weights(self):
        agents = self.agents
        return {
            self.send_task: 5,
            self.send_conflicting_replies: 2,
            self.refresh_tasks: 1,
            self.cancel_task: 0.3,
            self.race_cancel_and_reply: 0.3,
            self.resend_message: 1,
            self.backup.save: 2 * self.loses_commits,
            self.backup.restore: 4 * self.loses_commits,
            self.watch_task: 1,
            self.run_tick: 1,
            self.cancel_random_call: 1,
            self.advance_clock_randomly: 8,
            partial(self.advance_clock, 0): 4,
            self.simulate_agent_outage: 0.4,
            self.simulate_crash: 1,
            self.restart_gracefully: 0.5,
            self.add_process: 1,
            self.suspend_processes: 0.3,
            agents.advance_random_task: 14,
            agents.send_delayed_push: 5,
            agents.cut_connections: 1.5,
            agents.start_other_client_task: 0.5,
            agents.rotate_random_key: 1.5,
            agents.disable_random_endpoints: 1,
            agents.restore_random_agent: 2,
            partial(send_forged_push, self): 3,
        }

    async def run_step(self, step):
        concurrent_steps = (
            self.send_task,
            self.send_conflicting_replies,
            self.refresh_tasks,
            self.cancel_task,
            self.resend_message,
            self.watch_task,
            self.run_tick,
        )
        with self.store_outage:
            if self.should_inject_fault(0.04):
                self.start_store_outage()
            if self.is_async and step in concurrent_steps and self.sample_bool(0.7):
                self.spawn_step(step)
            else:
                await self.try_step(step)
            for _ in range(self.random.choice([0, 0, 1, 2, 4, 9]) if self.is_async else 0):
                await asyncio.sleep(0)

    async def try_step(self, step):
        with suppress(*EXPECTED_ERRORS):
            await maybe_await(step())

    def spawn_step(self, step):
        """Start `step` in an asyncio task, concurrently with the following steps."""
        self.concurrent_calls.append(asyncio.create_task(self.try_step(step)))

    def call_receiver_sync(self, method_name, *arguments):
        """Call the receiver's method `method_name` without yielding to other tasks."""
        method = getattr(AsyncReceiver, method_name)
        return self.harness._environment.run_without_suspending(method(self.receiver, *arguments))

    def get_task_record(self, task_id):
        return self.harness._environment.run_without_suspending(
            self.get_context().store.get_task_row(task_id)
        ).record

    def sample_bool(self, probability):
        return self.random.random() < probability

    def should_inject_fault(self, probability):
        return self.is_injecting_faults and self.sample_bool(probability)

    @contextmanager
    def disable_faults(self):
        previous_value, self.is_injecting_faults = self.is_injecting_faults, False
        try:
            yield
        finally:
            self.is_injecting_faults = previous_value

    # Application

    async def send_task(self, task_id=None):
        task_id = task_id or self.random.choice(list(self.agents_by_task_id))
        url, deadline = self.agents_by_task_id[task_id].url, self.deadlines.get(task_id)
        await maybe_await(self.receiver.send(url, task_id, id=task_id, deadline=deadline))

    async def on_update(self, update):
        if self.should_inject_fault(0.08):
            raise InjectedHandlerError
        self.delivered_updates[update.task_id].append(update)
        if update.kind == "question" and update.task_id not in self.unanswered_task_ids:
            await self.send_reply(update.task_id, update.id, f"yes to {update.text}")
        if self.should_inject_fault(0.02):
            self.simulate_crash()
        if self.should_inject_fault(0.05):
            raise InjectedHandlerError

    async def send_conflicting_replies(self):
        """Reply "no" to each open question in the store, in conflict with the handler's "yes"."""
        for task in await maybe_await(self.receiver.tasks()):
            if task.question and task.id not in self.unanswered_task_ids:
                self.conflicting_replies.append(
                    (task.id, task.question.id, f"no to {task.question.text}")
                )
                await self.send_reply(*self.conflicting_replies[-1])

    async def send_reply(self, task_id, question_id, text):
        if text not in self.attempted_replies and self.is_being_canceled(task_id):
            self.forbidden_replies.add(text)
        self.attempted_replies.add(text)
        await maybe_await(self.receiver.reply(task_id, text, to=question_id))
        self.accepted_replies.add(text)

    def is_being_canceled(self, task_id):
        with self.disable_faults():
            created_at = self.call_receiver_sync("get", task_id).created_at
        deadline = created_at.timestamp() + self.deadlines.get(task_id, math.inf)
        return (task_id, created_at) in self.canceled_tasks or self.harness.now > deadline

    async def race_cancel_and_reply(self):
        for step in self.random.sample([self.cancel_task, self.send_conflicting_replies], 2):
            await self.run_step(step)

    async def resend_message(self):
        task_id = self.random.choice(list(self.agents_by_task_id))
        self.resend_counts[task_id] += 1
        await maybe_await(self.receiver.resend_message(task_id))

    async def refresh_tasks(self):
        for task in await maybe_await(self.receiver.tasks()):
            await maybe_await(self.receiver.get(task.id, refresh=True))

    async def cancel_task(self):
        for task in await maybe_await(self.receiver.tasks(limit=1)):
            started_at = self.harness.now
            task = await maybe_await(self.receiver.cancel(task.id))
            # A task created at this instant may be rejected and recreated with equal `created_at`.
            if task.remote_id or task.created_at.timestamp() < started_at - 0.001:
                self.canceled_tasks.add((task.id, task.created_at))

    async def watch_task(self, task_id=None, timeout=None):
        """Resume `watch` after the last update received, as a browser does after a reload."""
        task_id = task_id or self.random.choice(list(self.agents_by_task_id))
        timeout = self.random.choice([0, 2, 20]) if timeout is None else timeout
        stored_update_ids = {
            update.id for update in await maybe_await(self.receiver.updates(task_id))
        }
        # A rejected send deletes its task and the task's updates.
        watched_updates = self.watched_updates[task_id] = [
            update for update in self.watched_updates[task_id] if update.id in stored_update_ids
        ]
        updates = self.receiver.watch(
            task_id, after=watched_updates[-1].id if watched_updates else None, timeout=timeout
        )
        with suppress(TimeoutError):
            if self.is_async:
                async for update in updates:
                    watched_updates.append(update)
            else:
                for update in updates:
                    watched_updates.append(update)

    def run_tick(self):
        return self.receiver.tick(budget=self.random.choice([None, 0.5, 10]))

    def cancel_random_call(self):
        if pending_calls := [call for call in self.concurrent_calls if not call.done()]:
            self.random.choice(pending_calls).cancel()

    def advance_clock_randomly(self):
        seconds = self.random.choice([0.1, 0.5, 1, 1, 3, 10, 35, 130])
        return self.advance_clock(seconds if self.sample_bool(0.98) else 1000)

    def simulate_agent_outage(self):
        self.agents.disable_random_endpoints()
        return self.advance_clock(self.random.choice([20, 100, 1000]))

    def advance_clock(self, seconds):
        if self.has_worker:
            return self.get_context().runtime.wait(OneShotEvent(), seconds)
        return self.harness.advance(seconds)

    # Process

    def deliver_push(self, push):
        if self.is_async and self.should_inject_fault(0.5):
            for binding_id, headers in push.headers.items():
                self.spawn_step(partial(self.receiver.handle, binding_id, headers, push.body))
        else:
            push.send()

    def get_context(self):
        return self.harness._process.context

    def start_worker(self):
        if self.has_worker:
            self.get_context().worker.start()

    def add_process(self):
        """Switch the application to a new process, while the previous one keeps running jobs."""
        if len(self.previous_contexts) < 2:
            self.previous_contexts.append(self.get_context())
            self.harness._process.lifecycle.reset()
            self.start_worker()

    def suspend_processes(self):
        """Suspend every process for longer than the lease duration."""
        self.harness.sleep(45)

    def simulate_crash(self):
        self.kill_contexts([self.get_context(), *self.previous_contexts])
        self.previous_contexts.clear()
        self.harness.restart()
        self.start_worker()

    def kill_contexts(self, contexts):
        for context in contexts:
            context.runtime.abort_event.set()
            if context.worker._background_handle:
                context.worker._background_handle.cancel()

    async def restart_gracefully(self):
        """Stop the worker as `close` does, but keep the store open, since it may be in memory."""
        try:
            await self.get_context().worker.stop(self.random.choice([0, 1, 25]))
        finally:
            self.simulate_crash()

    def start_store_outage(self):
        self.store_outage.enter_context(self.harness.store_down())

    def install_store_faults(self):
        """Inject crashes and errors before transactions, and errors after commits."""
        environment = self.harness._environment
        database = self.harness._process._database_proxy.database
        check_store_available, run_transaction = environment.check_store_available, database.run

        def check_store_with_faults():
            if self.should_inject_fault(0.002):
                self.simulate_crash()
            elif self.should_inject_fault(0.002):
                raise StoreError("injected failure before the transaction")
            check_store_available()

        def run_with_faults(function, mode, deadline):
            result = run_transaction(function, mode, deadline)
            probability = {Mode.READ: 0, Mode.WRITE: 0.003, Mode.DURABLE: 0.03}[mode]
            if self.should_inject_fault(probability):
                raise StoreError("injected connection failure after a successful commit")
            return result

        environment.check_store_available, database.run = check_store_with_faults, run_with_faults

    # Recovery phase

    async def recover_and_check(self):
        self.is_injecting_faults, agents = False, self.agents
        self.store_outage.close()
        if self.previous_contexts and not self.has_worker:  # Nothing runs their ticks.
            self.simulate_crash()
        for agent in agents.fake_agents:
            agent.come_back()
        for call in self.concurrent_calls:
            await asyncio.wait([call])
            if not call.cancelled():
                call.result()
        # `advance` re-raises earlier handler errors, so discard them here.
        await self.try_step(partial(self.advance_clock, 0))
        while agents.delayed_pushes:
            agents.send_delayed_push()
        if self.loses_commits:
            await self.finish_tasks_and_check_isolation()
            return
        for task_id in self.agents_by_task_id:
            with suppress(DispatchUnknown):
                await self.run_step_with_retry(partial(self.send_task, task_id))
        for reply in self.conflicting_replies:
            with suppress(DispatchUnknown, StaleQuestion):
                await self.run_step_with_retry(partial(self.send_reply, *reply))
        for remote in agents.list_remote_tasks():
            while self.sample_bool(0.8):
                agents.advance_task(remote)
            if self.sample_bool(0.97):
                agents.unblock_pending_response(remote)

        converged_count = 0
        for delay in (2, 40, 330, 330, 330, 330, 3900, 330, 330):
            with suppress(AgentError, DispatchUnknown):  # From a reply, which is retried.
                await maybe_await(self.advance_clock(delay))
            check_safety(self)
            divergence = find_divergence(self)
            converged_count = 0 if divergence else converged_count + 1
            if converged_count == 2:
                break
        else:
            raise InvariantViolationError(
                divergence or "the tasks did not stay converged for two checks"
            )
        for task_id in self.agents_by_task_id:
            await self.watch_task(task_id, timeout=0)
        check_safety(self, is_watch_complete=True)

    async def finish_tasks_and_check_isolation(self):
        for remote in self.agents.list_remote_tasks():
            self.agents.unblock_pending_response(remote)
        await self.try_step(partial(self.advance_clock, 40))
        check_isolation(self)

    async def run_step_with_retry(self, step):
        """Run `step`, retrying once, because a `Retry-After` delay can outlast the faults."""
        try:
            await step()
        except AgentError:
            self.harness.sleep(5)
            await step()


def find_violation(seed):
    """Run the schedule for `seed`, and return a description of its failure, or None."""
    try:
        Schedule(seed).run()
    except InvariantViolationError as error:
        return f"seed {seed}: {error}"
    except Exception as error:
        return f"seed {seed}: {error!r}"
    return None
