"""Key rotation and deferred pushes: an unverifiable signature is not treated as invalid."""

import httpx
import pytest

from a2a_receiver import Accepted, Agent, Ignored, Invalid, PolicyRejected, Unverifiable
from a2a_receiver.testing import Harness

from ..support.pushes import Key, Webhook, build_bearer_headers, build_status_body


@pytest.fixture
def webhook(harness):
    return Webhook(harness, harness.agent(signed=True))


def build_forged_headers(webhook, body):
    """Return headers with the agent's `kid` and a signature from a different key."""
    return Key(webhook.agent.signer.jwks()["keys"][0]["kid"]).headers(body)


def rotate_key_with_stale_jwks(agent):
    stale_response = httpx.Response(200, json=agent.signer.jwks())
    agent.intercept = lambda name, respond: stale_response if name == "jwks" else respond()
    agent.rotate_key()


def test_push_after_rotation_is_accepted_after_one_card_and_one_jwks_fetch(harness, webhook):
    harness.advance(0.1)
    webhook.agent.rotate_key(keep_previous=False)
    webhook.agent.requests.clear()
    assert isinstance(webhook.remote.work().outcome, Accepted)
    assert webhook.agent.requests == ["card", "jwks"]


def test_push_is_accepted_after_card_changes_jwks_uri():
    with Harness(agents=[Agent("https://a.test", extra_origins=["https://keys.test"])]) as harness:
        webhook = Webhook(harness, harness.agent("https://a.test", signed=True))
        key_server = harness.agent("https://keys.test", signed=True)
        rotate_key_with_stale_jwks(webhook.agent)
        key_server.signer = webhook.agent.signer
        webhook.agent.card["capabilities"]["extensions"][0]["params"]["jwks_uri"] = (
            "https://keys.test/jwks"
        )
        assert isinstance(webhook.remote.work().outcome, Accepted)
        assert key_server.requests == ["jwks"]


def test_push_deferred_during_jwks_outage_is_applied_after_restart(harness, webhook):
    webhook.agent.go_down()
    webhook.agent.rotate_key()
    outcome = webhook.remote.work("Half way").outcome
    assert (type(outcome), outcome.reason, outcome.status) == (
        Unverifiable,
        "jwks_unavailable",
        202,
    )
    harness.advance(30)
    assert (webhook.task.state, harness.receiver.explain("t").held_pushes) == ("submitted", 1)

    harness.restart()
    webhook.agent.come_back()
    webhook.agent.go_down("rpc", "card")
    harness.advance(20)
    latest_update = webhook.updates("status")[-1]
    assert (
        latest_update.text,
        latest_update.source,
        harness.receiver.explain("t").held_pushes,
    ) == (
        "Half way",
        "push",
        0,
    )


def test_deferred_push_lifetime_is_verified_as_of_arrival(harness, webhook):
    delayed_push = webhook.remote.work("Late", push=False)
    webhook.agent.go_down()
    harness.restart()
    harness.advance(350)
    assert delayed_push.send().status == 202
    harness.advance(40)
    webhook.agent.come_back()
    webhook.agent.go_down("rpc")
    harness.advance(20)
    assert webhook.task.text == "Late"


def test_polling_finishes_task_when_key_is_never_published(harness, webhook):
    rotate_key_with_stale_jwks(webhook.agent)
    assert webhook.remote.work().outcome.reason == "key_not_found"
    harness.drain()
    assert webhook.task.state == "working"
    assert "cannot be verified" in harness.receiver.explain("t").summary
    harness.advance(91)
    assert [update.reason for update in webhook.updates("stalled")] == ["webhook_unverifiable"]
    assert (webhook.task.state, webhook.task.failure_reason) == ("working", None)

    webhook.remote.complete("report")
    harness.drain()
    assert (webhook.task.state, webhook.task.text, webhook.task.stalled) == (
        "completed",
        "report",
        None,
    )


@pytest.mark.parametrize("remote_state", ["completed", "unchanged"])
def test_provisional_failure_is_cleared_when_agent_recovers(harness, webhook, remote_state):
    webhook.agent.go_down()
    webhook.agent.rotate_key()
    webhook.remote.push_snapshot()
    harness.advance(minutes=14, seconds=59)
    assert webhook.task.state == "submitted"
    harness.advance(2)
    task = webhook.task
    assert (task.state, task.failure_reason, task.remedy) == (
        "failed",
        "webhook_unverifiable",
        "retry",
    )
    assert not task.finished
    assert (webhook.updates()[-1].kind, webhook.updates()[-1].state) == ("stalled", "failed")
    with pytest.raises(TimeoutError, match="is marked failed"):
        harness.receiver.wait("t", timeout=60)

    if remote_state == "completed":
        webhook.remote.complete("report", push=False)
    webhook.agent.come_back()
    harness.advance(minutes=6)
    assert (webhook.task.state, webhook.task.failure_reason) == (webhook.remote.state, None)
    assert (webhook.updates()[-1].state, webhook.task.stalled) == (webhook.remote.state, None)


