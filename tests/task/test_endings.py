"""Reconciliation of terminal states, incomplete snapshots and standalone messages."""

import httpx
import pytest

from ..support.pushes import Webhook, build_status_body


def build_result_response(document):
    return httpx.Response(200, json={"result": document})


def stub_response(agent, method, response):
    agent.intercept = lambda request_method, respond: (
        response if request_method == method else respond()
    )


def build_message(text, role="agent", **extra_fields):
    return {"messageId": text, "role": role, "parts": [{"text": text}], **extra_fields}


def build_snapshot(state, **extra_fields):
    return {"id": "task-1", "status": {"state": state}, **extra_fields}


def test_polled_terminal_state_overrides_pushed_terminal_state(harness, delivered_updates):
    webhook = Webhook(harness)
    webhook.post(build_status_body("completed", message=build_message("Done")))
    webhook.remote.fail("It broke after all", push=False)
    harness.drain()
    finished_results = [
        (update.state, update.text) for update in delivered_updates if update.kind == "finished"
    ]
    assert (
        finished_results
        == [(webhook.task.state, webhook.task.text)]
        == [("failed", "It broke after all")]
    )


@pytest.mark.parametrize("outage_seconds", [10, 600])
@pytest.mark.parametrize("status", [502, 429, None])
def test_completed_task_is_reconciled_after_transient_outage(
    harness, delivered_updates, status, outage_seconds
):
    webhook = Webhook(harness)
    webhook.remote.chunk("report", push=False)
    webhook.remote.complete()
    stub_response(
        webhook.agent, "GetTask", httpx.Response(status)
    ) if status else webhook.agent.go_down()
    harness.advance(outage_seconds)
    assert (delivered_updates[-1].reason, webhook.task.finished) == ("agent_unreachable", False)
    stub_response(webhook.agent, None, None)
    webhook.agent.come_back()
    task = harness.receiver.wait("t", timeout=outage_seconds)
    assert (task.text, task.partial, task.stalled) == ("report", False, None)


@pytest.mark.parametrize("status", [401, 404])
def test_transient_gateway_rejection_does_not_end_reconciliation(harness, status):
    webhook = Webhook(harness)
    stub_response(webhook.agent, "GetTask", httpx.Response(status))
    webhook.remote.chunk("report", push=False)
    webhook.remote.complete()
    harness.advance(2)
    stub_response(webhook.agent, None, None)
    assert harness.receiver.wait("t").text == "report"


def test_task_not_found_error_yields_partial_result_immediately(harness):
    webhook = Webhook(harness)
    stub_response(webhook.agent, "GetTask", httpx.Response(200, json={"error": {"code": -32001}}))
    webhook.remote.complete("report")
    harness.drain()
    assert (webhook.task.finished, webhook.task.text, webhook.task.partial) == (
        True,
        "report",
        True,
    )


def test_failed_task_finishes_promptly_when_agent_is_unavailable(harness):
    webhook = Webhook(harness)
    webhook.agent.go_down()
    webhook.remote.fail("It broke")
    assert harness.receiver.wait("t", timeout=10).text == "It broke"


def test_result_is_assembled_from_chunks_when_snapshot_has_no_artifacts(harness):
    webhook = Webhook(harness)
    stub_response(webhook.agent, "GetTask", build_result_response(build_snapshot("completed")))
    webhook.remote.complete("report")
    harness.advance(hours=1)
    assert (webhook.task.text, webhook.task.partial) == ("report", True)
    assert webhook.agent.requests.count("GetTask") == 2  # The second asks for the history.


def test_snapshot_with_omitted_fields_preserves_stored_content(harness):
    webhook = Webhook(harness)
    artifacts = [{"artifactId": "a", "parts": [{"text": "report"}]}]
    full_snapshot = build_snapshot(
        "working", artifacts=artifacts, history=[build_message("Hi", "user")], metadata={"a": 1}
    )
    for document in (full_snapshot, build_snapshot("working"), build_snapshot("completed")):
        stub_response(webhook.agent, "GetTask", build_result_response(document))
        task = harness.receiver.get("t", refresh=True)
        assert (task.text, task.history[0].text, task.metadata) == ("report", "Hi", {"a": 1})
    assert (task.finished, task.partial) == (True, False)


