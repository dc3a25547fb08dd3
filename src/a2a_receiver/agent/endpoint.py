"""The endpoint selected from an agent's card: it builds requests and unwraps their results."""

from urllib.parse import urlsplit
from uuid import uuid4

from .. import telemetry
from ..errors import TASK_NOT_FOUND, UNAUTHENTICATED, AgentError
from ..redaction import quote_redacted, redact_url
from ..settings import Settings
from ..transport.messages import TOKEN_URL_EXTENSION, HttpRequest, HttpResponse
from .card import SIGNED_PUSH_EXTENSION, Card
from .config import get_allowed_origins
from .encoding import A2A_MEDIA_TYPE, Json, Operation, encode_request, get_method_name
from .http import AgentHttp
from .responses import CODES_BY_REASON
from .rest_0_3 import convert_response
from .session import Session
from .urls import is_same_origin

_REWRITTEN_ENDPOINT_HINT = (
    "that URL replaces an internal address in the card; if the endpoint is elsewhere, "
    "pass a card that names it as Agent(card=...)"
)


class Endpoint:
    def __init__(self, http: AgentHttp, card: Card, settings: Settings) -> None:
        self.card = card
        origins = get_allowed_origins(http.agent)
        self.interface = card.select_interface(origins)
        self.headers: dict[str, str] = {}
        """Additional headers for every request, such as `traceparent`."""
        self.session = Session()
        self.response_timeout = settings.response_timeout
        self._http = http
        # It receives the client secret, so it is neither rewritten nor trusted on another origin.
        self._token_url = (
            card.token_url if card.token_url and origins.is_allowed(card.token_url) else None
        )
        self._max_response_bytes = settings.max_response_bytes
        # This library implements the signed push extension, so it needs no configuration.
        builtin_extensions = card.required_extensions & {SIGNED_PUSH_EXTENSION}
        self._extensions = list(dict.fromkeys([*http.agent.extensions, *builtin_extensions]))

    async def negotiate_version(self) -> None:
        """Choose the `A2A-Version` if the card spells it otherwise than as major and minor.

        The .NET SDK accepts only the specified form, and @a2a-js/sdk only its card's spelling.
        """
        negotiation, card_version = self.card.negotiation, self.interface.version
        version = ".".join([*card_version.lstrip("vV").split("."), "0"][:2])
        if negotiation.version or version == card_version:
            return
        request = self.build_request("get", {"id": str(uuid4())})
        request.headers = {**request.headers, "A2A-Version": version}
        try:
            self._http.parse_response("the get call to", await self._http.send_request(request))
        except AgentError as error:
            if error.code == CODES_BY_REASON["VERSION_NOT_SUPPORTED"]:
                version = card_version
            elif error.code != TASK_NOT_FOUND and error.status != 404:
                return  # Inconclusive, so the next client tries again.
        negotiation.version = version

    def build_request(self, operation: Operation, params: Json) -> HttpRequest:
        method, url, headers, body = encode_request(
            self.interface, operation, params, self._extensions, self.card.negotiation
        )
        headers |= self.session.build_headers(self._http.agent.headers)
        if telemetry.is_enabled():
            telemetry.set_a2a_attributes(self._build_span_attributes(operation, params))
        request = HttpRequest(method, url, self.headers | headers, body, self._max_response_bytes)
        request.extensions = {TOKEN_URL_EXTENSION: self._token_url}
        return request

    def _build_span_attributes(self, operation: Operation, params: Json) -> dict[str, str | None]:
        message = params.get("message", {})
        return {
            "a2a.method.name": get_method_name(operation),
            "a2a.protocol.version": self.interface.protocol.partition(" ")[2],
            "a2a.task.id": message.get("taskId") or params.get("taskId") or params.get("id"),
            "a2a.message.id": message.get("messageId"),
            "gen_ai.agent.name": self.card.name,
            "server.address": urlsplit(self.interface.url).hostname,
        }

    def parse_result(self, operation: Operation, response: HttpResponse) -> object:
        if operation == "send":
            self._record_cookies(response)
        try:
            document = self._http.parse_response(f"the {operation} call to", response)
        except AgentError as error:
            is_missing_endpoint = error.code is None and error.status in (200, 404, 405)
            if is_missing_endpoint and self.interface.is_rewritten:
                error.add_hint(_REWRITTEN_ENDPOINT_HINT)
            if (
                error.status == 401 or error.code == UNAUTHENTICATED
            ) and self.card.security_schemes:
                schemes = quote_redacted(", ".join(self.card.security_schemes))
                error.add_hint(f"the card's security schemes are {schemes}")
            raise
        # After an error, such as an unknown task, the cookies may select the wrong instance.
        self._record_cookies(response)
        if not self.interface.is_rest:
            return document.get("result") if isinstance(document, dict) else document
        if response.headers.get("Content-Type", "").startswith(A2A_MEDIA_TYPE):
            self.card.negotiation.accepts_a2a_media_type = True
        return document if self.interface.is_1_x else convert_response(document)

    def build_response_error(self, reason: object) -> AgentError:
        error_message = f"the response from {redact_url(self.interface.url)} is invalid: {reason}"
        return AgentError(error_message, refused=False)

    def _record_cookies(self, response: HttpResponse) -> None:
        if is_same_origin(str(response.request.url), self.interface.url):  # Not after a redirect.
            self.session.record_response(response.headers)

    def get_missing_extensions(self) -> list[str]:
        """Return the extension URIs that the card requires and the requests do not declare."""
        headers = self._http.agent.headers
        header_uris = "".join(headers[name] for name in headers if "a2a-extensions" in name.lower())
        missing_uris = self.card.required_extensions.difference(self._extensions)
        return sorted(uri for uri in missing_uris if uri not in header_uris)
