"""After a cancel request or the deadline, the receiver sends no message for the task."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest

from a2a_receiver import Agent, AgentError, DispatchUnknown, StaleQuestion
from a2a_receiver.testing import Harness

URL = "https://agent.test"


def start_task_with_question(harness, **options):
    agent = harness.agent(URL)
    harness.receiver.send(URL, "Do it", id="t", **options)
    agent.task("t").ask("Charge the card?")
    harness.receiver.wait("t")
    return agent


@pytest.mark.parametrize("cause", ["cancel", "deadline"])
def test_reply_raises_stale_question(harness, cause):
    agent = start_task_with_question(harness, deadline=timedelta(minutes=1))
    if cause == "cancel":
        agent.go_down()
        assert harness.receiver.cancel("t").cancel_requested
        agent.come_back()
    else:
        harness.sleep(61)  # No worker has run since.
    with pytest.raises(StaleQuestion, match=r"being canceled|past its deadline"):
        harness.receiver.reply("t", "yes")
    assert agent.task("t").received == ["Do it"]


def test_reply_is_sent_after_cancel_raised(harness):
    agent = start_task_with_question(harness)
    rejection = httpx.Response(200, json={"error": {"code": -32002}})
    agent.intercept = lambda name, respond: rejection if name == "CancelTask" else respond()
    with pytest.raises(AgentError):
        harness.receiver.cancel("t")
    assert not harness.receiver.reply("t", "yes").cancel_requested
    assert agent.task("t").received == ["Do it", "yes"]


@pytest.mark.parametrize("deadline", [0, datetime.now(UTC) - timedelta(hours=1)], ids=["0", "past"])
def test_send_past_deadline_makes_no_request(harness, delivered_updates, deadline):
    agent = harness.agent()
    for _ in range(2):
        task = harness.receiver.send(agent.url, "Do it", id="t", deadline=deadline)
        assert (task.state, task.finished, task.cancel_requested) == ("canceled", True, True)
    harness.advance(minutes=5)
    assert (agent.requests, [update.kind for update in delivered_updates]) == ([], ["finished"])


@pytest.mark.parametrize("cause", ["cancel", "deadline"])
def test_send_that_is_fetching_credentials_is_canceled(cause):
    def fetch_credentials(task):
        harness.receiver.cancel("t") if cause == "cancel" else harness.sleep(61)

    with Harness(agents=[Agent(URL, auth_for=fetch_credentials)]) as harness:
        agent = harness.agent(URL)
        assert harness.receiver.send(URL, "Do it", id="t", deadline=60).state == "canceled"
        harness.advance(minutes=5)
        assert (harness.receiver.get("t").finished, agent.tasks) == (True, [])


def test_rejection_after_cancel_finishes_task_as_canceled(harness):
    def cancel_and_reject(name, respond):
        if name != "SendMessage":
            return respond()
        harness.receiver.cancel("t")
        return httpx.Response(429, headers={"Retry-After": "1"})

    agent = harness.agent()
    agent.intercept = cancel_and_reject
    for _ in range(2):
        assert harness.receiver.send(agent.url, "Do it", id="t").state == "canceled"
    assert agent.requests.count("SendMessage") == 1


@pytest.mark.parametrize("agent_state", ["lists_tasks", "cannot_list", "unreachable"])
def test_unknown_send_past_deadline_stays_listed_until_it_fails(harness, agent_state):
    agent, receiver = harness.agent(lists_tasks=agent_state != "cannot_list"), harness.receiver
    agent.fail_response(-32603, stores_task=False)
    with pytest.raises(DispatchUnknown):
        receiver.send(agent.url, "Do it", id="t", deadline=60)
    if agent_state == "unreachable":
        agent.go_down()
    harness.advance(minutes=59)
    assert [task.id for task in receiver.tasks(stalled="dispatch_unknown")] == ["t"]
    harness.advance(minutes=2)
    task = receiver.get("t")
    assert (task.state, task.finished, task.failure_reason) == ("failed", True, "dispatch_unknown")
    with pytest.raises(DispatchUnknown):
        receiver.send(agent.url, "Do it", id="t")
    assert len(agent.tasks) == 1


def test_cancel_that_raises_withdraws_earlier_request(harness):
    agent = start_task_with_question(harness)
    agent.go_down()
    harness.receiver.cancel("t")
    agent.come_back()
    rejection = httpx.Response(200, json={"error": {"code": -32004}})
    agent.intercept = lambda name, respond: rejection if name == "CancelTask" else respond()
    harness.advance(minutes=5)
    with pytest.raises(AgentError):
        harness.receiver.cancel("t")
    harness.receiver.reply("t", "yes")
    assert agent.task("t").received == ["Do it", "yes"]


def test_auth_flow_does_not_repeat_reply_after_deadline():
    class SlowRenewal(httpx.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 401:
                harness.sleep(61)
                yield request

    with Harness(agents=[Agent(URL, auth=SlowRenewal())]) as harness:
        agent = start_task_with_question(harness, deadline=60)
        challenges = [httpx.Response(401, headers={"WWW-Authenticate": "Bearer"})]
        agent.intercept = lambda name, respond: challenges.pop() if challenges else respond()
        with pytest.raises(AgentError, match="was canceled"):
            harness.receiver.reply("t", "yes")
        assert agent.task("t").received == ["Do it"]
