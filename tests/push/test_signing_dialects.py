"""Signing formats of senders that cannot run in the tests, emulated with PyJWT."""

import json

import httpx
import pytest

from a2a_receiver import Accepted, Agent
from a2a_receiver.testing import Harness

from ..support.pushes import Key, Webhook, build_bearer_headers, build_status_body, encode_json

URL = "https://agent.test"
TASK = {"id": "task-1", "status": {"state": "working", "message": {"parts": [{"text": "é"}]}}}


class Sender(Webhook):
    """An agent that is configured with `signed=True` and whose card declares no JWKS."""

    def __init__(self, harness, key):
        self.key = key
        agent = harness.agent(URL)
        agent.intercept = lambda name, respond: (
            httpx.Response(200, json={"keys": [self.key.jwk()]}) if name == "jwks" else respond()
        )
        super().__init__(harness, agent)


@pytest.fixture
def sender():
    with Harness(agents=[Agent(URL, signed=True)]) as harness:
        yield Sender(harness, Key(alg="RS256"))


def test_signing_agent_receives_no_static_credentials(sender):
    assert "authentication" not in sender.config


def test_early_sample_format_with_compact_json_hash_and_key_per_restart_is_accepted(sender):
    challenge = sender.post(b"", {}, method="GET", query="validationToken=its+own%20value")
    assert (challenge.status, challenge.body) == (200, b"its own value")
    compact_json = json.dumps(TASK, ensure_ascii=False, separators=(",", ":")).encode()
    assert isinstance(sender.post(encode_json(TASK), sender.key.headers(compact_json)), Accepted)
    for restart_index in range(3):
        sender.key = Key(f"restart-{restart_index}")
        sender.harness.advance(1)
        body = build_status_body(message={"parts": [{"text": str(restart_index)}]})
        assert isinstance(sender.post(body, sender.key.headers(body)), Accepted)


def test_trpc_format_with_raw_body_hash_and_optional_exp_and_token_is_accepted(sender):
    body = encode_json(TASK)
    assert sender.post(body, sender.key.headers(body)).reason == "accepted"
    body = build_status_body("completed")
    headers = sender.key.headers(body, exp=sender.harness.now + 300) | sender.token
    assert sender.post(body, headers).reason == "accepted"


def test_a2a_net_format_with_nbf_and_exp_and_no_kid_is_accepted(sender):
    body, now = encode_json(TASK), sender.harness.now
    headers = sender.key.headers(body, header={"kid": None}, nbf=now, exp=now + 60)
    assert isinstance(sender.post(body, headers), Accepted)


@pytest.mark.parametrize(
    "audience", ["{url}", "https://receiver.test/a2a", "https://receiver.test/"]
)
def test_guide_format_without_body_hash_requires_token(sender, audience):
    body = build_status_body("completed")
    claims = {"iss": URL, "aud": audience.format(**sender.config), "jti": "1", "taskId": "task-1"}
    headers = sender.key.headers(
        body, request_body_sha256=None, exp=sender.harness.now + 60, **claims
    )
    sender.remote.work(push=False)
    assert sender.post(body, headers).reason == "missing_claim"
    sender.harness.drain()
    assert sender.task.state == "working"
    assert isinstance(sender.post(body, headers | sender.token), Accepted)


def test_signature_without_token_cannot_set_remote_id_or_apply_other_task_event(harness):
    agent, outcomes = harness.agent(signed=True), []
    agent.sends_token = False

    def push_before_response(remote, text):
        (binding_id,) = remote.configs
        other_task_body = build_status_body("failed", "other-task")
        outcomes.append(
            harness.receiver.handle(
                binding_id,
                build_bearer_headers(agent.signer.sign(other_task_body)),
                other_task_body,
            )
        )
        outcomes.append(remote.chunk("early").outcome)

    agent.on_message = push_before_response
    webhook = Webhook(harness, agent)
    assert {(outcome.reason, outcome.status) for outcome in outcomes} == {("task_not_pinned", 202)}
    harness.drain()
    assert (webhook.task.remote_id, webhook.task.state) == ("task-1", "submitted")
    assert [(update.text, update.source) for update in webhook.updates("artifact")] == [
        ("early", "push")
    ]

    for body in (
        build_status_body("failed", "other-task"),
        encode_json({"message": {"parts": []}}),
    ):
        assert (
            webhook.post(body, build_bearer_headers(agent.signer.sign(body))).reason == "wrong_task"
        )


def test_unexpected_jwt_is_accepted_with_token_and_diagnosed_without_token(harness):
    webhook, body = Webhook(harness), build_status_body()
    assert isinstance(webhook.post(body, Key().headers(body) | webhook.token), Accepted)
    assert "signed=True" in webhook.post(body, Key().headers(body)).detail
    assert "signed=True" in harness.receiver.explain("t").last_refusal


@pytest.mark.parametrize("header", ["X-A2A-Notification-Token", "a2a-notification-token", None])
def test_token_is_accepted_in_every_supported_header(harness, header):
    webhook = Webhook(harness)
    token = webhook.config["token"]
    assert webhook.config["authentication"] == {"scheme": "Bearer", "credentials": token}
    headers = (
        {header: token, "Authorization": "Basic cHJveHk="}
        if header
        else build_bearer_headers(token)
    )
    assert isinstance(webhook.post(build_status_body(), headers), Accepted)


def test_tasks_of_two_agents_with_same_remote_id_are_isolated(harness):
    first, second = (
        Webhook(harness, harness.agent(signed=True), "one"),
        Webhook(harness, harness.agent(signed=True), "other"),
    )
    assert first.task.remote_id == second.task.remote_id
    body = build_status_body("failed")
    assert (
        first.post(body, build_bearer_headers(second.agent.signer.sign(body))).reason
        == "key_not_found"
    )
    second.remote.fail()
    assert (first.task.state, second.task.state) == ("submitted", "failed")
