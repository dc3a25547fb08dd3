import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from a2a_receiver import Invalid, Malformed, Outcome, PolicyRejected, Settings
from a2a_receiver.testing import Harness

from ..support.pushes import (
    TOKEN_HEADER,
    Key,
    Webhook,
    build_bearer_headers,
    build_status_body,
    encode_json,
)

BODY = build_status_body("completed")


@pytest.mark.parametrize(
    ("headers", "body", "outcome_type", "reason", "status", "expected_detail"),
    [
        ({TOKEN_HEADER: "wrong"}, BODY, Invalid, "bad_token", 401, "token"),
        ({TOKEN_HEADER: "jéton \udcff"}, BODY, Invalid, "bad_token", 401, "token"),
        ({}, BODY, PolicyRejected, "missing_credentials", 401, TOKEN_HEADER),
        (None, b'{"task": ', Malformed, "invalid_json", 400, "line 1 column"),
        (None, b"\xff", Malformed, "invalid_json", 400, "not JSON"),
        (None, b"", Malformed, "invalid_json", 400, "not JSON"),
        (None, b"[]", Malformed, "not_an_event", 400, "object"),
        (None, b'{"hello": 1}', Malformed, "not_an_event", 400, "no task"),
        (None, b'{"task": {"id": "task-1"}}', Malformed, "not_an_event", 400, "status"),
        (None, b"[" * 100_000, Malformed, "too_large", 413, "200 levels"),
        (None, b" " * (16 * 2**20 + 1), Malformed, "too_large", 413, "max_body_bytes"),
        (None, build_status_body("completed", "other"), PolicyRejected, "wrong_task", 403, "other"),
    ],
    ids=range(12),
)
def test_rejected_push_returns_outcome_and_does_not_change_task(
    harness, headers, body, outcome_type, reason, status, expected_detail
):
    webhook = Webhook(harness)
    initial_state = webhook.task, webhook.updates()
    outcome = webhook.post(body, headers)
    assert (type(outcome), outcome.reason, outcome.status) == (outcome_type, reason, status)
    assert expected_detail in outcome.detail
    assert (webhook.task, webhook.updates()) == initial_state


def test_wrong_token_is_rejected_after_valid_token_is_cached(harness):
    webhook = Webhook(harness)
    valid_token = webhook.config["token"]
    assert webhook.post(build_status_body("working", webhook.remote.id)).status == 200
    for wrong_token in (
        valid_token[:-1],
        valid_token + "x",
        valid_token.swapcase(),
        valid_token + "é",
        "\udcff",
    ):
        assert webhook.post(BODY, {TOKEN_HEADER: wrong_token}).reason == "bad_token"


def test_malformed_jwt_is_rejected_and_does_not_change_task(harness):
    webhook = Webhook(harness, harness.agent(signed=True))
    initial_state = webhook.task
    outcome = webhook.post(BODY, webhook.token | build_bearer_headers("not.a.jwt"))
    assert (outcome.reason, outcome.status, webhook.task) == ("invalid_jwt", 400, initial_state)
    assert b"JWT" in outcome.body


@pytest.mark.parametrize(
    "binding_id", ["0" * 32, "", "'; DROP TABLE a2a_tasks", "\0\udcff\n", "x" * 10**5], ids=range(5)
)
def test_unknown_binding_id_returns_404_and_is_sanitized_in_log(harness, binding_id, caplog):
    outcome = harness.receiver.handle(binding_id, {}, BODY)
    assert (outcome.reason, outcome.status) == ("unknown_binding", 404)
    assert caplog.messages[0].isprintable()
    assert len(caplog.messages[0]) < 400


def test_unsupported_method_returns_405(harness):
    outcome = Webhook(harness).post(BODY, method="PUT")
    assert (outcome.status, outcome.headers["Allow"]) == (405, "GET, POST")


def test_dict_body_raises_type_error(harness):
    with pytest.raises(TypeError, match="raw bytes, not dict"):
        harness.receiver.handle("0" * 32, {}, json.loads(BODY))


def test_unauthenticated_push_causes_no_store_write_or_agent_request(tmp_path):
    with Harness(store=tmp_path / "tasks.db") as harness:
        webhook = Webhook(harness, harness.agent(signed=True))
        harness.restart()
        webhook.agent.requests.clear()
        initial_wal = (tmp_path / "tasks.db-wal").read_bytes()
        webhook.post(BODY, {TOKEN_HEADER: "wrong"} | Key("unknown").headers(BODY))
        webhook.post(BODY, {})
        harness.receiver.handle("0" * 32, Key().headers(BODY), BODY)
        assert (tmp_path / "tasks.db-wal").read_bytes() == initial_wal
        assert webhook.agent.requests == []


