"""A push capability does not confirm a binding, and a task without pushes does not fail."""

import math

import httpx
import pytest

from a2a_receiver import Accepted, Challenge
from a2a_receiver.testing import Harness

from ..support.pushes import Webhook, build_status_body

CREATE_CONFIG_METHOD = "CreateTaskPushNotificationConfig"
LIST_CONFIGS_METHOD = "ListTaskPushNotificationConfigs"


def stub_rpc_response(agent, method, **body):
    response = httpx.Response(200, json={"jsonrpc": "2.0", "id": 1, **body})
    agent.intercept = lambda name, respond: response if name == method else respond()


@pytest.mark.parametrize("delay", [60, math.inf])
def test_task_with_unconfirmed_binding_is_not_failed_or_resent(harness, delivered_updates, delay):
    agent = harness.agent(validate_after=delay)
    task = harness.receiver.send(agent.url, "Do it", id="t")
    assert (task.state, task.binding_state) == ("binding_pending", "pending")
    agent.go_down("rpc")
    harness.advance(59)
    assert harness.receiver.get("t").state == "binding_pending"
    agent.come_back()
    harness.advance(hours=2)
    harness.receiver.send(agent.url, "Do it", id="t")
    assert "failed" not in {update.state for update in delivered_updates}
    assert agent.requests.count("SendMessage") == 1


def test_late_validation_callback_confirms_binding(harness):
    agent = harness.agent(validate_after=60)
    harness.receiver.send(agent.url, "Do it", id="t")
    agent.go_down("rpc")
    harness.advance(60)
    assert [type(outcome) for outcome in agent.validations] == [Challenge]
    task = harness.receiver.get("t")
    assert (task.state, task.binding_state) == ("submitted", "confirmed")
    assert isinstance(agent.task("t").work().outcome, Accepted)
    assert harness.receiver.get("t").binding_state == "delivering"


def test_validation_callback_for_superseded_binding_is_rejected(harness):
    agent = harness.agent(validate_after=150)
    harness.receiver.send(agent.url, "Do it", id="t")
    harness.advance(151)
    assert [(outcome.reason, outcome.status) for outcome in agent.validations] == [
        ("superseded_binding", 410)
    ]


@pytest.mark.parametrize("state", ["completed", "failed", "working"])
def test_task_without_pushes_gets_state_from_poll(harness, state):
    agent = harness.agent(validate_after=math.inf)
    harness.receiver.send(agent.url, "Do it", id="t")
    harness.advance(minutes=10)
    agent.task("t").move(state)
    harness.advance(35)
    task = harness.receiver.get("t")
    assert (task.state, task.failure_reason) == (state, None)


def test_rebinding_stops_after_three_attempts_and_polling_continues(harness):
    agent = harness.agent(validate_after=math.inf)
    harness.receiver.send(agent.url, "Do it", id="t")
    harness.advance(119)
    assert CREATE_CONFIG_METHOD not in agent.requests
    harness.advance(minutes=10)
    assert agent.requests.count(CREATE_CONFIG_METHOD) == 3
    agent.requests.clear()
    harness.advance(minutes=2)
    assert set(agent.requests) == {"GetTask"}
    assert "no push has arrived" in harness.receiver.explain("t").summary


def start_task_without_config(harness, **options):
    """Start a task whose agent has sent no push and has not stored its push config."""
    agent = harness.agent(**options)
    binding = harness.receiver.bind(agent.url, id="t")
    remote = agent.start_task()
    harness.receiver.attach("t", {"task": remote.to_dict()})
    return agent, remote, binding


def test_new_binding_supersedes_old_binding_and_still_requires_signature(harness):
    agent, remote, old_binding = start_task_without_config(harness, signed=True)
    agent.card["capabilities"]["extensions"] = []
    harness.restart()
    harness.advance(125)
    assert harness.receiver.get("t").binding_state == "confirmed"
    (config,) = remote.configs.values()
    assert config["token"] != old_binding.config["token"]
    assert "authentication" not in config
    assert isinstance(remote.work().outcome, Accepted)
    headers = {"X-A2A-Notification-Token": old_binding.config["token"]}
    assert harness.receiver.handle(old_binding.id, headers, build_status_body()).status == 410


