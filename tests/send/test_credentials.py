"""The reply to an `auth` question is a credential, and is never stored."""

import json
from contextlib import suppress

import httpx
import pytest

from a2a_receiver import DispatchUnknown
from a2a_receiver.admin.cli.main import main
from a2a_receiver.testing import Harness

SECRET = "made-up-api-key"
ADK_REQUEST = {"id": "call-1", "name": "adk_request_credential", "args": {"authConfig": {}}}


def read_store_files(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir())


def ask_in_adk_format(agent):
    def replace_question(name, respond):
        document = respond().json()
        for task in (document.get("result", {}), document.get("result", {}).get("task", {})):
            if task.get("status", {}).get("message"):
                task["status"]["message"]["parts"] = [{"data": ADK_REQUEST}]
        return httpx.Response(200, json=document)

    agent.intercept = replace_question
    agent.task("t").ask("Credentials?", push=False)


@pytest.mark.parametrize("fault", [None, "lost response", "unverifiable push"])
@pytest.mark.parametrize("framework", [None, "adk"])
def test_credential_is_in_no_store_file_or_report(tmp_path, capsys, framework, fault):
    store = str(tmp_path / "tasks.db")
    with Harness(store=store) as harness:
        agent = harness.agent(whole_tasks=True, signed=True)
        harness.receiver.send(agent.url, "Do it", id="t")
        remote = agent.task("t")
        ask_in_adk_format(agent) if framework else remote.move("auth_required", "API key?")
        question = harness.receiver.wait("t").question
        assert question.kind == "auth"
        if fault == "lost response":
            agent.lose_response()
        with suppress(DispatchUnknown):
            harness.receiver.reply(
                "t", question.answer({"apiKey": SECRET} if framework else SECRET)
            )
        assert SECRET in json.dumps(remote.to_dict())
        if fault == "unverifiable push":
            agent.rotate_key()
            agent.go_down("jwks")
        remote.complete("report")
        task = harness.receiver.wait("t")
        assert (task.text, task.history[0].text) == ("report", "Do it")
        assert main(["--store", store, "show", "t", "--json"]) == 0
        assert SECRET not in capsys.readouterr().out
        assert SECRET.encode() not in read_store_files(tmp_path)


def test_error_that_quotes_credential_is_not_stored(harness):
    agent = harness.agent()
    harness.receiver.send(agent.url, "Do it", id="t")
    agent.task("t").move("auth_required", "API key?")
    error_response = httpx.Response(400, text=f"{SECRET} is invalid")
    agent.intercept = lambda name, respond: error_response if name == "SendMessage" else respond()
    with pytest.raises(DispatchUnknown, match="HTTP 400") as error:
        harness.receiver.reply("t", SECRET)
    assert SECRET not in f"{error.value} {harness.receiver.explain('t')}"


@pytest.mark.parametrize("removal", ["forget", "prune"])
def test_removed_task_leaves_no_content_in_sqlite_file(tmp_path, removal):
    with Harness(store=tmp_path / "tasks.db") as harness:
        agent = harness.agent()
        for task_id in ("t", "other"):
            harness.receiver.send(agent.url, f"{task_id}-input", id=task_id)
        agent.task("t").complete("confidential " * 1000)
        harness.receiver.wait("t")
        assert b"confidential" in read_store_files(tmp_path)
        harness.receiver.forget("t") if removal == "forget" else harness.advance(days=8)
    assert b"confidential" not in read_store_files(tmp_path)


def test_credential_from_external_client_is_not_stored(tmp_path):
    with Harness(store=tmp_path / "tasks.db") as harness:
        agent = harness.agent()
        harness.receiver.send(agent.url, "Do it", id="t")
        remote = agent.task("t")
        remote.move("auth_required", "API key?")
        harness.receiver.wait("t")
        remote.record_message({"messageId": "m", "role": "ROLE_USER", "parts": [{"text": SECRET}]})
        harness.receiver.attach("t", remote.to_dict())
        remote.complete("report")
        assert harness.receiver.wait("t").text == "report"
        assert SECRET.encode() not in read_store_files(tmp_path)
