import pytest

from a2a_receiver import Settings

from ..sdks.launch import run_sdk_agent

# Events that an agent does not push arrive by polling, and the default delay is 30 s.
FAST_POLLING = Settings(poll_after=0.5)


@pytest.fixture(scope="module")
def python_agent():
    with run_sdk_agent("python-1") as agent:
        yield agent


@pytest.fixture
def receiver(serve_receiver, tmp_path, delivered_updates):
    with serve_receiver(
        store=tmp_path / "tasks.db", on_update=delivered_updates.append, settings=FAST_POLLING
    ) as receiver:
        yield receiver
