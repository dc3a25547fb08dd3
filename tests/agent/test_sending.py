"""Dispatch reservation order, timeouts and connection limits of a send."""

import asyncio
import math
import socket
import threading
import time

import httpx
import pytest

from a2a_receiver import Agent, AgentError
from a2a_receiver.runtime.base import OneShotEvent
from a2a_receiver.transport import pool

from ..support.pushes import encode_json
from ..support.stub_agent import (
    build_ok_responder,
    build_status_responder,
    build_task_responder,
    build_trickling_responder,
    hang_until_closed,
    run_stub_agent,
)
from ..support.web_apps import wait_until
from .conftest import TASK, URL, async_only, build_interface, mock_card


class TokenAuth(httpx.Auth):
    """Fetches a token, first or after `trigger_status`, and sends a copy of the request with it."""

    requires_request_body = requires_response_body = True

    def __init__(self, url, *, trigger_status=None):
        self.url, self.trigger_status = url, trigger_status

    def auth_flow(self, request):
        if request.method == "GET":
            yield request
            return
        if self.trigger_status and (yield request).status_code != self.trigger_status:
            return
        token = (yield httpx.Request("POST", self.url, content=b"grant")).json()["token"]
        headers = {**request.headers, "Authorization": token}
        yield httpx.Request("POST", request.url, headers=headers, content=request.content)


def test_reservation_follows_auth_and_connect_and_precedes_first_byte(driver):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        run_stub_agent(rpc=build_ok_responder({"token": "t"})) as stub_agent,
    ):
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        stub_agent.responders["card"] = build_ok_responder({"url": endpoint})
        listener.settimeout(5)
        accepted_sockets, reservation_error = [], KeyError("reserved by another process")
        reservation_error.__cause__ = cause = OSError()

        async def reserve_dispatch():
            assert stub_agent.request_bodies == [b"grant"]
            accepted_sockets.append(listener.accept()[0])
            raise reservation_error

        agent = Agent(
            stub_agent.url, extra_origins=[endpoint], auth=TokenAuth(f"{stub_agent.url}/token")
        )
        with pytest.raises(KeyError) as error:
            driver.send_message(driver.create_client(agent), before_write=reserve_dispatch)
        assert (error.value, reservation_error.__cause__) == (reservation_error, cause)
        with accepted_sockets[0] as server_socket:
            assert server_socket.recv(1) == b""


def test_connect_error_makes_no_reservation(driver, agent):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        agent.responders["card"] = build_ok_responder({"url": endpoint})
        with pytest.raises(AgentError, match="ConnectError") as error:
            driver.send_message(driver.create_client(Agent(agent.url, extra_origins=[endpoint])))
    assert (error.value.refused, driver.reservation_count) == (True, 0)


def test_reservation_is_made_once_before_mocked_redirects(router, driver):
    mock_card(router, build_interface())
    counts_at_redirect = []

    def build_redirect(request):
        counts_at_redirect.append(driver.reservation_count)
        return httpx.Response(307, headers={"Location": "/rpc/"})

    router.post(f"{URL}/rpc").mock(side_effect=build_redirect)
    router.post(f"{URL}/rpc/").respond(json={"result": TASK})
    driver.send_message(driver.create_client())
    assert counts_at_redirect == [driver.reservation_count] == [1]


def test_slow_reservation_does_not_consume_timeout_and_reconnects(driver, agent, monkeypatch):
    client = driver.create_client(agent.url, request_timeout=0.2, response_timeout=0.2)
    monkeypatch.setattr(pool, "KEEPALIVE_EXPIRY", 0.2)
    connections = []
    agent.verify_request = lambda *peer: connections.append(peer) or True

    async def reserve_dispatch():
        await driver.reserve_dispatch()
        await driver.runtime.wait(OneShotEvent(), 0.35)

    assert driver.send_message(client, before_write=reserve_dispatch).id == "task-1"
    assert (driver.reservation_count, len(connections), len(agent.request_bodies)) == (1, 2, 1)


def test_on_event_exception_propagates(driver, agent):
    async def raise_timeout(event):
        raise httpx.ReadTimeout("callback error")

    with pytest.raises(httpx.ReadTimeout, match="callback error"):
        driver.send_message(driver.create_client(agent.url), on_event=raise_timeout)


@pytest.mark.parametrize(
    "prefix", [b"", b"HTTP/1.0 200 OK\r\n\r\n \n"], ids=["empty", "whitespace"]
)
def test_send_response_may_start_after_request_timeout(driver, agent, prefix):
    def respond_slowly(server):
        yield prefix
        time.sleep(0.4)
        yield from [encode_json({"result": TASK})] if prefix else build_task_responder()(server)

    agent.responders["rpc"] = respond_slowly
    assert (
        driver.send_message(driver.create_client(agent.url, request_timeout=0.2)).status.state
        == "working"
    )


@pytest.mark.parametrize(
    ("responder", "setting"),
    [
        (hang_until_closed, "response_timeout"),
        (build_trickling_responder(b"HTTP/1.0 200 OK\r\nSlow:"), "response_timeout"),
        (build_trickling_responder(b"HTTP/1.0 200 OK\r\n\r\n"), "response_timeout"),
        (build_trickling_responder(b"HTTP/1.0 200 OK\r\n\r\n{"), "request_timeout"),
    ],
)
def test_stalled_response_raises_at_total_timeout(driver, agent, responder, setting):
    agent.responders["rpc"] = responder
    with pytest.raises(AgentError, match=r"timeout of 0\.(2|19)") as error:
        driver.send_message(driver.create_client(agent.url, **{setting: 0.2}))
    assert not error.value.refused