def test_invalid_signature_with_valid_token_fails_task(harness, webhook, delivered_updates):
    body = build_status_body("completed")
    outcome = webhook.post(body, webhook.token | build_forged_headers(webhook, body))
    assert (type(outcome), outcome.reason, outcome.status) == (Invalid, "bad_signature", 401)
    webhook.remote.complete("report")
    harness.advance(minutes=10)
    task = webhook.task
    assert (task.state, task.failure_reason, task.remedy) == (
        "failed",
        "signature_invalid",
        "quarantine",
    )
    assert [update.reason for update in delivered_updates if update.kind == "finished"] == [
        "signature_invalid"
    ]
    assert "invalid signature" in harness.receiver.explain("t").summary


def test_deferred_invalid_signature_fails_task_on_reverification(harness, webhook):
    webhook.agent.go_down("jwks")
    body = build_status_body()
    assert webhook.post(body, webhook.token | build_forged_headers(webhook, body)).status == 202
    webhook.agent.come_back()
    harness.advance(2)
    assert webhook.task.failure_reason == "signature_invalid"


def test_invalid_signature_without_token_does_not_change_task(harness, webhook):
    initial_task, body = webhook.task, build_status_body("completed")
    assert webhook.post(body, build_forged_headers(webhook, body)).reason == "bad_signature"
    assert webhook.post(body, Key("unknown").headers(body)).status == 503
    assert (webhook.task, harness.receiver.explain("t").held_pushes) == (initial_task, 0)


def test_invalid_signature_does_not_change_terminal_state(harness, webhook):
    webhook.remote.complete("report")
    body = build_status_body()
    webhook.post(body, webhook.token | build_forged_headers(webhook, body))
    assert harness.receiver.wait("t").state == "completed"


def test_reused_kid_does_not_fail_task_when_reverified_after_restart(harness, webhook):
    old_key, new_key = Key("only"), Key("only")
    keys = [old_key.jwk()]
    webhook.agent.intercept = lambda name, respond: (
        httpx.Response(200, json={"keys": keys}) if name == "jwks" else respond()
    )
    body = build_status_body()
    assert webhook.post(body, webhook.token | old_key.headers(body)).status == 200
    keys[:] = [new_key.jwk()]
    harness.advance(31)
    assert webhook.post(body, webhook.token | old_key.headers(body)).status == 202
    harness.restart()
    harness.advance(minutes=2)
    assert webhook.task.failure_reason is None


def test_algorithm_not_in_card_is_rejected_and_triggers_poll(harness, webhook):
    body = build_status_body()
    webhook.remote.work(push=False)
    outcome = webhook.post(body, webhook.token | Key(alg="RS256").headers(body))
    assert (type(outcome), outcome.reason) == (PolicyRejected, "algorithm_not_allowed")
    harness.drain()
    assert webhook.task.state == "working"


def test_signed_working_status_after_completed_is_ignored(harness, webhook):
    webhook.remote.complete("report")
    harness.drain()
    outcome = webhook.remote.work().outcome
    assert (type(outcome), outcome.reason) == (Ignored, "illegal_transition")
    assert webhook.task.state == "completed"


def test_repeated_jti_is_duplicate_after_restart(harness, webhook):
    push = webhook.remote.chunk("once")
    harness.restart()
    assert push.send().reason == "duplicate"
    assert len(webhook.updates("artifact")) == 1


def test_updated_card_cannot_remove_signature_requirement(harness, webhook):
    webhook.agent.card["capabilities"]["extensions"] = []
    harness.restart()
    assert webhook.post(build_status_body()).reason == "missing_credentials"
    assert isinstance(webhook.remote.work().outcome, Accepted)


def test_signed_push_with_wrong_token_is_rejected(webhook):
    body = build_status_body()
    headers = build_bearer_headers(webhook.agent.signer.sign(body)) | {
        "A2A-Notification-Token": "wrong"
    }
    assert webhook.post(body, headers).reason == "bad_token"


def test_deferred_pushes_are_limited_by_count_and_size(harness, webhook):
    webhook.agent.go_down()
    webhook.agent.rotate_key()
    assert [webhook.remote.chunk("x" * 15 * 2**20).outcome.status for _ in range(3)] == [
        202,
        202,
        503,
    ]
    outcomes = [webhook.remote.work().outcome for _ in range(99)]
    assert [outcome.status for outcome in outcomes] == [202] * 98 + [503]
    assert "100 pushes or 32 MiB" in outcomes[-1].detail


def test_key_first_fetched_after_deferred_push_does_not_fail_task(harness, webhook):
    harness.restart()
    webhook.agent.go_down("jwks")
    body = build_status_body()
    assert webhook.post(body, webhook.token | build_forged_headers(webhook, body)).status == 202
    webhook.agent.come_back()
    harness.advance(minutes=2)
    assert webhook.task.failure_reason is None
