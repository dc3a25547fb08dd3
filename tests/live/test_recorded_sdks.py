"""Replays recorded exchanges with the compiled SDKs. `.ci/sdks --record` regenerates them."""

import json
import re
from pathlib import Path

import httpx
import pytest

from a2a_receiver import Agent, AgentError, DispatchUnknown, Receiver

from ..sdks.launch import run_sdk_agent
from ..support.web_apps import wait_until

RECORDINGS_PATH = Path(__file__).with_name("recorded_sdks.json")
RECORDED_URL = "https://agent.test"
WEBHOOK_URL = "http://127.0.0.1:9/a2a"
SCENARIOS = {
    # (agent, script): the final state, or the error of `send`
    ("go", "chunks done"): "completed",
    ("go --refuse-webhooks", "chunks done"): "completed",
    ("go", "early raise:MethodNotFound"): DispatchUnknown,
    ("go --binding rest", "early raise:Unauthenticated"): DispatchUnknown,
    ("go --unauthenticated", "done"): AgentError,
    ("go --unauthenticated --binding rest", "done"): AgentError,
    ("java", "chunks done"): "completed",
    ("java", "early raise:-32601"): DispatchUnknown,
    ("rust --binding rest", "chunks done"): "completed",
    ("rust --refuse-webhooks", "chunks done"): "completed",
    ("rust", "early raise:-32601"): DispatchUnknown,
}


def run_scenario(agent, script, expected_result):
    message = {"messageId": "message-1", "parts": [{"text": script}]}
    with Receiver(WEBHOOK_URL, store=":memory:", agents=[agent], background=False) as receiver:
        if isinstance(expected_result, type):
            with pytest.raises(expected_result):
                receiver.send(agent.url, message, id="t")
            return
        receiver.send(agent.url, message, id="t")
        wait_until(lambda: receiver.get("t", refresh=True).finished)
        task = receiver.get("t")
        assert (task.state, task.text) == (expected_result, "one two three")


def describe_request(request):
    """Return the operation of `request`, without the IDs that differ between runs."""
    rpc_method = json.loads(request.content or "{}").get("method")
    return rpc_method or re.sub(
        r"/tasks/[^/]+", "/tasks/ID", f"{request.method} {request.url.path}"
    )


@pytest.mark.parametrize(("sdk", "script"), SCENARIOS)
def test_recorded_exchange_has_expected_result(sdk, script):
    exchanges = json.loads(RECORDINGS_PATH.read_text())[f"{sdk}: {script}"]

    def replay_exchange(request):
        operation, status, body = exchanges.pop(0)
        assert describe_request(request) == operation
        return httpx.Response(status, json=body)

    agent = Agent(RECORDED_URL, transport=httpx.MockTransport(replay_exchange))
    run_scenario(agent, script, SCENARIOS[sdk, script])
    assert exchanges == []


@pytest.mark.compiled_agent
def test_live_exchanges_have_expected_results(pytestconfig):
    def record_exchange(request):
        headers, content = request.headers, request.content
        response = http.request(request.method, request.url, headers=headers, content=content)
        body = json.loads(response.text.replace(live_agent.url, RECORDED_URL))
        exchanges.append([describe_request(request), response.status_code, body])
        return httpx.Response(response.status_code, content=response.content)

    recordings = {}
    for (sdk, script), expected_result in SCENARIOS.items():
        exchanges = recordings[f"{sdk}: {script}"] = []
        with run_sdk_agent(*sdk.split()) as live_agent, httpx.Client(trust_env=False) as http:
            agent = Agent(live_agent.url, transport=httpx.MockTransport(record_exchange))
            run_scenario(agent, script, expected_result)
    if pytestconfig.getoption("--record"):
        lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in recordings.items())
        RECORDINGS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
