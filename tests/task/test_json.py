import copy
import dataclasses
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from a2a_receiver import FailureReason, Message, Part, StallReason, Task, Update, UpdateKind
from a2a_receiver.testing import Harness

from ..support.pushes import Webhook

PARTS = [
    {"text": "Umsätze 📈"},
    {"text": ""},
    {"raw": "AP/+gA==", "filename": "a.bin", "mediaType": "application/octet-stream"},
    {"url": "https://files.test/a.pdf"},
    {"data": None},
    {"data": {"big": 2**200 + 1, "small": 5e-324, "whole": 1.0, "far": 1e999, "none": None}},
    {"data": json.loads("[" * 190 + "]" * 190)},
    {"hologram": 1},
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda children: st.lists(children) | st.dictionaries(st.text(), children),
    max_leaves=8,
)


def push_status(webhook, state, parts):
    status = {"state": state, "message": {"messageId": "m", "role": "ROLE_AGENT", "parts": parts}}
    assert (
        webhook.post({"statusUpdate": {"taskId": webhook.remote.id, "status": status}}).status
        == 200
    )


@pytest.fixture(scope="module")
def update():
    with Harness() as harness:
        webhook = Webhook(harness)
        webhook.remote.complete("Secret result")
        harness.drain()
        return webhook.updates()[-1]


def test_round_trip_preserves_every_update_kind(harness, delivered_updates):
    agent = harness.agent()
    harness.receiver.send(
        agent.url, "Go", id="t", data={"half": "\ud83d", "n": 10**30}, labels={"a": "é"}
    )
    remote = agent.task("t")
    for emit_event in (remote.work, remote.chunk, remote.chunk, remote.ask, remote.complete):
        emit_event("Text")
        harness.drain()
    assert {update.kind for update in delivered_updates} == {
        "status",
        "artifact",
        "question",
        "finished",
    }
    for update in delivered_updates:
        assert (
            Update.from_json(update.to_json())
            == Update.from_json(update.to_json().encode())
            == update
        )
        assert Task.from_json(update.task.to_json()) == update.task


def test_round_trip_preserves_every_part_kind(harness):
    webhook = Webhook(harness)
    push_status(webhook, "TASK_STATE_WORKING", PARTS)
    update = webhook.updates()[-1]
    decoded = Update.from_json(update.to_json())
    assert decoded == update
    assert decoded.to_json() == update.to_json()
    for message in (decoded.message, decoded.task.message):
        assert message.parts[2].raw == b"\x00\xff\xfe\x80"
        assert message.to_dict()["parts"][:7] == PARTS[:7]
        assert message.parts[7].unreadable


@given(data=JSON_VALUES, raw=st.binary())
def test_round_trip_preserves_arbitrary_data(update, data, raw):
    message = Message(parts=(Part(data=data), Part(raw=raw)), metadata={"a": data})
    task = dataclasses.replace(update.task, data=data, history=(message,), metadata={"a": data})
    decoded = Task.from_json(task.to_json())
    assert decoded == task
    assert repr((decoded.data, decoded.history[0].parts[0].data)) == repr((data, data))


def test_decoded_question_builds_answer_in_framework_format(harness):
    artifact = {"name": "Interrupt", "parts": [{"data": {"id": 32 * "a", "value": "Ship it?"}}]}
    harness.receiver.bind(harness.agent().url, id="t")
    response = {"id": "task-1", "status": {"state": "input-required"}, "artifacts": [artifact]}
    task = harness.receiver.attach("t", response)
    question = Task.from_json(task.to_json()).question
    assert question.id == task.question.id
    assert question.answer(True).parts[0].data == {"resume": {32 * "a": True}}


@pytest.mark.parametrize("reason", [*StallReason, *FailureReason])
def test_round_trip_preserves_attempt_and_reason_type(update, reason):
    kind = UpdateKind.STALLED if isinstance(reason, StallReason) else UpdateKind.FINISHED
    modified_update = dataclasses.replace(update, kind=kind, reason=reason, attempt=3)
    decoded = Update.from_json(modified_update.to_json())
    assert decoded.reason is reason
    assert decoded.attempt == 3


def test_output_is_standard_json_and_unknown_fields_are_ignored(update):
    document = json.loads(update.to_json())
    task = document["task"]
    assert (document["kind"], task["state"], task["id"]) == ("finished", "completed", "t")
    assert task["artifacts"] == [{"artifactId": "result", "parts": [{"text": task["text"]}]}]
    assert document["at"].endswith("+00:00")
    for json_object in (document, task, task["artifacts"][0], task["artifacts"][0]["parts"][0]):
        json_object["new"] = {"a": 1}
    assert Update.from_json(json.dumps(document)) == update


@pytest.mark.parametrize(
    ("corrupt_json", "expected_error"),
    [
        (lambda text: text[:-9], "received invalid JSON"),
        (lambda text: b"\xff" + text.encode(), "received invalid JSON"),
        (lambda text: f"[{text}]", "requires a JSON object"),
        (lambda text: text.replace('"agent"', '"other"'), "task.agent: Field required"),
        (lambda text: text.replace('"push"', '"Secret"'), "source: Input should be 'push'"),
    ],
)
def test_decode_error_names_cause_and_omits_content(update, corrupt_json, expected_error):
    with pytest.raises(ValueError, match=expected_error) as exc_info:
        Update.from_json(corrupt_json(update.to_json()))
    assert "Secret" not in str(exc_info.value)


def test_from_json_rejects_dict(update):
    with pytest.raises(TypeError, match="takes str or bytes, not dict"):
        Update.from_json(json.loads(update.to_json()))


@pytest.mark.parametrize(
    "copy_task",
    [
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda task: pickle.loads(pickle.dumps(task)),
        lambda task: Task(**dataclasses.asdict(task)),
        lambda task: Task.from_json(task.to_json()),
    ],
)
def test_task_copy_includes_lazily_loaded_content(copy_task):
    with Harness() as harness:
        Webhook(harness).remote.complete("x" * 100_000)
        harness.drain()
        harness.restart()
        task_copy, task = copy_task(harness.receiver.tasks()[0]), harness.receiver.get("t")
    assert task_copy.text == "x" * 100_000
    assert task_copy == task
