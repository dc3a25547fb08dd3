import os

import pytest
from hypothesis import settings

from a2a_receiver.testing import Harness

from .support.postgres import Cluster, find_binaries
from .support.stub_agent import run_stub_agent
from .support.web_apps import WEB_APPS

os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"  # a2a-sdk warns on import otherwise.

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption("--full-size", action="store_true", help="kill 50 workers under 2,000 tasks")
    parser.addoption("--record", action="store_true", help="regenerate the recorded SDK exchanges")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def cluster():
    binaries = find_binaries()
    if binaries is None:
        pytest.skip("PostgreSQL's server binaries are not installed")
    with Cluster(binaries, fsync=False) as running_cluster:
        yield running_cluster


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """The connection string of an empty store, for each backend."""
    if request.param == "sqlite":
        return str(tmp_path / "tasks.db")
    return request.getfixturevalue("cluster").create_database()


@pytest.fixture
def delivered_updates():
    """The updates passed to the harness's handler."""
    return []


@pytest.fixture
def harness(delivered_updates):
    with Harness(delivered_updates.append) as harness:
        yield harness


@pytest.fixture(params=WEB_APPS)
def serve_receiver(request):
    """A context manager that serves an `AsyncReceiver` on FastAPI or a `Receiver` on Flask."""
    return WEB_APPS[request.param]


@pytest.fixture
def agent():
    """A stub agent on a real HTTP server, with configurable responses."""
    with run_stub_agent() as server:
        yield server
