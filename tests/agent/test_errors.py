"""Error messages, and classification of send errors as rejections."""

import json
import time
from email.utils import formatdate

import httpx
import pytest

from a2a_receiver import Agent, AgentError
from a2a_receiver.agent.responses import CODES_BY_REASON

from .conftest import PUSH_CONFIG, TASK, URL, blocking_only, build_interface, mock_card

pytestmark = blocking_only


def build_rpc_error(code, message="No", status=200):
    return httpx.Response(status, json={"error": {"code": code, "message": message}})


def get_send_error(
    router, driver, send_response, probe_response=None, *, agent=URL, card_interface=None, **card
):
    """Return the error of a send that gets `send_response`. Other requests get `probe_response`."""
    mock_card(router, card_interface or build_interface("/rpc?key=made-up-key"), **card)

    def build_response(request):
        return (
            send_response
            if b'"messageId"' in request.content
            else probe_response or build_rpc_error(-32001)
        )

    router.route(host="agent.test").mock(side_effect=build_response)
    with pytest.raises(AgentError) as error:
        driver.send_message(driver.create_client(agent), push_config=PUSH_CONFIG)
    return error.value


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        ({"json": {"detail": "workspace is paused"}}, "workspace is paused"),
        ({"json": {"detail": [{"msg": "too long"}]}}, "too long"),
        (
            {"json": {"error": {"code": -32602, "message": "Bad", "data": "why"}}},
            "-32602 'Bad: why",
        ),
        ({"json": {"error": "invalid_request", "error_description": "why"}}, "request: why"),
        ({"json": {"message": "Quota used"}}, "Quota used"),
        ({"json": {"reason": "elsewhere"}}, "elsewhere"),
        ({"text": "<h1>Bad\n  gateway</h1>\x1b[2J"}, r"<h1>Bad gateway</h1>\x1b[2J"),
        ({"text": "x" * 10_000}, "xxx...'"),
        ({"text": "made-up-token or made-up-key"}, "[redacted] or [redacted]"),
    ],
)
def test_error_message_includes_url_status_and_error_text(router, driver, body, expected_text):
    agent = Agent(URL, headers={"Authorization": "Bearer made-up-token"})
    error_message = str(get_send_error(router, driver, httpx.Response(400, **body), agent=agent))
    assert f"{URL}/rpc got HTTP 400" in error_message
    assert expected_text in error_message
    assert len(error_message) < 400


@pytest.mark.parametrize(
    "status", [301, 303, *range(400, 406), 407, 408, 409, 413, 415, 422, 424, 429, 499, 500, 503]
)
def test_only_middleware_status_with_challenge_header_is_rejection(router, driver, status):
    error = get_send_error(router, driver, httpx.Response(status, headers={"Retry-After": "1"}))
    assert error.refused == (status in (401, 402, 403, 404, 405, 407, 413, 415, 429))
    assert error.status == status


@pytest.mark.parametrize(("reason", "code"), CODES_BY_REASON.items())
def test_rest_reason_maps_to_code_and_is_not_rejection_without_probe(router, driver, reason, code):
    send_response = httpx.Response(
        404, json={"error": {"code": 404, "details": [{"reason": reason}]}}
    )
    error = get_send_error(
        router,
        driver,
        send_response,
        httpx.Response(503),
        card_interface=build_interface(binding="HTTP+JSON"),
    )
    assert (error.code, error.refused) == (code, False)


def build_task_list_response(*message_ids, **fields):
    tasks = [TASK | {"history": [{"messageId": message_id}]} for message_id in message_ids]
    return httpx.Response(200, json={"result": {"tasks": tasks, **fields}})


