"""Request encoding, allowed origins, credentials and configuration errors."""

import gzip
import json
import traceback

import httpx
import pytest

from a2a_receiver import Agent, AgentError, AsyncReceiver, DispatchUnknown, Receiver, Settings

from .conftest import TASK, URL, build_interface, create_receiver, get_request_json, mock_card


def test_legacy_card_path_is_used_and_message_is_encoded_as_0_3(router):
    router.get(f"{URL}/.well-known/agent-card.json").respond(404)
    mock_card(
        router, card_url=f"{URL}/.well-known/agent.json", url=f"{URL}/rpc", protocolVersion="0.2.5"
    )
    rpc_route = router.post(f"{URL}/rpc").respond(json={"result": TASK})
    parts = [
        {"text": "Hi", "metadata": {"a": 1}},
        {"data": {"b": 2}},
        {"raw": "-_8", "filename": "f"},
    ]
    with create_receiver() as receiver:
        receiver.send(URL, "The agent accepts the webhook")
        receiver.send(URL, {"parts": parts}, context_id="c")
    params = get_request_json(rpc_route)["params"]
    assert (get_request_json(rpc_route)["method"], params["message"]["contextId"]) == (
        "message/send",
        "c",
    )
    assert params["message"]["parts"] == [
        {"kind": "text", "text": "Hi", "metadata": {"a": 1}},
        {"kind": "data", "data": {"b": 2}},
        {"kind": "file", "file": {"bytes": "+/8=", "name": "f"}},
    ]
    config = params["configuration"]["pushNotificationConfig"]
    assert params["configuration"]["blocking"] is False
    assert params["configuration"]["acceptedOutputModes"] == []
    assert config["url"] == f"https://me.test/a2a/{config['id']}"


def test_explicit_card_url_is_used_and_1_x_is_preferred_to_0_3(router):
    interfaces = (
        build_interface(binding="GRPC"),
        build_interface("/old", version="0.3"),
        build_interface(version="1.1"),
    )
    mock_card(router, *interfaces, card_url=f"{URL}/cards/mine.json")
    rpc_route = router.post(f"{URL}/rpc").respond(json={"result": {"task": TASK}})
    with create_receiver() as receiver:
        receiver.send(f"{URL}/cards/mine.json", "Hi")
    assert rpc_route.calls.last.request.headers["A2A-Version"] == "1.1"
    assert json.loads(rpc_route.calls[0].request.content)["params"]["configuration"] == {
        "returnImmediately": True
    }


@pytest.mark.parametrize(("remote_id", "segment"), [("t/1?", "t%2F1%3F"), ("..", "%2E%2E")])
def test_task_id_and_tenant_are_escaped_in_rest_path(router, remote_id, segment):
    mock_card(router, build_interface("/api/?v=1", "HTTP+JSON", tenant="a b"))
    get_route = router.get(host="agent.test").respond(
        json={"id": remote_id, "status": {"state": "completed"}}
    )
    with create_receiver() as receiver:
        receiver.follow(URL, remote_id)
    assert get_route.calls[0].request.url.raw_path.decode() == f"/api/a%20b/tasks/{segment}?v=1"


def test_get_task_retries_without_rejected_history_length(router, driver):
    def build_response(request):
        is_too_long = b"historyLength" in request.content
        return httpx.Response(
            200, json={"error": {"code": -32602}} if is_too_long else {"result": TASK}
        )

    mock_card(router, build_interface(version="0.3"))
    router.post(f"{URL}/rpc").mock(side_effect=build_response)
    assert driver.run(driver.create_client().get_task(TASK["id"])).id == TASK["id"]


def test_push_config_list_follows_pagination(router):
    mock_card(router, build_interface(binding="HTTP+JSON"))
    with Receiver(
        "https://me.test", store=":memory:", background=False, settings=Settings(poll_after=0.01)
    ) as receiver:
        binding = receiver.bind(URL, id="t")
        receiver.attach("t", {"id": "1", "status": {"state": "working"}})
        configs_url = f"{URL}/rpc/tasks/1/pushNotificationConfigs"
        router.get(configs_url, params={"pageToken": "a&b"}).respond(
            json={"configs": [binding.config]}
        )
        router.get(configs_url).respond(json={"configs": [5], "nextPageToken": "a&b"})
        router.get(f"{URL}/rpc/tasks/1").respond(
            json={"id": "1", "status": {"state": "input-required"}}
        )
        assert receiver.wait("t", timeout=5).binding_state == "confirmed"


