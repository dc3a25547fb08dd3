"""Agent card parsing (interfaces, capabilities, signing metadata) and interface selection."""

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qs, urlencode, urljoin, urlsplit

from pydantic.alias_generators import to_snake

from ..errors import AgentError
from ..redaction import quote_redacted, redact_url
from .card_model import AgentCard
from .origins import AllowedOrigins
from .urls import get_base_path

SIGNED_PUSH_EXTENSION = "urn:a2a-receiver:signed-push:v1"

_SUPPORTED_PROTOCOLS = ("JSONRPC 1.0", "HTTP+JSON 1.0", "JSONRPC 0.3", "HTTP+JSON 0.3")
_VERSION_PATTERN = re.compile(r"[vV]?([0-9]+)[\w.-]{0,20}", re.ASCII)


@dataclass(frozen=True)
class Interface:
    """One endpoint of an agent."""

    url: str = field(repr=False)
    protocol: str
    """The binding and dialect, such as "JSONRPC 1.0". 1.x is normalized to 1.0, and 0.x to 0.3."""
    version: str
    """The version as the card spells it."""
    tenant: str | None = None
    is_rewritten: bool = False
    """Whether `url` replaces an internal address in the card."""

    @property
    def is_1_x(self) -> bool:
        return self.protocol.endswith(" 1.0")

    @property
    def is_rest(self) -> bool:
        return self.protocol.startswith("HTTP+JSON")

    @property
    def is_streaming_only(self) -> bool:
        """Whether `url` is the endpoint of the streaming send only, as in Agno's cards."""
        return not self.is_rest and self.url.partition("?")[0].endswith("/message:stream")


@dataclass
class Negotiation:
    """What the endpoint's responses have shown that it accepts."""

    version: str | None = None
    accepts_a2a_media_type: bool = False


@dataclass(frozen=True)
class Card:
    url: str = field(repr=False)
    """The URL from which the card was requested, before redirects."""
    document: object = field(repr=False)
    base_path: str
    """The path that served the card."""
    name: str | None
    interfaces: tuple[Interface, ...]
    supports_push: bool
    supports_streaming: bool
    required_extensions: frozenset[str]
    jwks_uri: str | None = field(repr=False)
    algorithms: frozenset[str] | None
    security_schemes: tuple[str, ...]
    """A description of each scheme, such as "bearer (http Bearer)"."""
    token_url: str | None = field(repr=False)
    """The token endpoint of an OAuth 2 client credentials flow."""
    negotiation: Negotiation = field(default_factory=Negotiation)

    def to_model(self) -> AgentCard:
        return AgentCard.model_validate(deepcopy(self.document))

    def supports_subscription(self, origins: AllowedOrigins) -> bool:
        """Return True if the interface selected for `origins` supports task subscriptions.

        0.3 is excluded because a2a-sdk 0.3 corrupts the artifacts of a task with a subscriber.
        """
        interface = self.select_interface(origins)
        return self.supports_streaming and interface.is_1_x and not interface.is_streaming_only

    def select_interface(self, origins: AllowedOrigins) -> Interface:
        """Return the preferred interface, with its URL rewritten to an allowed origin."""
        return _select_interface(self.interfaces, origins, self.base_path)


@lru_cache(maxsize=1024)  # Called for every request.
def _select_interface(
    interfaces: tuple[Interface, ...], origins: AllowedOrigins, base_path: str
) -> Interface:
    """Return the best supported interface, or raise AgentError.

    The ranking is: an allowed origin, then a rewritable origin, then 1.x, then card order.
    """
    supported = [
        interface for interface in interfaces if interface.protocol in _SUPPORTED_PROTOCOLS
    ]
    if not supported:
        protocols = quote_redacted(
            ", ".join(interface.protocol for interface in interfaces) or "no interface"
        )
        raise AgentError(
            f"the card of {redact_url(origins.agent_url)} declares {protocols}; "
            f"the supported protocols are {', '.join(_SUPPORTED_PROTOCOLS)}"
        )

    def rank_interface(interface: Interface) -> tuple[bool, ...]:
        return (
            origins.is_allowed(interface.url),
            bool(origins.find_origin(interface.url)),
            interface.is_1_x,
            interface.protocol != "HTTP+JSON 0.3",  # Its errors have no codes.
        )

    selected = max(supported, key=rank_interface)
    url = _add_qualifier(origins.rewrite_url(selected.url, base_path), origins.agent_url)
    return replace(selected, url=url, is_rewritten=not origins.is_allowed(selected.url))


def _add_qualifier(url: str, agent_url: str) -> str:
    """Return `url` with the `qualifier` of `agent_url`, which selects a version on AgentCore."""
    if not (qualifiers := parse_qs(urlsplit(agent_url).query).get("qualifier")):
        return url
    base_url, _, query = url.partition("?")
    pairs = [pair for pair in query.split("&") if pair and not pair.startswith("qualifier=")]
    return f"{base_url}?{'&'.join([*pairs, urlencode({'qualifier': qualifiers[0]})])}"


