"""Hosted platforms, gateways and servers that deviate from the SDKs, on mocks."""

import json

import httpx
import pytest

from a2a_receiver import Agent, AgentError, Part, Receiver
from a2a_receiver.admin.cli.main import main

from .conftest import TASK, URL, build_interface, get_request_json, mock_card

SESSION_HEADER = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id"
COMPLETED_TASK = TASK | {"status": {"state": "completed"}, "contextId": "c"}
ANSWER_HISTORY = [
    {"role": "user", "parts": [{"text": "Hi"}]},
    {"role": "agent", "parts": [{"text": "Four"}]},
]


@pytest.fixture
def receiver():
    with Receiver(store=":memory:", background=False) as receiver:
        yield receiver


@pytest.mark.parametrize(
    ("agent_path", "card_path"),
    [
        ("/api/a2a/weather", "/api/.well-known/weather/agent-card.json"),
        ("/reasoningEngines/7", "/reasoningEngines/7/a2a/v1/card"),
        ("/reasoningEngines/7/a2a", "/reasoningEngines/7/a2a/card"),
        ("/endpoint/protocols/a2a", "/endpoint/protocols/a2a/agentCard/v1.0"),
    ],
)
def test_platform_card_is_found_from_endpoint_url(router, receiver, agent_path, card_path):
    card_route = mock_card(router, build_interface(agent_path), card_url=URL + card_path)
    router.get().respond(404)
    router.post(URL + agent_path).respond(json={"result": TASK})
    assert receiver.send(URL + agent_path, "Hi").remote_id == TASK["id"]
    assert card_route.calls.last.request.headers["A2A-Version"] == "1.0"


@pytest.mark.parametrize("endpoint", ["/rpc", "/rpc?qualifier=DEFAULT"])
def test_agentcore_qualifier_is_in_every_request(router, receiver, endpoint):
    mock_card(router, build_interface(endpoint))
    rpc_route = router.post(f"{URL}/rpc").respond(json={"result": TASK})
    receiver.get(receiver.send(f"{URL}?qualifier=v2", "Hi").id, refresh=True)
    assert [call.request.url.query for call in rpc_route.calls] == [b"qualifier=v2"] * 2


def test_routing_values_are_stored_and_other_cookies_stay_in_memory(router, store, tmp_path):
    mock_card(router, build_interface())
    headers = [
        (SESSION_HEADER, "s" * 33),
        ("Set-Cookie", "AWSALB=a/b+c=; Path=/; Partitioned"),
        ("Set-Cookie", "AWSELBAuthSessionCookie-0=made-up; HttpOnly"),
    ]
    task = TASK | {"contextId": "c"}
    rpc_route = router.post(f"{URL}/rpc").respond(json={"result": task}, headers=headers)

    def get_session_headers():
        request_headers = rpc_route.calls.last.request.headers
        return request_headers.get(SESSION_HEADER), request_headers.get("Cookie")

    with Receiver(store=store, background=False) as receiver:
        receiver.send(URL, "Hi", id="t")
        rpc_route.respond(json={"result": task})
        receiver.get("t", refresh=True)
        assert get_session_headers() == (
            "s" * 33,
            "AWSALB=a/b+c=; AWSELBAuthSessionCookie-0=made-up",
        )
    with Receiver(store=store, background=False) as receiver:
        receiver.get("t", refresh=True)
        assert get_session_headers() == ("s" * 33, "AWSALB=a/b+c=")
        receiver.send(URL, "Hi", id="same context", context_id="c")
        assert get_session_headers() == ("s" * 33, "AWSALB=a/b+c=")
        receiver.send(URL, "Hi")
        assert get_session_headers() == (None, None)
        for task_id in ("t", "same context"):
            receiver.forget(task_id)
        receiver.send(URL, "Hi", context_id="c")
        assert get_session_headers() == (None, None)


