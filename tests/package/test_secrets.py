"""Tests that no token or credential appears in the store's files, logs, reprs or errors."""

import logging
import traceback

import httpx
import pytest

from a2a_receiver import Agent, AgentError, Receiver, ReceiverError, StoreError
from a2a_receiver.testing import Harness

from ..support.postgres import PASSWORD, find_free_port
from ..support.pushes import TOKEN_HEADER, Webhook

AGENT_URL = "https://agent.test"
API_KEY, BEARER_TOKEN = "made-up-api-key", "made-up-bearer-credential"


def add_bearer_token(request):
    request.headers["Authorization"] = f"Bearer {BEARER_TOKEN}"
    return request


def test_echoed_secrets_are_absent_from_store_logs_reprs_and_errors(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    agent = Agent(AGENT_URL, headers={"X-Key": API_KEY}, auth_for=lambda task: add_bearer_token)
    outputs = []
    with Harness(outputs.append, store=tmp_path / "tasks.db", agents=[agent]) as harness:
        webhook = Webhook(harness, harness.agent(AGENT_URL, signed=True))
        binding = harness.receiver.bind(AGENT_URL)
        secrets = [API_KEY, BEARER_TOKEN, webhook.config["token"], binding.config["token"]]
        webhook.agent.go_down("jwks")
        webhook.agent.rotate_key()
        outputs += [
            agent,
            binding,
            webhook.remote.work().outcome,
            webhook.post(b"", {TOKEN_HEADER: binding.config["token"]}),
            webhook.post(b"", method="GET", query={"validationToken": webhook.config["token"]}),
            harness.receiver.handle(webhook.config["token"], {}, b""),
        ]
        echoing_error = {"error": {"code": -32603, "message": f"cannot process {secrets}"}}
        webhook.agent.intercept = lambda name, respond: httpx.Response(200, json=echoing_error)
        for operation in (
            lambda: harness.receiver.send(AGENT_URL, "Hi"),
            lambda: harness.receiver.get("t", refresh=True),
        ):
            with pytest.raises(ReceiverError, match="cannot process") as error:
                operation()
            outputs.append(traceback.format_exception(error.value))
        harness.advance(60)
        outputs += [harness.receiver, harness.receiver.tasks(), harness.receiver.explain("t")]
        assert harness.receiver.explain("t").held_pushes == 1
        store_bytes = b"".join(file.read_bytes() for file in tmp_path.iterdir())

    for secret in secrets:
        assert secret.encode() not in store_bytes
        assert secret not in repr(outputs) + caplog.text


def test_database_password_is_absent_from_error_and_repr():
    receiver = Receiver(store=f"postgresql://test:{PASSWORD}@127.0.0.1:{find_free_port()}/db")
    with pytest.raises(StoreError, match="refused") as error:
        receiver.start()
    assert PASSWORD not in "".join(traceback.format_exception(error.value)) + repr(receiver)


def test_credential_in_invalid_header_is_absent_from_error(agent):
    def add_invalid_header(request):
        request.headers["Authorization"] = f"Bearer {BEARER_TOKEN}\n"
        return request

    with Receiver(store=":memory:", agents=[Agent(agent.url, auth=add_invalid_header)]) as receiver:
        with pytest.raises(AgentError) as error:
            receiver.send(agent.url, "Hi")
    assert BEARER_TOKEN not in "".join(traceback.format_exception(error.value))
