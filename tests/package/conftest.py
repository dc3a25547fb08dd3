import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest

from ..sdks.launch import ROOT
from ..support.postgres import find_free_port
from ..support.web_apps import SELF_STOPPING_PYTHON, wait_until

EXAMPLES = ROOT / "examples"


def run_python(*arguments, cwd, **environment):
    """Run Python with `arguments`, assert that it exits with 0, and return its standard output."""
    command, environment = [sys.executable, *arguments], os.environ | environment
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def run_python_server(url, *arguments, cwd, **environment):
    def is_responding():
        with suppress(httpx.TransportError):
            return httpx.get(url)

    with subprocess.Popen(
        [*SELF_STOPPING_PYTHON, *arguments], cwd=cwd, env=os.environ | environment
    ) as process:
        try:
            wait_until(is_responding)
            yield url
        finally:
            process.terminate()


def find_free_url():
    port = str(find_free_port())
    return f"http://127.0.0.1:{port}", port


@pytest.fixture(scope="session")
def example_agent():
    url, port = find_free_url()
    with run_python_server(url, EXAMPLES / "signing_agent.py", port, cwd=ROOT):
        yield url
