"""A message is sent once, definitely not sent, or reported as `dispatch_unknown`."""

import math
import pickle

import httpx
import pytest

from a2a_receiver import (
    AgentError,
    DispatchUnknown,
    Message,
    Part,
    Settings,
    StoreError,
    TaskExists,
    UnknownTask,
)
from a2a_receiver.testing import Harness

from ..support.pushes import Webhook, build_status_body


def build_rpc_error(code, status=200):
    return httpx.Response(status, json={"error": {"code": code, "message": "No"}})


def intercept_send(agent, action):
    agent.intercept = lambda name, respond: action(respond) if name == "SendMessage" else respond()


def test_task_and_binding_are_stored_before_send_request(harness):
    agent, tasks_at_send = harness.agent(), []
    intercept_send(
        agent, lambda respond: tasks_at_send.append(harness.receiver.get("t")) or respond()
    )
    task = harness.receiver.send(agent.url, "Do it", id="t", data={"order": 17})
    assert (tasks_at_send[0].state, tasks_at_send[0].binding_state) == (
        "binding_pending",
        "pending",
    )
    assert (task.state, task.remote_id, task.data) == ("submitted", "task-1", {"order": 17})


def test_equivalent_send_returns_existing_task(harness):
    webhook = Webhook(harness)
    webhook.agent.go_down()
    harness.restart()
    message = {"message_id": "1", "role": "ROLE_USER", "parts": [{"kind": "text", "text": "Do it"}]}
    for url in ("HTTPS://AGENT-1.test:443/", f"{webhook.agent.url}/.well-known/agent-card.json"):
        for message_variant in ("Do it", message, Message(parts=[Part(text="Do it")])):
            assert harness.receiver.send(url, message_variant, id="t") == webhook.task
    assert webhook.remote.received == ["Do it"]


def test_different_request_with_same_id_raises_task_exists(harness):
    url = Webhook(harness).agent.url
    for attempt in (
        lambda: harness.receiver.send(url, "Something else", id="t"),
        lambda: harness.receiver.send(url, "Do it", id="t", context_id="another"),
        lambda: harness.receiver.send(harness.agent().url, "Do it", id="t"),
        lambda: harness.receiver.bind(url, id="t"),
        lambda: harness.receiver.follow(url, "task-1", id="t"),
    ):
        with pytest.raises(TaskExists, match="'t' already exists"):
            attempt()


@pytest.mark.parametrize(
    "rejection",
    [
        httpx.Response(401),
        httpx.Response(429),
        build_rpc_error(-32601),
        build_rpc_error(-32009),
        None,
    ],
)
def test_definite_rejection_releases_task_id(harness, rejection):
    agent = harness.agent()
    agent.intercept = lambda name, respond: respond() if name == "card" else rejection
    if rejection is None:
        agent.go_down("rpc")
    with pytest.raises(AgentError):
        harness.receiver.send(agent.url, "Do it", id="t")
    assert harness.receiver.tasks() == []
    agent.come_back()
    intercept_send(agent, lambda respond: respond())
    assert harness.receiver.send(agent.url, "Do it", id="t").remote_id == agent.tasks[0].id


@pytest.mark.parametrize(
    "response",
    [
        *map(httpx.Response, (400, 408, 424, 499, 500, 503, 303)),
        *map(build_rpc_error, (-32602, -32004, -32005)),
        build_rpc_error(-32603),
        build_rpc_error(-32603, 400),
        httpx.Response(200, text="<html>"),
        httpx.Response(200, json={"result": {}}),
    ],
)
def test_ambiguous_response_raises_dispatch_unknown_until_task_is_forgotten(
    harness, delivered_updates, response
):
    agent = harness.agent()
    intercept_send(agent, lambda respond: response)
    for attempt in (lambda: harness.receiver.send(agent.url, "Do it", id="t"),) * 2:
        with pytest.raises(DispatchUnknown, match="may or may not") as error:
            attempt()
        harness.restart()
        harness.advance(days=10)
    assert pickle.loads(pickle.dumps(error.value)).task_id == "t"
    assert agent.requests.count("SendMessage") == 1
    assert [(update.kind, update.reason) for update in delivered_updates] == [
        ("stalled", "dispatch_unknown")
    ]
    assert "may or may not" in harness.receiver.explain("t").summary

    harness.receiver.forget("t")
    intercept_send(agent, lambda respond: respond())
    assert harness.receiver.send(agent.url, "Do it", id="t").remote_id


