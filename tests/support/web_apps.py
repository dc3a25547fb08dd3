"""A receiver behind a real web server on loopback, called from the test thread."""

import asyncio
import inspect
import socket
import sys
import threading
import time
from contextlib import contextmanager

import fastapi
import flask
import uvicorn
from werkzeug.serving import make_server

from a2a_receiver import AsyncReceiver, Receiver
from a2a_receiver.fastapi import router
from a2a_receiver.flask import blueprint

from .postgres import find_free_port

# The SIGALRM timer persists across `exec`, and stops a server even if pytest is killed.
_ALARM_SCRIPT = "import os, signal, sys; signal.alarm(1500); os.execv(sys.executable, sys.argv[1:])"
SELF_STOPPING_PYTHON = [sys.executable, "-c", _ALARM_SCRIPT, sys.executable]


def wait_until(predicate, timeout=30):
    """Poll `predicate` until it is true, and return its result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"predicate was false after {timeout} s"
        time.sleep(0.02)
    return result


class BlockingProxy:
    """A blocking proxy that runs the methods of an `AsyncReceiver` on the server's event loop."""

    def __init__(self, receiver, loop):
        self._receiver, self._loop = receiver, loop

    def __getattr__(self, name):
        member = getattr(self._receiver, name)
        if not inspect.iscoroutinefunction(member):
            return member
        return lambda *args, **options: asyncio.run_coroutine_threadsafe(
            member(*args, **options), self._loop
        ).result()


@contextmanager
def serve_with_fastapi(**options):
    with (
        socket.create_server(("127.0.0.1", 0), backlog=1024) as listener,
        asyncio.Runner() as runner,
    ):
        receiver = AsyncReceiver(f"http://127.0.0.1:{listener.getsockname()[1]}/a2a", **options)
        app = fastapi.FastAPI()
        app.include_router(router(receiver), prefix="/a2a")
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        loop = runner.get_loop()
        thread = threading.Thread(target=runner.run, args=(server.serve([listener]),))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield BlockingProxy(receiver, loop)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_with_flask(**options):
    port = find_free_port()
    receiver = Receiver(f"http://127.0.0.1:{port}/a2a", **options)
    app = flask.Flask(__name__)
    app.register_blueprint(blueprint(receiver))
    server = make_server("127.0.0.1", port, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    try:
        yield receiver
    finally:
        server.shutdown()
        thread.join()
        receiver.close()


WEB_APPS = {"fastapi": serve_with_fastapi, "flask": serve_with_flask}
