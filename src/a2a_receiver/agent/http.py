"""HTTP requests to one agent: credential scope, redirects and timeouts."""

from copy import copy
from urllib.parse import urljoin, urlsplit

import httpx
from msgspec.structs import replace

from ..errors import AgentError
from ..redaction import redact_url
from ..runtime.base import Runtime
from ..transport.exchange import fetch_response
from ..transport.messages import Auth, HttpRequest, HttpResponse, Transport
from .config import Agent, get_allowed_origins
from .responses import parse_response
from .urls import get_base_path, is_same_origin

_MAX_REDIRECTS = 5
_NO_CACHE_HEADERS = {"Cache-Control": "no-cache", "Pragma": "no-cache"}


class AgentHttp:
    """An HTTP client with `timeout` seconds per request and `total_timeout` for all requests."""

    def __init__(
        self,
        runtime: Runtime,
        default_transport: Transport,
        agent: Agent,
        total_timeout: float,
        timeout: float,
        auth: Auth | None,
    ) -> None:
        self.agent = agent
        self.runtime = runtime
        self._default_transport = default_transport
        self._remaining_seconds = total_timeout
        self._timeout = timeout
        self._auth = auth or agent.auth

    async def fetch_response(
        self, url: str, max_bytes: int, headers: dict[str, str], *, bypass_cache: bool
    ) -> tuple[HttpResponse, str]:
        """GET `url`, and return the response and the final URL after redirects."""
        headers = headers | _NO_CACHE_HEADERS if bypass_cache else headers
        request = HttpRequest("GET", url, headers, None, max_bytes)
        return await self._send_with_redirects(request, credential_url=self.agent.url)

    async def send_request(self, request: HttpRequest) -> HttpResponse:
        """Send `request` to the agent's endpoint, with credentials."""
        return (await self._send_with_redirects(request, credential_url=request.url))[0]

    def copy_with_credentials_of(self, sent_request: httpx.Request) -> AgentHttp:
        """Return a client that sends the headers of `sent_request` instead of running `auth`."""

        def add_credentials(request: httpx.Request) -> httpx.Request:
            request.headers = httpx.Headers({**sent_request.headers, **request.headers})
            if not request.content:
                request.headers.pop("Content-Length", None)
            return request

        client = copy(self)
        client._auth = add_credentials
        return client

    def parse_response(self, description: str, response: HttpResponse) -> object:
        """Return the JSON body of `response`, or raise the AgentError that it reports."""
        return parse_response(description, response, self.agent, self.runtime.now())

    async def _send_with_redirects(
        self, request: HttpRequest, credential_url: str
    ) -> tuple[HttpResponse, str]:
        started_at = self.runtime.monotonic()
        deadline, url = started_at + min(self._timeout, self._remaining_seconds), request.url
        # With any other redirect status the POST may have been processed, so it is not resent.
        redirect_statuses = (307, 308) if request.method == "POST" else (301, 302, 303, 307, 308)
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                remaining_seconds = max(0.001, deadline - self.runtime.monotonic())
                prepared_request = self._prepare_request(
                    request, url, credential_url, remaining_seconds
                )
                response = await fetch_response(
                    self.runtime, self._default_transport, prepared_request
                )
                if response.status not in redirect_statuses or "Location" not in response.headers:
                    return response, url
                url = self._resolve_redirect(request, url, response)
                if request.read_timeout:  # Time spent waiting counts against read_timeout only.
                    deadline = self.runtime.monotonic() + self._timeout
        finally:
            self._remaining_seconds -= self.runtime.monotonic() - started_at
        error_message = f"{redact_url(request.url)} redirects more than {_MAX_REDIRECTS} times"
        raise AgentError(error_message, status=response.status)

    def _prepare_request(
        self, request: HttpRequest, url: str, credential_url: str, timeout: float
    ) -> HttpRequest:
        """Return `request` with the agent's settings, and credentials for a same-origin `url`."""
        agent, sends_credentials = self.agent, is_same_origin(url, credential_url)
        public_headers = {
            name: value for name, value in request.headers.items() if name != "Cookie"
        }
        return replace(
            request,
            url=url,
            timeout=timeout,
            headers={**agent.headers, **request.headers} if sends_credentials else public_headers,
            auth=self._auth if sends_credentials else None,
            ssl_context=agent.ssl_context,
            proxy=agent.proxy,
            transport=agent.transport,
        )

    def _resolve_redirect(self, request: HttpRequest, url: str, response: HttpResponse) -> str:
        message_prefix = f"{request.method} {redact_url(url)} got HTTP {response.status}"
        base_path = get_base_path(self.agent.url)
        if not f"{urlsplit(url).path}/".startswith(f"{base_path}/"):
            base_path = ""
        try:
            location = urljoin(url, response.headers["Location"])
            next_url = (
                location
                if is_same_origin(location, request.url)
                else get_allowed_origins(self.agent).rewrite_url(location, base_path)
            )
        except ValueError:
            raise AgentError(
                f"{message_prefix} with an invalid Location header", status=response.status
            ) from None
        except AgentError as error:
            raise AgentError(f"{message_prefix}: {error}", status=response.status) from None
        if next_url == url != location:
            preserves_tls = location.startswith("https:") or not url.startswith("https:")
            hint = "; if that is the agent, use it as the agent URL" if preserves_tls else ""
            raise AgentError(
                f"{message_prefix}, redirecting to {redact_url(location)}{hint}",
                status=response.status,
            )
        return next_url
