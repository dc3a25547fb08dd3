"""`bind`, `attach` and `follow` with the fake agent. `tests/live` covers the SDK client."""

import json

import pytest

from a2a_receiver import AgentError, StatusUpdate, TaskStatus

from ..support.pushes import Webhook


@pytest.fixture
def agent(harness):
    return harness.agent()


@pytest.fixture
def remote(harness, agent):
    """A task that an external client has sent."""
    binding, remote = harness.receiver.bind(agent.url, id="t"), agent.start_task()
    remote.configs[binding.id] = binding.config
    return remote


def build_task_response(remote, *message_ids):
    roles = {
        message_id: "agent" if message_id.startswith("task") else "user"
        for message_id in message_ids
    }
    history = [{"messageId": message_id, "role": role} for message_id, role in roles.items()]
    return {"task": remote.to_dict() | {"history": history}}


@pytest.mark.parametrize("order", ["ppp sss", "sss ppp", "ps sp ps", "s ppp", "sss p"])
def test_chunk_received_by_push_and_stream_is_reported_once(harness, remote, order):
    pushes = [remote.chunk("x", push=False) for _ in range(3)]
    channels = {"p": iter(pushes), "s": iter(pushes)}
    for channel in order.replace(" ", ""):
        push = next(channels[channel])
        push.send() if channel == "p" else harness.receiver.attach("t", json.loads(push.body))
    assert [update.text for update in harness.receiver.updates("t") if update.artifact] == ["x"] * 3


@pytest.mark.parametrize("history", [("u1", "task-1-message-1", "u2"), ("u1", "u2")])
def test_attached_response_to_external_reply_marks_question_answered(harness, remote, history):
    harness.receiver.attach("t", build_task_response(remote, *history[:1]))
    remote.ask("Approve?")
    question = harness.receiver.attach("t", build_task_response(remote, "u1")).question
    assert harness.receiver.attach("t", build_task_response(remote, *history)).question is None
    harness.receiver.reply("t", "Yes", to=question.id)
    assert remote.received == []


@pytest.mark.parametrize("history", [(), ("u1",), ("u1", "task-1-message-1")])
def test_attached_response_with_question_leaves_question_open(harness, remote, history):
    remote.ask("Approve?")
    for _ in range(2):
        assert (
            harness.receiver.attach("t", build_task_response(remote, *history)).question.text
            == "Approve?"
        )


@pytest.mark.parametrize("history", [(), ("u1", "task-1-message-1", "u2")])
def test_attached_response_to_external_reply_can_open_new_question(harness, remote, history):
    remote.ask("First?")
    harness.receiver.attach("t", build_task_response(remote, *history[:1]))
    remote.ask("Second?")
    assert (
        harness.receiver.attach("t", build_task_response(remote, *history)).question.text
        == "Second?"
    )


def test_attach_accepts_models_and_tuples_and_ignores_unknown_kinds(harness, remote):
    working_update = StatusUpdate(task_id=remote.id, status=TaskStatus(state="working"))
    assert harness.receiver.attach("t", {"kind": "later"}).remote_id is None
    assert harness.receiver.attach("t", (remote.to_dict(), None)).remote_id == remote.id
    assert harness.receiver.attach("t", (remote.to_dict(), working_update)).state == "working"


@pytest.mark.parametrize(
    ("response", "pattern"),
    [
        ({"id": "other", "status": {}}, "different task"),
        ({"error": {"code": -32602}}, "is an error"),
        ({"hello": 1}, "expected a send response"),
    ],
)
def test_attach_rejects_invalid_response_or_different_task(harness, remote, response, pattern):
    original_task = harness.receiver.attach("t", remote.to_dict())
    with pytest.raises(ValueError, match=pattern):
        harness.receiver.attach("t", response)
    assert harness.receiver.get("t") == original_task


def test_unused_binding_stalls_with_dispatch_unknown(harness, remote):
    harness.advance(minutes=3)
    assert harness.receiver.get("t").stalled == "dispatch_unknown"


def test_follow_running_task_receives_later_updates(harness, agent):
    remote = agent.start_task()
    remote.chunk("a")
    task = harness.receiver.follow(agent.url, remote.id, id="t", data=[1])
    assert (task.state, task.text, task.data) == ("submitted", "a", [1])
    assert harness.receiver.follow(agent.url, remote.id, id="t", data=[1]) == task
    assert remote.complete("b").outcome.reason == "accepted"
    assert [update.text for update in harness.receiver.updates("t") if update.artifact] == [
        "a",
        "b",
    ]


def test_follow_terminal_task_finishes_without_push_config(harness, agent, delivered_updates):
    remote = agent.start_task()
    remote.complete("report")
    assert harness.receiver.follow(agent.url, remote.id).finished
    harness.drain()
    assert (delivered_updates[-1].kind, delivered_updates[-1].task.text, remote.configs) == (
        "finished",
        "report",
        {},
    )


def test_follow_missing_task_raises_and_stores_nothing(harness, agent):
    with pytest.raises(AgentError, match="not found"):
        harness.receiver.follow(agent.url, "nothing")
    assert harness.receiver.tasks() == []


def test_attached_terminal_event_is_reconciled_before_task_finishes(harness):
    webhook = Webhook(harness)
    terminal_push = webhook.remote.complete("report", push=False)
    assert not harness.receiver.attach("t", json.loads(terminal_push.body)).finished
    assert harness.receiver.wait("t").text == "report"


def test_attached_event_without_evidence_of_reply_leaves_question_open(harness, remote):
    harness.receiver.attach("t", remote.to_dict())
    remote.ask("Approve?")
    harness.drain()
    for response in (
        {"message": {"messageId": "m", "parts": [{"text": "By the way"}]}},
        build_task_response(remote, "u1", "u2"),
        build_task_response(remote, "u1", "u2"),
    ):
        assert harness.receiver.attach("t", response).question


def test_chunk_that_replaces_snapshot_artifact_is_accepted(harness, agent):
    remote = agent.start_task()
    remote.chunk("draft")
    harness.receiver.follow(agent.url, remote.id, id="t")
    remote.artifacts.clear()
    assert remote.chunk("final").outcome.reason == "accepted"


def test_cancel_before_attach_is_sent_after_remote_id_is_set(harness, remote):
    assert not harness.receiver.cancel("t").finished
    harness.receiver.attach("t", remote.to_dict())
    assert harness.receiver.wait("t", timeout=1).state == remote.state == "canceled"


def test_snapshot_without_history_leaves_question_open(harness, remote):
    harness.receiver.attach("t", remote.to_dict())
    remote.ask("Approve?")
    snapshot = remote.to_dict() | {"history": []}
    assert harness.receiver.attach("t", snapshot).question.text == "Approve?"
    harness.receiver.reply("t", "Yes")
    assert remote.received == ["Yes"]


def test_authenticated_push_ends_binding_pending_state(harness, remote):
    remote.chunk("x")
    assert harness.receiver.get("t").state == "submitted"
