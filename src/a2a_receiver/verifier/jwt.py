"""Parse a push's JWT, and verify its signature and claims."""

import hashlib
import json
from base64 import b64decode
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from joserfc import jws
from joserfc.errors import JoseError
from pydantic_core import from_json

from ..agent.config import Agent
from ..agent.urls import get_url_aliases
from ..jwks_cache.key_set import MIN_RSA_BITS, CachedKeySet
from ..outcomes import Invalid, Malformed, PolicyRejected, Unverifiable
from ..redaction import quote_redacted
from ..settings import KIB
from ..wire.algorithms import ALGORITHMS
from ..wire.models import Event

MAX_JWT_BYTES = 16 * KIB
MAX_AGE = 300
CLOCK_SKEW = 60
MAX_KEY_ATTEMPTS = 8

type Claims = dict[str, Any]
_NUMERIC_TYPES = {int, float}


class _Registry(jws.JWSRegistry):
    # Certificate chains make headers far longer than joserfc allows by default.
    max_header_length = MAX_JWT_BYTES


_REGISTRY = _Registry(algorithms=ALGORITHMS, strict_check_header=False)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(slots=True, repr=False)
class Jwt:
    """A parsed JWT that has not been verified."""

    alg: str
    kid: str | None
    claims: Claims
    signing_input: bytes
    signature: bytes


def read_jwt(text: str) -> Jwt | Malformed:
    if len(text) > MAX_JWT_BYTES:
        return Malformed("too_large", f"The JWT exceeds the limit of {MAX_JWT_BYTES} bytes.")
    try:
        signing_input, _, signature = text.encode("ascii").rpartition(b".")
        header, _, payload = signing_input.partition(b".")
        alg, kid = _read_header(header)
        claims = from_json(_decode_base64url(payload), allow_inf_nan=False, cache_strings="keys")
        if isinstance(claims, dict):
            return Jwt(alg, kid, claims, signing_input, _decode_base64url(signature))
    except JoseError, ValueError, TypeError, AttributeError, RecursionError:
        pass
    return Malformed(
        "invalid_jwt", "The JWT must consist of a JOSE header, JSON claims and a signature."
    )


@lru_cache(maxsize=256)
def _read_header(segment: bytes) -> tuple[str, str | None]:
    """Return `(alg, kid)`. Cached, because all pushes signed with one key have the same header."""
    header = jws.extract_compact(segment + b"..", registry=_REGISTRY).protected
    _REGISTRY.check_header(header)
    if header.get("b64") is False:
        raise ValueError("b64 must not be false in a JWT header")
    return header["alg"], header.get("kid") or None


def _decode_base64url(segment: bytes) -> bytes:
    return b64decode(segment.translate(_FROM_URL_SAFE) + b"=" * (-len(segment) % 4), validate=True)


def reject_algorithm(
    jwt: Jwt, allowed_algorithms: Collection[str], policy_source: str
) -> PolicyRejected:
    algorithm_names = quote_redacted(" ".join(sorted(allowed_algorithms)))
    return PolicyRejected(
        "algorithm_not_allowed",
        f"The JWT uses {quote_redacted(jwt.alg)}, "
        f"but {policy_source} allows only {algorithm_names}.",
    )


def verify_signature(
    jwt: Jwt, key_set: CachedKeySet, now: float
) -> Unverifiable | PolicyRejected | Invalid | None:
    """Return None if a key in `key_set` verifies `jwt`, otherwise the rejection.

    The caller decides whether `key_set` is recent enough for a rejection to be conclusive.
    """
    candidates = key_set.get_candidates(jwt.kid, now)
    eligible_count = attempt_count = 0
    for key in candidates:
        if jwt.alg in key.algorithms and not key.rejection_reason:
            eligible_count += 1
            if attempt_count < MAX_KEY_ATTEMPTS and key.imported:
                attempt_count += 1
                # `get_alg` would warn about every EdDSA push.
                algorithm = jws.JWSRegistry.algorithms[jwt.alg]
                if algorithm.verify(jwt.signing_input, jwt.signature, key.imported):
                    return None

    kid = quote_redacted(jwt.kid)
    if jwt.kid is None:
        return Unverifiable(
            "key_not_found", "The JWT has no kid, and no published key verifies it."
        )
    if not candidates or candidates[0].kid is None or attempt_count < eligible_count:
        return Unverifiable("key_not_found", f"The agent's JWKS has no usable key {kid}.")
    if key_set.was_replaced(jwt.kid, now):
        return Unverifiable(
            "key_not_found",
            f"Key {kid} was recently replaced, and the new key does not verify the signature.",
        )
    if eligible_count:
        return Invalid("bad_signature", f"The agent's key {kid} does not verify the signature.")
    if candidates[0].rejection_reason == "weak_key":
        return PolicyRejected(
            "weak_key",
            f"Key {kid} is an RSA key shorter than {MIN_RSA_BITS} bits, or its private key is "
            "published. The agent must replace it.",
        )
    return PolicyRejected(
        "key_not_for_signing", f"The JWKS does not allow key {kid} for {jwt.alg} signatures."
    )


