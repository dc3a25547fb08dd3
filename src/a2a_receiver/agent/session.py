"""The cookies and the session header that a task's requests return to its agent.

Behind a load balancer, only the instance that started a task may have it.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from http.cookies import CookieError, SimpleCookie

import httpx

_SESSION_HEADER = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id"
_ROUTING_COOKIE_PATTERN = re.compile(
    r"AWSALB(TG)?(CORS)?|AWSALBAPP-\d+|AWSELB(CORS)?|GCI?LB|GAESA|ARRAffinity(SameSite)?"
    r"|ApplicationGatewayAffinity(CORS)?|ASLBSA(CORS)?|acaAffinity"
    r"|__cflb|BIGipServer.*|heroku-session-affinity|INGRESSCOOKIE|route(id)?|serverid|srv(_?id)?",
    re.IGNORECASE,
)
"""The default or conventional cookie names of load balancers. Any other may be a credential."""
_VALUE_PATTERN = re.compile(r"[!-:<-~]{1,4096}")
_MAX_VALUES = 50


class Session:
    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        """The value of each cookie, and of `_SESSION_HEADER`. It is replaced, never modified."""
        self._stored_routing: dict[str, str] = {}

    def get_routing(self) -> dict[str, str]:
        """Return the values that are safe to store for other processes."""
        return {
            name: value
            for name, value in self._values.items()
            if name == _SESSION_HEADER or _ROUTING_COOKIE_PATTERN.fullmatch(name)
        }

    def add_routing(self, routing: dict[str, str]) -> None:
        """Apply the stored `routing`, if it has changed since the last call."""
        if routing != self._stored_routing:
            self._values, self._stored_routing = self._values | routing, routing

    def record_response(self, headers: httpx.Headers) -> None:
        values = dict(self._values)
        if session_id := headers.get(_SESSION_HEADER):
            values[_SESSION_HEADER] = session_id
        for header_value in headers.get_list("Set-Cookie"):
            # Only the first pair is parsed, since `SimpleCookie` fails on unknown attributes.
            pair, _, attributes = header_value.partition(";")
            with suppress(CookieError):
                for name, cookie in SimpleCookie(pair).items():
                    is_deleted = re.search(
                        r"(?i)max-age=(0|-\d+)\b|expires=[^;]*\b1970\b", attributes
                    )
                    values[name] = "" if is_deleted else cookie.coded_value
        valid_items = [item for item in values.items() if _VALUE_PATTERN.fullmatch(item[1])]
        self._values = dict(valid_items[:_MAX_VALUES])

    def build_headers(self, configured_headers: Mapping[str, str]) -> dict[str, str]:
        """Return the headers for a request. The values in `configured_headers` take precedence."""
        if not (values := self._values):
            return {}
        configured, headers = httpx.Headers(configured_headers), {}
        if _SESSION_HEADER in values and _SESSION_HEADER not in configured:
            headers[_SESSION_HEADER] = values[_SESSION_HEADER]
        if pairs := [
            f"{name}={value}" for name, value in values.items() if name != _SESSION_HEADER
        ]:
            headers["Cookie"] = "; ".join([*configured.get_list("Cookie"), *pairs])
        return headers
