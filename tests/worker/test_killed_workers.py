"""Delivery guarantees with real servers and a real agent, while workers are killed by SIGKILL."""

import os
import random
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from a2a_receiver import Receiver

from ..sdks.launch import run_sdk_agent
from ..support.servers import GUNICORN, UVICORN, run_server
from ..support.web_apps import wait_until

SERVERS = {
    "gunicorn": f"{GUNICORN} --workers 4",
    "gunicorn-preload": f"{GUNICORN} --workers 4 --preload",
    "uvicorn": f"{UVICORN} --workers 2",
}


def send_with_retries(server, task_id):
    """Send `task_id`, retrying after every failure until the status is 200 or 409."""

    def try_send():
        with suppress(httpx.TransportError):
            return server.http.post(f"{server.url}/send/{task_id}").status_code in (200, 409)

    wait_until(try_send, timeout=180)


def kill_worker(server):
    worker_pid = wait_until(server.get_worker_pid, timeout=60)
    time.sleep(random.uniform(0, 0.3))
    os.kill(worker_pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("command", "is_idempotent"), [*((command, False) for command in SERVERS), ("uvicorn", True)]
)
def test_killed_workers_lose_no_update_and_send_no_duplicate(
    command, is_idempotent, store, tmp_path, pytestconfig
):
    kill_count, batch_size = (50, 40) if pytestconfig.getoption("--full-size") else (3, 30)
    task_ids = [f"task-{index}" for index in range(kill_count * batch_size)]
    agent_options, environment = (
        (["--idempotent"], {"IDEMPOTENT": 1}) if is_idempotent else ([], {})
    )
    with (
        run_sdk_agent("python-1", "--signed", *agent_options) as agent,
        run_server(SERVERS[command], tmp_path, store, agent.url, **environment) as server,
        Receiver(store=store, background=False) as reader,
        ThreadPoolExecutor(24) as pool,
    ):
        for start_index in range(0, len(task_ids), batch_size):
            futures = [
                pool.submit(send_with_retries, server, task_id)
                for task_id in task_ids[start_index : start_index + batch_size]
            ]
            kill_worker(server)
            wait_until(
                lambda futures=futures: sum(future.done() for future in futures) > batch_size / 2,
                180,
            )
        pool.shutdown()

        def are_all_tasks_done():
            finished_ids = {
                entry[0]
                for entry in server.get_journal_entries("delivered")
                if entry[2] == "finished"
            }
            unknown_outcome_ids = {
                entry[0]
                for entry in server.get_journal_entries("delivered")
                if entry[2] == "dispatch_unknown"
            }
            return all(
                task_id in finished_ids
                or (task_id in unknown_outcome_ids and not reader.get(task_id).remote_id)
                for task_id in task_ids
            )

        wait_until(are_all_tasks_done, timeout=120)
        run_counts = Counter(run["messageId"] for run in agent.list_runs())
        assert max(run_counts.values()) == 1

        results = defaultdict(set)
        for task_id, update_id, kind, text in server.get_journal_entries("delivered"):
            if kind == "finished":
                results[task_id].add((update_id, text))
        assert {tuple(text for _, text in deliveries) for deliveries in results.values()} == {
            ("one two three",)
        }
        assert len(results) == len(task_ids) if is_idempotent else len(results) > len(task_ids) / 2

        stored_events = {
            (task_id, update.text if update.artifact else update.state)
            for task_id in task_ids
            for update in reader.updates(task_id)
        }
        accepted_events = {tuple(entry) for entry in server.get_journal_entries("accepted")}
        assert accepted_events
        assert accepted_events <= stored_events
        print(
            f"\n{len(task_ids)} tasks, {kill_count} kills: {len(run_counts)} ran, "
            f"{len(results)} finished, {len(task_ids) - len(results)} reported unknown, "
            f"{len(accepted_events)} pushes accepted"
        )