@pytest.mark.parametrize(
    ("card", "error_pattern"),
    [
        (
            {
                "supportedInterfaces": [
                    build_interface(binding="GRPC"),
                    build_interface(version="2.0"),
                ]
            },
            "GRPC 1.0, JSONRPC 2.0",
        ),
        ({"url": "/", "preferredTransport": "GRPC"}, "GRPC 0.3"),
        ({"supportedInterfaces": [build_interface("https://other.test")]}, "extra_origins"),
        (
            {"supportedInterfaces": [build_interface("https://agent.test\\@other.test")]},
            "not a valid http",
        ),
        ({"url": "/", "securitySchemes": {"a": {"jwks_uri": "//other.test"}}}, "extra_origins"),
        ({}, "not a card"),
    ],
)
def test_unusable_card_error_reports_cause(router, card, error_pattern):
    mock_card(router, **card)
    router.get(host="agent.test").respond(404)
    with create_receiver() as receiver, pytest.raises(AgentError, match=error_pattern):
        receiver.send(URL, "Hi")


@pytest.mark.parametrize(
    ("status", "error_pattern"), [(404, "check the agent's URL"), (401, "headers=")]
)
def test_missing_card_error_includes_hint(router, status, error_pattern):
    router.get(host="agent.test").respond(status)
    with create_receiver() as receiver, pytest.raises(AgentError, match=error_pattern):
        receiver.send(URL, "Hi")


def test_loopback_addresses_match_same_agent(router):
    mock_card(
        router,
        build_interface("http://0.0.0.0:9/"),
        card_url="http://localhost:9/.well-known/agent-card.json",
    )
    rpc_route = router.post("http://localhost:9/").respond(json={"result": TASK})
    agents = [Agent("http://[::1]:9", auth=("user", "made-up"))]
    with Receiver(store=":memory:", agents=agents, background=False) as receiver:
        receiver.send("http://localhost:9", "Hi")
    assert rpc_route.calls.last.request.headers["Authorization"].startswith("Basic")


def test_redirect_requires_allowed_origin_and_drops_cross_origin_credentials(router):
    card_route = router.get(f"{URL}/.well-known/agent-card.json")
    card_route.respond(302, headers={"Location": "https://cdn.test/card"})
    cdn_route = mock_card(router, build_interface(f"{URL}/rpc"), card_url="https://cdn.test/card")
    router.post(f"{URL}/rpc").respond(307, headers={"Location": "/rpc/", "Set-Cookie": "user=1"})
    rpc_route = router.post(f"{URL}/rpc/").respond(json={"result": TASK})
    with create_receiver() as receiver, pytest.raises(AgentError, match="extra_origins"):
        receiver.send(URL, "Hi")
    assert not cdn_route.called
    with create_receiver(extra_origins=["https://cdn.test/"]) as receiver:
        receiver.send(URL, "Hi")
    assert "X-Key" not in cdn_route.calls.last.request.headers
    assert rpc_route.calls.last.request.headers["X-Key"] == "made-up-secret"
    assert "Cookie" not in rpc_route.calls.last.request.headers


@pytest.mark.parametrize(
    ("location", "error_pattern"), [("/loop", "redirects more"), ("//[", "failed|302")]
)
def test_redirect_loop_or_invalid_location_raises_agent_error(router, location, error_pattern):
    router.get(host="agent.test").respond(302, headers={"Location": location})
    with create_receiver() as receiver, pytest.raises(AgentError, match=error_pattern):
        receiver.send(URL, "Hi")


def test_gzip_response_is_decoded_and_corrupt_gzip_raises(router):
    mock_card(router, build_interface())
    compressed_body, rpc_route = (
        gzip.compress(json.dumps({"result": TASK}).encode()),
        router.post(f"{URL}/rpc"),
    )
    with create_receiver() as receiver:
        rpc_route.respond(
            stream=httpx.ByteStream(compressed_body), headers={"Content-Encoding": "gzip"}
        )
        assert receiver.send(URL, "Hi").remote_id == TASK["id"]
        rpc_route.respond(
            stream=httpx.ByteStream(compressed_body[5:]), headers={"Content-Encoding": "gzip"}
        )
        with pytest.raises(DispatchUnknown):
            receiver.send(URL, "Hi")


