"""Slow agents and handlers delay no other task, and close and cancellation leak no resources."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from a2a_receiver import AsyncReceiver, DispatchUnknown, Receiver, Settings, StoreError
from a2a_receiver.testing import Harness

from ..support.pushes import Webhook
from ..support.stub_agent import (
    build_ok_responder,
    build_task_responder,
    hang_until_closed,
    run_stub_agent,
)
from ..support.web_apps import wait_until

FAST_POLLING = Settings(poll_after=0.05)


@pytest.fixture
def assert_no_leaks():
    """A function that asserts that no thread or file descriptor has leaked during the test."""

    def get_open_resources():
        threads = {
            thread for thread in threading.enumerate() if "process_request" not in thread.name
        }
        return threads, len(os.listdir("/dev/fd"))

    threads, descriptor_count = get_open_resources()
    return lambda: wait_until(
        lambda: get_open_resources()[0] <= threads and get_open_resources()[1] <= descriptor_count,
        5,
    )


def test_hanging_agent_does_not_delay_other_agents(serve_receiver, agent, store):
    with (
        run_stub_agent() as hanging_agent,
        serve_receiver(store=store, settings=Settings(poll_after=1)) as receiver,
    ):
        # Without push support, every later request is a poll.
        hanging_agent.responders["card"] = build_ok_responder({"url": "/"})
        for _ in range(20):
            receiver.send(hanging_agent.url, "Hi")
        hanging_agent.responders["rpc"], request_count = (
            hang_until_closed,
            len(hanging_agent.requests),
        )
        wait_until(lambda: len(hanging_agent.requests) >= request_count + 8)
        receiver.send(agent.url, "Hi", id="t")
        agent.responders["rpc"] = build_task_responder("completed")
        assert receiver.wait("t", timeout=10).finished
        assert len(hanging_agent.requests) == request_count + 8


def test_blocked_handler_keeps_lease_and_does_not_delay_other_tasks(serve_receiver, agent, store):
    release_event, calls = threading.Event(), []

    def on_update(update):
        calls.append(update.task_id)
        if update.task_id == "slow":
            release_event.wait(30)

    agent.responders["rpc"] = build_task_responder("completed")
    options = {"store": store, "on_update": on_update, "settings": Settings(lease=1)}
    with serve_receiver(**options) as receiver, Receiver(**options):
        receiver.send(agent.url, "Hi", id="slow")
        wait_until(lambda: calls)
        receiver.send(agent.url, "Hi", id="quick")
        wait_until(lambda: "quick" in calls)
        # For over two lease durations, the other receiver must not claim the job.
        time.sleep(2.2)
        release_event.set()
    assert calls == ["slow", "quick"]


def test_job_with_lost_lease_commits_nothing(agent, store):
    settings, calls = Settings(lease=0.05), []

    def block_until_lease_lost(update):
        if not calls:
            wait_until(lambda: second_receiver.tick() and calls)
            raise RuntimeError("raised after the lease was lost")

    agent.responders["rpc"] = build_task_responder("completed")
    options = {"store": store, "settings": settings, "background": False}
    with (
        Receiver(on_update=block_until_lease_lost, **options) as first_receiver,
        Receiver(on_update=calls.append, **options) as second_receiver,
    ):
        first_receiver.send(agent.url, "Hi", id="t")
        first_receiver.tick()
        assert (len(calls), first_receiver.explain("t").last_error) == (1, None)


def test_close_with_running_jobs_releases_leases_and_resources(
    serve_receiver, agent, store, assert_no_leaks, delivered_updates, caplog
):
    with serve_receiver(
        store=store, settings=FAST_POLLING, on_update=lambda update: time.sleep(0.3)
    ) as receiver:
        for index in range(3):
            receiver.send(agent.url, "Hi", id=str(index))
        wait_until(lambda: all(task.state == "working" for task in receiver.tasks()))
        agent.responders["rpc"], request_count = hang_until_closed, len(agent.requests)
        wait_until(lambda: len(agent.requests) == request_count + 3)
    assert not any(
        record.reason == "still_running"
        for record in caplog.records
        if record.name == "a2a_receiver"
    )
    agent.closing.set()
    assert_no_leaks()

    # A leaked lease would delay these deliveries by 30 s.
    agent.responders["rpc"] = build_task_responder("completed")
    with Receiver(store=store, settings=FAST_POLLING, on_update=delivered_updates.append):
        wait_until(lambda: len(delivered_updates) == 3, timeout=10)
    assert {update.kind for update in delivered_updates} == {"finished"}


@pytest.mark.parametrize("blocked_job", ["poll", "handler"])
def test_cancelled_tick_releases_lease(agent, store, assert_no_leaks, blocked_job):
    async def run_scenario():
        async def on_update(update):
            if blocked_job == "handler" and not started_event.is_set():
                started_event.set()
                await asyncio.Event().wait()

        def hang_on_poll(server):
            started_event.set()
            return hang_until_closed(server)

        async with AsyncReceiver(
            store=store, settings=FAST_POLLING, on_update=on_update, background=False
        ) as receiver:
            await receiver.send(agent.url, "Hi", id="t")
            agent.responders["rpc"] = (
                hang_on_poll if blocked_job == "poll" else build_task_responder()
            )
            wait_task = asyncio.create_task(receiver.wait("t"))
            await asyncio.to_thread(started_event.wait, 10)
            wait_task.cancel()
            with suppress(asyncio.CancelledError):
                await wait_task
            assert asyncio.all_tasks() == {asyncio.current_task()}
            agent.responders["rpc"] = build_task_responder("completed")
            await receiver.wait("t", timeout=10)
            await receiver.tick()
            return await receiver.explain("t")

    started_event = threading.Event()
    assert asyncio.run(run_scenario()).undelivered_updates == 0
    agent.closing.set()
    assert_no_leaks()


def test_cancelled_send_completes_and_is_not_repeated(agent, tmp_path):
    request_event, release_event = threading.Event(), threading.Event()

    def respond_after_release(server):
        request_event.set()
        release_event.wait(10)
        return build_task_responder("completed")(server)

    async def run_scenario():
        async with AsyncReceiver(store=tmp_path / "db") as receiver:
            send_task = asyncio.create_task(receiver.send(agent.url, "Hi", id="t"))
            await asyncio.to_thread(request_event.wait, 10)
            send_task.cancel()
            release_event.set()
            return await receiver.send(agent.url, "Hi", id="t")

    agent.responders["rpc"] = respond_after_release
    assert asyncio.run(run_scenario()).finished
    assert agent.count_messages() == 1


def test_close_aborts_hanging_send_and_records_unknown_outcome(agent, tmp_path):
    async def run_scenario():
        async with AsyncReceiver(store=tmp_path / "db") as receiver:
            send_task = asyncio.create_task(receiver.send(agent.url, "Hi", id="t"))
            await asyncio.to_thread(wait_until, lambda: "rpc" in agent.requests)
            await receiver.close(timeout=0.1)
        with pytest.raises(DispatchUnknown):
            await send_task
        with pytest.raises(StoreError, match="closed"):
            await receiver.get("t")
        async with receiver:
            return await receiver.explain("t")

    agent.responders["rpc"] = hang_until_closed
    assert "may or may not" in asyncio.run(run_scenario()).summary


def test_handler_can_close_own_receiver(agent, tmp_path, assert_no_leaks):
    closed_event = threading.Event()
    receiver = Receiver(
        store=tmp_path / "db", on_update=lambda update: receiver.close() or closed_event.set()
    )
    agent.responders["rpc"] = build_task_responder("completed")
    with suppress(StoreError):
        receiver.send(agent.url, "Hi")
    assert closed_event.wait(4)
    assert_no_leaks()


def test_read_does_not_start_worker(tmp_path):
    receiver, initial_threads = Receiver(store=tmp_path / "db"), set(threading.enumerate())
    assert receiver.tasks() == []
    assert set(threading.enumerate()) <= initial_threads
    receiver.close()
    receiver.close()
    assert "closed" in receiver.handle("0" * 32, {}, b"").detail


def test_sync_handler_returning_coroutine_leaves_update_undelivered(agent, caplog):
    agent.responders["rpc"] = build_task_responder("completed")
    with Receiver(
        store=":memory:", on_update=lambda update: asyncio.sleep(0), background=False
    ) as receiver:
        receiver.send(agent.url, "Hi", id="t")
        receiver.tick()
        assert receiver.explain("t").undelivered_updates == 1
    assert "needs AsyncReceiver" in caplog.text


FORK_SCRIPT = """
import os, sys
from a2a_receiver import Receiver, Settings

