"""An error that can follow the start of processing never releases a task ID or a question."""

from contextlib import ExitStack

import httpx
import pytest

from a2a_receiver import AgentError, DispatchUnknown, StaleQuestion
from a2a_receiver.testing import Harness

from ..support.pushes import Webhook


def build_rpc_error(code, message="No"):
    return httpx.Response(200, json={"error": {"code": code, "message": message}})


def replace_send_response(agent, response):
    agent.intercept = lambda name, respond: (
        (respond(), response)[1] if name == "SendMessage" else respond()
    )


@pytest.mark.parametrize(
    ("response", "status", "code"),
    [
        (httpx.Response(424, text="upstream rejected"), 424, None),
        (httpx.Response(400, json={"detail": "upstream rejected"}), 400, None),
        (build_rpc_error(-32602, "upstream rejected"), 200, -32602),
    ],
)
def test_repeated_send_runs_once_and_errors_quote_response(harness, response, status, code):
    agent = harness.agent(pushes=False)
    replace_send_response(agent, response)
    for _ in range(3):
        with pytest.raises(
            DispatchUnknown, match=r"agent-1\.test/rpc.*upstream rejected"
        ) as raised:
            harness.receiver.send(agent.url, "Do it", id="t")
        assert (raised.value.status, raised.value.code) == (status, code)
        harness.restart()
    assert len(agent.tasks) == 1


def test_error_that_mentions_notifications_is_not_push_config_rejection(harness):
    agent = harness.agent(validate_after=60)
    error_response = build_rpc_error(
        -32602, "Charged, but the customer's push notification address is invalid"
    )
    responses = {"SendMessage": error_response, "ListTasks": build_rpc_error(-32601)}
    agent.intercept = lambda name, respond: (respond(), responses.get(name))[name in responses]
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, "Do it")
    assert len(agent.tasks) == 1


def test_push_config_rejection_after_push_does_not_resend(harness):
    agent = harness.agent()
    replace_send_response(agent, build_rpc_error(-32003))
    assert harness.receiver.send(agent.url, "Do it").remote_id
    assert len(agent.tasks) == 1


@pytest.fixture
def webhook_with_question(harness):
    webhook = Webhook(harness)
    webhook.remote.ask("Approve?")
    webhook.question = harness.receiver.wait("t").question
    return webhook


@pytest.mark.parametrize("has_ended", [False, True])
def test_different_second_reply_raises_stale_question(harness, webhook_with_question, has_ended):
    harness.receiver.reply("t", "approve", to=webhook_with_question.question)
    if has_ended:
        webhook_with_question.remote.complete()
    harness.restart()
    with pytest.raises(StaleQuestion, match="a different answer"):
        harness.receiver.reply("t", "deny", to=webhook_with_question.question)
    harness.receiver.reply("t", "approve", to=webhook_with_question.question)
    assert webhook_with_question.remote.received == ["Do it", "approve"]


@pytest.mark.parametrize("polled_first", [False, True])
@pytest.mark.parametrize("code", [-32602, -32004, -32005])
def test_rejected_reply_allows_only_different_reply(
    harness, webhook_with_question, code, polled_first
):
    replace_send_response(webhook_with_question.agent, build_rpc_error(code))
    for _ in range(2):
        with pytest.raises(DispatchUnknown):
            harness.receiver.reply("t", "Yes", to=webhook_with_question.question)
    if polled_first:
        assert harness.receiver.wait("t", timeout=2).question == webhook_with_question.question
    webhook_with_question.agent.intercept = lambda name, respond: respond()
    assert harness.receiver.reply("t", "Yes, rephrased").question is None
    with pytest.raises(DispatchUnknown):
        harness.receiver.reply("t", "Yes", to=webhook_with_question.question)
    assert webhook_with_question.remote.received == ["Do it", "Yes", "Yes, rephrased"]


