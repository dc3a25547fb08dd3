"""Thread exhaustion, lost connections, hanging handlers, shutdown and bursts of sends."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time

import psycopg
import pytest

from a2a_receiver import (
    Agent,
    AgentError,
    AsyncReceiver,
    DispatchUnknown,
    Receiver,
    Settings,
    StoreError,
    Task,
)

from ..sdks.launch import ROOT, run_sdk_agent
from ..support.pushes import TOKEN_HEADER, build_status_body
from ..support.servers import GUNICORN, run_server
from ..support.stub_agent import build_ok_responder, build_task_responder, hang_until_closed
from ..support.tcp_proxy import COMMIT_RESPONSE_MARKER, TcpProxy
from ..support.web_apps import wait_until


def test_jobs_resume_after_thread_start_failures(
    serve_receiver, agent, delivered_updates, tmp_path, monkeypatch
):
    def start_thread(thread):
        if thread.name.startswith("a2a"):
            rejected_threads.append(thread)
            raise RuntimeError("can't start new thread")
        original_start(thread)

    original_start, rejected_threads = threading.Thread.start, []
    agent.responders["rpc"] = build_task_responder("completed")
    with serve_receiver(store=tmp_path / "db", on_update=delivered_updates.append) as receiver:
        receiver.start()
        with Receiver(store=tmp_path / "db", background=False) as other_receiver:
            with monkeypatch.context() as patch:
                patch.setattr(threading.Thread, "start", start_thread)
                other_receiver.send(agent.url, "Hi")
                wait_until(lambda: rejected_threads or delivered_updates)
            wait_until(lambda: delivered_updates, timeout=10)
    assert [update.kind for update in delivered_updates] == ["finished"]


def test_send_runs_inline_when_thread_start_fails(agent, monkeypatch):
    def start_thread(thread):
        if thread.name.startswith("a2a"):
            raise RuntimeError("can't start new thread")
        original_start(thread)

    original_start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", start_thread)
    receiver = Receiver(store=":memory:", settings=Settings(poll_after=0.01))
    with pytest.raises(RuntimeError, match="no thread"):
        receiver.start()
    assert receiver.send(agent.url, "Hi", id="t").state == "working"
    monkeypatch.undo()
    agent.responders["rpc"] = build_task_responder("completed")
    assert receiver.wait("t", timeout=10).finished
    receiver.close()


@pytest.mark.parametrize("method_name", ["send", "reply"])
def test_disconnect_at_reservation_commit_sends_message_once_on_retry(cluster, agent, method_name):
    agent.responders["rpc"] = build_task_responder("input-required")
    with (
        TcpProxy(cluster.create_database()) as proxy,
        Receiver(store=proxy.url, background=False) as receiver,
    ):
        receiver.send(agent.url, "Hi", id="asking")
        arguments = {"send": (agent.url, "Hi"), "reply": ("asking", "Yes")}[method_name]
        options = {"id": "t"} if method_name == "send" else {}
        # The first commit belongs to the task lookup.
        proxy.disconnect_at_response(COMMIT_RESPONSE_MARKER, skip=1)
        with pytest.raises(StoreError):
            getattr(receiver, method_name)(*arguments, **options)
        assert agent.count_messages() == 1
        for _ in range(2):
            assert getattr(receiver, method_name)(*arguments, **options).remote_id
        assert agent.count_messages() == 2


def test_terminal_state_is_reconciled_while_other_polls_hang(serve_receiver, agent, tmp_path):
    with serve_receiver(store=tmp_path / "db", settings=Settings(poll_after=0.05)) as receiver:
        binding = receiver.bind(agent.url, id="t")
        for _ in range(30):
            receiver.send(agent.url, "Hi")
        agent.responders["rpc"], request_count = hang_until_closed, len(agent.requests)
        # Eight polls and two reads of the push config.
        wait_until(lambda: len(agent.requests) >= request_count + 10)
        agent.responders["rpc"] = build_task_responder("completed")
        receiver.handle(
            binding.id, {TOKEN_HEADER: binding.config["token"]}, build_status_body("completed")
        )
        assert receiver.wait("t", timeout=10).finished


def test_hanging_handler_is_reported_in_explain_and_log(agent, caplog, monkeypatch):
    monkeypatch.setattr("a2a_receiver.factory.SLOW_HANDLER_THRESHOLD", 0.1)
    monkeypatch.setattr("a2a_receiver.task.diagnosis.SLOW_HANDLER_THRESHOLD", 0.1)
    release_event, agent.responders["rpc"] = threading.Event(), build_task_responder("completed")
    options = {"on_update": lambda update: release_event.wait(20), "settings": Settings(lease=0.4)}
    with Receiver(store=":memory:", **options) as receiver:
        receiver.send(agent.url, "Hi", id="t")
        wait_until(lambda: "deliver job of task 't' has been running" in caplog.text)
        summary = receiver.explain("t").summary
        release_event.set()
    assert "on_update has been running" in summary
    assert "in attempt 1" in summary


def test_handler_completes_during_gunicorn_graceful_shutdown(agent, tmp_path):
    agent.responders["rpc"], store = build_task_responder("completed"), str(tmp_path / "db")
    with run_server(GUNICORN, tmp_path, store, agent.url, HANDLER_SECONDS=1.5) as server:
        server.http.post(f"{server.url}/send/t").raise_for_status()
        wait_until(lambda: server.get_journal_entries("started"))
        os.kill(server.process.pid, signal.SIGTERM)
        server.process.wait(20)
        assert len(server.get_journal_entries("delivered")) == 1
    with Receiver(store=store, background=False) as receiver:
        assert receiver.explain("t").undelivered_updates == 0


def test_close_waits_for_slow_send_response(agent, tmp_path):
    def respond_after_delay(server):
        time.sleep(0.6 if b"messageId" in server.request_bodies[-1] else 0)
        return build_task_responder("completed")(server)

    agent.responders["rpc"] = respond_after_delay
    with Receiver(store=tmp_path / "db", settings=Settings(request_timeout=0.2)) as receiver:
        assert receiver.send(agent.url, "Hi", id="t").remote_id is None
    with Receiver(store=tmp_path / "db", background=False) as receiver:
        assert receiver.get("t").finished


def test_rejection_after_send_returns_is_delivered_as_stall(agent, delivered_updates):
    def reject_after_send_returns(server):
        returned_event.wait(10)
        yield b"HTTP/1.0 429 Too Many Requests\r\n\r\n"

    agent.responders["rpc"], returned_event = reject_after_send_returns, threading.Event()
    settings = Settings(request_timeout=0.2)
    with Receiver(
        store=":memory:", on_update=delivered_updates.append, settings=settings
    ) as receiver:
        receiver.send(agent.url, "Hi")
        returned_event.set()
        wait_until(lambda: delivered_updates)
    assert delivered_updates[0].reason == "dispatch_unknown"
    assert "429" in delivered_updates[0].detail


BURST_SCRIPT = """
import asyncio, resource, sys
from a2a_receiver import AsyncReceiver

