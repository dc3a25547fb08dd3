"""Verifiers that check a push's JWT signature, its claims and the hash of its body."""

from collections.abc import Collection
from typing import Self

from ..agent.config import Agent
from ..agent.remote import RemoteAgent
from ..jwks_cache.cache import AsyncJwksCache
from ..jwks_cache.key_set import CachedKeySet
from ..outcomes import Accepted, BaseOutcome, Ignored, PolicyRejected, Rejection, VerificationResult
from ..runtime.base import make_blocking
from ..runtime.blocking import BlockingRuntime
from ..settings import Settings
from ..wire.algorithms import ALGORITHMS
from .jwt import (
    Jwt,
    read_jwt,
    reject_algorithm,
    verify_body_hash,
    verify_issuer_and_audience,
    verify_lifetime,
    verify_signature,
    verify_task_id,
)
from .request import Body, Headers, build_too_large_outcome, read_body, read_request

_MISSING_JWT = PolicyRejected(
    "missing_credentials", "This agent must sign its pushes, and the request has no Bearer JWT."
)


class AsyncVerifier:
    """Verifies one agent's signed pushes, for asyncio. Reuse the instance: it caches the keys.

    It uses no store and no thread, so it does not detect replays.
    """

    def __init__(self, agent: Agent | str | RemoteAgent, *, settings: Settings | None = None):
        """A receiver passes its `RemoteAgent` as `agent` to share the card and the connections."""
        self.keys = AsyncJwksCache(agent, settings=settings)
        self._agent = self.keys.agent

    async def verify(
        self, headers: Headers, body: Body, *, task_id: str | None = None
    ) -> Accepted | Ignored | Rejection:
        """Verify a push. If `task_id` is not None, the push must be for that remote task ID."""
        request = read_request(headers, body)
        if request.size > (max_body_bytes := self._agent.settings.max_body_bytes):
            return build_too_large_outcome(max_body_bytes)
        result = (await self.verify_jwt(request.jwt, request.body, task_id=task_id)).result
        return result if isinstance(result, BaseOutcome) else Accepted(result)

    async def verify_jwt(
        self,
        encoded_jwt: str | None,
        body: bytes,
        *,
        task_id: str | None = None,
        audiences: Collection[str] = (),
        has_token: bool = False,
        age: float = 0,
    ) -> VerificationResult:
        """Verify the JWT `encoded_jwt` and `body`, with additional context from the binding.

        Args:
            audiences: The allowed `aud` values, unless `Agent.audience` is set.
            has_token: Whether the push also has the binding's notification token.
            age: Seconds since the push arrived. Time claims are verified as of its arrival.
        """
        config, runtime = self._agent.config, self._agent.runtime
        arrived_at = runtime.now() - age
        jwt = read_jwt(encoded_jwt) if encoded_jwt else _MISSING_JWT
        if not isinstance(jwt, Jwt):
            return VerificationResult(jwt)
        if jwt.alg not in (allowed_algorithms := config.algorithms or ALGORITHMS):
            return VerificationResult(
                reject_algorithm(jwt, allowed_algorithms, policy_source="this receiver")
            )
        rejection = await self.keys.check_with_refresh(self._verify_algorithm_and_signature, jwt)
        if rejection:
            return VerificationResult(rejection)

        claims = jwt.claims
        if rejection := (
            verify_lifetime(claims, arrived_at)
            or verify_issuer_and_audience(claims, config, audiences)
            or verify_body_hash(claims, body, has_token=has_token)
        ):
            return VerificationResult(rejection, is_signed=True)

        event = read_body(body)
        if isinstance(event, BaseOutcome):
            return VerificationResult(event, is_signed=True)
        result = verify_task_id(claims, event, task_id) or event
        deduplication_key = f"jti {jti}" if (jti := claims.get("jti")) else None
        return VerificationResult(
            result, True, event.task_id or claims.get("taskId"), deduplication_key
        )

    async def close(self) -> None:
        """Close the connections to the agent. Later verification raises `ReceiverError`."""
        await self.keys.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _verify_algorithm_and_signature(
        self, jwt: Jwt, key_set: CachedKeySet, now: float
    ) -> Rejection | None:
        card = self._agent.cached_card
        if card and card.algorithms and jwt.alg not in card.algorithms:
            return reject_algorithm(jwt, card.algorithms, policy_source="the agent's card")
        return verify_signature(jwt, key_set, now)


class Verifier:
    """The blocking, thread-safe equivalent of `AsyncVerifier`."""

    def __init__(self, agent: Agent | str, *, settings: Settings | None = None) -> None:
        self._async_delegate = AsyncVerifier(
            RemoteAgent.create_standalone(BlockingRuntime(), agent, settings)
        )

    verify = make_blocking(AsyncVerifier.verify)
    close = make_blocking(AsyncVerifier.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