@pytest.mark.parametrize(
    ("version", "headers", "probe_response", "is_rejected"),
    [
        ("1.0", {}, build_task_list_response("another"), True),
        ("1.0", {}, build_task_list_response("another", nextPageToken="more"), False),
        ("1.0", {}, build_task_list_response("m"), False),
        ("1.0", {}, httpx.Response(200, json={"result": {"tasks": [TASK]}}), False),
        ("1.0", {}, httpx.Response(200, json={"result": {"tasks": [7]}}), False),
        ("1.0", {}, httpx.Response(200, json={"result": None}), False),
        ("1.0", {"Retry-After": "1"}, build_task_list_response("m"), False),
        ("1.0", {}, httpx.Response(429), True),
        ("1.0", {}, httpx.Response(503), False),
        ("1.0", {}, build_rpc_error(-32601), False),
        ("0.3", {}, httpx.Response(429), True),
        ("0.3", {}, build_rpc_error(-32001), False),
    ],
)
def test_http_status_is_rejection_only_with_evidence(
    router, driver, version, headers, probe_response, is_rejected
):
    send_response, interface = (
        httpx.Response(429, headers=headers),
        build_interface(version=version),
    )
    error = get_send_error(router, driver, send_response, probe_response, card_interface=interface)
    assert error.refused == is_rejected


@pytest.mark.parametrize("code", [-32700, -32600, -32601, -32008, -32009, -31401, -31403])
@pytest.mark.parametrize(
    ("version", "build_probe_response", "is_rejected"),
    [
        ("1.0", lambda code: build_task_list_response(), False),
        ("1.0", lambda code: httpx.Response(403), False),
        ("1.0", build_rpc_error, True),
        ("0.3", build_rpc_error, True),
        ("0.3", lambda code: build_rpc_error(-32001), False),
    ],
)
def test_pre_execution_error_is_rejection_only_if_probe_gets_it_too(
    router, driver, code, version, build_probe_response, is_rejected
):
    error = get_send_error(
        router,
        driver,
        build_rpc_error(code),
        build_probe_response(code),
        card_interface=build_interface(version=version),
    )
    assert error.refused == is_rejected


@pytest.mark.parametrize(
    ("status", "code", "is_rejected"),
    [(404, -32051, True), (400, -32052, True), (409, -32054, True), (424, -32055, False)],
)
def test_agentcore_error_is_classified_by_code(router, driver, status, code, is_rejected):
    send_response = build_rpc_error(code, status=status)
    assert get_send_error(router, driver, send_response).refused == is_rejected


@pytest.mark.parametrize(
    "headers", [{}, {"Payment-Signature": "made-up"}, {"X-Payment": "made-up"}]
)
def test_402_is_rejection_only_for_unpaid_request(router, driver, headers):
    response = httpx.Response(402, headers={"Payment-Required": "made-up-terms"})
    error = get_send_error(router, driver, response, response, agent=Agent(URL, headers=headers))
    assert error.refused == (not headers)


@pytest.mark.parametrize("code", [-32003, -32602])
def test_error_text_about_push_config_is_no_evidence(router, driver, code):
    send_response = build_rpc_error(code, "Invalid push notification URL")
    assert not get_send_error(router, driver, send_response, build_task_list_response()).refused


def test_missing_extension_error_includes_uri(router, driver):
    capabilities = {"extensions": [{"uri": "urn:pay", "required": True}, {"uri": "urn:other"}]}
    error = get_send_error(
        router,
        driver,
        build_rpc_error(-32008),
        build_task_list_response(),
        capabilities=capabilities,
    )
    assert error.refused
    assert str(error).endswith("Agent(extensions=...) with 'urn:pay'")


@pytest.fixture
def non_utc_timezone(monkeypatch):
    monkeypatch.setenv("TZ", "XXX-9")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    "format_date", [formatdate, lambda timestamp: time.asctime(time.gmtime(timestamp))]
)
def test_retry_after_date_is_parsed_as_gmt(router, driver, non_utc_timezone, format_date):
    send_response = httpx.Response(429, headers={"Retry-After": format_date(time.time() + 600)})
    assert 500 < get_send_error(router, driver, send_response).retry_after <= 600


def test_nan_in_metadata_raises_before_reservation(router, driver):
    mock_card(router, build_interface())
    with pytest.raises(ValueError, match="JSON"):
        driver.send_message(driver.create_client(), options={"metadata": json.loads('{"a": NaN}')})
    assert driver.reservation_count == 0