@async_only
@pytest.mark.parametrize("blocked_seconds", [0.3, 0.6])
def test_response_received_while_event_loop_is_blocked_is_read(driver, agent, blocked_seconds):
    client, loop = (
        driver.create_client(agent.url, request_timeout=0.3),
        driver.run(get_running_loop()),
    )
    blocked_event = threading.Event()

    def block_loop():
        blocked_event.set()
        time.sleep(blocked_seconds)

    def write_response(server):
        loop.call_soon_threadsafe(block_loop)
        blocked_event.wait(5)
        return build_task_responder()(server)

    agent.responders["rpc"] = write_response
    assert driver.run(client.get_task("task-1")).id == "task-1"


async def get_running_loop():
    return asyncio.get_running_loop()


@pytest.mark.parametrize("trigger_status", [None, 401])
@pytest.mark.parametrize(
    "token_responder", [hang_until_closed, build_status_responder(500)], ids=["hangs", "fails"]
)
def test_token_fetch_failure_is_rejection(driver, agent, token_responder, trigger_status):
    agent.responders["rpc"] = build_status_responder(401)
    with run_stub_agent(rpc=token_responder) as issuer:
        config = Agent(agent.url, auth=TokenAuth(issuer.url, trigger_status=trigger_status))
        with pytest.raises(AgentError, match=r"timeout|the auth raised") as error:
            driver.send_message(driver.create_client(config, request_timeout=0.2))
    assert (error.value.refused, error.value.status) == (True, trigger_status)
    assert driver.reservation_count == agent.count_messages() == bool(trigger_status)


@pytest.mark.parametrize(("status", "expected_send_count"), [(401, 2), (502, 1)])
def test_auth_flow_resends_only_rejected_message(driver, agent, status, expected_send_count):
    agent.responders["rpc"] = build_status_responder(status)
    with (
        run_stub_agent(rpc=build_ok_responder({"token": "t"})) as issuer,
        pytest.raises(AgentError) as error,
    ):
        driver.send_message(
            driver.create_client(
                Agent(agent.url, auth=TokenAuth(issuer.url, trigger_status=status))
            )
        )
    assert (agent.count_messages(), driver.reservation_count) == (expected_send_count,) * 2
    assert error.value.refused == (status == 401)


def test_auth_flow_does_not_resend_after_401_that_probe_does_not_reproduce(driver, agent):
    def reject_only_messages(server):
        is_message = b"messageId" in server.request_bodies[-1]
        return (build_status_responder(401) if is_message else build_task_responder())(server)

    agent.responders["rpc"] = reject_only_messages
    with (
        run_stub_agent(rpc=build_ok_responder({"token": "t"})) as issuer,
        pytest.raises(AgentError) as error,
    ):
        auth = TokenAuth(issuer.url, trigger_status=401)
        driver.send_message(driver.create_client(Agent(agent.url, auth=auth)))
    assert (agent.count_messages(), error.value.refused) == (1, False)


def test_connection_limit_queues_sends_and_reserves_capacity_for_polls(driver, agent):
    client, release_event = driver.create_client(agent.url, max_connections=8), threading.Event()

    def write_response(server):
        if b"tasks/get" not in server.request_bodies[-1]:
            release_event.wait(20)
        return build_task_responder()(server)

    agent.responders["rpc"] = write_response

    async def send_burst():
        runtime = driver.runtime
        done_events = [runtime.spawn(driver.send_async(client)).done_event for _ in range(20)]
        await runtime.run_in_executor(lambda: wait_until(lambda: len(agent.request_bodies) == 7))
        await client.get_task("task-1")
        assert (driver.reservation_count, len(agent.request_bodies)) == (7, 8)
        release_event.set()
        await runtime.wait_for_all(done_events, math.inf)

    driver.run(send_burst())
    assert len(driver.events) == 20


def test_abort_ends_pending_send_and_rejects_later_sends(driver, agent):
    client = driver.create_client(agent.url)
    agent.responders["rpc"] = lambda server: (
        driver.runtime.abort_event.set() or hang_until_closed(server)
    )
    for is_rejected in (False, True):
        with pytest.raises(AgentError, match="aborted") as error:
            driver.send_message(client)
        assert (error.value.refused, driver.reservation_count) == (is_rejected, 1)


def test_idle_connection_closed_during_reservation_is_replaced(driver, agent):
    connections = []

    def respond_with_keep_alive(server):
        body = encode_json({"result": TASK})
        yield b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        if len(server.request_bodies) == 1:
            close_event.wait(20)

    async def reserve_dispatch():
        close_event.set()
        wait_until(lambda: connections[0].fileno() == -1)

    client, close_event = driver.create_client(agent.url), threading.Event()
    agent.verify_request = lambda connection, _: connections.append(connection) or True
    agent.responders["rpc"] = respond_with_keep_alive
    driver.run(client.get_task(TASK["id"]))
    assert driver.send_message(client, before_write=reserve_dispatch).id == TASK["id"]
    assert (len(connections), len(agent.request_bodies)) == (2, 2)
