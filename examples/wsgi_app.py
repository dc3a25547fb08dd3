"""The webhook as a plain WSGI application. Any framework's view calls `handle` the same way.

python examples/wsgi_app.py [agent URL]
"""

import sys
import threading
from http import HTTPStatus
from wsgiref.simple_server import make_server

from a2a_receiver import Receiver


def handle_webhook(environ, start_response):
    headers = {
        name.removeprefix("HTTP_").replace("_", "-"): value
        for name, value in environ.items()
        if name.startswith(("HTTP_", "CONTENT_"))
    }
    # One byte past the limit is enough for `handle` to reject the body.
    read_size = min(int(environ.get("CONTENT_LENGTH") or 0), receiver.settings.max_body_bytes + 1)
    outcome = receiver.handle(
        environ["PATH_INFO"],
        headers,
        environ["wsgi.input"].read(max(read_size, 0)),
        method=environ["REQUEST_METHOD"],
        query=environ.get("QUERY_STRING"),
    )
    status = HTTPStatus(outcome.status)
    start_response(f"{status.value} {status.phrase}", list(outcome.headers.items()))
    return [outcome.body]


agent_url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:9999"
server = make_server("127.0.0.1", 0, handle_webhook)
threading.Thread(target=server.serve_forever, daemon=True).start()

with server, Receiver(f"http://127.0.0.1:{server.server_port}", store=":memory:") as receiver:
    task = receiver.wait(receiver.send(agent_url, "Sum up the revenue").id, timeout=30)
    print(task.state, task.binding_state, task.text)
    server.shutdown()
