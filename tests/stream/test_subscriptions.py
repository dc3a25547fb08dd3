"""A running task is tracked by subscription if its agent streams and sends no pushes."""

import math

import httpx
import pytest

from a2a_receiver import Settings
from a2a_receiver.testing import Harness


def start_task(harness, agent=None, id="t"):
    """Start a task and open its stream, if the agent allows it. Return `(agent, remote)`."""
    agent = agent or harness.agent(pushes=False, streams=True)
    harness.receiver.send(agent.url, "Do it", id=id)
    harness.drain()
    return agent, agent.task(id)


def list_preview_texts(delivered_updates):
    return [
        part.text
        for update in delivered_updates
        if update.kind == "artifact"
        for part in update.artifact.parts
    ]


def intercept_subscriptions(agent, build_response):
    agent.intercept = lambda name, respond: (
        build_response() if name == "SubscribeToTask" else respond()
    )


def build_rpc_error(code):
    return httpx.Response(200, json={"error": {"code": code, "message": "No"}})


def test_stream_delivers_events_immediately_with_few_polls(harness, delivered_updates):
    agent, remote = start_task(harness)
    for step in range(30):
        harness.advance(1)
        remote.work(f"Step {step}")
        harness.drain()
        assert (delivered_updates[-1].text, delivered_updates[-1].source) == (
            f"Step {step}",
            "stream",
        )
    remote.complete("report")
    ended_at = harness.now
    assert (harness.receiver.wait("t").text, harness.now) == ("report", ended_at)
    assert agent.requests.count("SubscribeToTask") == 1
    assert agent.requests.count("GetTask") <= 2
    assert remote.open_streams == 0


def test_agent_without_streaming_gets_no_subscription(harness):
    agent, _ = start_task(harness, harness.agent(pushes=False))
    harness.advance(60)
    assert "SubscribeToTask" not in agent.requests


def test_task_with_working_webhook_opens_no_stream(harness):
    agent, _ = start_task(harness, harness.agent(streams=True))
    harness.advance(60)
    assert "SubscribeToTask" not in agent.requests


def test_stream_opens_after_push_grace_period_and_closes_on_first_push(harness):
    agent, remote = start_task(harness, harness.agent(streams=True, validate_after=5))
    harness.advance(0.9)
    assert remote.open_streams == 0
    harness.advance(0.2)
    assert remote.open_streams == 1
    harness.advance(5)
    remote.work()
    assert remote.open_streams == 0
    harness.advance(minutes=10)
    assert agent.requests.count("SubscribeToTask") == 1


def test_stream_is_closed_while_question_is_open(harness):
    agent, remote = start_task(harness)
    remote.ask("Approve?")
    assert harness.receiver.wait("t", timeout=0.1).question.text == "Approve?"
    harness.advance(minutes=10)
    assert (remote.open_streams, agent.requests.count("SubscribeToTask")) == (0, 1)
    harness.receiver.reply("t", "Yes")
    harness.drain()
    assert remote.open_streams == 1


@pytest.mark.parametrize("code", [-32601, -32004])
def test_rejected_subscription_delays_subscriptions_for_all_tasks_of_agent(harness, code):
    agent = harness.agent(pushes=False, streams=True)
    intercept_subscriptions(agent, lambda: build_rpc_error(code))
    _, remote = start_task(harness, agent)
    harness.advance(5)
    for index in range(5):
        start_task(harness, agent, f"another {index}")
    harness.advance(minutes=1)
    assert agent.requests.count("SubscribeToTask") == 1
    remote.complete("report")
    assert harness.receiver.wait("t", timeout=7).text == "report"

    agent.intercept = lambda name, respond: respond()
    harness.advance(minutes=5)
    assert agent.task("another 0").open_streams == 1


def test_rejected_subscription_to_terminal_task_does_not_delay_other_tasks(harness):
    agent = harness.agent(pushes=False, streams=True)
    harness.receiver.send(agent.url, "Do it", id="quick")
    agent.task("quick").complete("report")
    harness.drain()
    assert harness.receiver.get("quick").text == "report"
    assert start_task(harness, agent)[1].open_streams == 1