def test_internal_error_on_reply_blocks_all_further_replies(harness, webhook_with_question):
    replace_send_response(webhook_with_question.agent, build_rpc_error(-32603))
    with pytest.raises(DispatchUnknown):
        harness.receiver.reply("t", "Yes")
    harness.advance(minutes=5)
    with pytest.raises(StaleQuestion):
        harness.receiver.reply("t", "No", to=webhook_with_question.question)
    assert webhook_with_question.remote.received == ["Do it", "Yes"]


def test_handler_retry_does_not_send_different_reply():
    def on_update(update):
        if update.kind == "question":
            try:
                harness.receiver.reply(
                    update.task_id, f"Yes, attempt {update.attempt}", to=update.id
                )
            except DispatchUnknown as error:
                raise LookupError from error

    with Harness(on_update) as harness:
        webhook = Webhook(harness)
        replace_send_response(webhook.agent, build_rpc_error(-32602))
        webhook.remote.ask("Approve?")
        with pytest.raises(LookupError):
            harness.advance(minutes=5)
    assert webhook.remote.received == ["Do it", "Yes, attempt 1"]


@pytest.mark.parametrize("code", [-32700, -32600, -32601, -32003, -32008, -32009, -31401, -31403])
def test_error_after_work_that_stores_no_task_causes_one_run(harness, code):
    """The Go and .NET SDKs store no task if the executor fails before its first event."""
    agent = harness.agent()
    agent.fail_response(code, stores_task=False)
    for _ in range(3):
        with pytest.raises(DispatchUnknown):
            harness.receiver.send(agent.url, "Do it", id="t")
        harness.advance(minutes=5)
    assert len(agent.tasks) == 1


def test_reply_that_runs_and_then_gets_error_returns_task(harness, delivered_updates):
    """The .NET SDK returns -32006 for a reply whose executor publishes only status events."""
    agent = harness.agent(pushes=False)
    harness.receiver.send(agent.url, "Do it", id="t")
    agent.task("t").ask("Approve?")
    harness.receiver.wait("t")
    agent.on_message = lambda remote, text: remote.complete("report")
    agent.fail_response(-32006)
    assert harness.receiver.reply("t", "yes").text == "report"
    harness.drain()
    assert "stalled" not in {update.kind for update in delivered_updates}


def test_rejection_during_store_outage_raises_agent_error_and_frees_id(harness):
    def reject_during_outage(name, respond):
        if name == "card":
            return respond()
        outage.enter_context(harness.store_down())
        return httpx.Response(429)

    agent = harness.agent()
    agent.intercept = reject_during_outage
    with ExitStack() as outage, pytest.raises(AgentError, match="429"):
        harness.receiver.send(agent.url, "Do it", id="t")
    agent.intercept = lambda name, respond: respond()
    assert harness.receiver.send(agent.url, "Do it", id="t").remote_id == agent.tasks[0].id


def test_task_on_later_page_overrules_retry_after_header(harness):
    def start_other_tasks(remote, text):
        for _ in range(150):
            agent.start_task("Other work")

    agent, response = harness.agent(pushes=False), httpx.Response(429, headers={"Retry-After": "1"})
    agent.on_message = start_other_tasks
    agent.intercept = lambda name, respond: (respond(), response)[name == "SendMessage"]
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, "Do it")


@pytest.mark.parametrize("code", [-32600, -32004], ids=["rust", "go"])
def test_reply_that_sdk_rejects_as_too_early_can_be_repeated(harness, code):
    agent, responses = harness.agent(), [build_rpc_error(code)]
    harness.receiver.send(agent.url, "Do it", id="t")
    question_push = agent.task("t").ask("Approve?", push=False)
    harness.receiver.get("t", refresh=True)

    def push_and_reject(name, respond):
        return question_push.send() and responses.pop() if responses else respond()

    agent.intercept = push_and_reject
    with pytest.raises(AgentError):
        harness.receiver.reply("t", "yes")
    harness.receiver.reply("t", "yes")
    assert agent.task("t").received == ["Do it", "yes"]
