"""Parse a JWKS, and track the expiry, key history and fetch rate limit of one agent's keys."""

import base64
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from cachetools import LRUCache
from joserfc import jwk
from joserfc.errors import JoseError

from ..wire.algorithms import ALGORITHMS_BY_KEY_TYPE
from ..wire.models import decode_base64

_PARAMETERS_BY_KEY_TYPE = {"RSA": ("n", "e"), "EC": ("x", "y"), "OKP": ("x",)}

MIN_RSA_BITS = 2048
STALE_KEY_TTL = 600
"""Seconds that keys stay usable after a successful fetch, and that a key counts as replaced."""
MIN_FETCH_INTERVAL = 1
"""Seconds after a cache-bypassing or failed fetch, which unauthenticated senders can trigger."""


@dataclass(frozen=True)
class PublicKey:
    kid: str | None
    material: tuple[tuple[str, str], ...]
    """Only the JWK's public key parameters, so that other members cannot make the import fail."""
    algorithms: frozenset[str]
    rejection_reason: Literal["key_not_for_signing", "weak_key"] | None

    @cached_property
    def imported(self) -> jwk.Key | None:
        """The joserfc key, or None if `material` is invalid. Unused keys are never imported."""
        try:
            return jwk.import_key(dict(self.material))
        except JoseError, ValueError:
            return None


def read_jwks(document: object) -> list[PublicKey]:
    """Return the asymmetric keys in the JWKS `document`, skipping malformed entries."""
    if not isinstance(document, dict) or not isinstance(document.get("keys"), list):
        raise ValueError('the document has no "keys" list')
    keys = []
    for entry in document["keys"]:
        with suppress(KeyError, TypeError, ValueError):
            keys.append(_read_key(entry))
    return keys


def _read_key(entry: dict[str, Any]) -> PublicKey:
    parameters = {
        name: decode_base64(entry[name]) for name in _PARAMETERS_BY_KEY_TYPE[entry["kty"]]
    }
    material = {"kty": entry["kty"]} | {
        name: base64.urlsafe_b64encode(value, padded=False).decode()
        for name, value in parameters.items()
    }
    if entry["kty"] != "RSA":
        material["crv"] = entry["crv"]
    algorithms = ALGORITHMS_BY_KEY_TYPE[material.get("crv", "RSA")]
    if declared_algorithm := entry.get("alg"):
        # EdDSA and Ed25519 are two names of one algorithm, but only on that curve.
        is_synonym = material.get("crv") == "Ed25519" and declared_algorithm in algorithms
        algorithms = algorithms if is_synonym else algorithms & {declared_algorithm}

    rejection_reason: Literal["key_not_for_signing", "weak_key"] | None = None
    operations = entry.get("key_ops")
    if entry.get("use") not in (None, "sig") or (operations and "verify" not in operations):
        rejection_reason = "key_not_for_signing"
    elif "d" in entry or (
        "n" in parameters and int.from_bytes(parameters["n"]).bit_length() < MIN_RSA_BITS
    ):
        rejection_reason = "weak_key"
    kid = entry.get("kid")
    return PublicKey(
        None if kid is None else str(kid), tuple(material.items()), algorithms, rejection_reason
    )


class _KeyHistoryEntry(NamedTuple):
    """The key material of a `kid`, when it was first fetched, and whether it replaced a key."""

    material: frozenset[object]
    first_fetched_at: float
    is_replacement: bool


class CachedKeySet:
    """The last successfully fetched JWKS of one agent, and its fetch history."""

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self._keys: dict[str | None, list[PublicKey]] = {}
        self._fresh_until = self._usable_until = -math.inf
        self._throttled_until = -math.inf
        self._history = LRUCache[str | None, _KeyHistoryEntry](1024)
        self._history_snapshot: dict[str | None, _KeyHistoryEntry] = {}
        self.fetch_count = 0
        """The number of fetches started. It orders a fetch and a push without using a clock."""
        self.last_uncached_fetch = 0
        """The `fetch_count` of the latest successful fetch that bypassed all caches."""
        self.fetch_error: str | None = None
        """The error message of the latest fetch, or None if it succeeded."""

    def is_fresh(self, now: float) -> bool:
        return now < self._fresh_until

    def can_fetch(self, now: float) -> bool:
        return now >= self._throttled_until

    def was_replaced(self, kid: str | None, now: float) -> bool:
        """Return True if `kid` recently had another key, which may have signed a push in flight."""
        entry = self._history_snapshot.get(kid)
        return (
            entry is not None
            and entry.is_replacement
            and now - entry.first_fetched_at < STALE_KEY_TTL
        )

    def had_key_at(self, kid: str | None, timestamp: float) -> bool:
        """Return True if `kid` already identified its current key at `timestamp`."""
        return (
            kid in self._history_snapshot
            and self._history_snapshot[kid].first_fetched_at <= timestamp
        )

    def get_candidates(self, kid: str | None, now: float) -> list[PublicKey]:
        """Return the keys that may have signed a JWT with `kid`."""
        if now >= self._usable_until:
            return []
        if kid is None:
            return [*keys for keys in self._keys.values()]
        return self._keys.get(kid) or self._keys.get(None, [])

    def record_fetch(self, keys: list[PublicKey], now: float, *, bypass_cache: bool) -> None:
        keys_by_kid = defaultdict(list)
        for key in keys:
            keys_by_kid[key.kid].append(key)
        for kid, matching_keys in keys_by_kid.items():
            material = frozenset[object](key.material for key in matching_keys)
            previous_entry = self._history.get(kid)
            if previous_entry and previous_entry.material <= material:
                self._history[kid] = previous_entry._replace(material=material)
            else:
                self._history[kid] = _KeyHistoryEntry(
                    material, first_fetched_at=now, is_replacement=previous_entry is not None
                )
        # Readers take no lock, so replace each dict atomically, and assign the keys before
        # `last_uncached_fetch`.
        self._history_snapshot = dict(self._history)
        self._keys, self.fetch_error = dict(keys_by_kid), None
        self._fresh_until = now + self._ttl
        self._usable_until = now + max(STALE_KEY_TTL, self._ttl)
        if bypass_cache:
            self.last_uncached_fetch = self.fetch_count
            self._throttled_until = now + MIN_FETCH_INTERVAL

    def record_failure(self, error_message: str, now: float) -> None:
        self.fetch_error, self._throttled_until = error_message, now + MIN_FETCH_INTERVAL
