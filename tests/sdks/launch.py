"""Runs the scripted agents as subprocesses."""

import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from ssl import create_default_context
from typing import Any

import httpx
import pytest

_SDKS_DIRECTORY = Path(__file__).resolve().parent
ROOT = _SDKS_DIRECTORY.parent.parent
INSTALL_DIRECTORY = ROOT / ".agents"
START_TIMEOUT = 60


def mark_compiled(*agents: str) -> list[Any]:
    """Return `agents` as test parameters that only `.ci/sdks` runs, since it builds them."""
    return [pytest.param(agent, marks=pytest.mark.compiled_agent) for agent in agents]


class LiveAgent:
    """A running agent, queried independently of the library under test."""

    def __init__(self, url: str, http: httpx.Client) -> None:
        self.url = url
        self._http = http
        self._card = self._get_json(f"{url}/.well-known/agent-card.json")

    def list_runs(self) -> list[dict[str, str]]:
        """Return the `messageId`, `taskId` and `text` of each executor run, oldest first."""
        return self._get_json(f"{self.url}/received")

    def list_error_names(self) -> list[str]:
        """Return the names of the SDK's errors, for the step `raise:NAME`."""
        return self._get_json(f"{self.url}/errors")

    def get_task(self, remote_id: str, headers: Mapping[str, str] | None = None) -> dict[str, str]:
        """Return the task's snake_case `state` and the `text` of all its artifacts."""
        task = self._fetch_task(remote_id, dict(headers or {}))
        state = task["status"]["state"].removeprefix("TASK_STATE_").lower().replace("-", "_")
        state = state.replace("cancelled", "canceled")
        parts = [part for artifact in task.get("artifacts", []) for part in artifact["parts"]]
        return {"state": state, "text": "".join(part.get("text", "") for part in parts)}

    def _fetch_task(self, remote_id: str, headers: dict[str, str]) -> Any:
        if self._card.get("preferredTransport") == "HTTP+JSON":
            return self._get_json(f"{self.url}/v1/tasks/{remote_id}", headers)
        if "supportedInterfaces" not in self._card:
            return self._call_rpc_method("tasks/get", {"id": remote_id}, headers)
        (interface,) = self._card["supportedInterfaces"]
        tenant = interface.get("tenant")
        headers["A2A-Version"] = "1.0"
        if interface["protocolBinding"] == "HTTP+JSON":
            base_url = f"{self.url}/{tenant}" if tenant else self.url
            return self._get_json(f"{base_url}/tasks/{remote_id}", headers)
        params = {"id": remote_id, "tenant": tenant} if tenant else {"id": remote_id}
        return self._call_rpc_method("GetTask", params, headers)

    def _get_json(self, url: str, headers: dict[str, str] | None = None) -> Any:
        return self._http.get(url, headers=headers).raise_for_status().json()

    def _call_rpc_method(self, method: str, params: dict[str, str], headers: dict[str, str]) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = (
            self._http.post(self.url, json=request, headers=headers).raise_for_status().json()
        )
        if "error" in response:
            raise LookupError(response["error"])
        return response["result"]


@contextmanager
def run_sdk_agent(sdk: str, *options: str) -> Iterator[LiveAgent]:
    """Run an agent on a free loopback port, or skip the test if its SDK is not installed.

    `sdk` is "python-1", "python-0.3", "js-1", "js-0.3", "fasta2a", "go", "java" or "rust".
    """
    command = [*_build_command(sdk), *options]
    pipe = subprocess.PIPE  # An agent exits when its stdin closes, so it cannot outlive pytest.
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=log) as process,
    ):
        try:
            ready, _, _ = select.select([process.stdout], [], [], START_TIMEOUT)
            url = process.stdout.readline().decode().strip() if ready else ""
            if not url:
                log.seek(0)
                raise RuntimeError(f"{sdk} did not start:\n{log.read().decode(errors='replace')}")
            with httpx.Client(timeout=30, trust_env=False, verify=create_default_context()) as http:
                yield LiveAgent(url, http)
        finally:
            process.kill()


def _build_command(sdk: str) -> list[str]:
    match sdk:
        case "python-1":
            return [sys.executable, "-m", "tests.sdks.python_1"]
        case "python-0.3":
            return [_require_installed("python/bin/python"), "-m", "tests.sdks.python_03"]
        case "fasta2a":
            return [_require_installed("python/bin/python"), "-m", "tests.sdks.fasta2a_agent"]
        case "js-1":
            return [_find_node(), str(_SDKS_DIRECTORY / "js_1.mjs")]
        case "js-0.3":
            return [_find_node(), str(_SDKS_DIRECTORY / "js_03.mjs")]
        case "go" | "rust":
            return [str(INSTALL_DIRECTORY / "bin" / f"{sdk}-agent")]
        case "java":
            jar_path = INSTALL_DIRECTORY / "java/target/quarkus-app/quarkus-run.jar"
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port = listener.getsockname()[1]
            return ["java", f"-Dquarkus.http.port={port}", "-jar", str(jar_path)]
    raise ValueError(f"Unknown SDK {sdk!r}")


def _require_installed(path: str) -> str:
    if not (INSTALL_DIRECTORY / path).exists():
        pytest.skip(f".agents/{path} is missing: run .ci/install-agents")
    return str(INSTALL_DIRECTORY / path)


def _find_node() -> str:
    node = shutil.which("node")
    if node is None:
        pytest.skip("Node is missing: install Node 26 or later, then run .ci/install-agents")
    _require_installed("node_modules")
    return node
