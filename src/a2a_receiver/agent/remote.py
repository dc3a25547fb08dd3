"""The per-process state of one agent: configuration, connection limits and cached card."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from ..errors import AgentError
from ..runtime.base import OneShotEvent, Runtime
from ..runtime.primitives import Semaphore, SingleFlight
from ..settings import Settings
from ..transport.messages import Auth, Transport
from ..transport.pool import close_transport, create_default_transport
from .card import Card
from .config import Agent, get_allowed_origins
from .discovery import CardResponse, find_card
from .http import AgentHttp
from .urls import get_origin


class ConnectionLimiter:
    """Limits concurrent requests to one agent. Each request holds one permit.

    Card and JWKS fetches need no permit, because each is single flight.
    """

    def __init__(self, runtime: Runtime, max_connections: int) -> None:
        self.request_semaphore = Semaphore(runtime, max_connections)
        # Sends and streams can last an hour, so an eighth of the permits is reserved for polls.
        self.max_long_requests = max_connections - max_connections // 8
        self._long_request_semaphore = Semaphore(runtime, self.max_long_requests)

    @asynccontextmanager
    async def acquire_for_long_request(
        self, cancel_event: OneShotEvent | None = None
    ) -> AsyncIterator[bool]:
        """Hold a permit and yield True, or yield False if `cancel_event` is set first."""
        acquired_semaphores = []
        try:
            for semaphore in (self._long_request_semaphore, self.request_semaphore):
                if not await semaphore.acquire(cancel_event=cancel_event):
                    break
                acquired_semaphores.append(semaphore)
            yield len(acquired_semaphores) == 2
        finally:
            for semaphore in acquired_semaphores:
                semaphore.release()


CARD_TIMEOUT = 1
"""The timeout in seconds for a card fetch when a cached card is available as a fallback."""
_CARD_RETRY_TTL = 30
_MIN_CARD_TTL = 1
"""Seconds. Every request needs the card, so `max-age=0` must not double their number."""


class RemoteAgent:
    def __init__(
        self, runtime: Runtime, default_transport: Transport, config: Agent, settings: Settings
    ) -> None:
        self._default_transport = default_transport
        self.runtime = runtime
        self.config = config
        self.settings = settings
        self.connection_limiter = ConnectionLimiter(runtime, settings.max_connections)
        self.send_semaphore = Semaphore(runtime, self.connection_limiter.max_long_requests)
        """Sends wait here, not in `connection_limiter`, before they use credentials or a thread."""
        self.cached_card: Card | None = None
        self.last_jwks_uri: str | None = None
        """The last known JWKS URI, used if the card is unavailable or no longer declares one."""
        self._card_fetched_at = self._card_expires_at = self._card_retry_at = -math.inf
        self._card_error = AgentError("no agent card: the card request timed out")
        self._card_response: CardResponse | None = None
        self._card_fetch = SingleFlight()

    @classmethod
    def create_standalone(
        cls, runtime: Runtime, agent: Agent | str, settings: Settings | None
    ) -> Self:
        """Create an instance for a verifier or a JWKS cache that is used without a receiver."""
        config = agent if isinstance(agent, Agent) else Agent(agent)
        return cls(runtime, create_default_transport(runtime), config, settings or Settings())

    async def close(self) -> None:
        """Close the runtime and the transport of a standalone agent."""
        await self.runtime.close()
        await close_transport(self._default_transport)

    async def get_card(self, timeout: float) -> Card:
        """Return the card, which is stale if a refresh fails. Raise AgentError if there is none."""

        async def fetch_card() -> None:
            await self.refresh_card(min(timeout, CARD_TIMEOUT) if self.cached_card else timeout)

        if self._is_card_refresh_due():
            await self._card_fetch.run_once(self.runtime, fetch_card, timeout)
        if self.cached_card is None:
            error = self._card_error  # Raise a copy, because each raise extends the traceback.
            retry_delay = max(0, self._card_retry_at - self.runtime.monotonic())
            raise AgentError(str(error), status=error.status, retry_after=retry_delay)
        return self.cached_card

    async def refresh_card(self, timeout: float, *, bypass_cache: bool = False) -> None:
        """Fetch the card if it is due or `bypass_cache` is set. A failure keeps the cached card."""
        if not (bypass_cache or self._is_card_refresh_due()):
            return
        try:
            self._card_response = await find_card(
                self.create_http(timeout), self._card_response, bypass_cache=bypass_cache
            )
            self.cached_card = self._card_response.card
            card_ttl = min(max(self._card_response.max_age, _MIN_CARD_TTL), self.settings.card_ttl)
        except AgentError as error:
            self._card_error, card_ttl = error, min(_CARD_RETRY_TTL, self.settings.card_ttl)
            retry_delay = min(error.retry_after, self.settings.card_ttl)
            self._card_retry_at = self.runtime.monotonic() + retry_delay
        self._card_fetched_at = self.runtime.monotonic()
        self._card_expires_at = self._card_fetched_at + card_ttl

    def expire_card_early(self) -> None:
        """Reduce the cached card's TTL to `_CARD_RETRY_TTL`, in case the endpoint URL changed."""
        self._card_expires_at = min(self._card_expires_at, self._card_fetched_at + _CARD_RETRY_TTL)

    async def fetch_json(
        self, url: str, max_bytes: int, timeout: float, *, bypass_cache: bool
    ) -> object:
        """Return the JSON document at `url`, bypassing HTTP caches if `bypass_cache` is set."""
        http = self.create_http(timeout)
        response, _ = await http.fetch_response(url, max_bytes, {}, bypass_cache=bypass_cache)
        return http.parse_response("GET", response)

    def create_http(self, total_timeout: float, auth: Auth | None = None) -> AgentHttp:
        """Return an HTTP client whose requests take at most `total_timeout` seconds in total."""
        timeout = self.settings.request_timeout
        return AgentHttp(
            self.runtime, self._default_transport, self.config, total_timeout, timeout, auth
        )

    def get_jwks_uri(self) -> str | None:
        """Return the JWKS URI, or None if neither `config` nor the card requires signatures."""
        if self.config.jwks_uri:
            return self.config.jwks_uri
        if (card := self.cached_card) and card.jwks_uri:
            origins = get_allowed_origins(self.config)
            self.last_jwks_uri = origins.rewrite_url(card.jwks_uri, card.base_path)
            return self.last_jwks_uri
        return self.get_default_jwks_uri() if self.config.signed else None

    def get_default_jwks_uri(self) -> str:
        """Return the JWKS URI to use if the card declares none."""
        url, card = self.config.url, self.cached_card
        base_url = url.partition("?")[0]
        if base_url.endswith(".json") or (card and not card.url.startswith(f"{base_url}/")):
            base_url = get_origin(url) or base_url  # The agent URL is not a directory.
        return self.last_jwks_uri or f"{base_url}/.well-known/jwks.json"

    def _is_card_refresh_due(self) -> bool:
        now = self.runtime.monotonic()
        if now < self._card_retry_at:  # Set from the agent's Retry-After header.
            return False
        return self.cached_card is None or now >= self._card_expires_at