def raise_key_error(argument):
    raise KeyError("made-up-secret")


@pytest.mark.parametrize("option", ["auth", "auth_for"])
def test_failing_auth_callback_sends_no_message(router, option):
    mock_card(router, build_interface())
    with create_receiver(**{option: raise_key_error}) as receiver:
        with pytest.raises(AgentError, match="KeyError") as error:
            receiver.send(URL, "Hi")
        assert receiver.tasks() == []
    assert "made-up-secret" not in "".join(traceback.format_exception(error.value))


def test_agents_function_is_called_for_every_send(router):
    mock_card(router, build_interface())
    rpc_route = router.post(f"{URL}/rpc").respond(json={"result": TASK})
    agents_by_url = {URL: Agent(URL, headers={"X-Key": "first"})}
    with Receiver(store=":memory:", agents=agents_by_url.get, background=False) as receiver:
        receiver.send(URL, "Hi")
        agents_by_url[URL] = Agent(URL, headers={"X-Key": "second"})
        receiver.send(URL, "Hi")
        agents_by_url[URL] = "not an agent"
        with pytest.raises(AgentError, match="must return an Agent"):
            receiver.send(URL, "Hi")
    assert [call.request.headers["X-Key"] for call in rpc_route.calls] == ["first", "second"]


async def handle_update_async(update):
    pass


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "hint"),
    [
        (
            lambda: Receiver(store=":memory:", on_update=handle_update_async),
            TypeError,
            "AsyncReceiver",
        ),
        (lambda: AsyncReceiver(store=":memory:", on_update="handler"), TypeError, "callable"),
        (lambda: Receiver("/a2a", store=":memory:"), ValueError, "absolute URL"),
        (lambda: Receiver("https://me.test?a=1", store=":memory:"), ValueError, "no query"),
        (lambda: Receiver(store="mysql://db"), ValueError, "postgresql://"),
        (lambda: Receiver(store="postgresql://[::"), ValueError, "not a valid"),
        (lambda: Receiver(store=":memory:", agents=[URL]), TypeError, r"Agent\(url\)"),
        (lambda: Receiver(store=":memory:", agents=[Agent(URL)] * 2), ValueError, "twice"),
        (
            lambda: Receiver(store=":memory:").send(Agent(URL, signed=True), "Hi"),
            ValueError,
            "agents=",
        ),
        (lambda: Receiver(store=":memory:").tasks(limit=-1), ValueError, "negative"),
        (lambda: Agent("https://user:made-up-secret@agent.test"), ValueError, "auth="),
        (lambda: Agent("https://agent.test:port"), ValueError, "absolute URL"),
        (lambda: Agent(URL, headers={"X-Key": "made-up-secret\nb"}), ValueError, "one line"),
        (lambda: Agent(URL, ssl_context="ca.pem"), TypeError, "cafile="),
        (lambda: Agent(URL, proxy="user:made-up-secret@proxy.test"), ValueError, "socks5 URL"),
        (lambda: Agent(URL, extensions=["urn:a, urn:b"]), ValueError, "comma"),
        (lambda: Agent(URL, algorithms=[]), ValueError, "ES256"),
        (lambda: Agent(URL, algorithms=["HS256"]), ValueError, "ES256"),
        (lambda: Agent(URL, jwks_uri="/keys"), ValueError, "https URL"),
        (lambda: Agent(URL, auth="made-up-secret"), TypeError, "headers="),
        (lambda: Receiver(store=":memory:", settings={}), TypeError, "Settings"),
        (lambda: Receiver(store=":memory:", agents=Agent(URL)), TypeError, "a list"),
        (lambda: Settings(lease=0), ValueError, "positive"),
    ],
)
def test_invalid_configuration_error_includes_hint(invalid_call, error_type, hint):
    with pytest.raises(error_type, match=hint) as raised:
        invalid_call()
    assert "made-up-secret" not in str(raised.value)
