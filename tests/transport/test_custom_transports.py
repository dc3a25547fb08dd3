"""`Agent(transport=)` with httpx's transports, and with transports that retry."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import httpx
import hypercorn.asyncio
import pytest

from a2a_receiver import Agent, AgentError, AsyncReceiver, DispatchUnknown, Settings

from ..sdks import python_1
from ..support.postgres import find_free_port
from ..support.stub_agent import (
    build_ok_responder,
    build_status_responder,
    build_trickling_responder,
)
from .conftest import URL, async_only, blocking_only


def build_sdk_app(url):
    options = python_1.build_parser().parse_args(["--no-sender"])
    return python_1.build_app(options, url)


def create_http_transport(receiver_type, **options):
    is_async = receiver_type is AsyncReceiver
    return (httpx.AsyncHTTPTransport if is_async else httpx.HTTPTransport)(**options)


class RetryingTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Repeats a request after any error status, as retry libraries can be configured to."""

    def __init__(self, transport, *, buffers_body=False):
        self._transport, self._buffers_body = transport, buffers_body

    def handle_request(self, request):
        if self._buffers_body:
            request.read()
        while (response := self._transport.handle_request(request)).is_server_error:
            response.close()
        return response

    async def handle_async_request(self, request):
        if self._buffers_body:
            await request.aread()
        while (response := await self._transport.handle_async_request(request)).is_server_error:
            await response.aclose()
        return response


def test_task_completes_through_mock_transport(create_receiver, mock_agent):
    receiver = create_receiver(transport=httpx.MockTransport(mock_agent))
    receiver.send(URL, "Hi", id="t")
    assert (receiver.wait("t", timeout=30).text, len(mock_agent.messages)) == ("report", 1)


@async_only
def test_task_completes_through_asgi_transport(create_receiver):
    receiver = create_receiver(transport=httpx.ASGITransport(build_sdk_app(URL)))
    receiver.send(URL, "work ask", id="t")
    receiver.reply("t", "chunks done", to=receiver.wait("t", timeout=30).question)
    assert receiver.wait("t", timeout=30).text == "one two three"


@contextmanager
def serve_with_hypercorn(build_app):
    config, stop_event = hypercorn.Config(), threading.Event()
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    config.bind, config.graceful_timeout = [f"fd://{listener.detach()}"], 0
    server = hypercorn.asyncio.serve(
        build_app(url), config, shutdown_trigger=lambda: asyncio.to_thread(stop_event.wait, 120)
    )
    thread = threading.Thread(target=asyncio.run, args=(server,))
    thread.start()
    try:
        yield url
    finally:
        stop_event.set()
        thread.join()


def test_task_completes_over_http_2(receiver_type):
    versions = set()

    def build_app(url):
        app = build_sdk_app(url)

        async def record_version(scope, receive, send):
            versions.add(scope.get("http_version", "2"))
            await app(scope, receive, send)

        return record_version

    async def run_async(agent):
        async with agent.transport, receiver_type(store=":memory:", agents=[agent]) as receiver:
            await receiver.send(agent.url, "work pause chunks done", id="t")
            return await receiver.wait("t", timeout=30), await receiver.updates("t")

    def run_blocking(agent):
        with agent.transport, receiver_type(store=":memory:", agents=[agent]) as receiver:
            receiver.send(agent.url, "work pause chunks done", id="t")
            return receiver.wait("t", timeout=30), receiver.updates("t")

    with serve_with_hypercorn(build_app) as url:
        agent = Agent(url, transport=create_http_transport(receiver_type, http1=False, http2=True))
        is_async = receiver_type is AsyncReceiver
        task, updates = asyncio.run(run_async(agent)) if is_async else run_blocking(agent)
    assert (task.text, versions) == ("one two three", {"2"})
    assert "stream" in {update.source for update in updates}


@pytest.mark.parametrize("buffers_body", [False, True])
def test_retrying_transport_sends_message_once(create_receiver, receiver_type, agent, buffers_body):
    agent.responders["rpc"] = build_status_responder(502)
    transport = RetryingTransport(create_http_transport(receiver_type), buffers_body=buffers_body)
    receiver = create_receiver(agent.url, transport=transport)
    for _ in range(3):
        with pytest.raises(DispatchUnknown, match="read the message twice"):
            receiver.send(agent.url, "Hi", id="t")
    assert len([body for body in agent.request_bodies if body]) == 1


def test_retrying_mock_transport_sends_message_once(create_receiver, mock_agent):
    mock_agent.send_status = 502
    receiver = create_receiver(transport=RetryingTransport(httpx.MockTransport(mock_agent)))
    with pytest.raises(DispatchUnknown):
        receiver.send(URL, "Hi")
    assert len(mock_agent.messages) == 1


def test_connect_error_releases_id_only_if_body_was_not_read(create_receiver, receiver_type, agent):
    endpoint = f"http://127.0.0.1:{find_free_port()}"
    agent.responders["card"] = build_ok_responder({"url": endpoint})
    transport = create_http_transport(receiver_type)
    receiver = create_receiver(agent.url, transport=transport, extra_origins=[endpoint])
    with pytest.raises(AgentError, match="ConnectError"):
        receiver.send(agent.url, "Hi", id="t")
    assert receiver.tasks() == []

    def fail_on_retry(request):
        if request.method == "POST":
            raise httpx.ConnectError("the second attempt failed")
        return httpx.Response(200, json={"url": "/"})

    with pytest.raises(DispatchUnknown):
        create_receiver(transport=httpx.MockTransport(fail_on_retry)).send(URL, "Hi")


def test_limits_apply_to_custom_transport(create_receiver, receiver_type, agent):
    settings = Settings(request_timeout=0.3, max_response_bytes=1000)
    transport = create_http_transport(receiver_type)
    receiver = create_receiver(agent.url, settings, transport=transport)
    receiver.send(agent.url, "Hi", id="t")
    for responder, error_pattern in (
        (build_ok_responder(b" " * 2000), "limit"),
        (build_trickling_responder(b"HTTP/1.0 200 OK\r\n\r\n"), "timeout"),
    ):
        agent.responders["rpc"] = responder
        with pytest.raises(AgentError, match=error_pattern):
            receiver.get("t", refresh=True)


@blocking_only
def test_transport_of_wrong_type_raises_type_error(create_receiver):
    with pytest.raises(TypeError, match=r"httpx\.BaseTransport"):
        create_receiver(transport=httpx.AsyncHTTPTransport()).send(URL, "Hi")
    with pytest.raises(ValueError, match="proxy="):
        Agent(URL, transport=httpx.MockTransport(print), proxy="http://proxy.test")
