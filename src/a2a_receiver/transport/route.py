"""Selects the proxy and the TLS configuration of a connection."""

import ipaddress
import socket
import ssl
import urllib.request
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpcore
import httpx

_KEEPALIVE_OPTIONS = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3))
        if hasattr(socket, name)
    ),
]
"""Detect a dead peer within a minute, and keep a NAT's entry for a slow response alive."""


class ProxyConfigurationError(Exception):
    """The proxy setting is unusable. The message contains no secret."""


class Route(NamedTuple):
    """Requests with equal routes can share a connection."""

    scheme: str
    host: str
    port: int | None
    ssl_context: ssl.SSLContext | None
    proxy: str | None

    def __repr__(self) -> str:  # The proxy URL may contain a password.
        return f"Route({self.host})"

    def load_options(self) -> dict[str, Any]:
        """Return the arguments of an httpcore pool. This reads files, so it blocks."""
        proxy = self.proxy or self._get_environment_proxy()
        is_secure = self.scheme == "https"
        return {
            "ssl_context": (self.ssl_context or _load_default_context()) if is_secure else None,
            "proxy": self._build_proxy(proxy) if proxy else None,
            "socket_options": _KEEPALIVE_OPTIONS,
        }

    def _get_environment_proxy(self) -> str | None:
        proxies = urllib.request.getproxies()
        proxy = proxies.get(self.scheme) or proxies.get("all")
        exclusions = filter(None, map(str.strip, proxies.get("no", "").lower().split(",")))
        if not proxy or any(map(self._is_excluded_by, exclusions)):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    def _is_excluded_by(self, entry: str) -> bool:
        """Return True if one `entry` of NO_PROXY matches this route."""
        with suppress(ValueError):
            return ipaddress.ip_address(self.host) in ipaddress.ip_network(entry, strict=False)
        try:
            url = urlsplit(entry if "://" in entry else f"all://{entry}")
            pattern, port = url.hostname or "*", url.port
        except ValueError:
            return False
        route_port = self.port or (443 if self.scheme == "https" else 80)
        if url.scheme not in ("all", self.scheme) or port not in (None, route_port):
            return False
        domain = pattern.removeprefix("*")
        includes_subdomains = pattern.startswith("*") or "://" not in entry
        is_subdomain = self.host.endswith(f".{domain.removeprefix('.')}")
        return domain in ("", self.host) or (includes_subdomains and is_subdomain)

    def _build_proxy(self, url: str) -> httpcore.Proxy:
        source = "Agent(proxy=...)" if self.proxy else "HTTP_PROXY, HTTPS_PROXY or ALL_PROXY"
        try:
            proxy = httpx.Proxy(url)
        except ValueError, httpx.InvalidURL:
            raise ProxyConfigurationError(f"{source} is not an http, https or socks5 URL") from None
        if proxy.url.scheme.startswith("socks") and not find_spec("socksio"):
            raise ProxyConfigurationError(
                f"{source} names a SOCKS proxy, which needs: pip install 'httpx[socks]'"
            )
        context = _load_default_context() if proxy.url.scheme == "https" else None
        return httpcore.Proxy(convert_url(proxy.url), auth=proxy.raw_auth, ssl_context=context)


def convert_url(url: httpx.URL) -> httpcore.URL:
    return httpcore.URL(
        scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
    )


@cache
def _load_default_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()
