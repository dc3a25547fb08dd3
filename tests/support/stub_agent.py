"""A stub agent on a real HTTP server, whose responses a test can replace with raw bytes."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .pushes import encode_json


class StubAgentHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer("jwks" if "jwks" in self.path else "card")

    def do_POST(self):
        self.server.request_bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer("rpc")

    def answer(self, endpoint):
        self.server.requests.append(endpoint)
        with suppress(OSError):
            for chunk in self.server.responders[endpoint](self.server):
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass


def build_ok_responder(body, *headers):
    header_bytes = "\r\n".join(["HTTP/1.0 200 OK", *headers, "", ""]).encode()
    return lambda server: [header_bytes + (body if isinstance(body, bytes) else encode_json(body))]


def build_status_responder(status_code, body=b""):
    return lambda server: [b"HTTP/1.0 %d Status\r\n\r\n%s" % (status_code, body)]


def hang_until_closed(server):
    server.closing.wait(60)
    return []


def build_trickling_responder(prefix):
    def generate_chunks(server):
        yield prefix
        for _ in range(1200):
            if server.closing.wait(0.05):
                return
            yield b" "

    return generate_chunks


def build_task_responder(state="working"):
    return build_ok_responder({"result": {"id": "task-1", "status": {"state": state}}})


class StubAgentServer(ThreadingHTTPServer):
    request_queue_size = 128
    daemon_threads = False

    def count_messages(self):
        return sum(b"messageId" in body for body in self.request_bodies)


@contextmanager
def run_stub_agent(tls=None, **responders):
    """Yield a running stub agent.

    `responders` maps "card", "jwks" or "rpc" to a function that takes the server and returns the
    response as an iterable of bytes.
    """
    with StubAgentServer(("127.0.0.1", 0), StubAgentHandler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.request_bodies = []
        card = {"url": "/", "capabilities": {"pushNotifications": True}}
        server.responders = {
            "card": build_ok_responder(card),
            "jwks": build_ok_responder({"keys": []}),
            "rpc": build_task_responder(),
        } | responders
        server.requests, server.closing = [], threading.Event()
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
