"""OAuth 2 client credentials, as an httpx auth for blocking and async receivers."""

import asyncio
import json
import math
import threading
import time
from collections.abc import AsyncGenerator, Collection, Generator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote_plus
from weakref import WeakKeyDictionary

import httpx

from .errors import AgentError
from .redaction import quote_redacted, redact_url
from .transport.messages import TOKEN_URL_EXTENSION

__all__ = ["ClientCredentials"]

_RENEWAL_FRACTION = 0.9
"""The fraction of a token's lifetime after which it is renewed."""


class _Token(NamedTuple):
    authorization: str
    renew_at: float

    def __repr__(self) -> str:  # Error reporters print local variables.
        return "Token"


class ClientCredentials(httpx.Auth):
    """Obtains, caches and renews an access token. Concurrent requests share one token request.

    `token_url` defaults to that of the agent's card, if it is on one of the agent's allowed
    origins. The card itself is then requested without a token.
    """

    def __init__(
        self,
        client_id: str,
        client_secret: str,
        *,
        token_url: str | None = None,
        scopes: Collection[str] = (),
    ) -> None:
        self._client_auth = httpx.BasicAuth(quote_plus(client_id), quote_plus(client_secret))
        self._token_url = token_url
        self._scope = scopes if isinstance(scopes, str) else " ".join(scopes)
        self._tokens: dict[str, _Token] = {}
        self._lock = threading.Lock()
        self._async_locks = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()

    def sync_auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response]:
        """Send `request` with a token, and once more with a new token after a 401."""
        if (token_url := self._get_token_url(request)) is None:
            yield request
            return
        token = None
        for _ in range(2):
            with self._lock:
                if token_request := self._build_token_request(token_url, rejected_token=token):
                    response = yield token_request
                    self._store_token(token_url, response, response.read())
                token = self._add_token(token_url, request)
            if (yield request).status_code != 401:
                return

    async def async_auth_flow(
        self, request: httpx.Request
    ) -> AsyncGenerator[httpx.Request, httpx.Response]:
        """Like `sync_auth_flow`, with a lock that does not block the event loop."""
        if (token_url := self._get_token_url(request)) is None:
            yield request
            return
        token, lock = None, self._async_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        for _ in range(2):
            async with lock:
                if token_request := self._build_token_request(token_url, rejected_token=token):
                    response = yield token_request
                    self._store_token(token_url, response, await response.aread())
                token = self._add_token(token_url, request)
            if (yield request).status_code != 401:
                return

    def _get_token_url(self, request: httpx.Request) -> str | None:
        """Return None for a request that precedes the card, if the card must supply the URL."""
        if self._token_url or TOKEN_URL_EXTENSION not in request.extensions:
            return self._token_url
        if (token_url := request.extensions[TOKEN_URL_EXTENSION]) is None:
            raise AgentError(
                "the card names no token URL on an allowed origin; "
                "pass ClientCredentials(token_url=...)"
            )
        return str(token_url)

    def _build_token_request(
        self, token_url: str, rejected_token: _Token | None
    ) -> httpx.Request | None:
        """Return None if the cached token is usable."""
        token = self._tokens.get(token_url)
        if token and token is not rejected_token and time.time() < token.renew_at:
            return None
        form = {"grant_type": "client_credentials"} | (
            {"scope": self._scope} if self._scope else {}
        )
        request = httpx.Request(
            "POST", token_url, data=form, headers={"Accept": "application/json"}
        )
        return next(self._client_auth.auth_flow(request))

    def _store_token(self, token_url: str, response: httpx.Response, body: bytes) -> None:
        document: Any = None
        with suppress(ValueError):
            document = json.loads(body)
        match document:
            case {"access_token": str(access_token)} if response.is_success:
                lifetime = math.inf
                with suppress(KeyError, TypeError, ValueError):
                    lifetime = float(document["expires_in"])
                renew_at = time.time() + _RENEWAL_FRACTION * lifetime
                self._tokens[token_url] = _Token(f"Bearer {access_token}", renew_at)
                return
            case {
                "error": error_code
            }:  # The description is omitted, since it may quote the secret.
                cause = quote_redacted(error_code)
            case _:
                cause = "no access_token"
        raise AgentError(f"{redact_url(token_url)} returned HTTP {response.status_code}: {cause}")

    def _add_token(self, token_url: str, request: httpx.Request) -> _Token:
        token = self._tokens[token_url]
        request.headers["Authorization"] = token.authorization
        return token
