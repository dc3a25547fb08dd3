"""Lookup of agent configurations, and creation of agent clients."""

import math
import threading
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache

from .. import telemetry
from ..errors import AgentError
from ..redaction import format_error_location, redact_url
from ..runtime.base import Runtime
from ..runtime.primitives import Semaphore
from ..settings import Settings
from ..task.record import TaskRecord
from ..task.values import Task
from ..transport.messages import Transport
from ..transport.pool import close_transport
from .client import AgentClient
from .config import Agent
from .endpoint import Endpoint
from .remote import RemoteAgent
from .session import Session
from .urls import get_agent_key

type AgentLookup = Callable[[str], Agent | Awaitable[Agent | None] | None]
type Agents = Iterable[Agent] | AgentLookup

_MAX_PREPARED_SENDS = 128
"""The maximum number of sends per agent that are prepared while they wait for a connection."""


def index_agents(agents: Iterable[Agent]) -> dict[str, Agent]:
    """Return `agents` keyed by `get_agent_key`. Raise ValueError for a duplicate key."""
    if isinstance(agents, Agent):
        raise TypeError("agents must be a list: agents=[Agent(...)]")
    agents_by_key = {}
    for agent in agents:
        if not isinstance(agent, Agent):
            raise TypeError(f"agents must contain Agent(url) objects, not {type(agent).__name__}")
        if get_agent_key(agent.url) in agents_by_key:
            raise ValueError(f"agents lists {redact_url(agent.url)} twice")
        agents_by_key[get_agent_key(agent.url)] = agent
    return agents_by_key


def get_agent_url(agent: str | Agent, agents: dict[str, Agent] | AgentLookup) -> str:
    """Return the URL of `agent`. Raise ValueError if `agents` lacks its configuration."""
    if not isinstance(agent, Agent):
        return agent
    # A task is also polled by other processes, which know only their constructor's agents.
    if isinstance(agents, dict) and agent != agents.get(get_agent_key(agent.url), Agent(agent.url)):
        raise ValueError(
            f"{agent!r} is not the configured agent; pass it in Receiver(agents=[...])"
        )
    return agent.url


class AgentRegistry:
    """The configurations and cached state of one receiver's agents."""

    def __init__(
        self,
        runtime: Runtime,
        default_transport: Transport,
        agents: dict[str, Agent] | AgentLookup,
        settings: Settings,
    ) -> None:
        self._runtime = runtime
        self._default_transport = default_transport
        self._agents = agents
        self._settings = settings
        self._lock = threading.Lock()
        self._remote_agents = LRUCache[str, RemoteAgent](4096)
        self._sessions = LRUCache[str, Session](10_000)
        self._send_semaphores = WeakValueDictionary[str, Semaphore]()

    def get_send_semaphore(self, url: object) -> Semaphore:
        """Return the semaphore that limits the CPU and memory use of a burst of sends to `url`."""
        if (semaphore := self._send_semaphores.get(agent_url := str(url))) is None:
            permit_count = self._settings.max_connections + _MAX_PREPARED_SENDS
            semaphore = self._send_semaphores.setdefault(
                agent_url, Semaphore(self._runtime, permit_count)
            )
        return semaphore

    def get_cached_agent(self, url: str) -> RemoteAgent | None:
        """Return the agent at `url` if this process has already resolved it, otherwise None."""
        with self._lock:
            return self._remote_agents.get(url)

    def expire_card_early(self, url: str) -> None:
        if remote := self.get_cached_agent(url):
            remote.expire_card_early()

    async def resolve_agent(self, url: str) -> RemoteAgent:
        """Return the agent at `url`. Reload its configuration, because credentials can change."""
        if isinstance(self._agents, dict):
            agent = self._agents.get(get_agent_key(url))
        else:
            agent = await self._call_callback("the agents function", self._agents, url)
            if not isinstance(agent, Agent | None):
                raise AgentError("the agents function must return an Agent or None")
        with self._lock:
            remote = self._remote_agents.get(url)
            if agent is None and remote and isinstance(self._agents, dict):
                return remote
            agent = agent if agent and agent.url == url else replace(agent or Agent(url), url=url)
            remote = self._remote_agents[url] = remote or RemoteAgent(
                self._runtime, self._default_transport, agent, self._settings
            )
            remote.config = agent
            return remote

    async def create_client(
        self, task: Task, record: TaskRecord | None = None, timeout: float | None = None
    ) -> AgentClient:
        """Return a client for `task`, whose requests take at most `timeout` seconds in total."""
        deadline = self._runtime.monotonic() + (timeout or math.inf)
        remote = await self.resolve_agent(task.agent)
        card = await remote.get_card(min(timeout or math.inf, self._settings.request_timeout))
        auth = remote.config.auth_for and await self._call_callback(
            "auth_for", remote.config.auth_for, task
        )
        http = remote.create_http(deadline - self._runtime.monotonic(), auth)
        endpoint = Endpoint(http, card, self._settings)
        endpoint.headers |= telemetry.get_trace_headers()
        if record:
            with self._lock:
                endpoint.session = self._sessions.setdefault(record.nonce, endpoint.session)
            endpoint.session.add_routing(record.routing)
        await endpoint.negotiate_version()
        return AgentClient(http, endpoint, remote.connection_limiter, task.context_id)

    async def close(self) -> None:
        """Close the default transport. The application closes any `Agent.transport`."""
        await close_transport(self._default_transport)

    async def _call_callback(
        self, callback_name: str, callback: Callable[[Any], Any], argument: object
    ) -> Any:
        try:
            return await self._runtime.call_function(callback, argument)
        except Exception as error:
            raise AgentError(f"{callback_name} raised {format_error_location(error)}") from None
