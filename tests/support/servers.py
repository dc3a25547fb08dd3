"""Running `app.py` under gunicorn or uvicorn."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import httpx

from ..sdks.launch import ROOT
from .postgres import find_free_port
from .web_apps import SELF_STOPPING_PYTHON, wait_until

# Use threads, because a worker must accept a push that arrives before its send returns.
GUNICORN = "gunicorn tests.support.app:create_flask_app() --bind 127.0.0.1:{port} --threads 8"
UVICORN = "uvicorn tests.support.app:create_fastapi_app --factory --port {port} --no-access-log"


class Server:
    def __init__(self, url, journal_path, http, process):
        self.url, self.http, self.process, self._journal_path = url, http, process, journal_path

    def get_worker_pid(self):
        """Return the PID of a worker that responds, or None if the request fails."""
        with suppress(httpx.TransportError):
            return int(self.http.get(f"{self.url}/pid").text)

    def get_journal_entries(self, kind):
        lines = self._journal_path.read_text().split("\n")[:-1]
        return [entry[1:] for entry in map(json.loads, lines) if entry[0] == kind]


@contextmanager
def run_server(command, directory, store, agent_url, **environment):
    port, journal_path = find_free_port(), directory / "journal"
    url = f"http://127.0.0.1:{port}"
    journal_path.touch()
    environment |= {
        "URL": f"{url}/a2a",
        "STORE": store,
        "AGENT": agent_url,
        "JOURNAL": journal_path,
    }
    with (
        (directory / "server.log").open("w") as log_file,
        httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0)) as http,
        subprocess.Popen(
            [*SELF_STOPPING_PYTHON, "-m", *command.format(port=port).split()],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            cwd=ROOT,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        ) as process,
    ):
        try:
            server = Server(url, journal_path, http, process)
            wait_until(server.get_worker_pid, timeout=60)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
