"""A private certificate authority, client certificates and proxies, with loopback servers."""

import base64
import select
import socket
import socketserver
import ssl
import threading
from urllib.parse import urlsplit

import httpx
import pytest
import trustme

from a2a_receiver import Agent, AgentError
from a2a_receiver.signing import Signer
from a2a_receiver.transport import route

from ..support.pushes import build_bearer_headers, build_status_body
from ..support.stub_agent import build_ok_responder, build_task_responder, run_stub_agent


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


def create_tls_context(authority, purpose, name=None):
    context = ssl.create_default_context(purpose)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(context)
    if name:
        authority.issue_cert(name).configure_cert(context)
    return context


@pytest.fixture
def tls_agent(authority):
    with run_stub_agent(
        tls=create_tls_context(authority, ssl.Purpose.CLIENT_AUTH, "127.0.0.1")
    ) as server:
        yield server


class ProxyHandler(socketserver.BaseRequestHandler):
    """Tunnels a CONNECT request, or forwards a plain HTTP request."""

    def handle(self):
        request_head = self.request.recv(65536)
        self.server.request_heads.append(request_head)
        method, target, _ = request_head.decode().split(" ", 2)
        port = urlsplit(target if "://" in target else f"//{target}").port
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            if method == "CONNECT":
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(request_head)
            peers = {self.request: upstream, upstream: self.request}
            while readable := select.select(list(peers), [], [], 5)[0]:
                if not (data := readable[0].recv(65536)):
                    return
                peers[readable[0]].sendall(data)


@pytest.fixture
def proxy():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.url, server.request_heads = (
            f"http://me:made-up@127.0.0.1:{server.server_address[1]}",
            [],
        )
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("is_proxied", [False, True])
def test_task_completes_with_client_certificate(
    serve_receiver, authority, tls_agent, proxy, is_proxied
):
    signer, body = Signer(), build_status_body()
    tls_agent.responders["jwks"] = build_ok_responder(signer.jwks())
    agent = Agent(
        tls_agent.url,
        signed=True,
        ssl_context=create_tls_context(authority, ssl.Purpose.SERVER_AUTH, "client.test"),
        proxy=proxy.url if is_proxied else None,
    )
    with serve_receiver(store=":memory:", agents=[agent]) as receiver:
        receiver.send(agent.url, "Hi", id="t")
        binding_id = tls_agent.request_bodies[1].split(b"/a2a/")[1].split(b'"')[0].decode()
        receiver.handle(binding_id, build_bearer_headers(signer.sign(body)), body)
        assert receiver.get("t").binding_state == "delivering"
        tls_agent.responders["rpc"] = build_task_responder("completed")
        receiver.get("t", refresh=True)
        assert receiver.wait("t", timeout=20).state == "completed"
    assert set(tls_agent.requests) == {"card", "jwks", "rpc"}
    assert (
        len(proxy.request_heads) >= len(tls_agent.requests)
        if is_proxied
        else not proxy.request_heads
    )
    assert all(
        base64.b64encode(b"me:made-up") in request_head for request_head in proxy.request_heads
    )


def test_unknown_authority_error_mentions_ssl_context(driver, tls_agent):
    with pytest.raises(AgentError, match=r"CERTIFICATE_VERIFY_FAILED.*Agent\(ssl_context="):
        driver.create_client(tls_agent.url)


def test_card_fetch_without_client_certificate_fails(driver, authority, tls_agent):
    agent = Agent(tls_agent.url, ssl_context=create_tls_context(authority, ssl.Purpose.SERVER_AUTH))
    with pytest.raises(AgentError, match="no agent card"):
        driver.create_client(agent)
    assert tls_agent.requests == []


def test_failed_proxy_tunnel_makes_no_reservation(driver, authority, tls_agent, proxy):
    tls = create_tls_context(authority, ssl.Purpose.SERVER_AUTH, "client.test")
    client = driver.create_client(Agent(tls_agent.url, ssl_context=tls, proxy=proxy.url))

    class BadGatewayHandler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(65536)
            self.request.sendall(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")

    proxy.RequestHandlerClass = BadGatewayHandler
    with pytest.raises(AgentError, match=r"ProxyError.*502") as error:
        driver.send_message(client)
    assert (error.value.refused, driver.reservation_count) == (True, 0)


@pytest.mark.parametrize(
    ("no_proxy", "expected_request_count"),
    [
        *((value, 2) for value in ("::1,fd00::/8", "https://127.0.0.1", "127.0.0.1:1", "27.0.0.1")),
        *((value, 0) for value in ("[::1], 127.0.0.1", "http://127.0.0.1", "a,*", "all://")),
        *((value, 0) for value in ("127.0.0.1/32", "127.0.0.0/8")),
    ],
)
def test_environment_proxy_respects_no_proxy(
    driver, agent, proxy, monkeypatch, no_proxy, expected_request_count
):
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", no_proxy)
    driver.send_message(driver.create_client(agent.url))
    assert (len(proxy.request_heads), driver.reservation_count) == (expected_request_count, 1)


@pytest.mark.parametrize(
    "no_proxy", ["a.test", ".a.test", "http://a.test", "all://*.a.test", "A.TEST", "a.test:81"]
)
@pytest.mark.parametrize("url", ["http://a.test", "https://b.a.test:81", "http://ba.test"])
def test_no_proxy_host_matching_equals_httpx(monkeypatch, no_proxy, url):
    monkeypatch.setenv("all_proxy", "http://proxy.test")
    monkeypatch.setenv("no_proxy", no_proxy)
    url = httpx.URL(url)
    with httpx.Client(verify=False) as client:
        expected_direct = client._transport_for_url(url) is client._transport
    options = route.Route(url.scheme, url.host, url.port, None, None).load_options()
    assert (options["proxy"] is None) == expected_direct


def test_socks_proxy_without_dependency_error_names_extra(driver, agent, proxy, monkeypatch):
    monkeypatch.setattr(route, "find_spec", lambda name: None)
    with pytest.raises(AgentError, match=r"httpx\[socks\]") as error:
        driver.create_client(Agent(agent.url, proxy=proxy.url.replace("http", "socks5")))
    assert "made-up" not in str(error.value)
