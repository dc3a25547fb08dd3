"""A cancel request or a deadline is persisted until the agent responds to `CancelTask`."""

from datetime import UTC, datetime

import httpx
import pytest

from a2a_receiver import AgentError, DispatchUnknown
from a2a_receiver.testing import Harness

from ..support.pushes import Webhook


def test_cancel_finishes_task_and_is_idempotent(harness):
    webhook = Webhook(harness)
    webhook.remote.ask("Approve?")
    task = harness.receiver.cancel("t")
    assert (task.state, task.finished, task.question) == ("canceled", True, None)
    assert harness.receiver.cancel("t") == task
    harness.advance(minutes=5)
    assert (len(webhook.updates("finished")), webhook.agent.requests.count("CancelTask")) == (1, 1)


def test_cancel_of_completed_task_returns_its_result(harness):
    Webhook(harness).remote.complete("report", push=False)
    assert harness.receiver.cancel("t").text == "report"


def test_cancel_is_retried_after_outage_and_restart(harness):
    webhook = Webhook(harness)
    webhook.agent.go_down()
    assert harness.receiver.cancel("t").state == "submitted"
    assert "cancellation was requested" in harness.receiver.explain("t").summary
    harness.restart()
    harness.advance(hours=1)
    webhook.agent.come_back()
    assert harness.receiver.wait("t", timeout=61).state == "canceled"


@pytest.mark.parametrize(
    "rejection", [httpx.Response(403), httpx.Response(200, json={"error": {"code": -32002}})]
)
def test_rejected_cancel_raises_and_is_not_retried(harness, rejection):
    webhook = Webhook(harness)
    webhook.agent.intercept = lambda name, respond: rejection if name == "CancelTask" else respond()
    with pytest.raises(AgentError):
        harness.receiver.cancel("t")
    harness.advance(hours=1)
    assert webhook.agent.requests.count("CancelTask") == 1


def test_cancel_of_unknown_dispatch_is_sent_after_task_is_recovered(harness):
    agent = harness.agent(validate_after=5)
    agent.intercept = lambda name, respond: (
        httpx.Response(502) if name == "ListTasks" else respond()
    )
    agent.lose_response()
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, "Do it", id="t")
    harness.receiver.cancel("t")
    harness.advance(5)
    agent.tasks[0].work()
    assert harness.receiver.wait("t", timeout=1).state == "canceled"


@pytest.mark.parametrize("as_datetime", [False, True])
def test_deadline_expiring_during_outage_cancels_task_after_restart(
    store, delivered_updates, as_datetime
):
    with Harness(delivered_updates.append, store=store) as harness:
        agent = harness.agent()
        deadline = datetime.fromtimestamp(harness.now + 60, UTC) if as_datetime else 60
        harness.receiver.send(agent.url, "Do it", id="t", deadline=deadline)
        harness.advance(59)
        assert harness.receiver.get("t").stalled is None
        agent.go_down()
        harness.advance(2)
        assert (delivered_updates[-1].reason, delivered_updates[-1].task.finished) == (
            "deadline_exceeded",
            False,
        )
        harness.restart()
        harness.advance(minutes=10)
        assert not harness.receiver.get("t").finished
        agent.come_back()
        harness.advance(61)
    assert (delivered_updates[-1].kind, delivered_updates[-1].state, agent.tasks[0].state) == (
        "finished",
        *["canceled"] * 2,
    )
    assert [update.reason for update in delivered_updates].count("deadline_exceeded") == 1


def test_task_past_deadline_keeps_terminal_state_from_agent(harness):
    agent = harness.agent()
    harness.receiver.send(agent.url, "Do it", id="t", deadline=10)
    agent.go_down()
    harness.advance(20)
    agent.tasks[0].complete("report", push=False)
    agent.come_back()
    task = harness.receiver.wait("t", timeout=60)
    assert (task.state, task.text, task.stalled) == ("completed", "report", None)


def test_task_completed_before_deadline_is_not_canceled(harness, delivered_updates):
    agent = harness.agent()
    harness.receiver.send(agent.url, "Do it", id="t", deadline=10)
    agent.tasks[0].complete()
    harness.advance(60)
    assert "CancelTask" not in agent.requests
    assert "stalled" not in [update.kind for update in delivered_updates]
