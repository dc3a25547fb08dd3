"""Streaming, and recovery of dispatches with an unknown outcome, against real SDK agents."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from a2a_receiver import DispatchUnknown, Receiver, Settings

from ..sdks.launch import mark_compiled, run_sdk_agent
from ..support.tcp_proxy import TcpProxy
from ..support.web_apps import wait_until

AGENTS_1_X = [
    "python-1",
    "python-1 --binding rest",
    "js-1 --tenant acme",
    "js-1 --binding rest",
    *mark_compiled("go", "go --binding rest", "rust", "rust --binding rest"),
]


@pytest.fixture(scope="module", params=AGENTS_1_X)
def agent(request):
    with run_sdk_agent(*request.param.split()) as sdk_agent:
        yield sdk_agent


def list_run_texts(agent, task):
    return [run["text"] for run in agent.list_runs() if run["taskId"] == task.remote_id]


def get_sources_by_kind(receiver, task_id):
    return {update.kind: update.source for update in receiver.updates(task_id)}


def test_task_and_reply_are_streamed_when_webhook_receives_no_push(serve_receiver, agent):
    with (
        serve_receiver(store=":memory:") as receiver,
        Receiver(store=":memory:") as receiver_without_url,
    ):
        binding = receiver.bind(agent.url, id="t")  # Its config never reaches the agent.
        remote_id = receiver_without_url.send(
            agent.url, "work sleep:1.4 chunks ask", id="t"
        ).remote_id
        receiver.attach(binding.task_id, {"id": remote_id, "status": {"state": "submitted"}})
        for current_receiver in (receiver, receiver_without_url):
            assert current_receiver.wait("t", timeout=20).question.text == "Question 1?"
        receiver.reply("t", "work sleep:1.4 done")
        assert receiver.wait("t", timeout=20).text == "one two three"
        for current_receiver in (receiver, receiver_without_url):
            chunks = [update for update in current_receiver.updates("t") if update.artifact]
            assert "".join(chunk.text for chunk in chunks) == "one two three"
        assert "stream" in {update.source for update in receiver.updates("t")}
        assert get_sources_by_kind(receiver_without_url, "t")["question"] == "stream"


def test_no_stream_is_opened_when_webhook_receives_pushes(serve_receiver, python_agent):
    with TcpProxy(python_agent.url) as proxy, serve_receiver(store=":memory:") as receiver:
        proxy.disconnect_at_request(b"SubscribeToTask")
        receiver.send(proxy.url, "done")  # Later messages carry the push config.
        task = receiver.wait(receiver.send(proxy.url, "work sleep:1.3 chunks done").id, timeout=20)
        assert {update.source for update in receiver.updates(task.id)} == {"push"}
        assert proxy.has_pending_disconnect


STREAMING_SCRIPT = """
import sys, time
from a2a_receiver import Receiver, Settings
with Receiver(store=sys.argv[1], settings=Settings(lease=1)) as receiver:
    receiver.send(sys.argv[2], "work pause chunks sleep:3 data done", id="t")
    time.sleep(60)
"""


def test_second_process_resumes_stream_of_killed_process(store, python_agent, delivered_updates):
    with (
        Receiver(store=store, background=False) as reader,
        subprocess.Popen(
            [sys.executable, "-c", STREAMING_SCRIPT, store, python_agent.url]
        ) as first_process,
    ):
        try:
            wait_until(lambda: reader.tasks() and get_sources_by_kind(reader, "t").get("artifact"))
        finally:
            first_process.kill()
    with Receiver(store=store, on_update=delivered_updates.append) as second_receiver:
        task = second_receiver.wait("t", timeout=20)
    assert (task.text, len(task.artifacts), task.partial) == ("one two three", 2, False)
    assert [update.source for update in delivered_updates if update.kind == "finished"] == [
        "stream"
    ]
    assert (
        "".join(update.text for update in delivered_updates if update.artifact) == "one two three"
    )
    assert len(list_run_texts(python_agent, task)) == 1


def test_watch_does_not_change_artifact_stored_by_a2a_sdk_0_3():
    with run_sdk_agent("python-0.3") as agent, Receiver(store=":memory:") as watching_receiver:
        idle_receiver = Receiver(store=":memory:", background=False)
        remote_ids = [
            receiver.send(agent.url, "work pause pause chunks done", id="t").remote_id
            for receiver in (idle_receiver, watching_receiver)
        ]
        idle_receiver.close()
        assert list(watching_receiver.watch("t", timeout=20))[-1].task.text == "one two three"
        assert agent.get_task(remote_ids[0]) == agent.get_task(remote_ids[1])


@pytest.mark.parametrize("context_id", [None, "client-context"])
def test_send_with_dropped_response_is_recovered_after_restart(agent, tmp_path, context_id):
    script, options = f"work sleep:0.{time.time_ns()} chunks done", {"context_id": context_id}
    with TcpProxy(agent.url) as proxy, Receiver(store=":memory:", background=False) as other_client:
        other_task = other_client.send(agent.url, script, **options)
        with Receiver(store=tmp_path / "db", background=False) as first_receiver:
            proxy.disconnect_at_response(b'"task"')
            with pytest.raises(DispatchUnknown):
                first_receiver.send(proxy.url, script, id="t", **options)
        with Receiver(store=tmp_path / "db") as second_receiver:
            task = second_receiver.wait("t", timeout=20)
            assert second_receiver.send(proxy.url, script, id="t", **options) == task
    assert (task.text, task.stalled) == ("one two three", None)
    assert task.remote_id != other_task.remote_id
    assert [run["text"] for run in agent.list_runs()].count(script) == 2


def test_undelivered_send_is_not_matched_to_other_task_with_same_text(agent):
    with TcpProxy(agent.url) as proxy, Receiver(store=":memory:", background=False) as receiver:
        receiver.send(agent.url, "work done", id="other")
        proxy.disconnect_at_request(b"work done")
        with pytest.raises(DispatchUnknown):
            receiver.send(proxy.url, "work done", id="undelivered")
        initial_round_trips = proxy.round_trip_count
        receiver.tick()
        assert proxy.round_trip_count > initial_round_trips
        assert receiver.get("undelivered").remote_id is None


@pytest.mark.parametrize("sdk", ["python-1", "python-0.3", "js-1", "js-0.3"])
def test_reply_with_dropped_response_is_recovered_from_history(sdk):
    script = "sleep:0.7 chunks sleep:1.5 done"
    with (
        run_sdk_agent(sdk) as agent,
        TcpProxy(agent.url) as proxy,
        Receiver(store=":memory:", settings=Settings(poll_after=0.2), background=False) as receiver,
        ThreadPoolExecutor(1) as pool,
    ):
        receiver.wait(receiver.send(proxy.url, "work ask", id="t").id, timeout=20)
        reply_future = pool.submit(receiver.reply, "t", script)
        wait_until(lambda: len(agent.list_runs()) == 2)
        # These SDKs respond to a reply only at its first event, which has not occurred yet.
        proxy.disconnect_all()
        with pytest.raises(DispatchUnknown):
            reply_future.result()
        wait_until(lambda: not receiver.get("t", refresh=True).stalled)
        task = receiver.get("t")
        assert (task.state, task.stalled, task.question) == ("input_required", None, None)
        receiver.reply("t", script)
        task = receiver.wait("t", timeout=20)
        assert (task.text, len(list_run_texts(agent, task))) == ("one two three", 2)