def test_two_snapshots_in_one_change_yield_full_result(harness):
    agent = harness.agent(pushes=False)
    remote = agent.start_task()
    remote.chunk("a")
    assert harness.receiver.follow(agent.url, remote.id, id="t").text == "a"
    remote.complete("b")
    assert harness.receiver.cancel("t").text == "ab"


def test_task_without_webhook_is_submitted_after_send_response(harness):
    assert harness.receiver.send(harness.agent(pushes=False).url, "Do it").state == "submitted"


def test_standalone_message_referencing_open_task_does_not_finish_task(harness):
    agent = harness.agent(pushes=False)
    remote = agent.start_task()
    stub_response(
        agent,
        "SendMessage",
        build_result_response({"message": build_message("On it", taskId=remote.id)}),
    )
    task = harness.receiver.send(agent.url, "Do it", id="t")
    assert (task.finished, task.remote_id) == (False, remote.id)
    remote.complete("report")
    assert harness.receiver.wait("t").text == "report"
    assert [
        update.text for update in harness.receiver.updates("t") if update.kind == "message"
    ] == ["On it"]


@pytest.mark.parametrize("is_unavailable", [False, True])
def test_standalone_message_referencing_nonexistent_task_is_result(harness, is_unavailable):
    agent = harness.agent()
    responses = {
        "SendMessage": build_result_response(
            {"message": build_message("Hello", taskId="never-made")}
        )
    }
    responses |= {"GetTask": httpx.Response(503)} if is_unavailable else {}
    agent.intercept = lambda request_method, respond: responses.get(request_method) or respond()
    assert harness.receiver.send(agent.url, "Hi", id="t").finished != is_unavailable
    responses.clear()
    task = harness.receiver.wait("t", timeout=5)
    assert (task.state, task.text, task.remote_id) == ("completed", "Hello", None)


def test_standalone_message_after_reply_is_followup_question_if_status_is_unchanged(harness):
    webhook = Webhook(harness)
    push = webhook.remote.ask("Which colour?")
    for reply_text in ("Mauve", "Teal"):
        harness.receiver.wait("t")
        stub_response(
            webhook.agent,
            "SendMessage",
            build_result_response({"message": build_message(f"Not {reply_text}. Another?")}),
        )
        assert (
            harness.receiver.reply("t", reply_text).question.text == f"Not {reply_text}. Another?"
        )
        push.send()
        harness.advance(minutes=5)
        assert webhook.task.question.text == f"Not {reply_text}. Another?"
    assert len(webhook.updates("question")) == 3

    stub_response(webhook.agent, None, None)
    harness.receiver.reply("t", "Red")
    webhook.remote.complete("report", push=False)
    assert harness.receiver.wait("t").text == "report"


@pytest.mark.parametrize(("state", "expected_text"), [("working", ""), ("completed", "Thanks")])
def test_standalone_message_after_reply_is_update_if_status_changed(harness, state, expected_text):
    webhook = Webhook(harness)
    webhook.remote.ask("Approve?")
    harness.receiver.wait("t")
    webhook.remote.move(state, push=False)
    stub_response(
        webhook.agent, "SendMessage", build_result_response({"message": build_message("Thanks")})
    )
    task = harness.receiver.reply("t", "Yes")
    assert (task.state, task.question, task.text) == (state, None, expected_text)
    assert "Thanks" in [update.text for update in webhook.updates()]


@pytest.mark.parametrize("whole_tasks", [False, True])
def test_resent_long_text_is_previewed_as_appended_suffix(harness, whole_tasks):
    webhook, text = Webhook(harness, harness.agent(whole_tasks=whole_tasks)), ""
    for index in range(20):
        text += f"{index:4}" * 500
        webhook.remote.artifacts.clear()
        webhook.remote.chunk(text)
    updates = webhook.updates("artifact")
    assert "".join(update.text for update in updates) == text
    assert [update.append for update in updates] == [False] + [True] * 19

    webhook.remote.artifacts.clear()
    webhook.remote.chunk("rewritten" + text)
    assert not webhook.updates("artifact")[-1].append
