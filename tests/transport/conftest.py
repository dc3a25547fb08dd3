import asyncio
import inspect
import json

import httpx
import pytest

from a2a_receiver import Agent, AsyncReceiver, Receiver

URL = "https://agent.test"


class MockAgent:
    """A handler for `httpx.MockTransport`. It completes a task at the first poll."""

    def __init__(self):
        self.messages, self.requests = [], []
        self.send_status = 200

    def __call__(self, request):
        self.requests.append(request)
        if request.url.path == "/token":
            return httpx.Response(200, json={"access_token": "made-up"})
        if request.method == "GET":
            return httpx.Response(200, json={"name": "Mock", "url": f"{URL}/rpc"})
        task = {"id": "task-1", "status": {"state": "working"}}
        if b"tasks/get" in request.content:
            task = {
                "id": "task-1",
                "status": {"state": "completed"},
                "artifacts": [{"parts": [{"text": "report"}]}],
            }
            return httpx.Response(
                200, json={"id": json.loads(request.content)["id"], "result": task}
            )
        self.messages.append(request)
        return httpx.Response(self.send_status, json={"result": task})


class BlockingFacade:
    """Calls a `Receiver` or an `AsyncReceiver` from a blocking test."""

    def __init__(self, receiver, runner):
        self._receiver, self._runner = receiver, runner

    def __getattr__(self, name):
        def call_method(*arguments, **options):
            result = getattr(self._receiver, name)(*arguments, **options)
            return self._runner.run(result) if inspect.iscoroutine(result) else result

        return call_method


@pytest.fixture
def mock_agent():
    return MockAgent()


@pytest.fixture(params=[Receiver, AsyncReceiver])
def receiver_type(request):
    return request.param


@pytest.fixture
def create_receiver(receiver_type):
    """A function that returns a receiver for the agent with the specified options."""
    receivers = []
    with asyncio.Runner() as runner:

        def create_facade(url=URL, settings=None, **options):
            agents = [Agent(url, **options)]
            receiver = receiver_type(store=":memory:", agents=agents, settings=settings)
            receivers.append(BlockingFacade(receiver, runner))
            return receivers[-1]

        yield create_facade
        for receiver in receivers:
            receiver.close()


async_only = pytest.mark.parametrize("receiver_type", [AsyncReceiver], indirect=True)
blocking_only = pytest.mark.parametrize("receiver_type", [Receiver], indirect=True)
