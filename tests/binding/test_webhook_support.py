"""A message carries the push config only after its agent has accepted one."""

import httpx
import pytest

from a2a_receiver import DispatchUnknown
from a2a_receiver.testing import Harness

REGISTER = "CreateTaskPushNotificationConfig"


@pytest.mark.parametrize("code", [-32602, -32003, -32603])
def test_agent_that_rejects_push_config_runs_tasks_once(harness, code):
    agent = harness.agent(webhook_error=code)
    for task_id in ("first", "second"):
        harness.receiver.send(agent.url, task_id, id=task_id)
        agent.task(task_id).complete("report")
        assert harness.receiver.wait(task_id).text == "report"
    assert [remote.received for remote in agent.tasks] == [["first"], ["second"]]


def test_only_first_task_registers_separately_also_after_restart(store):
    with Harness(store=store) as harness:
        agent = harness.agent(first_contact=True)
        agent.on_message = lambda remote, text: remote.complete(text)
        for task_id in ("first", "second"):
            harness.receiver.send(agent.url, task_id, id=task_id)
            assert harness.receiver.wait(task_id).text == task_id
            harness.restart()
        assert agent.requests.count(REGISTER) == 1
        assert harness.receiver.get("second").binding_state == "delivering"


def test_poll_covers_events_before_registration(harness):
    def ask_before_registration(name, respond):
        if name == REGISTER:
            agent.tasks[0].ask("Approve?")
        return respond()

    agent = harness.agent(first_contact=True)
    agent.intercept = ask_before_registration
    harness.receiver.send(agent.url, "Do it", id="t")
    harness.drain()
    assert harness.receiver.get("t").question.text == "Approve?"


def test_failed_message_with_push_config_makes_next_task_register_separately(harness):
    agent, responses = harness.agent(), [httpx.Response(200, json={"error": {"code": -32602}})]
    agent.intercept = lambda name, respond: (
        responses.pop() if name == "SendMessage" and responses else respond()
    )
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, "Do it")
    harness.receiver.send(agent.url, "Do it")
    assert agent.requests[-2:] == ["SendMessage", REGISTER]


@pytest.mark.parametrize(
    ("url", "is_pushed", "is_disabled"),
    [
        ("http://127.0.0.1:8000/a2a", False, True),
        ("http://localhost:8000/a2a", False, True),
        ("http://10.0.0.7/a2a", False, True),
        ("http://127.0.0.1:8000/a2a", True, False),
        ("https://receiver.test/a2a", False, False),
    ],
)
def test_private_webhook_is_disabled_after_failure_without_push(
    store, caplog, url, is_pushed, is_disabled
):
    with Harness(url=url, store=store) as harness:
        agent = harness.agent(first_contact=True)
        harness.receiver.send(agent.url, "Do it", id="first")
        agent.task("first").fail("Internal error", push=is_pushed)
        harness.receiver.wait("first")
        assert ("has never pushed" in caplog.text) == is_disabled
        harness.restart()
        harness.receiver.send(agent.url, "Do it", id="second")
        assert (agent.task("second").configs == {}) == is_disabled


def test_failure_before_registration_does_not_disable_webhook():
    def fail_before_response_arrives(name, respond):
        response = respond()
        if name == "SendMessage":
            agent.tasks[-1].fail("Invalid input")
            harness.sleep(0.01)
        return response

    with Harness(url="http://127.0.0.1:8000/a2a") as harness:
        agent = harness.agent(first_contact=True)
        agent.intercept = fail_before_response_arrives
        assert harness.receiver.wait(harness.receiver.send(agent.url, "Do it").id).state == "failed"
        assert harness.receiver.send(agent.url, "Do it").binding_state == "delivering"
