"""The configuration of an agent."""

import re
import ssl
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import httpx

from ..redaction import redact_url
from ..task.values import Task
from ..transport.messages import Auth, Transport
from ..wire.algorithms import ALGORITHMS
from .card import read_card
from .card_model import AgentCard
from .origins import AllowedOrigins
from .urls import get_origin, normalize_agent_url, normalize_url

_HEADER_NAME_PATTERN = re.compile(r"[!#-'*+.^`|~\w-]+", re.ASCII)
_EXTENSION_PATTERN = re.compile(r"[!-+\--~]+")
_PROXY_PATTERN = re.compile(r"(?:https?|socks5h?)://[^/\s]")
_HEADER_VALUE_PATTERN = re.compile(r"[\t -~]*")


@dataclass(frozen=True, repr=False)
class Agent:
    """The request settings and push verification requirements of a remote agent."""

    url: str
    """The agent's base URL or card URL."""
    _: KW_ONLY
    headers: Mapping[str, str] = field(default_factory=dict)
    """Headers for every request. They are sent only to the agent's own endpoints."""
    auth: Auth | None = None
    """An httpx auth for every request."""
    auth_for: Callable[[Task], Auth | Awaitable[Auth | None] | None] | None = None
    """Returns the httpx auth for one task, for agents that restrict a task to its owner."""
    signed: bool = False
    """Require signed pushes even if the card declares no JWKS URI."""
    jwks_uri: str | None = None
    """The JWKS URI, which overrides the card's. Implies `signed`."""
    algorithms: Collection[str] | None = None
    """Restricts the allowed signature algorithms."""
    issuer: str | None = None
    """The accepted `iss` claim of a JWT. Defaults to the agent's URL or origin."""
    audience: str | None = None
    """The accepted `aud` claim of a JWT. Defaults to the webhook's URL, base URL or origin."""
    extra_origins: Collection[str] = ()
    """Additional origins allowed in the agent's card and redirects."""
    ssl_context: ssl.SSLContext | None = None
    """The TLS context, for a private certificate authority or a client certificate."""
    proxy: str | None = None
    """The proxy URL for every request. Defaults to the proxy environment variables."""
    extensions: Collection[str] = ()
    """The URIs of the A2A extensions to request."""
    transport: Transport | None = None
    """An httpx transport for every request. The application must close it."""
    card: AgentCard | Mapping[str, Any] | None = None
    """The agent card, for an agent that serves none or a wrong one."""
    idempotent: bool = False
    """The agent ignores a repeated `messageId`, so a message with an unknown outcome is resent."""

    def __post_init__(self) -> None:
        normalized_fields = {
            "url": normalize_agent_url(self.url),
            "headers": {
                name: _validate_header(name, value) for name, value in self.headers.items()
            },
            "card": self.card.to_dict() if isinstance(self.card, AgentCard) else self.card,
            "extra_origins": tuple(map(normalize_url, _to_collection(self.extra_origins))),
            "extensions": tuple(map(_validate_extension, _to_collection(self.extensions))),
            "algorithms": None
            if self.algorithms is None
            else _validate_algorithms(self.algorithms),
        }
        for name, value in normalized_fields.items():
            object.__setattr__(self, name, value)
        if not (
            self.auth is None
            or callable(self.auth)
            or isinstance(self.auth, tuple)
            or hasattr(self.auth, "auth_flow")
        ):
            raise TypeError(
                'Agent.auth must be an httpx auth; pass a token in headers={"Authorization": ...}'
            )
        if self.jwks_uri is not None and get_origin(self.jwks_uri) is None:
            raise ValueError("Agent.jwks_uri must be an http or https URL without credentials")
        if not isinstance(self.ssl_context, ssl.SSLContext | None):
            raise TypeError(
                "Agent.ssl_context must be an ssl.SSLContext, "
                "such as ssl.create_default_context(cafile=...)"
            )
        if self.proxy is not None and not _PROXY_PATTERN.prefixmatch(str(self.proxy)):
            raise ValueError("Agent.proxy must be an http, https or socks5 URL")
        if not isinstance(self.transport, httpx.BaseTransport | httpx.AsyncBaseTransport | None):
            raise TypeError(
                "Agent.transport must be an httpx transport, such as httpx.HTTPTransport"
            )
        if self.transport and (self.ssl_context or self.proxy):
            raise ValueError(
                "Agent.ssl_context and Agent.proxy do not apply to Agent.transport; "
                "pass them to the transport as verify= and proxy="
            )
        if not isinstance(self.idempotent, bool):
            raise TypeError(f"Agent.idempotent must be True or False, not {self.idempotent!r}")
        if self.card is not None:
            if not isinstance(self.card, Mapping):
                raise TypeError(
                    f"Agent.card must be a dict or an AgentCard, not {type(self.card).__name__}"
                )
            try:
                read_card(dict(self.card), self.url, self.url)
            except ValueError as error:
                raise ValueError(f"Agent.card is not an agent card: {error}") from None

    def __repr__(self) -> str:  # The other fields and the URL's query may contain secrets.
        return f"Agent({redact_url(self.url)!r})"


def get_allowed_origins(agent: Agent) -> AllowedOrigins:
    return AllowedOrigins(agent.url, tuple(agent.extra_origins))


def _to_collection(values: Collection[str]) -> Collection[str]:
    return (values,) if isinstance(values, str) else values


def _validate_extension(uri: str) -> str:
    if not (isinstance(uri, str) and _EXTENSION_PATTERN.fullmatch(uri)):
        raise ValueError(f"Agent.extensions must be URIs without whitespace or commas, not {uri!r}")
    return uri


def _validate_algorithms(names: Collection[str]) -> frozenset[str]:
    algorithms = frozenset(_to_collection(names))
    if not algorithms or not algorithms <= ALGORITHMS:
        raise ValueError(
            f"Agent.algorithms must be a non-empty subset of {sorted(ALGORITHMS)}, not {names!r}"
        )
    return algorithms


def _validate_header(name: str, value: str) -> str:
    # Validated here because the HTTP library's error message would include the secret value.
    if not (
        isinstance(value, str)
        and _HEADER_NAME_PATTERN.fullmatch(name)
        and _HEADER_VALUE_PATTERN.fullmatch(value.strip())
    ):
        raise ValueError(f"Agent.headers[{name!r}] must be one line of ASCII text")
    return value.strip()