def test_old_binding_stays_valid_if_registration_fails(harness):
    agent, _, old_binding = start_task_without_config(harness)
    stub_rpc_response(agent, CREATE_CONFIG_METHOD, error={"code": -32603, "message": "No"})
    harness.advance(125)
    assert "could not be registered" in harness.receiver.explain("t").last_error
    headers = {"X-A2A-Notification-Token": old_binding.config["token"]}
    assert isinstance(
        harness.receiver.handle(old_binding.id, headers, build_status_body()), Accepted
    )


def test_push_not_supported_error_marks_binding_unsupported(harness):
    agent, _, _ = start_task_without_config(harness)
    stub_rpc_response(agent, CREATE_CONFIG_METHOD, error={"code": -32003, "message": "No push"})
    harness.advance(minutes=10)
    assert harness.receiver.get("t").binding_state == "unsupported"
    assert agent.requests.count(CREATE_CONFIG_METHOD) == 1


def test_config_listed_under_different_id_is_confirmed_without_rebinding(harness):
    agent, remote, binding = start_task_without_config(harness)
    remote.configs["agent-assigned"] = binding.config | {"id": "agent-assigned"}
    harness.advance(minutes=10)
    assert harness.receiver.get("t").binding_state == "confirmed"
    assert (
        agent.requests.count(LIST_CONFIGS_METHOD),
        agent.requests.count(CREATE_CONFIG_METHOD),
    ) == (2, 0)


@pytest.mark.parametrize("config", [{"id": "other", "url": "https://other.test"}, {"id": ""}])
def test_config_with_different_url_or_empty_id_does_not_confirm_binding(harness, config):
    agent, _, binding = start_task_without_config(harness)
    stub_rpc_response(agent, LIST_CONFIGS_METHOD, result={"configs": [binding.config | config]})
    harness.advance(60)
    assert harness.receiver.get("t").binding_state == "pending"


def test_challenge_is_echoed_as_text_and_only_binding_token_confirms(harness):
    _, _, binding = start_task_without_config(harness)

    def send_challenge(query):
        return harness.receiver.handle(binding.id, {}, b"", method="get", query=query)

    outcome = send_challenge({"validationToken": ["<script>"]})
    assert outcome.body == b"<script>"
    assert outcome.headers["Content-Type"].startswith("text/plain")
    assert outcome.headers["X-Content-Type-Options"] == "nosniff"
    assert harness.receiver.get("t").binding_state == "pending"
    for query in (None, "other=1", {"validationToken": "x" * 1025}, b"validationToken=%0A"):
        assert send_challenge(query).reason == "invalid_challenge"
    send_challenge(f"validationToken={binding.config['token']}")
    assert harness.receiver.get("t").binding_state == "confirmed"


@pytest.mark.parametrize(("url", "pushes"), [(None, True), ("https://me.test", False)])
def test_task_without_receiver_url_or_push_support_is_polled(url, pushes):
    with Harness(url=url) as harness:
        agent = harness.agent(pushes=pushes)
        assert harness.receiver.send(agent.url, "Do it", id="t").binding_state == "unsupported"
        assert "is polled because" in harness.receiver.explain("t").summary
        agent.task("t").complete("report")
        assert harness.receiver.wait("t").text == "report"
        assert agent.requests == ["card", "SendMessage", "GetTask"]
        assert harness.receiver.bind(agent.url).config is None


def test_task_with_working_webhook_needs_one_send_and_one_poll(harness):
    webhook = Webhook(harness)
    for _ in range(10):
        harness.advance(1.5)
        webhook.remote.chunk("more")
    webhook.remote.complete()
    harness.advance(hours=1)
    assert webhook.agent.requests == ["card", "SendMessage", "GetTask"]


def test_terminal_task_without_push_logs_webhook_url(harness, caplog):
    _, remote, _ = start_task_without_config(harness)
    remote.complete()
    harness.advance(2)
    assert "https://receiver.test/a2a/<id>" in caplog.text


def test_superseded_push_config_is_deleted(harness):
    agent, response = harness.agent(), httpx.Response(200, json={"error": {"code": -32601}})
    agent.intercept = lambda name, respond: (
        response if name == "ListTaskPushNotificationConfigs" else respond()
    )
    binding = harness.receiver.bind(agent.url, id="t")
    remote = agent.start_task("Do it")
    remote.configs[binding.id] = binding.config
    harness.receiver.attach("t", remote.to_dict())
    harness.advance(minutes=3)
    assert len(remote.configs) == 1
    assert binding.id not in remote.configs
