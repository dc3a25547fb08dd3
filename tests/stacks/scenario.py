"""Checks send, push, question, reply, stream_agent and graceful shutdown on a real server."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ..sdks.launch import run_sdk_agent
from ..support.servers import run_server
from ..support.web_apps import wait_until

APP = "tests.stacks.service:app"
UVICORN = f"uvicorn {APP} --port {{port}}"
GUNICORN = f"gunicorn {APP} --bind 127.0.0.1:{{port}}"


@contextmanager
def run_agents():
    """Yield an agent that pushes, and one that only streams."""
    with (
        run_sdk_agent("python-1") as push_agent,
        run_sdk_agent("python-1", "--no-sender") as stream_agent,
    ):
        yield push_agent, stream_agent


def check_stack(framework, command, agents, directory, order_count=1):
    push_agent, stream_agent = agents
    initial_run_count = len(push_agent.list_runs())
    with run_server(command, directory, directory / "tasks.db", "", FRAMEWORK=framework) as server:

        def send_message(task_id, agent=push_agent, message="work pause ask"):
            parameters = {"agent": agent.url, "message": message, "id": task_id}
            server.http.post(f"{server.url}/send", params=parameters).raise_for_status()

        def get_results():
            updates = server.get_journal_entries("update")
            return {task_id: text for task_id, kind, _, text in updates if kind == "finished"}

        def get_sources(task_id):
            return {
                update[2] for update in server.get_journal_entries("update") if update[0] == task_id
            }

        order_ids = [f"order-{index}" for index in range(order_count)]
        with ThreadPoolExecutor(order_count) as pool:
            list(pool.map(send_message, order_ids))
        send_message("streamed", stream_agent, "work sleep:3 chunks done")
        wait_until(lambda: len(get_results()) == order_count + 1, timeout=90)
        assert set(get_results().values()) == {"one two three"}
        assert "push" in get_sources("order-0")
        assert "stream" in get_sources("streamed")
        assert len(push_agent.list_runs()) - initial_run_count == 2 * order_count

        send_message("slow", message="done")
        wait_until(lambda: "slow" in get_results())
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) in (0, -signal.SIGTERM)
        assert server.get_journal_entries("slow handler returned")
    log = (directory / "server.log").read_text()
    assert "Traceback" not in log, log
