"""Runs the agents in this directory as subprocesses."""

import socket
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from ..sdks.launch import INSTALL_DIRECTORY
from ..support.web_apps import wait_until

AGENT_PATHS = {
    "adk": "",
    "adk_js": "",
    "agentstack": "",
    "agno": "/a2a/agents/scripted",
    "agno-3.1": "/a2a/agents/scripted",
    "crewai": "",
    "gemini_cli": "",
    "langgraph": "/a2a/fe096781-5601-53d2-b2f6-0d3403f7e9ca",
    "langgraph-0.16": "/a2a/fe096781-5601-53d2-b2f6-0d3403f7e9ca",
    "mastra": "/api/a2a/scripted",
    "microsoft": "",
    "strands": "",
}
START_TIMEOUT = 180  # The first start compiles the framework to bytecode.


@dataclass
class RunningAgent:
    """A running agent's URL and log file."""

    url: str
    log_path: Path

    def count_runs(self, text):
        """Return the number of times that the task with `text` was started."""
        return self.log_path.read_text().splitlines().count(f"run {text}")

    def list_paid_bills(self, text):
        """Return the sorted bills that the tool paid for the task with `text`."""
        lines = self.log_path.read_text().splitlines()
        return sorted(line.split()[1] for line in lines if line.endswith(f" for {text}"))


@contextmanager
def reserve_port():
    """Yield a port that a server can bind, and prevent its assignment to another socket."""
    with socket.socket() as reserving_socket:
        reserving_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserving_socket.bind(("127.0.0.1", 0))
        yield reserving_socket.getsockname()[1]


def build_command(framework):
    install_directory = INSTALL_DIRECTORY / "frameworks" / framework
    script = Path(__file__).with_name(f"{framework.partition('-')[0]}_agent.py")
    if script.exists():
        return [install_directory / "bin" / "python", script]
    # Node resolves packages from the script's directory.
    for path in (script.with_suffix(".mjs"), script.with_name("scripted.mjs")):
        path.copy_into(install_directory)
    node_script = install_directory / script.with_suffix(".mjs").name
    return ["env", "MASTRA_TELEMETRY_DISABLED=1", "node", node_script]


@contextmanager
def run_sdk_agent(framework):
    """Run a framework's agent on a free loopback port. `.ci/frameworks` installs them."""
    with reserve_port() as port, tempfile.TemporaryDirectory() as directory:
        agent = RunningAgent(
            f"http://127.0.0.1:{port}{AGENT_PATHS[framework]}", Path(directory, "log")
        )
        agent.log_path.touch()
        output_path = Path(directory, "output")
        command = [*build_command(framework), str(port), agent.log_path]
        with (
            output_path.open("w") as file,
            subprocess.Popen(command, cwd=directory, stdout=file, stderr=file) as process,
            httpx.Client(trust_env=False) as client,
        ):

            def is_ready():
                assert process.poll() is None, (
                    f"{framework} did not start:\n{output_path.read_text()}"
                )
                try:
                    return client.get(f"{agent.url}/.well-known/agent-card.json").status_code < 500
                except httpx.TransportError:
                    return False

            try:
                wait_until(is_ready, START_TIMEOUT)
                yield agent
            finally:
                process.terminate()