@pytest.mark.parametrize("fault", ["502", "disconnect", "empty"])
def test_failing_stream_is_retried_with_backoff(harness, fault):
    def fail_subscription(name, respond):
        if name != "SubscribeToTask":
            return respond()
        if fault == "disconnect":
            response = respond()
            agent.tasks[0].cut_connections(after_bytes=20)
            return response
        headers = {"Content-Type": "text/event-stream"}
        return httpx.Response(502 if fault == "502" else 200, headers=headers)

    agent = harness.agent(pushes=False, streams=True)
    agent.intercept = fail_subscription
    _, remote = start_task(harness, agent)
    harness.advance(minutes=4)
    assert agent.requests.count("SubscribeToTask") <= 8
    remote.complete("report")
    assert harness.receiver.wait("t", timeout=30).text == "report"


def test_disconnected_stream_triggers_immediate_poll(harness):
    _, remote = start_task(harness)
    harness.advance(20)
    remote.cut_connections()
    remote.complete("report")
    harness.drain()
    assert harness.receiver.get("t").finished


def test_stable_stream_reconnects_immediately(harness):
    agent, remote = start_task(harness)
    harness.advance(60)
    remote.cut_connections()
    harness.drain()
    assert (remote.open_streams, agent.requests.count("SubscribeToTask")) == (1, 2)


def test_disconnect_at_any_byte_loses_and_repeats_no_chunk(harness, delivered_updates):
    agent, chunks = harness.agent(pushes=False, streams=True), ["née", "à", "Zürich"]
    for byte_offset in range(0, 700, 11):
        _, remote = start_task(harness, agent, str(byte_offset))
        delivered_updates.clear()
        remote.cut_connections(after_bytes=byte_offset)
        for chunk in chunks:
            remote.chunk(chunk)
        remote.complete()
        harness.drain()
        assert list_preview_texts(delivered_updates) == chunks
        assert (delivered_updates[-1].kind, delivered_updates[-1].task.text) == (
            "finished",
            "".join(chunks),
        )


def test_chunk_is_previewed_once_across_poll_stream_and_push(harness, delivered_updates):
    agent = harness.agent(streams=True, validate_after=10)
    _, remote = start_task(harness, agent)
    remote.chunk("polled")
    harness.advance(0.6)
    remote.chunk("in the first event")
    harness.advance(0.45)
    remote.chunk("streamed")
    harness.drain()
    harness.receiver.get("t", refresh=True)
    remote.chunk("polled while it streams")
    harness.receiver.get("t", refresh=True)
    harness.advance(10)
    remote.chunk("streamed and pushed")
    remote.complete("pushed")
    harness.drain()
    assert list_preview_texts(delivered_updates) == remote.artifacts["result"]
    assert {update.source for update in delivered_updates if update.kind == "artifact"} == {
        "poll",
        "stream",
        "push",
    }


def test_stream_of_crashed_process_resumes_after_lease_expires(harness, delivered_updates):
    _, remote = start_task(harness)
    remote.chunk("before")
    harness.drain()
    harness.restart()
    assert remote.open_streams == 0
    remote.chunk("between")
    harness.advance(Settings().lease + 1)
    assert remote.open_streams == 1
    remote.complete("after")
    harness.drain()
    assert list_preview_texts(delivered_updates) == ["before", "between", "after"]
    assert [update.task.text for update in delivered_updates if update.kind == "finished"] == [
        "beforebetweenafter"
    ]


def test_close_releases_stream_lease_immediately(tmp_path):
    with Harness(store=tmp_path / "tasks.db") as harness:
        _, remote = start_task(harness, harness.agent(streams=True, validate_after=math.inf))
        harness.advance(60)
        harness.receiver.close()
        assert remote.open_streams == 0
        harness.receiver.start()
        harness.drain()
        assert remote.open_streams == 1


def test_tasks_over_stream_limit_are_polled():
    with Harness(settings=Settings(max_connections=8)) as harness:
        agent = harness.agent(pushes=False, streams=True)
        remotes = [start_task(harness, agent, str(index))[1] for index in range(6)]
        assert [remote.open_streams for remote in remotes] == [1, 1, 1, 1, 0, 0]
        remotes[-1].complete("report")
        assert harness.receiver.wait("5", timeout=1).text == "report"
        remotes[0].complete()
        harness.drain()
        assert remotes[4].open_streams == 1
