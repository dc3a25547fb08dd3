"""Card discovery and rewriting of the URLs in a card. These tests open no socket."""

import logging

import pytest

from a2a_receiver import Agent, AgentError, Receiver
from a2a_receiver.agent.urls import get_agent_key, normalize_agent_url

from .conftest import (
    TASK,
    URL,
    blocking_only,
    build_interface,
    create_receiver,
    get_request_json,
    mock_card,
)

CARD_PATH = "/.well-known/agent-card.json"


def send_and_get_endpoint(router, agent_url, agent=None):
    """Send a message to `agent_url` and return the URL of the selected endpoint."""
    router.route(method="GET").respond(404)
    rpc_route = router.route(method="POST").respond(json={"result": TASK})
    with Receiver(
        store=":memory:", agents=[agent or Agent(agent_url)], background=False
    ) as receiver:
        receiver.send(agent_url, "Hi")
    return str(rpc_route.calls.last.request.url)


@pytest.mark.parametrize(
    ("agent_path", "card_path"),
    [
        ("/agents/7/v1/card", "/agents/7/v1/card"),
        ("/agents/7", "/agents/7"),
        ("/agents/7/", f"/agents/7{CARD_PATH}"),
        (f"{CARD_PATH}?assistant_id=7", f"{CARD_PATH}?assistant_id=7"),
        ("/card.json?v=2#top", "/card.json?v=2"),
        ("/rpc", CARD_PATH),
    ],
)
def test_card_is_discovered_from_all_agent_url_forms(router, agent_path, card_path):
    mock_card(router, build_interface(), card_url=URL + card_path)
    assert send_and_get_endpoint(router, URL + agent_path) == f"{URL}/rpc"


@pytest.mark.parametrize("agent_path", ["/typo", "/rpc?assistant_id=8"])
def test_mistyped_url_does_not_select_root_agent(router, agent_path):
    mock_card(router, build_interface("/rpc?assistant_id=7"))
    with pytest.raises(AgentError, match=f"{URL}{CARD_PATH} is the card of another agent") as error:
        send_and_get_endpoint(router, URL + agent_path)
    assert f"{URL}{agent_path.partition('?')[0]}{CARD_PATH} got HTTP 404" in str(error.value)
    assert {call.request.method for call in router.calls} == {"GET"}


def test_non_card_document_at_agent_url_is_skipped(router):
    router.get(f"{URL}/rpc").respond(json={"name": "An API"})
    router.get(f"{URL}/rpc{CARD_PATH}").respond(html="<p>Welcome</p>")
    mock_card(router, build_interface())
    assert send_and_get_endpoint(router, f"{URL}/rpc") == f"{URL}/rpc"


def test_query_distinguishes_agents_and_is_redacted(router, caplog):
    caplog.set_level(logging.DEBUG)
    agent_key, equivalent_key, different_key = (
        get_agent_key(normalize_agent_url(URL + suffix))
        for suffix in (f"{CARD_PATH}?a=1&b=2", "/?b=2&a=1", "?a=2&b=2")
    )
    assert agent_key == equivalent_key != different_key
    agent_url = f"{URL}/a?key=made-up-secret"
    router.get(host="agent.test").respond(404, text="Cannot GET /a?key=made-up-secret")
    with pytest.raises(AgentError, match="Cannot GET") as error:
        send_and_get_endpoint(router, agent_url)
    assert "made-up-secret" not in f"{error.value} {Agent(agent_url)} {caplog.text}"


@pytest.mark.parametrize(
    "private_origin",
    [
        "http://0.0.0.0:8000",
        "http://localhost:8000",
        "http://[::1]:8000",
        "http://10.1.2.3",
        "http://worker:9000",
        "http://worker.default.svc.cluster.local",
        "http://agent.test",
        "https://agent.test:8443",
    ],
)
def test_private_address_is_rewritten_to_agent_origin(router, private_origin):
    mock_card(router, build_interface(f"{private_origin}/rpc?v=1"))
    assert send_and_get_endpoint(router, URL) == f"{URL}/rpc?v=1"


@pytest.mark.parametrize(
    ("extra_origin", "endpoint", "expected_url"),
    [
        ("https://agent.test:8443", "https://agent.test:8443/rpc", "https://agent.test:8443/rpc"),
        ("http://agent.test", "http://agent.test/rpc", "https://agent.test/rpc"),
        ("https://api.test", "http://api.test/rpc", "https://api.test/rpc"),
    ],
)
def test_extra_origin_is_requested_only_over_https(router, extra_origin, endpoint, expected_url):
    mock_card(router, build_interface(endpoint))
    assert (
        send_and_get_endpoint(router, URL, Agent(URL, extra_origins=[extra_origin])) == expected_url
    )


def test_extra_origins_hint_uses_https(router):
    mock_card(router, build_interface("http://api.test/rpc"))
    with pytest.raises(AgentError, match=r"extra_origins=\['https://api.test'\]"):
        send_and_get_endpoint(router, URL)


def test_redirect_to_http_is_rewritten_to_https(router):
    mock_card(router, build_interface())
    router.post(f"{URL}/rpc").respond(307, headers={"Location": "http://agent.test/rpc/"})
    assert send_and_get_endpoint(router, URL) == f"{URL}/rpc/"


def test_redirect_to_https_error_suggests_agent_url(router):
    router.get(f"http://agent.test{CARD_PATH}").respond(301, headers={"Location": URL + CARD_PATH})
    with pytest.raises(AgentError, match=f"to {URL}{CARD_PATH}; if that is the agent, use it as"):
        send_and_get_endpoint(router, "http://agent.test")


def test_relative_endpoint_resolves_against_final_card_url(router):
    router.get(URL + CARD_PATH).respond(302, headers={"Location": "/v2/card"})
    mock_card(router, build_interface("rpc"), card_url=f"{URL}/v2/card")
    assert send_and_get_endpoint(router, URL) == f"{URL}/v2/rpc"


def test_card_retry_after_delays_next_fetch(router):
    card_route = router.get(URL + CARD_PATH).respond(429, headers={"Retry-After": "120"})
    with create_receiver() as receiver:
        for _ in range(2):
            with pytest.raises(AgentError, match="HTTP 429") as error:
                receiver.send(URL, "Hi")
            assert 60 < error.value.retry_after <= 120
    assert card_route.call_count == 1


@blocking_only
@pytest.mark.parametrize("version", ["1.0", "1.1", "0.3"])
def test_request_includes_version_extensions_and_options(router, driver, version):
    mock_card(router, build_interface(version=version))
    rpc_route = router.post(f"{URL}/rpc").respond(json={"result": TASK})
    client = driver.create_client(Agent(URL, extensions=["urn:a", "urn:b"]))
    client.endpoint.headers["traceparent"] = "00-1-2-01"
    driver.send_message(client, options={"metadata": {"a": 1}, "acceptedOutputModes": ["text/csv"]})
    headers, params = rpc_route.calls.last.request.headers, get_request_json(rpc_route)["params"]
    assert (headers["A2A-Version"], headers["A2A-Extensions"]) == (version, "urn:a,urn:b")
    assert ("X-A2A-Extensions" in headers) == (version == "0.3")
    assert headers["traceparent"] == "00-1-2-01"
    assert params["metadata"] == {"a": 1}
    assert params["configuration"]["acceptedOutputModes"] == ["text/csv"]