receiver = Receiver(store=sys.argv[1], settings=Settings(poll_after=0.05))
receiver.send(sys.argv[2], "Hi", id="parent")
if os.fork() == 0:
    receiver.send(sys.argv[2], "Hi", id="child")
    receiver.close()
    sys.exit()
os.wait()
print(*sorted(task.id for task in receiver.tasks()))
"""


def test_forked_child_uses_own_connections_and_parent_exits_without_close(agent, store):
    command = [sys.executable, "-c", FORK_SCRIPT, store, agent.url]
    assert subprocess.check_output(command, timeout=30, text=True) == "child parent\n"


def test_two_ticks_exceeding_lease_duration_do_not_livelock(store):
    calls = []

    def slow_handler(update):
        calls.append(update.id)
        if len(calls) == 1:
            other_harness.sleep(60)
            with pytest.raises(LookupError):
                other_harness.drain()

    def failing_handler(update):
        raise LookupError

    with (
        Harness(slow_handler, store=store) as harness,
        Harness(failing_handler, store=store) as other_harness,
    ):
        Webhook(harness)
        harness.drain()
        assert harness.receiver.explain("t").undelivered_updates == 0


def call_sys_exit(update):
    sys.exit()


async def await_cancelled_future(update):
    future = asyncio.Future()
    future.cancel()
    await future


@pytest.mark.parametrize(
    "handler", [lambda update: next(iter(())), call_sys_exit, await_cancelled_future]
)
def test_async_receiver_records_any_handler_exception_as_retryable_failure(agent, handler):
    async def run_scenario():
        async with AsyncReceiver(store=":memory:", on_update=handler, background=False) as receiver:
            await receiver.send(agent.url, "Hi", id="t")
            await asyncio.wait_for(receiver.tick(), 10)
            return await receiver.explain("t")

    agent.responders["rpc"] = build_task_responder("completed")
    last_error = asyncio.run(run_scenario()).last_error
    assert "raised RuntimeError" in last_error or "raised CallbackError" in last_error


def test_cancelled_tick_keeps_lease_of_running_handler(agent):
    started_event, release_event = threading.Event(), threading.Event()

    def handler(update):
        started_event.set()
        release_event.wait(10)

    async def run_scenario():
        async with AsyncReceiver(store=":memory:", on_update=handler, background=False) as receiver:
            await receiver.send(agent.url, "Hi", id="t")
            tick = asyncio.create_task(receiver.tick())
            await asyncio.to_thread(started_event.wait, 10)
            tick.cancel()
            await asyncio.wait([tick], timeout=0.2)
            next_tick_delay = await receiver.tick(budget=0)
            release_event.set()
            await asyncio.wait([tick])
            return next_tick_delay

    agent.responders["rpc"] = build_task_responder("completed")
    assert asyncio.run(run_scenario()) > 20


def test_close_immediately_after_wait_delivers_update(agent, delivered_updates):
    agent.responders["rpc"] = build_task_responder("completed")
    for _ in range(50):
        with Receiver(store=":memory:", on_update=delivered_updates.append) as receiver:
            receiver.wait(receiver.send(agent.url, "Hi").id)
    assert len(delivered_updates) == 50