def test_push_before_rejection_confirms_dispatch(harness):
    agent = harness.agent()
    intercept_send(agent, lambda respond: respond() and httpx.Response(400))
    assert harness.receiver.send(agent.url, "Do it", id="t").remote_id == "task-1"


def test_later_push_recovers_task_after_lost_response(harness):
    agent = harness.agent(validate_after=5)
    agent.lose_response()
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, "Do it", id="t")
    harness.advance(5)
    agent.task("t").work()
    task = harness.receiver.send(agent.url, "Do it", id="t")
    assert (task.state, task.stalled) == ("working", None)


def test_unverifiable_push_with_valid_token_recovers_task(harness):
    agent = harness.agent(signed=True)
    agent.go_down("jwks")
    agent.lose_response()
    assert harness.receiver.send(agent.url, "Do it", id="t").remote_id == "task-1"


def test_crash_during_send_leaves_unknown_outcome(harness):
    def raise_interrupt(respond):
        raise KeyboardInterrupt

    agent = harness.agent()
    intercept_send(agent, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        harness.receiver.send(agent.url, "Do it", id="t")
    harness.restart()
    assert "acknowledge" in harness.receiver.explain("t").summary
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, "Do it", id="t")
    assert agent.requests.count("SendMessage") == 1


def test_response_received_during_store_outage_is_committed_after_recovery(harness):
    agent, outage = harness.agent(validate_after=math.inf), harness.store_down()
    intercept_send(agent, lambda respond: outage.__enter__() or respond())
    with pytest.raises(DispatchUnknown, match="not yet stored"):
        harness.receiver.send(agent.url, "Do it", id="t")
    with pytest.raises(StoreError):
        harness.receiver.tick()
    outage.__exit__(None, None, None)
    agent.tasks[0].complete("report")
    assert harness.receiver.wait("t").text == "report"


def test_card_fetch_failure_sends_and_stores_nothing(harness):
    agent = harness.agent()
    agent.go_down("card")
    with pytest.raises(AgentError, match="no agent card"):
        harness.receiver.send(agent.url, "Do it")
    assert (agent.requests, harness.receiver.tasks()) == ([], [])


def test_standalone_message_completes_task(harness, delivered_updates):
    agent = harness.agent()
    result = {"message": {"messageId": "m", "contextId": "c", "parts": [{"text": "Hello"}]}}
    intercept_send(agent, lambda respond: httpx.Response(200, json={"result": result}))
    task = harness.receiver.send(agent.url, "Hi")
    assert (task.state, task.finished, task.text, task.context_id) == (
        "completed",
        True,
        "Hello",
        "c",
    )
    assert harness.receiver.cancel(task.id) == harness.receiver.get(task.id, refresh=True) == task
    harness.drain()
    assert [(update.kind, update.source) for update in delivered_updates] == [
        ("finished", "response")
    ]


@pytest.mark.parametrize("state", ["completed", "input_required"])
def test_terminal_or_question_response_is_applied_without_poll(harness, state):
    agent = harness.agent(validate_after=math.inf)
    agent.on_message = lambda remote, text: remote.move(state)
    assert harness.receiver.send(agent.url, "Do it", id="t").state == state
    harness.receiver.wait("t", timeout=0)
    assert "GetTask" not in agent.requests


def test_slow_response_does_not_overwrite_pushed_state(harness):
    agent = harness.agent()
    agent.timestamp = lambda: None
    intercept_send(agent, lambda respond: (respond(), agent.tasks[0].work())[0])
    assert harness.receiver.send(agent.url, "Do it").state == "working"


