"""`resend_message` and idempotent agents resolve a message with an unknown outcome."""

import httpx
import pytest

from a2a_receiver import Agent, AgentError, DispatchUnknown
from a2a_receiver.admin import Admin, NotApplicable
from a2a_receiver.admin.cli.main import main
from a2a_receiver.testing import Harness

URL = "https://agent.test"


def fail_sends(agent, *responses):
    """Return each of `responses` for one message, without passing it to the agent."""
    pending_responses = list(responses)
    agent.intercept = lambda name, respond: (
        pending_responses.pop(0) if name == "SendMessage" and pending_responses else respond()
    )


def send_unknown_message(harness, agent, **options):
    fail_sends(agent, httpx.Response(503))
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, "Do it", id="t", **options)


def send_unknown_reply(harness, agent, state="input_required"):
    harness.receiver.send(agent.url, "Do it", id="t")
    agent.task("t").move(state, "Approve?")
    harness.receiver.wait("t")
    fail_sends(agent, httpx.Response(503))
    with pytest.raises(DispatchUnknown):
        harness.receiver.reply("t", "yes")
    return agent.task("t")


def test_message_is_resent_once_after_restart_and_gets_a_webhook(store):
    with Harness(store=store) as harness:
        agent = harness.agent()
        send_unknown_message(harness, agent, context_id="c")
        harness.restart()
        for _ in range(2):
            task = harness.receiver.resend_message("t")
        (remote,) = agent.tasks
        assert (task.remote_id, task.stalled) == (remote.id, None)
        assert (remote.received, remote.context_id) == (["Do it"], "c")
        harness.drain()
        assert remote.complete("report").outcome.status == 200
        assert harness.receiver.wait("t").text == "report"


def test_resend_repeats_message_id_and_options(harness):
    agent, messages = harness.agent(idempotent=True, lists_tasks=False, pushes=False), []
    agent.on_message = lambda task, text: messages.append(text)
    agent.lose_response()
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, "x" * 100_000, id="t")
    assert harness.receiver.resend_message("t").remote_id == agent.tasks[0].id
    assert (agent.requests.count("SendMessage"), messages) == (2, ["x" * 100_000])


def test_rejected_resend_does_not_free_task_id(harness):
    agent = harness.agent()
    send_unknown_message(harness, agent)
    fail_sends(agent, httpx.Response(429, headers={"Retry-After": "1"}))
    with pytest.raises(AgentError):
        harness.receiver.resend_message("t")
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, "Do it", id="t")
    assert harness.receiver.resend_message("t").remote_id == agent.tasks[0].id


def test_reply_is_resent_while_agent_still_asks(harness):
    remote = send_unknown_reply(harness, harness.agent())
    assert harness.receiver.resend_message("t").stalled is None
    assert remote.received == ["Do it", "yes"]


def test_reply_is_not_resent_to_a_later_question(harness):
    remote = send_unknown_reply(harness, harness.agent())
    remote.ask("Delete everything?", push=False)
    assert harness.receiver.resend_message("t").question.text == "Delete everything?"
    assert remote.received == ["Do it"]


def test_resend_of_credential_reopens_question(harness):
    remote = send_unknown_reply(harness, harness.agent(), "auth_required")
    task = harness.receiver.resend_message("t")
    assert (task.question.kind, task.stalled, remote.received) == ("auth", None, ["Do it"])
    harness.receiver.reply("t", "yes")
    assert remote.received == ["Do it", "yes"]


def test_message_is_not_resent_after_cancel(harness):
    agent = harness.agent()
    send_unknown_message(harness, agent)
    harness.receiver.cancel("t")
    with pytest.raises(NotApplicable, match="being canceled"):
        harness.receiver.resend_message("t")
    assert agent.tasks == []


@pytest.mark.parametrize("interface", ["Admin", "command"])
def test_operator_has_worker_resend_message(store, interface, capsys):
    with Harness(store=store) as harness:
        agent = harness.agent()
        send_unknown_message(harness, agent)
        if interface == "Admin":
            with Admin(store) as admin:
                admin.resend_message("t")
        else:
            assert main(["--store", store, "resend", "t"]) == 0
            assert "A worker will resend" in capsys.readouterr().out
        harness.advance(60)
        assert harness.receiver.get("t").remote_id == agent.tasks[0].id
        assert agent.requests.count("SendMessage") == 2


@pytest.fixture
def idempotent_harness(delivered_updates):
    with Harness(delivered_updates.append, agents=[Agent(URL, idempotent=True)]) as harness:
        yield harness


def test_worker_resends_message_and_reply_to_idempotent_agent(
    idempotent_harness, delivered_updates
):
    receiver = idempotent_harness.receiver
    agent = idempotent_harness.agent(URL, idempotent=True, pushes=False)
    agent.lose_response()
    for _ in range(2):
        assert receiver.send(URL, "Do it", id="t").remote_id is None
    (remote,) = agent.tasks
    remote.ask("Approve?")
    question = receiver.wait("t", timeout=60).question
    fail_sends(agent, httpx.Response(503), httpx.Response(502))
    receiver.reply("t", "yes", to=question)
    idempotent_harness.advance(10)
    assert remote.received == ["Do it", "yes"]
    assert "stalled" not in {update.kind for update in delivered_updates}


def test_resends_back_off_stall_and_continue_through_outage(idempotent_harness):
    agent = idempotent_harness.agent(URL, idempotent=True)
    fail_sends(agent, *[httpx.Response(503)] * 6)
    idempotent_harness.receiver.send(URL, "Do it", id="t")
    idempotent_harness.advance(6)
    assert idempotent_harness.receiver.get("t").stalled is None
    idempotent_harness.advance(2)
    assert idempotent_harness.receiver.get("t").stalled == "dispatch_unknown"
    assert agent.requests.count("SendMessage") == 4
    agent.go_down()
    idempotent_harness.advance(minutes=10)
    agent.come_back()
    idempotent_harness.advance(minutes=20)
    task = idempotent_harness.receiver.get("t")
    assert (task.remote_id, task.stalled) == (agent.tasks[0].id, None)


def test_deadline_stops_resends_to_idempotent_agent(idempotent_harness):
    agent = idempotent_harness.agent(URL, idempotent=True)
    fail_sends(agent, *[httpx.Response(503)] * 3)
    idempotent_harness.receiver.send(URL, "Do it", id="t", deadline=5)
    task = idempotent_harness.receiver.wait("t")
    assert (task.failure_reason, agent.tasks) == ("dispatch_unknown", [])


def test_operator_resend_outlasts_outage(store):
    with Harness(store=store) as harness, Admin(store) as admin:
        agent = harness.agent()
        send_unknown_message(harness, agent)
        agent.go_down()
        admin.resend_message("t")
        harness.advance(minutes=2)
        agent.come_back()
        harness.advance(minutes=10)
        assert harness.receiver.get("t").remote_id == agent.tasks[0].id


@pytest.mark.parametrize("has_polled", [False, True])
def test_resend_allows_repeating_reply_that_agent_rejected(harness, has_polled):
    agent = harness.agent()
    harness.receiver.send(agent.url, "Do it", id="t")
    agent.task("t").ask("Approve?")
    harness.receiver.wait("t")
    fail_sends(agent, httpx.Response(200, json={"error": {"code": -32602}}))
    with pytest.raises(DispatchUnknown):
        harness.receiver.reply("t", "yes")
    if has_polled:
        harness.advance(60)
    assert harness.receiver.resend_message("t").question
    harness.receiver.reply("t", "yes")
    assert agent.task("t").received == ["Do it", "yes"]
