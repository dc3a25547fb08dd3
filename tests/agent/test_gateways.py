"""An agent behind a gateway or at a similar address never gets another agent's requests."""

import httpx
import pytest

from a2a_receiver import Agent, AgentError, Receiver

from .conftest import TASK, build_interface, mock_card

GATEWAY = "https://gateway.test"


def send_message(agent):
    with Receiver(store=":memory:", agents=[agent], background=False) as receiver:
        return receiver.send(agent.url, "Hi")


@pytest.mark.parametrize(
    ("agent_path", "card_endpoint", "expected_path"),
    [
        ("/payroll", "http://127.0.0.1:8000/", "/payroll/"),
        ("/payroll", "http://127.0.0.1:8000", "/payroll"),
        ("/payroll", "http://worker:9000/rpc", "/payroll/rpc"),
        ("/payroll", "http://gateway.test:8000/rpc", "/payroll/rpc"),
        ("/payroll", "http://0.0.0.0:8000/payroll/rpc", "/payroll/rpc"),
        ("/payroll", "http://0.0.0.0:8000/payroll2", "/payroll/payroll2"),
        ("/api/payroll", "http://0.0.0.0:8000/payroll/rpc", "/api/payroll/rpc"),
        ("/payroll", "http://0.0.0.0:8000/../hr", "/payroll/hr"),
        ("/payroll", f"{GATEWAY}/rpc", "/rpc"),
        ("", "http://127.0.0.1:8000/rpc", "/rpc"),
    ],
)
def test_rewritten_endpoint_stays_under_path_of_card(
    router, agent_path, card_endpoint, expected_path
):
    card_url = f"{GATEWAY}{agent_path}/.well-known/agent-card.json"
    mock_card(router, build_interface(card_endpoint), card_url=card_url)
    rpc_route = router.post(host="gateway.test").respond(json={"result": {"task": TASK}})
    send_message(Agent(GATEWAY + agent_path))
    assert [call.request.url.path for call in rpc_route.calls] == [expected_path]


def test_rewritten_redirect_stays_under_path_of_agent(router):
    card_url = f"{GATEWAY}/payroll/.well-known/agent-card.json"
    mock_card(router, build_interface("/payroll/rpc"), card_url=card_url)
    router.post(f"{GATEWAY}/payroll/rpc").respond(307, headers={"Location": "http://worker/rpc/"})
    router.post(f"{GATEWAY}/payroll/rpc/").respond(json={"result": {"task": TASK}})
    assert send_message(Agent(f"{GATEWAY}/payroll")).remote_id == TASK["id"]


def test_missing_rewritten_endpoint_is_replaced_with_configured_card(router):
    card_url = f"{GATEWAY}/payroll/.well-known/agent-card.json"
    card_route = mock_card(router, build_interface("http://worker/rpc"), card_url=card_url)
    router.post(f"{GATEWAY}/payroll/rpc").respond(404)
    router.post(f"{GATEWAY}/rpc").respond(json={"result": {"task": TASK}})
    with pytest.raises(AgentError, match=r"Agent\(card=\.\.\.\)"):
        send_message(Agent(f"{GATEWAY}/payroll"))
    card = {"supportedInterfaces": [build_interface(f"{GATEWAY}/rpc")]}
    assert send_message(Agent(f"{GATEWAY}/payroll", card=card)).remote_id == TASK["id"]
    assert card_route.call_count == 1


@pytest.mark.parametrize(("card", "error_type"), [("card.json", TypeError), ({}, ValueError)])
def test_invalid_configured_card_is_rejected_at_construction(card, error_type):
    with pytest.raises(error_type, match=r"Agent\.card"):
        Agent(GATEWAY, card=card)


def test_ipv6_address_and_port_are_not_confused():
    requests = []

    def record_request(request):
        requests.append((request.url.host, request.headers["X-Key"]))
        return httpx.Response(200, json={"result": {"task": TASK}})

    options = {
        "card": {"supportedInterfaces": [build_interface()]},
        "transport": httpx.MockTransport(record_request),
    }
    urls = {"first": "https://[2001:db8::1]:8443", "second": "https://[2001:db8::1:8443]"}
    agents = [Agent(url, headers={"X-Key": key}, **options) for key, url in urls.items()]
    with Receiver(store=":memory:", agents=agents, background=False) as receiver:
        for key, url in urls.items():
            receiver.send(url, "Hi", id=key)
        assert [task.id for task in receiver.tasks(agent=urls["first"])] == ["first"]
    assert requests == [("2001:db8::1", "first"), ("2001:db8::1:8443", "second")]