def test_task_id_stays_reserved_after_pruning():
    with Harness(settings=Settings(retention=60)) as harness:
        webhook = Webhook(harness)
        webhook.remote.complete()
        harness.advance(61)
        with pytest.raises(UnknownTask, match="pruned"):
            harness.receiver.get("t")
        with pytest.raises(TaskExists, match="pruned"):
            harness.receiver.send(webhook.agent.url, "Do it", id="t")
        assert webhook.remote.push_snapshot().outcome.reason == "unknown_binding"
        assert webhook.post(b"", method="GET").reason == "unknown_binding"


def test_push_for_forgotten_task_does_not_affect_new_task_with_same_id(harness):
    old_webhook = Webhook(harness)
    old_update_id = old_webhook.updates()[0].id
    harness.receiver.forget("t")
    harness.receiver.forget("t")
    new_webhook = Webhook(harness, old_webhook.agent)
    assert old_webhook.remote.fail().outcome.reason == "unknown_binding"
    assert new_webhook.task.state == "submitted"
    assert new_webhook.updates()[0].id != old_update_id


def test_forget_during_send_raises_unknown_task(harness):
    agent = harness.agent()
    agent.on_message = lambda remote, text: harness.receiver.forget("t")
    with pytest.raises(UnknownTask, match="forgotten"):
        harness.receiver.send(agent.url, "Do it", id="t")


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        ({"id": 17}, TypeError, "UUID, not int"),
        ({"id": "a\0b"}, ValueError, "printable"),
        ({"data": {1, 2}}, TypeError, "not JSON"),
        ({"message": 5}, TypeError, "not int"),
        ({"message": {"text": "Hi"}}, ValueError, "at least one part"),
        ({"message": {"parts": [{"raw": "*"}]}}, ValueError, "base64"),
        ({"message": {"parts": [{"data": object()}]}}, ValueError, "serialize"),
        ({"message": {"parts": [{"text": None}]}}, ValueError, "at least one part"),
        ({"message": {"parts": [{"text": "Hi"}], "metadata": "{}"}}, ValueError, "metadata"),
        ({"agent": "agent-1.test"}, ValueError, "absolute URL"),
    ],
)
def test_invalid_arguments_store_and_send_nothing(harness, arguments, error, pattern):
    agent = harness.agent()
    with pytest.raises(error, match=pattern):
        harness.receiver.send(**{"agent": agent.url, "message": "Do it"} | arguments)
    assert (agent.requests, harness.receiver.tasks()) == ([], [])


@pytest.mark.parametrize("body", [b'{"kind": "later"}', b"{", build_status_body(task_id="")])
def test_unparsable_push_with_valid_token_keeps_task_id_reserved(harness, body):
    def push_and_reject(respond):
        respond()
        push = agent.tasks[0].push_snapshot(push=False)
        push.body = body
        push.send()
        return httpx.Response(400)

    agent = harness.agent(validate_after=0)
    agent.on_message = lambda remote, text: harness.advance(0)
    intercept_send(agent, push_and_reject)
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, "Do it", id="t")
    assert harness.receiver.get("t").remote_id is None


def test_message_with_task_id_raises_and_leaves_id_free(harness):
    agent = harness.agent()
    with pytest.raises(ValueError, match=r"taskId.*use reply"):
        harness.receiver.send(agent.url, {"taskId": "task-1", "parts": [{"text": "Hi"}]}, id="t")
    assert harness.receiver.send(agent.url, "Hi", id="t").remote_id == "task-1"


def test_task_exists_has_reason(harness):
    agent = harness.agent()
    harness.receiver.send(agent.url, "Do it", id="t")
    agent.task("t").complete()
    for expected_reason in ("conflict", "pruned"):
        with pytest.raises(TaskExists) as error:
            harness.receiver.send(agent.url, "Do more", id="t")
        assert pickle.loads(pickle.dumps(error.value)).reason == expected_reason
        harness.advance(days=8)
