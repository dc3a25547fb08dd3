import asyncio
import json
from types import SimpleNamespace

import pytest
import respx
import uvloop

from a2a_receiver import Agent, Message, Receiver, Settings
from a2a_receiver.agent.registry import AgentRegistry, index_agents
from a2a_receiver.agent.sending import send_message
from a2a_receiver.runtime.aio import AsyncRuntime
from a2a_receiver.runtime.base import run_blocking
from a2a_receiver.runtime.blocking import BlockingRuntime
from a2a_receiver.transport.pool import close_transport, create_default_transport

URL = "https://agent.test"
TASK = {"id": "t/1?", "status": {"state": "working"}}
PUSH_CONFIG = {"id": "b", "url": "https://me.test/a2a/b", "token": "a2ar_made-up"}


def build_interface(url="/rpc", binding="JSONRPC", version="1.0", **extra_fields):
    return {"url": url, "protocolBinding": binding, "protocolVersion": version, **extra_fields}


@pytest.fixture
def router():
    with respx.mock(assert_all_called=False) as router:
        yield router


def mock_card(router, *interfaces, card_url=f"{URL}/.well-known/agent-card.json", **card_fields):
    card = {
        "supportedInterfaces": interfaces,
        "capabilities": {"pushNotifications": True},
    } | card_fields
    return router.get(card_url).respond(json=card)


def create_receiver(**options):
    agents = [Agent(URL, headers={"X-Key": " made-up-secret\n"}, **options)]
    return Receiver("https://me.test/a2a/", store=":memory:", agents=agents, background=False)


def get_request_json(route):
    return json.loads(route.calls.last.request.content)


class ClientDriver:
    """Runs AgentClient operations on one runtime, without a store, and records the callbacks."""

    def __init__(self, runtime, run):
        self.runtime, self.run = runtime, run
        self.transport = create_default_transport(runtime)
        self.reservation_count, self.events = 0, []

    def create_client(self, agent=URL, context_id=None, **settings):
        agent = Agent(agent) if isinstance(agent, str) else agent
        registry = AgentRegistry(
            self.runtime, self.transport, index_agents([agent]), Settings(**settings)
        )
        return self.run(
            registry.create_client(SimpleNamespace(agent=agent.url, context_id=context_id))
        )

    async def reserve_dispatch(self):
        self.reservation_count += 1

    async def record_event(self, event):
        self.events.append(event)

    def send_async(
        self, client, text="Hi", push_config=None, options=None, message_id="m", **callbacks
    ):
        message = Message(message_id=message_id, role="user", parts=[{"text": text}])
        callbacks = {
            "before_write": self.reserve_dispatch,
            "on_event": self.record_event,
        } | callbacks
        return send_message(client, message, options or {}, push_config, **callbacks)

    def send_message(self, client, *args, **options):
        self.run(self.send_async(client, *args, **options))
        return self.events[-1]


@pytest.fixture(params=["blocking", "async", "uvloop"])
def driver(request):
    loop_factory = uvloop.new_event_loop if request.param == "uvloop" else None
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        if request.param != "blocking":
            driver = ClientDriver(AsyncRuntime(), runner.run)
        else:
            driver = ClientDriver(BlockingRuntime(threads=True), run_blocking)
        yield driver
        driver.run(driver.runtime.close())
        driver.run(close_transport(driver.transport))


async_only = pytest.mark.parametrize("driver", ["async", "uvloop"], indirect=True)
blocking_only = pytest.mark.parametrize("driver", ["blocking"], indirect=True)
