"""Tests that run each example against the example agent."""

import os
import re
import sqlite3
from contextlib import closing

import httpx
import pytest
from httpx_sse import connect_sse

from ..support import stub_agent
from ..support.web_apps import wait_until
from .conftest import EXAMPLES, find_free_url, run_python, run_python_server


def test_quickstart_completes_by_push_and_by_poll(tmp_path):
    output = run_python(EXAMPLES / "quickstart.py", cwd=tmp_path)
    rotation_output, no_push_output = output.split("\n\n")
    assert re.search(
        r"question .* by push.*finished +completed .*key changed from", rotation_output, re.S
    )
    assert re.search(r"finished +completed +by poll", no_push_output)
    assert "by push" not in no_push_output
    assert rotation_output.endswith("agent executions: 1")
    assert no_push_output.endswith("agent executions: 1\n")


@pytest.mark.parametrize("example", ["sdk_client.py", "wsgi_app.py"])
def test_script_example_prints_result(example, example_agent, tmp_path):
    output = run_python(EXAMPLES / example, example_agent, cwd=tmp_path)
    assert output == "completed delivering Revenue is up 12%.\n"


def test_fastapi_example_completes_order(example_agent, tmp_path):
    url, port = find_free_url()
    command = "-m", "uvicorn", "--app-dir", EXAMPLES, "fastapi_app:app", "--port", port
    with run_python_server(url, *command, cwd=tmp_path, AGENT_URL=example_agent, PUBLIC_URL=url):
        httpx.post(f"{url}/orders/17").raise_for_status()
        expected = {"state": "completed", "text": "Revenue is up 12%."}
        wait_until(lambda: httpx.get(f"{url}/orders/17").json() == expected)


def test_flask_example_accepts_reply_from_another_process(example_agent, tmp_path):
    url, port = find_free_url()
    process_options = {"cwd": tmp_path, "AGENT_URL": example_agent, "PUBLIC_URL": url}
    gunicorn_options = (
        "--pythonpath",
        EXAMPLES,
        "--workers=2",
        "--threads=8",
        f"--bind=127.0.0.1:{port}",
    )
    with run_python_server(
        url, "-m", "gunicorn", *gunicorn_options, "flask_app:app", **process_options
    ):
        httpx.post(f"{url}/orders/17").raise_for_status()
        output = run_python(
            "-m", "flask", "--app", EXAMPLES / "flask_app", "answer", "17", "Yes", **process_options
        )
    assert output == "Include Q4? Yes\nRevenue is up 12%.\n"


def test_handler_test_example_passes(tmp_path):
    assert "1 passed" in run_python(
        "-m", "pytest", EXAMPLES / "test_handler.py", cwd=tmp_path, PYTEST_ADDOPTS=""
    )


def test_job_queue_example_tolerates_duplicate_and_reordered_jobs(example_agent, tmp_path):
    process_options = {"cwd": tmp_path, "AGENT_URL": example_agent}
    python_path = os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")])
    command = "-m", "huey.bin.huey_consumer", "job_queue.queue", "--workers=2", "--max-delay=0.1"
    with run_python_server(example_agent, *command, **process_options, PYTHONPATH=python_path):
        assert (
            run_python(EXAMPLES / "job_queue.py", "17", **process_options) == "Revenue is up 12%.\n"
        )
        wait_until((tmp_path / "reports.db").exists)
        assert (
            run_python("-c", REPLAY_JOBS_SCRIPT, **process_options, PYTHONPATH=python_path)
            == "['question', 'finished']\n"
        )
    with closing(sqlite3.connect(tmp_path / "reports.db")) as reports:
        rows = reports.execute("SELECT id, text FROM reports").fetchall()
    assert rows == [("17", "Revenue is up 12%.")]


REPLAY_JOBS_SCRIPT = """
from job_queue import process_update, receiver
kinds = "question", "finished"
updates = [update for update in receiver.updates("17") if update.kind in kinds]
for update in 2 * updates[::-1]:
    process_update.call_local(update.to_json())
print([str(update.kind) for update in updates])
"""


def test_django_example_completes_order(example_agent, tmp_path):
    url, port = find_free_url()
    gunicorn_options = "--pythonpath", EXAMPLES, "--threads=8", f"--bind=127.0.0.1:{port}"
    process_options = {"cwd": tmp_path, "AGENT_URL": example_agent, "PUBLIC_URL": url}
    with run_python_server(
        url, "-m", "gunicorn", *gunicorn_options, "django_app:application", **process_options
    ):
        httpx.post(f"{url}/orders/17").raise_for_status()
        expected = {"state": "completed", "text": "Revenue is up 12%."}
        wait_until(lambda: httpx.get(f"{url}/orders/17").json() == expected)


def test_progress_page_resumes_stream_and_preserves_agent_text(agent, tmp_path):
    question_text = "<b>Q4?</b>\r\n\ndata: {}\n\n"
    message = {"messageId": "m", "role": "agent", "parts": [{"text": question_text}]}
    status = {"state": "input-required", "message": message}
    asking_responder = stub_agent.build_ok_responder({"result": {"id": "task-1", "status": status}})
    responders = (asking_responder, stub_agent.build_task_responder("completed"))
    agent.responders["rpc"] = lambda server: responders[server.count_messages() > 1](server)

    def read_events(until_kind, **headers):
        events = []
        with connect_sse(http, "GET", f"{page_path}/events", headers=headers) as source:
            for event in source.iter_sse():
                events.append(event.json() | {"id": event.id})
                if events[-1]["kind"] == until_kind:
                    break
        return events

    url, port = find_free_url()
    command = "-m", "uvicorn", "--app-dir", EXAMPLES, "progress_page:app", "--port", port
    process_options = {"cwd": tmp_path, "AGENT_URL": agent.url, "PUBLIC_URL": url}
    with run_python_server(url, *command, **process_options), httpx.Client(base_url=url) as http:
        page_path = http.post("/tasks").headers["Location"]
        assert "EventSource" in http.get(page_path).text
        initial_events = read_events(until_kind="question")
        question = initial_events[-1]
        assert question["text"] == question_text

        reply = {"to": question["open_question"], "text": "Yes"}
        http.post(f"{page_path}/reply", json=reply).raise_for_status()
        assert http.post(f"{page_path}/reply", json=reply | {"text": "No"}).status_code == 409

        resumed_events = read_events(None, **{"Last-Event-ID": question["id"]})
        reloaded_events = read_events(None)
        assert resumed_events[-1]["kind"] == "finished"
        assert [event["id"] for event in initial_events + resumed_events] == [
            event["id"] for event in reloaded_events
        ]
        assert not any(event["open_question"] for event in reloaded_events)
        for last_event_id, status_code in (resumed_events[-1]["id"], 204), ("other", 400):
            assert (
                http.get(
                    f"{page_path}/events", headers={"Last-Event-ID": last_event_id}
                ).status_code
                == status_code
            )
        assert http.get("/tasks/other/events").status_code == 404
