"""Some agents respond only after processing. A slow response is not an unknown outcome."""

import asyncio

import httpx
import pytest

from a2a_receiver import DispatchUnknown, Settings, StaleQuestion
from a2a_receiver.testing import AsyncHarness, Harness


@pytest.fixture
def slow_agent(harness):
    return harness.agent(pushes=False, answers_when_done=True, lists_tasks=False)


def list_update_kinds(delivered_updates):
    return [
        update.reason or update.kind for update in delivered_updates if update.kind != "artifact"
    ]


def start_task_with_question(harness, agent):
    agent.on_message = lambda remote, text: text == "Do it" and remote.ask("Approve?")
    harness.receiver.send(agent.url, "Do it", id="t")
    return agent.task("t")


def test_slow_send_returns_current_task_and_applies_response_later(
    harness, delivered_updates, slow_agent
):
    started_at = harness.now
    task = harness.receiver.send(slow_agent.url, "Do it", id="t")
    assert (task.remote_id, task.stalled, harness.now - started_at) == (None, None, 30)
    harness.advance(minutes=50)
    slow_agent.task("t").complete("report")
    harness.drain()
    assert (list_update_kinds(delivered_updates), delivered_updates[-1].task.text) == (
        ["finished"],
        "report",
    )
    assert slow_agent.requests == ["card", "SendMessage"]


def test_response_within_timeout_is_returned_by_send(harness):
    agent = harness.agent(pushes=False)
    agent.latency = lambda name: 20 if name == "SendMessage" else 0
    assert harness.receiver.send(agent.url, "Do it").remote_id == "task-1"


def test_duplicate_send_returns_task_while_response_is_pending(harness, slow_agent):
    first_task = harness.receiver.send(slow_agent.url, "Do it", id="t")
    for delay in (0, 600):
        harness.advance(delay)
        assert harness.receiver.send(slow_agent.url, "Do it", id="t") == first_task
    assert slow_agent.task("t").received == ["Do it"]


def test_pushes_update_task_while_response_is_pending(harness, delivered_updates):
    agent = harness.agent(answers_when_done=True)
    assert harness.receiver.send(agent.url, "Do it", id="t").remote_id == "task-1"
    agent.task("t").work("Busy")
    harness.drain()
    assert delivered_updates[-1].text == "Busy"
    agent.task("t").complete("report")
    assert harness.receiver.wait("t", timeout=0.1).text == "report"


@pytest.mark.parametrize("fault", ["disconnect", "restart", "timeout"])
def test_interrupted_or_timed_out_response_leaves_unknown_outcome(
    harness, delivered_updates, slow_agent, fault
):
    harness.receiver.send(slow_agent.url, "Do it", id="t")
    if fault == "disconnect":
        slow_agent.task("t").cut_connections()
    elif fault == "restart":
        harness.restart()
    harness.advance({"disconnect": 0, "restart": 31, "timeout": 3600}[fault])
    assert list_update_kinds(delivered_updates) == ["dispatch_unknown"]
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(slow_agent.url, "Do it", id="t")
    assert slow_agent.task("t").received == ["Do it"]


def test_rejection_after_send_returns_is_delivered_as_update(harness, delivered_updates):
    agent = harness.agent()
    agent.intercept = lambda name, respond: (
        httpx.Response(200, json={"error": {"code": -32601}}) if name != "card" else respond()
    )
    agent.latency = lambda name: 45 if name == "SendMessage" else 0
    harness.receiver.send(agent.url, "Do it", id="t")
    harness.advance(60)
    assert list_update_kinds(delivered_updates) == ["dispatch_unknown"]
    assert "-32601" in delivered_updates[0].detail


def test_slow_reply_is_sent_once_and_response_is_applied_later(
    harness, delivered_updates, slow_agent
):
    remote = start_task_with_question(harness, slow_agent)
    question, started_at = harness.receiver.get("t").question, harness.now
    assert (harness.receiver.reply("t", "Yes").question, harness.now - started_at) == (None, 30)
    harness.advance(minutes=10)
    assert harness.receiver.reply("t", "Yes", to=question).stalled is None
    with pytest.raises(StaleQuestion):
        harness.receiver.reply("t", "No", to=question)
    remote.complete("report")
    harness.drain()
    assert (list_update_kinds(delivered_updates), delivered_updates[-1].source) == (
        ["question", "finished"],
        "response",
    )
    assert remote.received == ["Do it", "Yes"]


def test_handler_with_slow_reply_is_not_retried():
    def on_update(update):
        attempts.append((update.kind, update.attempt))
        if update.kind == "question":
            harness.receiver.reply("t", "Yes", to=update.id)

    attempts = []
    with Harness(on_update) as harness:
        remote = start_task_with_question(
            harness, harness.agent(pushes=False, answers_when_done=True)
        )
        harness.advance(minutes=10)
        remote.complete()
        harness.drain()
    assert attempts == [("question", 1), ("finished", 1)]


@pytest.mark.parametrize(("latency", "remote_id"), [(50, "task-1"), (60, None)])
def test_close_waits_for_pending_response_until_timeout(tmp_path, latency, remote_id):
    with Harness(store=tmp_path / "tasks.db") as harness:
        agent = harness.agent(pushes=False)
        agent.latency = lambda name: latency if name == "SendMessage" else 0
        harness.receiver.send(agent.url, "Do it", id="t")
        harness.receiver.close()
        harness.receiver.start()
        task = harness.receiver.get("t")
        assert (task.remote_id, task.stalled) == (
            remote_id,
            None if remote_id else "dispatch_unknown",
        )


def test_tick_returns_none_while_close_waits_for_response():
    async def run_scenario():
        harness = AsyncHarness()
        await harness.receiver.send(harness.agent(pushes=False).url, "Due to be polled")
        await harness.receiver.send(harness.agent(pushes=False, answers_when_done=True).url, "Slow")
        close_task = asyncio.create_task(harness.close())
        await asyncio.sleep(0)
        due_in = await harness.receiver.tick()
        await close_task
        return due_in

    assert asyncio.run(run_scenario()) is None


def test_tasks_that_finish_by_push_free_connections_of_lost_responses():
    with Harness(settings=Settings(max_connections=8)) as harness:
        agent = harness.agent()
        agent.latency = lambda name: 3000 * (name == "SendMessage")
        task_ids = [harness.receiver.send(agent.url, "Do it").id for _ in range(7)]
        for task_id in task_ids:
            agent.task(task_id).complete("report")
        harness.drain()
        agent.latency, started_at = lambda name: 0, harness.now
        assert harness.receiver.send(agent.url, "Do it").remote_id
        assert harness.now - started_at <= harness.receiver.settings.request_timeout
        assert {harness.receiver.explain(task_id).last_error for task_id in task_ids} == {None}
