"""`ClientCredentials`, against mocks and a token endpoint on loopback."""

import base64
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs

import httpx
import pytest

from a2a_receiver import Agent, AgentError, Receiver
from a2a_receiver.auth import ClientCredentials

from ..support.stub_agent import build_ok_responder, run_stub_agent
from .conftest import TASK, URL, build_interface, mock_card


def build_schemes(token_url, version):
    flows = {"flows": {"clientCredentials": {"tokenUrl": token_url}}}
    return {"oauth": {"oauth2SecurityScheme": flows} if version == "1.0" else flows}


@pytest.fixture
def token_route(router):
    """A token endpoint that issues "token-1", "token-2" and so on."""

    def issue_token(request, route):
        return httpx.Response(200, json={"access_token": f"token-{route.call_count + 1}"})

    return router.post(f"{URL}/token").mock(side_effect=issue_token)


@pytest.mark.parametrize("version", ["1.0", "0.3"])
def test_token_from_card_url_is_cached_and_renewed_after_401(router, driver, token_route, version):
    def respond(request):
        if request.headers["Authorization"] != f"Bearer {valid_token}":
            return httpx.Response(401, headers={"WWW-Authenticate": "Bearer"})
        runs.append(valid_token)
        return httpx.Response(200, json={"result": TASK})

    mock_card(router, build_interface(), securitySchemes=build_schemes("/token", version))
    router.post(f"{URL}/rpc").mock(side_effect=respond)
    auth, runs = ClientCredentials("app", "made-up secret", scopes=["a", "b"]), []
    client = driver.create_client(Agent(URL, auth=auth))
    for valid_token in ("token-1", "token-1", "token-2"):  # noqa: B007
        driver.send_message(client)
    assert (runs, token_route.call_count) == (["token-1", "token-1", "token-2"], 2)
    request = token_route.calls.last.request
    assert parse_qs(request.content) == {b"grant_type": [b"client_credentials"], b"scope": [b"a b"]}
    assert base64.b64decode(request.headers["Authorization"][6:]) == b"app:made-up+secret"


def test_token_url_of_card_on_another_origin_gets_no_secret(router, driver):
    schemes = build_schemes("https://other.test/token", "1.0")
    mock_card(router, build_interface(), securitySchemes=schemes)
    with pytest.raises(AgentError, match=r"ClientCredentials\(token_url=") as error:
        driver.send_message(driver.create_client(Agent(URL, auth=ClientCredentials("app", "x"))))
    assert (error.value.refused, len(router.calls)) == (True, 1)


def test_token_error_names_its_cause_and_frees_task_id(router):
    mock_card(router, build_interface(), securitySchemes=build_schemes("/token", "1.0"))
    router.post(f"{URL}/token").respond(401, json={"error": "invalid_client"})
    with Receiver(
        store=":memory:", agents=[Agent(URL, auth=ClientCredentials("a", "x"))]
    ) as receiver:
        with pytest.raises(AgentError, match="HTTP 401: 'invalid_client'"):
            receiver.send(URL, "Hi")
        assert receiver.tasks() == []


@pytest.mark.parametrize(("lifetime", "is_cached"), [(3600, True), ("3600", True), (0, False)])
def test_concurrent_sends_share_token_until_it_expires(serve_receiver, agent, lifetime, is_cached):
    token_responder = build_ok_responder({"access_token": "made-up", "expires_in": lifetime})
    with run_stub_agent(rpc=token_responder) as issuer:
        config = Agent(agent.url, auth=ClientCredentials("app", "x", token_url=issuer.url))
        with (
            serve_receiver(store=":memory:", agents=[config]) as receiver,
            ThreadPoolExecutor(8) as pool,
        ):
            assert all(pool.map(lambda _: receiver.send(config, "Hi").remote_id, range(8)))
        assert (len(issuer.request_bodies) == 1) == is_cached
