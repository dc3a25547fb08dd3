"""The outcomes of a webhook request, each with its HTTP response."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from .wire.models import Event

_PLAIN_TEXT_HEADERS = frozendict({"Content-Type": "text/plain; charset=utf-8"})
_SECURITY_HEADERS = _PLAIN_TEXT_HEADERS | {
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_HEADERS_BY_STATUS = {
    status: _SECURITY_HEADERS | extra_headers
    for status, extra_headers in {
        200: {},
        401: {"WWW-Authenticate": "Bearer"},
        405: {"Allow": "GET, POST"},
        429: {"Retry-After": "1"},
        503: {"Retry-After": "1"},
    }.items()
}


class BaseOutcome:
    """The attributes common to all outcomes."""

    __slots__ = ()

    reason: str
    """A stable identifier, for matching, metrics and alerts."""
    detail: str
    """A human-readable cause and remedy. The text may change between versions."""

    @property
    def status(self) -> int:
        """The HTTP response status code."""
        return 200

    @property
    def headers(self) -> Mapping[str, str]:
        """The HTTP response headers."""
        return _HEADERS_BY_STATUS.get(self.status) or _HEADERS_BY_STATUS[200]

    @property
    def body(self) -> bytes:
        """The HTTP response body. It omits `detail`, because the sender may be unauthenticated."""
        return self.reason.encode()


@dataclass(frozen=True)
class Accepted(BaseOutcome):
    """The push is authentic. If a receiver returned this outcome, the push is also stored."""

    event: Event = field(repr=False)
    task_id: str | None = None
    """The receiver's task ID, or None from a standalone verifier."""
    reason: Literal["accepted"] = field(default="accepted", init=False)
    detail: str = field(default="The push is authentic.", init=False)

    @property
    def headers(self) -> Mapping[str, str]:
        # A constant body needs no security headers, and each header adds server overhead.
        return _PLAIN_TEXT_HEADERS


@dataclass(frozen=True)
class Ignored(BaseOutcome):
    """The push is authentic, but does not change the task."""

    reason: Literal["duplicate", "stale", "illegal_transition", "unknown_event"]
    detail: str


@dataclass(frozen=True)
class Challenge(BaseOutcome):
    """A validation challenge. The response body is `echo`."""

    echo: str = field(repr=False)
    reason: Literal["challenge"] = "challenge"
    detail: str = "The validation token was echoed."

    @property
    def body(self) -> bytes:
        return self.echo.encode()


@dataclass(frozen=True)
class Unverifiable(BaseOutcome):
    """The push could not be verified. This does not indicate forgery or fail the task."""

    reason: Literal[
        "key_not_found",
        "jwks_unavailable",
        "refresh_throttled",
        "task_not_pinned",
        "store_unavailable",
    ]
    detail: str
    held: bool = False
    """Whether the push was deferred: stored for later verification."""

    @property
    def status(self) -> int:
        return 202 if self.held else 503


@dataclass(frozen=True)
class Invalid(BaseOutcome):
    """The token, signature or body hash failed verification."""

    reason: Literal["bad_signature", "body_mismatch", "bad_token"]
    detail: str

    @property
    def status(self) -> int:
        return 401


@dataclass(frozen=True)
class PolicyRejected(BaseOutcome):
    """The push was rejected by a policy."""

    reason: Literal[
        "algorithm_not_allowed",
        "key_not_for_signing",
        "weak_key",
        "missing_credentials",
        "missing_claim",
        "expired",
        "not_yet_valid",
        "wrong_issuer",
        "wrong_audience",
        "wrong_task",
        "unknown_binding",
        "superseded_binding",
        "rate_limited",
    ]
    detail: str

    @property
    def status(self) -> int:
        return {
            "missing_credentials": 401,
            "missing_claim": 401,
            "expired": 401,
            "not_yet_valid": 401,
            "unknown_binding": 404,
            "superseded_binding": 410,
            "rate_limited": 429,
        }.get(self.reason, 403)


@dataclass(frozen=True)
class Malformed(BaseOutcome):
    """The request cannot be parsed or is too large."""

    reason: Literal[
        "invalid_json",
        "not_an_event",
        "invalid_jwt",
        "invalid_challenge",
        "method_not_allowed",
        "too_large",
    ]
    detail: str

    @property
    def status(self) -> int:
        return {"method_not_allowed": 405, "too_large": 413}.get(self.reason, 400)

    @property
    def body(self) -> bytes:
        # `detail` helps to debug the sender, and describes only the sender's own request.
        return f"{self.reason}: {self.detail}".encode()


Rejection = Unverifiable | Invalid | PolicyRejected | Malformed
Outcome = Accepted | Ignored | Challenge | Rejection


class VerificationResult(Struct):
    """The result of verifying a push, before it is checked against the task record."""

    result: Event | Ignored | Rejection
    is_signed: bool = False
    """Whether the JWT's signature is valid, even if the push was then rejected."""
    task_id: str | None = None
    """The remote task ID in the push."""
    deduplication_key: str | None = None
    """The key used to detect a replay, if the JWT has a `jti`."""
