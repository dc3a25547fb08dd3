"""The application's event loops, exceptions and interrupts do not disable the receiver."""

import asyncio
import concurrent.futures
import subprocess
import sys
import threading

import gevent
import pytest

from a2a_receiver import AsyncReceiver, Receiver, Settings
from a2a_receiver.admin import Admin
from a2a_receiver.send import dispatcher

from ..support.stub_agent import build_task_responder
from ..support.web_apps import wait_until


@pytest.mark.parametrize("first_call", ["send", "wait"])
def test_worker_moves_to_second_event_loop(agent, first_call):
    handled_updates = []

    async def on_update(update):
        handled_updates.append(update.kind)
        if len(handled_updates) == 1:
            await asyncio.Event().wait()  # The first event loop stops during this call.

    async def start_task():
        await receiver.send(agent.url, "Hi", id="t")
        if first_call == "wait":
            with pytest.raises(TimeoutError):
                await receiver.wait("t", timeout=0.1)
        while not handled_updates:
            await asyncio.sleep(0.01)

    async def finish_task():
        finished_task = await receiver.wait("t", timeout=60)
        await receiver.close()
        return finished_task

    settings = Settings(lease=3600)
    receiver = AsyncReceiver(store=":memory:", on_update=on_update, settings=settings)
    with asyncio.Runner() as first_runner:
        first_runner.get_loop().run_until_complete(start_task())
        agent.responders["rpc"] = build_task_responder("completed")
        assert asyncio.run(finish_task()).state == "completed"
    assert handled_updates == ["status", "status", "finished"]


@pytest.mark.parametrize(
    "error_type", [gevent.Timeout, asyncio.CancelledError, concurrent.futures.CancelledError]
)
def test_handler_that_raises_base_exception_is_retried_with_backoff(
    serve_receiver, agent, tmp_path, error_type
):
    attempts = []

    def on_update(update):
        attempts.append(update.attempt)
        raise error_type

    agent.responders["rpc"] = build_task_responder("completed")
    with (
        serve_receiver(store=tmp_path / "db", on_update=on_update) as receiver,
        Admin(tmp_path / "db") as admin,
    ):
        receiver.send(agent.url, "Hi", id="t")
        wait_until(lambda: len(attempts) >= 2)
        stats = admin.stats()
    assert attempts[:2] == [1, 2]
    assert (stats.is_healthy, stats.handlers[0].task_id) == (False, "t")


INTERRUPT_SCRIPT = """
import random, signal, sys
from a2a_receiver import Receiver

signal.signal(signal.SIGALRM, signal.default_int_handler)
receiver, interrupt_count = Receiver(store=sys.argv[1]), 0
receiver.bind(sys.argv[2], id="t")
for _ in range(int(sys.argv[3])):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00002, 0.0005))
        for _ in range(1000):
            receiver.get("t")
            receiver.attach("t", {"id": "task-1", "status": {"state": "working"}})
    except KeyboardInterrupt:
        interrupt_count += 1
print(receiver.attach("t", {"id": "task-1", "status": {"state": "completed"}}).state)
receiver.close()
assert interrupt_count
"""


def test_keyboard_interrupt_leaves_receiver_usable(store, agent):
    iteration_count = "300" if store.startswith("postgresql") else "3000"
    command = [sys.executable, "-c", INTERRUPT_SCRIPT, store, agent.url, iteration_count]
    assert subprocess.check_output(command, text=True, timeout=120) == "completed\n"


def test_unexpected_error_after_slow_send_is_logged(agent, caplog, monkeypatch):
    response_event = threading.Event()
    agent.responders["rpc"] = lambda server: (
        response_event.wait(30) and build_task_responder()(server)
    )
    monkeypatch.setattr(dispatcher, "apply_send_response", lambda *_, **__: 1 / 0)
    with Receiver(store=":memory:", settings=Settings(request_timeout=0.2)) as receiver:
        assert receiver.send(agent.url, "Hi").remote_id is None
        response_event.set()
        wait_until(lambda: "ZeroDivisionError" in caplog.text)
    assert "Traceback" in caplog.text


def test_integer_settings_accept_only_integral_floats():
    assert type(Settings(max_body_bytes=1e6).max_body_bytes) is int
    for value in (1.5, True):
        with pytest.raises(ValueError, match="max_connections"):
            Settings(max_connections=value)
