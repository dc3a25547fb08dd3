"""The harness's clock, restarts, and propagation of errors to the test."""

import asyncio
import gc
import threading
import weakref

import httpx
import pytest

from a2a_receiver import DispatchUnknown
from a2a_receiver.testing import AsyncHarness, Harness


def test_slow_send_delivers_no_updates_before_drain(harness, delivered_updates):
    agent = harness.agent(answers_when_done=True)
    harness.receiver.send(agent.url, "Do it", id="t")
    assert (delivered_updates, agent.requests) == ([], ["card", "SendMessage"])
    harness.drain()
    assert [update.kind for update in delivered_updates] == ["status"]


def test_single_drain_sends_replies_from_many_handlers():
    def approve_question(update):
        if update.kind == "question":
            harness.receiver.reply(update.task_id, "yes", to=update.id)

    with Harness(approve_question) as harness:
        agent = harness.agent()
        for index in range(70):
            agent.task(harness.receiver.send(agent.url, "Do it", id=str(index)).id).ask("Approve?")
        harness.drain()
    assert [remote.received for remote in agent.tasks] == [["Do it", "yes"]] * 70


def test_pytest_fail_in_fake_agent_propagates_to_test(harness):
    agent = harness.agent(pushes=False)
    harness.receiver.send(agent.url, "Do it")
    agent.intercept = lambda name, respond: pytest.fail(f"{name} was called")
    with pytest.raises(pytest.fail.Exception, match="GetTask was called"):
        harness.advance(1)


def test_restart_stops_handler_calls_until_leases_expire():
    def restart_on_first_call(update):
        call_timestamps.append(harness.now)
        if len(call_timestamps) == 1:
            harness.restart()

    call_timestamps = []
    with Harness(restart_on_first_call) as harness:
        agent, started_at = harness.agent(), harness.now
        for _ in range(2):
            harness.receiver.send(agent.url, "Do it")
        harness.advance(31)
    assert [called_at - started_at for called_at in call_timestamps] == [0, 30, 30]


@pytest.mark.parametrize("error", [{"code": -32602}, {"status": 424}, {"code": -32601}])
def test_fail_response_processes_message_and_raises_dispatch_unknown(harness, error):
    agent = harness.agent(pushes=False)
    agent.fail_response(**error)
    with pytest.raises(DispatchUnknown) as exception_info:
        harness.receiver.send(agent.url, "Do it", id="t")
    assert {name: getattr(exception_info.value, name) for name in error} == error
    assert agent.task("t").received == ["Do it"]


def test_history_message_becomes_task_text(harness):
    agent = harness.agent()
    remote = agent.task(harness.receiver.send(agent.url, "Six times seven?", id="t").id)
    remote.say("42")
    remote.complete()
    assert harness.receiver.wait("t").text == "42"


def test_stream_is_closed_when_intercept_replaces_response(harness):
    agent = harness.agent(pushes=False, streams=True)
    harness.receiver.send(agent.url, "Do it", id="t")
    agent.intercept = lambda name, respond: respond() and httpx.Response(502)
    harness.drain()
    assert "SubscribeToTask" in agent.requests
    assert agent.task("t").open_streams == 0


def run_in_async_harness(run_scenario, on_update=None):
    async def run_with_harness():
        async with AsyncHarness(on_update) as harness:
            await run_scenario(harness)

    asyncio.run(run_with_harness())


def test_async_sends_wait_concurrently_without_threads():
    async def run_scenario(harness):
        agent, started_at = harness.agent(pushes=False, answers_when_done=True), harness.now
        await asyncio.gather(*(harness.receiver.send(agent.url, "Do it") for _ in range(10)))
        await harness.drain()
        assert (len(agent.tasks), harness.now - started_at) == (10, 30)
        assert set(threading.enumerate()) <= initial_threads

    initial_threads = set(threading.enumerate())
    run_in_async_harness(run_scenario, lambda update: None)


def test_push_to_async_receiver_returns_outcome_synchronously():
    async def run_scenario(harness):
        agent = harness.agent(signed=True)
        await harness.receiver.send(agent.url, "Do it", id="t")
        agent.rotate_key()
        assert agent.task("t").work().outcome.reason == "accepted"

    run_in_async_harness(run_scenario)


def test_clock_does_not_advance_while_handler_awaits_outside_simulation():
    async def on_update(update):
        for _ in range(100):
            await asyncio.sleep(0)
        update_kinds.append(update.kind)

    async def run_scenario(harness):
        await harness.receiver.send(harness.agent().url, "Do it")
        started_at = harness.now
        await harness.drain()
        assert (update_kinds, harness.now) == (["status"], started_at)

    update_kinds = []
    run_in_async_harness(run_scenario, on_update)


def test_clock_advances_while_child_task_of_handler_waits():
    async def approve_question(update):
        if update.kind == "question":
            await asyncio.gather(harness.receiver.reply("t", "yes"))

    async def run_scenario():
        async with harness:
            agent = harness.agent(answers_when_done=True)
            await harness.receiver.send(agent.url, "Do it", id="t")
            agent.task("t").ask("Approve?")
            await harness.drain()
            assert agent.task("t").received == ["Do it", "yes"]

    harness = AsyncHarness(approve_question)
    asyncio.run(run_scenario())


def test_cancelled_send_still_receives_response():
    async def run_scenario(harness):
        agent = harness.agent(pushes=False, answers_when_done=True, lists_tasks=False)
        send_task = asyncio.create_task(harness.receiver.send(agent.url, "Do it", id="t"))
        await harness.advance(5)
        send_task.cancel()
        await harness.advance(minutes=5)
        agent.task("t").complete("report")
        assert (await harness.receiver.wait("t", timeout=1)).text == "report"

    run_in_async_harness(run_scenario)


def test_async_wait_on_idle_task_raises_timeout_error():
    async def run_scenario(harness):
        await harness.receiver.send(harness.agent().url, "Do it", id="t")
        with pytest.raises(TimeoutError, match="change the state of the RemoteTask"):
            await harness.receiver.wait("t")

    run_in_async_harness(run_scenario)


def test_clock_advances_for_task_that_outlives_handler():
    async def start_wait_task(update):
        if not wait_tasks:
            wait_tasks.append(asyncio.create_task(harness.receiver.wait("t", timeout=60)))
            for _ in range(10):  # Yield until the task is blocked in `wait`.
                await asyncio.sleep(0)

    async def run_scenario():
        async with harness:
            await harness.receiver.send(harness.agent(pushes=False).url, "Do it", id="t")
            await harness.drain()
            await asyncio.wait(wait_tasks, timeout=5)
            assert isinstance(wait_tasks[0].exception(), TimeoutError)

    harness, wait_tasks = AsyncHarness(start_wait_task), []
    asyncio.run(run_scenario())


def test_restarted_harness_is_garbage_collected():
    with Harness() as harness:
        agent = harness.agent()
        harness.receiver.send(agent.url, "Do it")
        harness.restart()
    agent = weakref.ref(agent)
    del harness
    gc.collect()
    assert agent() is None
