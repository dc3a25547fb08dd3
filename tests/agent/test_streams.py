"""Task subscriptions and the streaming send."""

import json
import threading

import pytest

from a2a_receiver import AgentError
from a2a_receiver.agent import client as client_module
from a2a_receiver.runtime.base import OneShotEvent

from ..support.stub_agent import build_ok_responder, build_status_responder, hang_until_closed
from .conftest import TASK, URL, blocking_only, build_interface, get_request_json, mock_card

CARD = {"supportedInterfaces": [build_interface("/")], "capabilities": {"streaming": True}}
STREAM_HEADERS = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


def encode_event(result=None, **fields):
    return (
        b"data: %s\r\n\r\n" % json.dumps(fields or {"result": result}, ensure_ascii=False).encode()
    )


def encode_chunk(text):
    return encode_event(
        {"artifactUpdate": {"taskId": "t", "artifact": {"parts": [{"text": text}]}}}
    )


def run_subscription(
    driver,
    agent,
    *segments,
    final_responder=lambda server: [],
    stop_event=None,
    on_event=None,
    **settings,
):
    def write_response(server):
        yield from segments
        yield from final_responder(server)

    agent.responders |= {"card": build_ok_responder(CARD), "rpc": write_response}
    client = driver.create_client(agent.url, **settings)
    assert client.can_subscribe
    driver.run(
        client.subscribe_to_task("t", on_event or driver.record_event, stop_event or OneShotEvent())
    )
    return [event.artifact.text for event in driver.events]


def test_only_complete_events_of_known_kinds_reach_callback(driver, agent):
    ignored_events = b": ping\n\n", b"data: [DONE]\n\n", encode_event({"newKind": {}})
    stream = b"".join(
        [
            b"\xef\xbb\xbf",
            encode_chunk("é\u2028"),
            *ignored_events,
            encode_chunk("2"),
            encode_chunk("truncated")[:-2],
        ]
    )
    single_bytes = [stream[index : index + 1] for index in range(len(stream))]
    assert run_subscription(driver, agent, STREAM_HEADERS, *single_bytes) == ["é\u2028", "2"]


def test_max_response_bytes_applies_per_event(driver, agent):
    segments = [*[encode_chunk("x" * 50_000)] * 20, encode_chunk("x" * 400_000)]
    with pytest.raises(AgentError, match="limit of 200000 bytes"):
        run_subscription(driver, agent, STREAM_HEADERS, *segments, max_response_bytes=200_000)
    assert len(driver.events) == 20


@pytest.mark.parametrize(
    ("segments", "expected"),
    [
        (build_ok_responder({"error": {"code": -32004}})(None), (200, -32004)),
        (
            build_status_responder(
                400, b'{"error": {"details": [{"reason": "UNSUPPORTED_OPERATION"}]}}'
            )(None),
            (400, -32004),
        ),
        ([STREAM_HEADERS, b"event: error\n", encode_event(error={"code": -32603})], (200, -32603)),
        (
            [
                STREAM_HEADERS.replace(b"\r\n\r\n", b"\r\nContent-Length: 999\r\n\r\n"),
                encode_chunk("a"),
            ],
            (None, None),
        ),
    ],
    ids=["json-rpc", "rest", "error event", "truncated"],
)
def test_error_response_or_truncated_stream_raises(driver, agent, segments, expected):
    with pytest.raises(AgentError) as error:
        run_subscription(driver, agent, *segments)
    assert (error.value.status, error.value.code) == expected


@pytest.mark.parametrize(
    "segments", [[], [STREAM_HEADERS], [STREAM_HEADERS, encode_chunk("a")[:-2]]]
)
def test_stop_event_set_by_another_thread_ends_subscription(driver, agent, segments):
    stop_event, server_timeout_event = OneShotEvent(), threading.Event()

    def stop_and_hang(server):
        server.closing.wait(0.05)
        stop_event.set()
        yield from hang_until_closed(server)
        server_timeout_event.set()

    assert (
        run_subscription(
            driver, agent, *segments, final_responder=stop_and_hang, stop_event=stop_event
        )
        == []
    )
    assert not server_timeout_event.is_set()


def test_stop_event_ends_subscription_waiting_for_permit(driver, agent):
    async def on_event(event):
        stop_event = OneShotEvent()
        stop_event.set()
        await client.subscribe_to_task("t", driver.record_event, stop_event)
        first_stop_event.set()

    agent.responders |= {
        "card": build_ok_responder(CARD),
        "rpc": lambda server: [STREAM_HEADERS + encode_chunk("a")],
    }
    client, first_stop_event = driver.create_client(agent.url, max_connections=1), OneShotEvent()
    driver.run(client.subscribe_to_task("t", on_event, first_stop_event))
    driver.run(client.subscribe_to_task("t", driver.record_event, OneShotEvent()))
    assert (len(agent.request_bodies), len(driver.events)) == (2, 1)


def test_stop_event_set_by_callback_does_not_interrupt_callback(driver, agent):
    stop_event = OneShotEvent()

    async def on_event(event):
        stop_event.set()
        await driver.runtime.wait(OneShotEvent(), 0.01)
        await driver.record_event(event)

    segments = STREAM_HEADERS + encode_chunk("a") + encode_chunk("b")
    assert run_subscription(
        driver,
        agent,
        segments,
        final_responder=hang_until_closed,
        stop_event=stop_event,
        on_event=on_event,
    ) == ["a"]


def test_idle_stream_ends_without_error(driver, agent, monkeypatch):
    monkeypatch.setattr(client_module, "STREAM_READ_TIMEOUT", 0.2)
    assert run_subscription(
        driver, agent, STREAM_HEADERS, encode_chunk("a"), final_responder=hang_until_closed
    ) == ["a"]


@blocking_only
def test_streaming_only_agent_supports_send_and_get(router, driver):
    mock_card(router, url=f"{URL}/v1/message:stream", capabilities={"streaming": True})
    stream_route = router.post(f"{URL}/v1/message:stream")
    stream_route.respond(
        content=encode_chunk("a") + encode_event(TASK), content_type="text/event-stream"
    )
    get_route = router.post(f"{URL}/v1/tasks:get").respond(json={"result": TASK})
    client = driver.create_client(context_id="c")
    driver.send_message(client)
    assert (get_request_json(stream_route)["method"], len(driver.events)) == ("message/stream", 2)
    assert driver.run(client.get_task(TASK["id"])) == driver.events[-1]
    assert get_request_json(get_route)["params"]["contextId"] == "c"

    for content in (b": ping\n\n", encode_event(error={"code": -32601})):
        stream_route.respond(content=content, content_type="text/event-stream")
        with pytest.raises(AgentError) as error:
            driver.send_message(client)
        assert not error.value.refused