def test_polling_finishes_task_after_oversized_push():
    with Harness(settings=Settings(max_body_bytes=1000)) as harness:
        webhook = Webhook(harness)
        assert webhook.remote.chunk("x" * 1000).outcome.reason == "too_large"
        webhook.remote.complete(push=False)
        harness.drain()
        assert webhook.task.text == "x" * 1000


def test_rejected_pushes_cause_at_most_one_poll_per_second(harness):
    webhook = Webhook(harness)
    for _ in range(100):
        webhook.post(b"{")
        harness.advance(0.05)
    assert 5 <= webhook.agent.requests.count("GetTask") <= 6


def test_rate_limit_ignores_unauthenticated_pushes_and_detail_names_push_rate():
    with Harness(settings=Settings(push_burst=5, push_rate=1)) as harness:
        webhook = Webhook(harness)
        for _ in range(10):
            webhook.post(BODY, {})
        outcomes = [webhook.remote.chunk("x").outcome for _ in range(6)]
        assert [outcome.status for outcome in outcomes] == [200] * 4 + [429] * 2
        assert "push_rate" in outcomes[-1].detail
        harness.advance(1)
        assert webhook.remote.chunk("x").outcome.status == 200


def test_agents_function_error_defers_push_and_is_logged(caplog):
    def resolve_agent(url):
        if should_raise:
            raise KeyError(url)

    should_raise = False
    with Harness(agents=resolve_agent) as harness:
        webhook, should_raise = Webhook(harness, harness.agent(signed=True)), True
        harness.restart()
        assert webhook.remote.work().outcome.status == 202
    assert "the agents function raised KeyError" in caplog.text


FIELD_NAMES = (
    "task statusUpdate artifactUpdate message kind id taskId status state timestamp artifact"
)
FIELD_NAMES += " artifacts artifactId parts text raw data file bytes append history role messageId"
FIELD_VALUES = ["task-1", "working", "completed", "input-required", "task", "status-update"]
leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(FIELD_VALUES)
)
documents = st.recursive(
    leaves | st.datetimes().map(str),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.sampled_from(FIELD_NAMES.split()), children)
    ),
    max_leaves=12,
)
events = st.builds(
    lambda wrapper, state, status, other_fields: {
        wrapper: other_fields | {"id": "task-1", "status": status | {"state": state}}
    },
    st.sampled_from(["task", "statusUpdate", "artifactUpdate", "message"]),
    st.sampled_from(FIELD_VALUES),
    st.dictionaries(st.sampled_from(["timestamp", "message"]), documents),
    st.dictionaries(st.sampled_from(FIELD_NAMES.split()), documents, max_size=4),
)
header_names = st.sampled_from(["Authorization", TOKEN_HEADER, "Content-Length"]) | st.text()
header_values = st.text() | st.from_regex(r"Bearer [\w-]*\.[\w-]*\.[\w-]*", fullmatch=True)


@settings(max_examples=250, suppress_health_check=list(HealthCheck))
@given(
    st.dictionaries(header_names, header_values, max_size=3),
    st.binary() | (documents | events).map(encode_json),
    st.sampled_from(["unauthenticated", "token", "signed"]),
    st.sampled_from(["POST"] * 5 + ["GET"]),
    st.text(),
)
def test_handle_never_raises_and_stored_updates_are_readable(headers, body, sender, method, query):
    with Harness(lambda update: update.text) as harness:
        webhook = Webhook(harness, harness.agent(signed=sender != "token"))
        if sender != "unauthenticated":
            headers |= webhook.token
        if sender == "signed":
            headers |= build_bearer_headers(webhook.agent.signer.sign(body))
        outcome = webhook.post(body, headers, method=method, query=f"validationToken={query}")
        assert isinstance(outcome, Outcome)
        assert outcome.reason != "store_unavailable"
        assert outcome.detail.isprintable()
        assert sender != "unauthenticated" or len(webhook.updates()) == 1
        harness.drain()
        assert harness.receiver.explain("t").undelivered_updates == 0 or not webhook.task.finished