def test_cookie_of_failed_poll_does_not_replace_routing(router, receiver):
    mock_card(router, build_interface())
    rpc_route = router.post(f"{URL}/rpc")
    rpc_route.respond(json={"result": TASK}, headers={"Set-Cookie": "AWSALB=right"})
    receiver.send(URL, "Hi", id="t")
    rpc_route.respond(json={"error": {"code": -32001}}, headers={"Set-Cookie": "AWSALB=wrong"})
    for _ in range(2):
        with pytest.raises(AgentError):
            receiver.get("t", refresh=True)
    assert rpc_route.calls.last.request.headers["Cookie"] == "AWSALB=right"


@pytest.mark.parametrize("accepted_version", ["1.0", "1.0.0"])
def test_version_with_patch_number_is_negotiated_once(router, receiver, accepted_version):
    def respond(request):
        if request.headers["A2A-Version"] != accepted_version:
            return httpx.Response(200, json={"error": {"code": -32009}})
        assert isinstance(json.loads(request.content)["id"], str)
        return httpx.Response(200, json={"result": TASK})

    mock_card(router, build_interface(version="1.0.0"))
    rpc_route = router.post(f"{URL}/rpc").mock(side_effect=respond)
    assert [receiver.send(URL, "Hi").remote_id for _ in range(2)] == [TASK["id"]] * 2
    assert rpc_route.call_count == 3


@pytest.mark.parametrize("send_result", [TASK, COMPLETED_TASK], ids=["polled", "in the response"])
def test_history_is_requested_if_task_has_no_other_content(router, receiver, send_result):
    def respond(request):
        params = json.loads(request.content)["params"]
        history = {"history": ANSWER_HISTORY} if params.get("historyLength") else {}
        result = send_result if "message" in params else COMPLETED_TASK | history
        return httpx.Response(200, json={"result": result})

    mock_card(router, build_interface())
    router.post(f"{URL}/rpc").mock(side_effect=respond)
    assert receiver.get(receiver.send(URL, "Hi").id, refresh=True).text == "Four"


def test_history_fetch_is_retried_after_outage(router, receiver):
    mock_card(router, build_interface())
    results = (COMPLETED_TASK, None, *[COMPLETED_TASK | {"history": ANSWER_HISTORY}] * 2)
    responses = [
        httpx.Response(200 if result else 503, json={"result": result}) for result in results
    ]
    router.post(f"{URL}/rpc").mock(side_effect=responses)
    assert receiver.wait(receiver.send(URL, "Hi").id, timeout=5).text == "Four"


def test_sends_block_after_agent_has_rejected_get_task(router, store):
    def respond(request):
        if (configuration := json.loads(request.content)["params"].get("configuration")) is None:
            return httpx.Response(200, json={"error": {"code": -32601}})
        completed_task = COMPLETED_TASK | {"history": ANSWER_HISTORY}
        result = TASK if configuration["returnImmediately"] else completed_task
        return httpx.Response(200, json={"result": result})

    mock_card(router, build_interface())
    router.post(f"{URL}/rpc").mock(side_effect=respond)
    with Receiver(store=store, background=False) as receiver, pytest.raises(AgentError):
        receiver.get(receiver.send(URL, "Hi").id, refresh=True)
    with Receiver(store=store, background=False) as receiver:
        assert receiver.send(URL, "Hi").text == "Four"


def test_rest_uses_a2a_media_type_once_server_has_used_it(router, receiver):
    mock_card(router, build_interface("/", "HTTP+JSON"))
    headers = {"Content-Type": "application/a2a+json"}
    send_route = router.post(f"{URL}/message:send").respond(text=json.dumps(TASK), headers=headers)
    for _ in range(2):
        receiver.send(URL, "Hi")
    content_types = [call.request.headers["Content-Type"] for call in send_route.calls]
    assert content_types == ["application/json", "application/a2a+json"]