async def main():
    async with AsyncReceiver(store=sys.argv[1]) as receiver:
        tasks = await asyncio.gather(*(receiver.send(sys.argv[2], "hello") for _ in range(600)))
    print(sum(task.text == "Hello" for task in tasks))

resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
asyncio.run(main())
"""


def test_concurrent_sends_above_file_descriptor_limit_succeed(tmp_path):
    with run_sdk_agent("js-1") as agent:
        command = [sys.executable, "-c", BURST_SCRIPT, tmp_path / "db", agent.url]
        assert subprocess.check_output(command, cwd=ROOT, timeout=120, text=True) == "600\n"
        assert len(agent.list_runs()) == 600


def test_send_cancelled_while_queued_sends_nothing(agent):
    def respond_after_release(server):
        release_event.wait(10)
        return build_ok_responder({"result": {"message": {"parts": [{"text": "Hi"}]}}})(server)

    async def run_scenario():
        async with AsyncReceiver(
            store=":memory:", settings=Settings(max_connections=1)
        ) as receiver:
            first_send = asyncio.create_task(receiver.send(agent.url, "Hi", id="first"))
            await asyncio.to_thread(wait_until, lambda: "rpc" in agent.requests)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(receiver.send(agent.url, "Hi", id="second"), 0.1)
            release_event.set()
            await first_send
            await receiver.send(agent.url, "Hi", id="third")
            return [task.id for task in await receiver.tasks()]

    agent.responders["rpc"], release_event = respond_after_release, threading.Event()
    assert asyncio.run(run_scenario()) == ["third", "first"]


def test_handler_raising_system_exit_is_recorded_as_failure(agent):
    agent.responders["rpc"] = build_task_responder("completed")
    with Receiver(store=":memory:", on_update=lambda update: sys.exit()) as receiver:
        receiver.send(agent.url, "Hi", id="t")
        wait_until(lambda: "failed 1 times" in receiver.explain("t").summary)


def test_close_does_not_deliver_updates_created_during_close(agent, tmp_path):
    def on_update(update):
        handled_task_ids.append(update.task_id)
        closing_event.wait(10)
        time.sleep(0.1)
        sending_receiver.send(agent.url, "Hi")

    agent.responders["rpc"], handled_task_ids, closing_event = (
        build_task_responder("completed"),
        [],
        threading.Event(),
    )
    with Receiver(store=tmp_path / "db", background=False) as sending_receiver:
        with Receiver(store=tmp_path / "db", on_update=on_update):
            sending_receiver.send(agent.url, "Hi", id="first")
            wait_until(lambda: handled_task_ids)
            closing_event.set()
    assert handled_task_ids == ["first"]


def test_locked_task_does_not_block_other_tasks(cluster, agent):
    store = cluster.create_database()

    def lock_rows_and_respond(server):
        locking_connection.execute("SELECT 1 FROM a2a_task_records FOR UPDATE")
        server.responders["rpc"] = build_task_responder("completed")
        return build_task_responder("completed")(server)

    with (
        psycopg.connect(store) as locking_connection,
        Receiver(store=store, background=False) as receiver,
    ):
        agent.responders["rpc"] = lock_rows_and_respond
        with pytest.raises(DispatchUnknown, match="not yet stored"):
            receiver.send(agent.url, "Hi", id="locked")
        assert receiver.send(agent.url, "Hi").finished
        receiver.tick()
        locking_connection.rollback()
        assert receiver.send(agent.url, "Hi", id="locked").finished


def test_close_completes_in_flight_sends_and_rejects_queued_sends(agent):
    def respond_after_release(server):
        release_event.wait(10)
        return build_task_responder("completed")(server)

    async def run_scenario():
        receiver = AsyncReceiver(store=":memory:", settings=Settings(max_connections=2))
        send_tasks = [asyncio.create_task(receiver.send(agent.url, "Hi")) for _ in range(5)]
        await asyncio.to_thread(wait_until, lambda: agent.requests.count("rpc") == 2)
        asyncio.get_running_loop().call_later(0.05, release_event.set)
        await receiver.close()
        return await asyncio.gather(*send_tasks, return_exceptions=True)

    agent.responders["rpc"], release_event = respond_after_release, threading.Event()
    results = asyncio.run(run_scenario())
    assert sum(isinstance(result, AgentError | StoreError) for result in results) == 3
    assert sum(isinstance(result, Task) for result in results) == agent.count_messages() == 2


def test_cancelled_close_releases_leases(agent, tmp_path):
    async def on_update(update):
        calls.append(update.id)
        if len(calls) == 1:
            await asyncio.Event().wait()

    async def run_scenario():
        receiver = AsyncReceiver(store=tmp_path / "db", on_update=on_update)
        await receiver.send(agent.url, "Hi")
        await asyncio.to_thread(wait_until, lambda: calls)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiver.close(), 0.1)
        async with receiver:
            await asyncio.to_thread(wait_until, lambda: len(calls) == 2, 10)

    agent.responders["rpc"], calls = build_task_responder("completed"), []
    asyncio.run(run_scenario())
    assert calls[0] == calls[1]


def test_auth_for_runs_on_calling_thread(agent):
    threads = []
    config = Agent(agent.url, auth_for=lambda task: threads.append(threading.current_thread()))
    with Receiver(store=":memory:", agents=[config]) as receiver:
        receiver.send(agent.url, "Hi")
    assert threads[0] is threading.current_thread()
