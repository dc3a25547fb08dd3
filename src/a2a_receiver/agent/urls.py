"""URL normalization and comparison."""

import ipaddress
import re
from functools import lru_cache
from urllib.parse import urlsplit

CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_PLATFORM_CARD_PATTERN = re.compile(r"/(v1/card|agentCard/v[\d.]+)$")
_DEFAULT_PORTS = {"http": 80, "https": 443}


@lru_cache(maxsize=1024)
def get_origin(url: str) -> str | None:
    """Return the normalized origin of `url`, or None if it is not http(s) or has credentials."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        return None
    # URL parsers disagree about backslashes and control characters, so reject them.
    if re.search(r"[\\\s@]", parts.netloc) or not url.isprintable():
        return None
    if parts.scheme not in _DEFAULT_PORTS or not host:
        return None
    port_suffix = "" if port in (None, _DEFAULT_PORTS[parts.scheme]) else f":{port}"
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{port_suffix}"


@lru_cache(maxsize=1024)
def _get_comparable_origin(url: str) -> tuple[str, str | None, int | None] | None:
    """Return `(scheme, host, port)`, with loopback and unspecified addresses as `localhost`."""
    if (origin := get_origin(url)) is None:
        return None
    parts = urlsplit(origin)
    try:
        address = ipaddress.ip_address(parts.hostname or "")
    except ValueError:
        return parts.scheme, parts.hostname, parts.port
    is_local = address.is_loopback or address.is_unspecified
    return parts.scheme, "localhost" if is_local else parts.hostname, parts.port


def is_same_origin(url: str, other_url: str) -> bool:
    origin = _get_comparable_origin(url)
    return origin is not None and origin == _get_comparable_origin(other_url)


@lru_cache(maxsize=1024)
def get_url_aliases(url: str) -> frozenset[str]:
    """Return the `iss` or `aud` claim values that identify `url`."""
    return frozenset({url, url.partition("?")[0], get_origin(url) or url})


def normalize_url(url: str) -> str:
    """Return the normalized base URL, or raise a ValueError that omits any password."""
    if not isinstance(url, str):
        raise TypeError(f"expected a URL, not {type(url).__name__}")
    url = url.strip()
    if "?" in url or "#" in url:
        raise ValueError("a base URL must have no query or fragment")
    if "@" in url and get_origin(url) is None:
        raise ValueError(
            "a URL must not contain a user name or password; "
            "pass an agent's credentials in Agent(headers=...) or Agent(auth=...)"
        )
    if (origin := get_origin(url)) is None:
        raise ValueError(f"{url!r} is not an absolute URL, such as 'https://example.com/a2a'")
    return origin + urlsplit(url).path.rstrip("/")


def normalize_agent_url(url: str) -> str:
    """Return the normalized agent URL for a base URL or a well-known card URL."""
    if not isinstance(url, str):
        raise TypeError(f"expected an agent's URL, not {type(url).__name__}")
    base_url, _, query = url.strip().partition("#")[0].partition("?")
    if not query.isprintable():
        raise ValueError("the query of an agent's URL must not contain control characters")
    base_url = normalize_url(base_url)
    for path in CARD_PATHS:
        base_url = base_url.removesuffix(path)
    return f"{base_url}?{query}" if query else base_url


@lru_cache(maxsize=1024)
def get_agent_key(url: str) -> str:
    """Return the stored key of the agent at `url`. All loopback addresses map to one host."""
    scheme, host, port = _get_comparable_origin(url) or ("", "", None)
    parts = urlsplit(url)
    query = parts.query and "?" + "&".join(sorted(parts.query.split("&")))
    host = f"[{host}]" if host and ":" in host else host
    return f"{scheme}://{host}{f':{port}' if port else ''}{parts.path}{query}"


def is_card_url(url: str) -> bool:
    """Return True if the last path segment of `url` names a card and not a directory."""
    return urlsplit(url).path.lower().endswith((".json", "card"))


def get_base_path(card_url: str) -> str:
    """Return the path under which `card_url` serves a card, without a trailing slash."""
    path, is_well_known, _ = urlsplit(card_url).path.partition("/.well-known/")
    if (platform_path := _PLATFORM_CARD_PATTERN.sub("", path)) != path:
        return platform_path
    return (
        path.rpartition("/")[0] if is_card_url(card_url) and not is_well_known else path.rstrip("/")
    )