def read_card(document: object, url: str, final_url: str) -> Card:
    """Parse the 1.x or 0.3 card requested from `url`, or raise ValueError.

    Relative URLs are resolved against `final_url`, the URL after redirects.
    """
    interfaces = tuple(_parse_interfaces(document, final_url))
    if not interfaces and not _get_field(document, "name", str):
        raise ValueError("the document has no name and no interface")
    capabilities = _get_field(document, "capabilities", dict)
    extensions = _get_field(capabilities, "extensions", list) or []
    required_uris = (
        _get_field(extension, "uri", str)
        for extension in extensions
        if _get_flag(extension, "required")
    )
    security_sections = list(_iter_security_sections(document, extensions))
    jwks_uri = next(
        filter(None, (_get_field(section, "jwksUri", str) for section in security_sections)), None
    )
    algorithm_names = next(
        filter(
            None, (_get_field(section, "signingAlgorithms", list) for section in security_sections)
        ),
        (),
    )
    flows = (_get_field(section, "flows", dict) for section in security_sections)
    client_flows = (_get_field(flow, "clientCredentials", dict) for flow in flows)
    token_url = next(
        filter(None, (_get_field(flow, "tokenUrl", str) for flow in client_flows)), None
    )
    return Card(
        url=url,
        document=document,
        base_path=get_base_path(final_url),
        name=_get_field(document, "name", str),
        interfaces=interfaces,
        supports_push=_get_flag(capabilities, "pushNotifications"),
        supports_streaming=_get_flag(capabilities, "streaming"),
        required_extensions=frozenset(filter(None, required_uris)),
        jwks_uri=jwks_uri and urljoin(final_url, jwks_uri.strip()),
        algorithms=frozenset(map(str, algorithm_names)) or None,
        security_schemes=tuple(_describe_security_schemes(document)),
        token_url=token_url and urljoin(final_url, token_url.strip()),
    )


def _describe_security_schemes(card: object) -> Iterator[str]:
    for name, scheme in (_get_field(card, "securitySchemes", dict) or {}).items():
        if not isinstance(scheme, dict):
            continue
        # 1.0 wraps each scheme in a field named after its type, and 0.3 has a `type` field.
        scheme_type, fields = (
            (scheme["type"], scheme) if "type" in scheme else next(iter(scheme.items()), ("", {}))
        )
        details = (_get_field(fields, key, str) for key in ("scheme", "location", "in", "name"))
        terms = [str(scheme_type).removesuffix("SecurityScheme"), *filter(None, details)]
        yield f"{name} ({' '.join(terms)})"


def _get_field(document: object, name: str, expected_type: type) -> Any:
    """Return the field `name`, in camelCase or snake_case, or None if absent or of another type."""
    if not isinstance(document, dict):
        return None
    value = document.get(name, document.get(to_snake(name)))
    return value if isinstance(value, expected_type) else None


def _get_flag(document: object, name: str) -> bool:
    return str(_get_field(document, name, object)).lower() == "true"


def _parse_interfaces(card: object, base_url: str) -> Iterator[Interface]:
    entries = [(entry, "1.0") for entry in _get_field(card, "supportedInterfaces", list) or ()]
    # Before 1.0, the card itself defined the first interface and the version of the others.
    legacy_entries = [card, *(_get_field(card, "additionalInterfaces", list) or ())]
    entries += [
        (entry, _get_field(card, "protocolVersion", str) or "0.3") for entry in legacy_entries
    ]
    for index, (entry, default_version) in enumerate(entries):
        if url := _get_field(entry, "url", str):
            binding_fields = ("protocolBinding", "transport", "preferredTransport")
            binding = next(
                filter(None, (_get_field(entry, name, str) for name in binding_fields)), "JSONRPC"
            )
            version = str(_get_field(entry, "protocolVersion", object) or default_version).strip()
            version_match = _VERSION_PATTERN.fullmatch(version)
            dialect = (
                {"0": "0.3", "1": "1.0"}.get(version_match[1], version)
                if version_match
                else version
            )
            if dialect == "0.3" and index >= len(entries) - len(legacy_entries):
                version = "0.3"  # Legacy cards predate A2A-Version; its only 0.x value is 0.3.
            binding = binding.strip().upper().replace("-", "")
            yield Interface(
                url=urljoin(base_url, url.strip()),
                protocol=f"{'HTTP+JSON' if binding == 'REST' else binding} {dialect}",
                version=version,
                tenant=_get_field(entry, "tenant", str) or None,
            )


def _iter_security_sections(card: object, extensions: list[object]) -> Iterator[object]:
    """Yield the objects in `card` that may contain `jwksUri`, `signingAlgorithms` or `flows`."""
    for scheme in (_get_field(card, "securitySchemes", dict) or {}).values():
        yield scheme
        if isinstance(scheme, dict):  # 1.0 wraps each scheme in a field named after its type.
            yield from scheme.values()
    for extension in extensions:
        if _get_field(extension, "uri", str) == SIGNED_PUSH_EXTENSION:
            yield _get_field(extension, "params", dict)
