"""Every encoding variant of an event parses to the same result as the canonical form."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from a2a import types as sdk
from google.protobuf.json_format import ParseDict

from a2a_receiver import Accepted, Ignored, Message

from ..support.pushes import TOKEN_HEADER, Webhook, build_status_body, encode_json

RECORDED_PUSHES = json.loads(Path(__file__).with_name("recorded_pushes.json").read_text("utf-8"))


@pytest.fixture
def push_event(harness):
    agent = harness.agent()

    def push_document(document):
        binding = harness.receiver.bind(agent.url)
        body = document if isinstance(document, bytes) else encode_json(document)
        outcome = harness.receiver.handle(binding.id, {TOKEN_HEADER: binding.config["token"]}, body)
        assert isinstance(outcome, Accepted), outcome
        return outcome.event

    return push_document


def build_artifact_update(part):
    return {"artifactUpdate": {"taskId": "t", "artifact": {"artifactId": "a", "parts": [part]}}}


@pytest.mark.parametrize("sender", RECORDED_PUSHES)
def test_recorded_pushes_complete_task(harness, sender):
    binding = harness.receiver.bind(harness.agent().url, id="t")
    for body in RECORDED_PUSHES[sender]:
        assert (
            harness.receiver.handle(
                binding.id, {TOKEN_HEADER: binding.config["token"]}, body
            ).status
            == 200
        )
    task = harness.receiver.wait("t")
    data_part, file_part = task.artifacts[0].parts
    assert (task.state, data_part.data["snake_key"], data_part.data["nothing"]) == (
        "completed",
        "héllo",
        None,
    )
    assert (file_part.raw, file_part.filename, file_part.media_type) == (
        b"\xfb\xff\0",
        "x.bin",
        "application/octet-stream",
    )


@pytest.mark.parametrize(
    "body", [body for bodies in RECORDED_PUSHES.values() for body in bodies], ids=lambda _: ""
)
# ProtoJSON uses standard base64, but protobuf decodes it with the URL-safe function.
@pytest.mark.filterwarnings("ignore:invalid character .* in URL-safe Base64:FutureWarning")
def test_serialized_model_is_parsed_by_sdk(push_event, body):
    event = push_event(body.encode())
    sdk_types = {"TaskSnapshot": sdk.Task, "StatusUpdate": sdk.TaskStatusUpdateEvent}
    parsed = ParseDict(
        event.to_dict(), sdk_types.get(type(event).__name__, sdk.TaskArtifactUpdateEvent)()
    )
    assert (getattr(parsed, "task_id", None) or parsed.id) == event.task_id
    assert type(event).model_validate(event.to_dict()) == event


STATUS_UPDATE_1_0 = {"taskId": "t", "contextId": "c", "status": {"state": "TASK_STATE_WORKING"}}
STATUS_UPDATE_0_3 = {"taskId": "t", "contextId": "c", "status": {"state": "working"}}


@pytest.mark.parametrize(
    "document",
    [
        {"status_update": {"task_id": "t", "context_id": "c", "status": {"state": 2}}},
        {
            "task": None,
            "statusUpdate": STATUS_UPDATE_1_0 | {"generation": "7", "metadata": None},
            "more": {},
        },
        STATUS_UPDATE_0_3 | {"kind": "status-update", "final": False},
        STATUS_UPDATE_0_3,
        {"jsonrpc": "2.0", "id": 1, "result": STATUS_UPDATE_0_3},
        b"\xef\xbb\xbf"
        + json.dumps({"statusUpdate": STATUS_UPDATE_1_0}, indent="\t").encode()
        + b"\r\n",
    ],
    ids=range(6),
)
def test_status_update_variant_equals_canonical_form(push_event, document):
    assert push_event(document) == push_event({"statusUpdate": STATUS_UPDATE_1_0})


def test_wrapped_unwrapped_and_kind_tagged_events_are_equal(push_event):
    parts = [{"text": "Hi"}]
    for wrapper, kind, content in [
        ("task", "task", {"id": "t", "status": {"state": "working"}}),
        ("message", "message", {"messageId": "m", "role": "agent", "parts": parts}),
        ("artifactUpdate", "artifact-update", {"taskId": "t", "artifact": {"parts": parts}}),
    ]:
        assert (
            push_event({wrapper: content})
            == push_event(content)
            == push_event(content | {"kind": kind})
        )


@pytest.mark.parametrize(
    ("state", "aliases"),
    [
        ("input_required", ["TASK_STATE_INPUT_REQUIRED", "input-required", "inputRequired", 6]),
        ("auth_required", ["auth-required", "AUTH_REQUIRED", "AuthRequired", 8]),
        ("canceled", ["cancelled", "TASK_STATE_CANCELLED", "Canceled", 5]),
        ("completed", ["COMPLETED", "task_state_completed", 3]),
    ],
)
def test_state_aliases_are_normalized(push_event, state, aliases):
    for alias in aliases:
        assert push_event({"id": "t", "status": {"state": alias}}).status.state == state


@pytest.mark.parametrize(
    "timestamp",
    [
        "2027-01-02T03:04:05.123456Z",
        "2027-01-02T05:04:05.123456+02:00",
        "2027-01-02T03:04:05.123456789Z",
        "2027-01-02T03:04:05.123456",
        "2027-01-02 03:04:05.123456+0000",
    ],
)
def test_timestamp_is_normalized_to_utc(push_event, timestamp):
    parsed_timestamp = push_event(build_status_body(timestamp=timestamp)).status.timestamp
    assert parsed_timestamp.isoformat() == datetime(2027, 1, 2, 3, 4, 5, 123456, UTC).isoformat()


@pytest.mark.parametrize("encoded", ["+/8=", "+/8", "-_8=", "-_8", "+/\r\n8=", "+/8=="])
def test_base64_variants_are_decoded(push_event, encoded):
    for part in ({"raw": encoded}, {"kind": "file", "file": {"bytes": encoded}}):
        assert push_event(build_artifact_update(part)).artifact.parts[0].raw == b"\xfb\xff"


@pytest.mark.parametrize(
    ("canonical", "variant"),
    [
        ({"text": ""}, {"kind": "text", "text": ""}),
        ({"text": "a"}, {"type": "text", "text": "a", "metadata": 5}),
        ({"data": {"snake_key": [1]}}, {"kind": "data", "data": {"snake_key": [1]}}),
        ({"url": "u", "mediaType": "m"}, {"file": {"uri": "u", "mime_type": "m"}}),
    ],
)
def test_part_variant_serializes_to_canonical_form(push_event, canonical, variant):
    assert push_event(build_artifact_update(variant)).artifact.parts[0].to_dict() == canonical


@pytest.mark.parametrize(
    "part",
    [{"raw": "*"}, {"raw": 5}, {"kind": "video"}, "text", {"text": {}}, {"file": {"link": "u"}}],
)
def test_unparsable_part_is_preserved_in_data(push_event, part):
    (parsed_part,) = push_event(build_artifact_update(part)).artifact.parts
    assert (parsed_part.unreadable, parsed_part.data) == (True, part)


@pytest.mark.parametrize(
    "invalid_value", ["junk", 5.5, [[]], {"a": []}, None, "0001-01-01T00:00:00+05:00"]
)
def test_invalid_optional_field_does_not_discard_terminal_state(push_event, invalid_value):
    status = {"state": "completed", "timestamp": invalid_value, "message": invalid_value}
    fields = dict.fromkeys(["contextId", "artifacts", "history", "metadata"], invalid_value)
    assert push_event({"id": "t", "status": status, **fields}).status.state == "completed"


def test_lone_surrogate_is_replaced(push_event):
    text = "\\ud83d \N{GRINNING FACE} \ud83d"
    assert push_event(build_artifact_update({"text": text})).artifact.text == text[:-1] + "\ufffd"


@pytest.mark.parametrize("depth", [100, 194])
def test_deeply_nested_data_round_trips_through_store(harness, depth):
    webhook, nested = Webhook(harness), json.loads("[" * depth + "]" * depth)
    artifact = {"artifactId": "a", "parts": [{"data": nested}]}
    assert (
        webhook.post({"artifactUpdate": {"taskId": "task-1", "artifact": artifact}}).status == 200
    )
    assert webhook.updates("artifact")[0].artifact.parts[0].data == nested


@pytest.mark.parametrize(
    "body",
    [b'{"kind": "later"}', b'{"laterUpdate": {"taskId": "task-1"}}', build_status_body("later")],
)
def test_unknown_event_is_ignored_and_triggers_poll(harness, body):
    webhook = Webhook(harness)
    webhook.remote.work(push=False)
    outcome = webhook.post(body)
    assert (type(outcome), outcome.reason) == (Ignored, "unknown_event")
    harness.drain()
    assert webhook.task.state == "working"


@pytest.mark.parametrize("content_type", ["application/a2a+json", "text/plain; charset=latin-1"])
def test_content_type_is_ignored(harness, content_type):
    webhook = Webhook(harness)
    assert (
        webhook.post(build_status_body(), webhook.token | {"Content-Type": content_type}).status
        == 200
    )


@pytest.mark.parametrize("part", [{"data": None}, {"kind": "data", "data": None}])
def test_null_data_is_preserved_in_serialization(part):
    message = Message.model_validate({"parts": [part, {"text": "a", "data": None}]})
    assert message.to_dict() == {"parts": [{"data": None}, {"text": "a"}]}
    assert Message.model_validate_json(message.to_json()).to_dict() == message.to_dict()
    assert message.parts[0].to_json() == b'{"data":null}'
