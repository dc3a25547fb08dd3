"""During a store outage pushes promptly get 503, and tasks converge after recovery."""

import asyncio
import resource
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from a2a_receiver import AsyncReceiver, Settings

from ..support.pushes import TOKEN_HEADER, build_status_body
from ..support.stub_agent import build_task_responder
from ..support.web_apps import wait_until


@contextmanager
def hold_write_lock(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as other_connection:
        other_connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def simulate_full_disk(path):
    """Prevent the WAL from growing, which SQLite cannot distinguish from a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    wal_size = path.with_name(f"{path.name}-wal").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (wal_size, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.fixture(params=["locked", "full", "restarted"])
def outage(request, tmp_path):
    """A store location, and a context manager that makes the store unavailable."""
    if request.param != "restarted":
        path = tmp_path / "tasks.db"
        yield path, {"locked": hold_write_lock, "full": simulate_full_disk}[request.param](path)
        return
    cluster = request.getfixturevalue("cluster")

    @contextmanager
    def stop_cluster():
        cluster.stop()
        try:
            yield
        finally:
            cluster.start()

    yield cluster.create_database(), stop_cluster()


def test_pushes_get_503_during_outage_and_task_converges_afterwards(
    serve_receiver, outage, agent, delivered_updates
):
    store, store_outage = outage
    with serve_receiver(
        store=store, on_update=delivered_updates.append, settings=Settings(poll_after=0.5, lease=2)
    ) as receiver:
        binding = receiver.bind(agent.url, id="t")

        def send_push(state):
            return receiver.handle(
                binding.id, {TOKEN_HEADER: binding.config["token"]}, build_status_body(state)
            )

        assert send_push("working").status == 200
        wait_until(lambda: delivered_updates)
        with store_outage, ThreadPoolExecutor(20) as pool:
            agent.responders["rpc"] = build_task_responder("completed")
            outcomes = list(pool.map(send_push, ["completed"] * 20))
        assert {(outcome.reason, outcome.status) for outcome in outcomes} == {
            ("store_unavailable", 503)
        }
        wait_until(lambda: delivered_updates[-1].kind == "finished")
        assert receiver.get("t").state == "completed"


def test_locked_store_does_not_block_event_loop(tmp_path, agent):
    async def run_scenario():
        async with AsyncReceiver("https://me.test", store=tmp_path / "db") as receiver:
            binding = await receiver.bind(agent.url, id="t")
            headers = {TOKEN_HEADER: binding.config["token"]}
            with hold_write_lock(tmp_path / "db"):
                push_task = asyncio.create_task(
                    receiver.handle(binding.id, headers, build_status_body())
                )
                await asyncio.sleep(0.1)
                await receiver.get("t")
                assert not push_task.done()
            return await push_task

    assert asyncio.run(run_scenario()).status == 200
