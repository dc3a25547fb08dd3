"""Cache an agent's keys with a short TTL, and refetch them when verification fails.

A key rotation changes the JWKS but not the agent card, and can occur between any two pushes. A
cache miss therefore refetches both, regardless of the cache's age, before a push is rejected.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Self

from joserfc.jwk import Key

from ..agent.config import Agent
from ..agent.remote import CARD_TIMEOUT, RemoteAgent
from ..errors import AgentError, ReceiverError
from ..outcomes import Rejection, Unverifiable
from ..redaction import quote_redacted
from ..runtime.aio import AsyncRuntime
from ..runtime.base import make_blocking
from ..runtime.blocking import BlockingRuntime
from ..runtime.primitives import SingleFlight
from ..settings import KIB, Settings
from .key_set import CachedKeySet, read_jwks

MAX_JWKS_BYTES = 256 * KIB
FETCH_TIMEOUT = 2
"""Total seconds to fetch the card and the JWKS. The push's sender times out after 5 s."""


class AsyncJwksCache:
    """Caches one agent's signing keys, for asyncio."""

    def __init__(self, agent: Agent | str | RemoteAgent, *, settings: Settings | None = None):
        """A receiver passes its `RemoteAgent` as `agent` to share the card and the connections."""
        if not isinstance(agent, RemoteAgent):
            agent = RemoteAgent.create_standalone(AsyncRuntime(), agent, settings)
        self.agent = agent
        self._clock = agent.runtime.monotonic
        self._key_set = CachedKeySet(agent.settings.jwks_ttl)
        self._single_flight = SingleFlight()
        self._closed = False

    async def get(self, kid: str) -> Key | Unverifiable:
        """Return the joserfc key for `kid`, or `Unverifiable` if no usable key is available."""
        usable_keys: list[Key] = []

        def find_keys(kid: str, key_set: CachedKeySet, now: float) -> Unverifiable | None:
            matching_keys = (
                key
                for key in key_set.get_candidates(kid, now)
                if key.kid == kid and not key.rejection_reason
            )
            usable_keys.extend(key.imported for key in matching_keys if key.imported)
            detail = f"The agent's JWKS has no usable key {quote_redacted(kid)}."
            return None if usable_keys else Unverifiable("key_not_found", detail)

        return await self.check_with_refresh(find_keys, kid) or usable_keys[0]

    async def check_with_refresh[T, R: Rejection](
        self, check: Callable[[T, CachedKeySet, float], R | None], subject: T
    ) -> R | Unverifiable | None:
        """Return the result of `check(subject, key_set, now)`: a rejection, or None to accept.

        Stale keys cannot prove that a signature is invalid. A key-dependent rejection is therefore
        returned only if the keys were fetched, bypassing all caches, after this call started.
        Otherwise the result is `Unverifiable`.
        """
        if self._closed:
            raise ReceiverError("this verifier or key cache has been closed; create a new instance")
        key_set = self._key_set
        initial_fetch_count, now = key_set.fetch_count, self._clock()
        if not key_set.is_fresh(now):
            await self._refresh_keys(bypass_cache=False)
        if check(subject, key_set, now) is None:
            return None
        if key_set.last_uncached_fetch <= initial_fetch_count:
            await self._refresh_keys(bypass_cache=True)

        is_conclusive = key_set.last_uncached_fetch > initial_fetch_count
        rejection = check(subject, key_set, self._clock())
        if rejection is None or is_conclusive:
            return rejection
        if rejection.reason == "algorithm_not_allowed":  # Depends on the card, not on the keys.
            return rejection
        if key_set.fetch_error:
            return Unverifiable(
                "jwks_unavailable", f"The keys cannot be fetched: {key_set.fetch_error}."
            )
        return Unverifiable(
            "refresh_throttled",
            f"{rejection.detail} The keys may have changed, but refetching them is rate-limited.",
        )

    def had_key(self, kid: str | None, *, seconds_ago: float) -> bool:
        """Return True if `kid` already identified its current key `seconds_ago` seconds ago."""
        return self._key_set.had_key_at(kid, timestamp=self._clock() - seconds_ago)

    async def close(self) -> None:
        """Close the connections to the agent. Later use of the cache raises `ReceiverError`."""
        self._closed = True
        await self.agent.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _refresh_keys(self, *, bypass_cache: bool) -> None:
        runtime = self.agent.runtime
        await self._single_flight.run_once(
            runtime, lambda: self._fetch_keys(bypass_cache), FETCH_TIMEOUT
        )

    async def _fetch_keys(self, bypass_cache: bool) -> None:
        key_set, started_at = self._key_set, self._clock()
        if not bypass_cache and key_set.is_fresh(started_at):
            return
        bypass_cache = bypass_cache or key_set.fetch_error is not None
        if bypass_cache and not key_set.can_fetch(started_at):
            return
        key_set.fetch_count += 1
        if not bypass_cache:
            # On failure, retry below with a refetched card, in case `jwks_uri` has changed.
            with suppress(AgentError):
                await self._download_keys(started_at + FETCH_TIMEOUT, bypass_cache=False)
                return
        try:
            await self._download_keys(started_at + FETCH_TIMEOUT, bypass_cache=True)
        except AgentError as error:
            key_set.record_failure(str(error), self._clock())

    async def _download_keys(self, deadline: float, *, bypass_cache: bool) -> None:
        def get_remaining_seconds() -> float:
            return max(0.001, deadline - self._clock())

        agent = self.agent
        await agent.refresh_card(
            min(CARD_TIMEOUT, get_remaining_seconds()), bypass_cache=bypass_cache
        )
        url = agent.get_jwks_uri() or agent.get_default_jwks_uri()
        document = await agent.fetch_json(
            url, MAX_JWKS_BYTES, get_remaining_seconds(), bypass_cache=bypass_cache
        )
        try:
            keys = read_jwks(document)
        except ValueError as error:
            raise AgentError(f"{quote_redacted(url)} is not a JWKS: {error}") from None
        self._key_set.record_fetch(keys, self._clock(), bypass_cache=bypass_cache)


class JwksCache:
    """The blocking, thread-safe equivalent of `AsyncJwksCache`."""

    def __init__(self, agent: Agent | str, *, settings: Settings | None = None) -> None:
        self._async_delegate = AsyncJwksCache(
            RemoteAgent.create_standalone(BlockingRuntime(), agent, settings)
        )

    get = make_blocking(AsyncJwksCache.get)
    close = make_blocking(AsyncJwksCache.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
