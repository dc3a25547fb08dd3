"""The origins to which requests for an agent may be sent.

A card or a redirect often contains the agent's address inside its container or behind its proxy.
Requests go only to origins that the application configured, so such a URL is rewritten to one.
"""

import ipaddress
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit, urlunsplit

from ..errors import AgentError
from ..redaction import redact_url
from .urls import get_origin, is_same_origin

# Domain suffixes that are reserved for private networks or cannot be delegated in public DNS.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc", ".localdomain", ".home.arpa")


class AllowedOrigins(NamedTuple):
    agent_url: str
    extra_origins: tuple[str, ...]

    def is_allowed(self, url: str) -> bool:
        """Return True if `url` can be requested without rewriting."""
        return any(is_same_origin(url, origin) for origin in self._list_origins())

    def find_origin(self, url: str) -> str | None:
        """Return the allowed origin that `url` maps to, or None."""
        if get_origin(url) is None:
            return None
        origins, host = self._list_origins(), urlsplit(url).hostname or ""
        exact_matches = (origin for origin in origins if is_same_origin(url, origin))
        host_matches = (origin for origin in origins if urlsplit(origin).hostname == host)
        return (
            next(exact_matches, None)
            or next(host_matches, None)
            or (origins[0] if _is_private_host(host) else None)
        )

    def rewrite_url(self, url: str, base_path: str) -> str:
        """Return `url` on an allowed origin, or raise AgentError.

        If it moves to the agent's origin, its path stays under `base_path`. Behind a gateway that
        routes by prefix, any other path belongs to another agent.
        """
        if (origin := self.find_origin(url)) is None:
            raise self._build_error(url)
        _, _, path, query, _ = urlsplit(url)
        if not self.is_allowed(url) and origin == get_origin(self.agent_url):
            resolved_path = path and urlsplit(urljoin(origin, f"/.{path}")).path  # Without "..".
            path = _join_paths(base_path, resolved_path)
        return origin + urlunsplit(("", "", path, query, ""))

    def _list_origins(self) -> list[str]:
        """Return the origins, that of `agent_url` first. An https agent has no http origins."""
        scheme = "https:" if self.agent_url.startswith("https:") else "http"
        urls = self.agent_url, *self.extra_origins
        return [get_origin(url) or url for url in urls if url.startswith(scheme)]

    def _build_error(self, url: str) -> AgentError:
        message_prefix = f"{redact_url(self.agent_url)} refers to {redact_url(url)}"
        if (origin := get_origin(url)) is None:
            return AgentError(f"{message_prefix}, which is not a valid http or https URL")
        if self.agent_url.startswith("https:"):
            origin = origin.replace("http:", "https:", 1)
        return AgentError(
            f"{message_prefix}, which is not an allowed origin; to allow it, "
            f"use Agent(..., extra_origins=[{redact_url(origin)!r}])"
        )


def _join_paths(base_path: str, path: str) -> str:
    """Append `path` to `base_path`, without the leading segments that already end `base_path`."""
    segments = base_path.split("/")[1:]
    for index in range(len(segments)):
        if f"{path}/".startswith(f"/{'/'.join(segments[index:])}/"):
            return "/".join(["", *segments[:index]]) + path
    return base_path + path


def _is_private_host(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        host = host.rstrip(".")
        return "." not in host or host.endswith(_PRIVATE_SUFFIXES)