def test_parts_round_trip_over_0_3_rest(router, receiver):
    def echo_parts(request):
        artifact = {"artifactId": "a", "parts": json.loads(request.content)["message"]["content"]}
        return httpx.Response(200, json={"task": COMPLETED_TASK | {"artifacts": [artifact]}})

    mock_card(router, url=URL, preferredTransport="REST", protocolVersion="0.3.0")
    send_route = router.post(f"{URL}/v1/message:send").mock(side_effect=echo_parts)
    parts = (
        Part(text="Hi", metadata={"a": 1}),
        Part(data={"content": [1], "data": 2}),
        Part(raw=b"abcd", filename="f", media_type="text/plain"),
        Part(url="https://files.test/f"),
    )
    assert receiver.send(URL, parts).artifacts[0].parts == parts
    assert get_request_json(send_route)["configuration"]["blocking"] is False


@pytest.mark.parametrize(
    "scheme",
    [{"httpAuthSecurityScheme": {"scheme": "Bearer"}}, {"type": "http", "scheme": "Bearer"}],
)
def test_401_names_security_scheme_of_card(router, receiver, scheme):
    mock_card(router, build_interface(), securitySchemes={"corporate": scheme})
    router.post(f"{URL}/rpc").respond(401)
    with pytest.raises(AgentError, match=r"corporate \(http(Auth)? Bearer\)"):
        receiver.send(URL, "Hi")


@pytest.mark.parametrize(
    ("cache_control", "expected_count"), [("max-age=10", 2), ("no-cache", 3), ("", 1)]
)
def test_card_follows_cache_control_and_is_revalidated(harness, cache_control, expected_count):
    def handle_request(request):
        if request.method == "POST":
            return agent.handle_request(request)
        etags.append(request.headers.get("If-None-Match"))
        headers = {"ETag": '"v1"', "Cache-Control": cache_control}
        return (
            httpx.Response(304)
            if etags[-1]
            else httpx.Response(200, json=agent.card, headers=headers)
        )

    agent, etags = harness.agent(), []
    harness._environment.agents[agent.url] = handle_request
    for _ in range(3):
        harness.receiver.send(agent.url, "Hi")
        harness.sleep(6)
    assert etags == [None, '"v1"', '"v1"'][:expected_count]


@pytest.mark.parametrize(
    "response",
    [
        httpx.Response(200, html="<h1>Welcome</h1>"),
        httpx.Response(200, json={"status": "ok"}),
        httpx.Response(500),
        httpx.Response(500, json={"error": {"code": -32603}}),
    ],
)
def test_check_reports_endpoint_that_is_not_a2a(router, capsys, response):
    mock_card(router, build_interface())
    router.post(f"{URL}/rpc").mock(response)
    assert main(["check", URL]) == 1
    assert "is not an A2A endpoint" in capsys.readouterr().out


def test_send_command_prints_error_message_beside_artifacts(router, capsys):
    status = {"state": "failed", "message": {"role": "agent", "parts": [{"text": "out of credit"}]}}
    task = TASK | {"status": status, "artifacts": [{"parts": [{"text": "Step 1"}]}]}
    mock_card(router, build_interface())
    router.post(f"{URL}/rpc").respond(json={"result": task})
    assert main(["send", URL, "Hi"]) == 1
    output = capsys.readouterr()
    assert (output.out, "out of credit" in output.err) == ("Step 1\n", True)


def test_get_card_returns_cached_model_that_agent_accepts(router, receiver):
    skills = [{"id": "sum", "name": "Sum", "tags": ["math"]}, "invalid"]
    card_route = mock_card(router, build_interface(), name="Adder", skills=skills, description=[])
    card = receiver.get_card(URL)
    assert (card.name, card.description, card.capabilities.push_notifications) == (
        "Adder",
        None,
        True,
    )
    assert [skill.tags for skill in card.skills] == [("math",)]
    assert receiver.get_card(f"{URL}/") == card
    router.post(f"{URL}/rpc").respond(json={"result": TASK})
    with Receiver(store=":memory:", agents=[Agent(URL, card=card)], background=False) as other:
        assert other.send(URL, "Hi").remote_id == TASK["id"]
    assert card_route.call_count == 1
