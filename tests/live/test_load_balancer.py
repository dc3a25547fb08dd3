"""Two agent instances with in-memory stores, behind HAProxy with cookie affinity."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from a2a_receiver import Receiver

from ..sdks.launch import run_sdk_agent
from ..support.postgres import find_free_port
from ..support.web_apps import wait_until

CONFIGURATION = """
defaults
  mode http
  timeout connect 5s
  timeout client 60s
  timeout server 60s
listen agents
  bind 127.0.0.1:{port}
  balance roundrobin
  cookie SERVERID insert indirect nocache
  server first {first} cookie first
  server second {second} cookie second
"""


@contextmanager
def run_haproxy(directory, first_url, second_url):
    if not (executable := shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")):
        pytest.skip("HAProxy is not installed")
    port, config_path = find_free_port(), directory / "haproxy.cfg"
    first, second = (url.removeprefix("http://") for url in (first_url, second_url))
    config_path.write_text(CONFIGURATION.format(port=port, first=first, second=second))

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/received", trust_env=False).is_success

    with subprocess.Popen(["timeout", "240", executable, "-db", "-f", config_path]) as process:
        try:
            wait_until(is_ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def test_tasks_finish_on_their_instances_after_receiver_restart(tmp_path):
    store, task_ids = tmp_path / "tasks.db", list(map(str, range(100)))
    with (
        run_sdk_agent("python-1") as first,
        run_sdk_agent("python-1") as second,
        run_haproxy(tmp_path, first.url, second.url) as url,
    ):
        with Receiver(store=store, background=False) as receiver:
            for task_id in task_ids:
                receiver.send(url, "work ask", id=task_id)
        with Receiver(store=store) as receiver:
            for task_id in task_ids:
                receiver.wait(task_id, timeout=60)
                receiver.reply(task_id, "work chunks done")
            tasks = [receiver.wait(task_id, timeout=60) for task_id in task_ids]
            assert {(task.text, task.partial) for task in tasks} == {("one two three", False)}
            assert min(len(first.list_runs()), len(second.list_runs())) > 50

            # Round robin would send one of two tasks to the other instance.
            later_tasks = [receiver.send(url, "done", context_id=tasks[0].context_id) for _ in "ab"]
            remote_ids = {task.remote_id for task in (tasks[0], *later_tasks)}
            assert any(
                remote_ids <= {run["taskId"] for run in agent.list_runs()}
                for agent in (first, second)
            )