def verify_lifetime(claims: Claims, now: float) -> PolicyRejected | None:
    issued_at: Any = claims.get("iat")
    expires_at, not_before = claims.get("exp", now), claims.get("nbf", now)
    if not (
        type(issued_at) in _NUMERIC_TYPES
        and type(expires_at) in _NUMERIC_TYPES
        and type(not_before) in _NUMERIC_TYPES
    ):
        return PolicyRejected(
            "missing_claim",
            "The JWT must have iat, and iat, exp and nbf must be numeric timestamps.",
        )
    if issued_at < now - MAX_AGE - CLOCK_SKEW or expires_at < now - CLOCK_SKEW:
        return PolicyRejected(
            "expired",
            f"The JWT's exp has passed, or its iat is more than {MAX_AGE} s ago. "
            "Check the agent's and the receiver's clocks.",
        )
    if issued_at > now + CLOCK_SKEW or not_before > now + CLOCK_SKEW:
        return PolicyRejected(
            "not_yet_valid",
            "The JWT's iat or nbf is in the future. Check the agent's and the receiver's clocks.",
        )
    return None


def verify_issuer_and_audience(
    claims: Claims, agent: Agent, default_audiences: Collection[str]
) -> PolicyRejected | None:
    issuer, audience = claims.get("iss"), claims.get("aud")
    if issuer is not None and not _is_allowed_value(
        issuer, [agent.issuer] if agent.issuer else get_url_aliases(agent.url)
    ):
        return PolicyRejected(
            "wrong_issuer",
            f"The JWT's iss is {quote_redacted(issuer)}. If it is valid, set Agent(issuer=...).",
        )
    if audience is None:
        return None
    allowed_audiences = [agent.audience] if agent.audience else default_audiences
    for audience_value in audience if isinstance(audience, list) else [audience]:
        if _is_allowed_value(audience_value, allowed_audiences):
            return None
    return PolicyRejected(
        "wrong_audience",
        f"The JWT's aud is {quote_redacted(audience)}. If it is valid, set Agent(audience=...).",
    )


def _is_allowed_value(value: object, allowed_values: Collection[str]) -> bool:
    return isinstance(value, str) and (
        value in allowed_values or value.rstrip("/") in allowed_values
    )


def verify_body_hash(
    claims: Claims, body: bytes, *, has_token: bool
) -> PolicyRejected | Invalid | None:
    claimed_hash = claims.get("request_body_sha256")
    if claimed_hash is None:
        # Such a JWT could be replayed with any body, so only the token authenticates the body.
        if has_token and claims.get("taskId") and claims.get("jti"):
            return None
        return PolicyRejected(
            "missing_claim",
            "The JWT has no request_body_sha256. Without it, a push requires the taskId and jti "
            "claims and the notification token.",
        )
    actual_hash = hashlib.sha256(body).hexdigest()
    if claimed_hash == actual_hash or str(claimed_hash).lower() in (
        actual_hash,
        _hash_compact_json(body),
    ):
        return None
    return Invalid(
        "body_mismatch",
        "The body's hash does not match request_body_sha256. Pass the raw bytes, and check that "
        "no proxy rewrites them.",
    )


def _hash_compact_json(body: bytes) -> str | None:
    try:
        compact_json = json.dumps(from_json(body), ensure_ascii=False, separators=(",", ":"))
    except ValueError:
        return None
    return hashlib.sha256(compact_json.encode()).hexdigest()


def verify_task_id(claims: Claims, event: Event, expected_id: str | None) -> PolicyRejected | None:
    """Return a rejection if the task IDs present in `claims`, `event` and `expected_id` differ."""
    claimed_id = claims.get("taskId")
    push_task_id = event.task_id or claimed_id
    for required_id in (claimed_id, expected_id):
        if required_id and required_id != push_task_id:
            detail = (
                f"The push is for task {quote_redacted(push_task_id)}, "
                f"but {quote_redacted(required_id)} was expected."
            )
            return PolicyRejected("wrong_task", detail)
    return None
