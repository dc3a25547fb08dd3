"""Parsing of an agent's responses, and conversion of its errors to `AgentError`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from urllib.parse import unquote

from .. import errors
from ..errors import AgentError
from ..redaction import quote_redacted, redact_secrets, redact_url
from ..transport.messages import HttpResponse
from ..wire.parsing import read_json
from .config import Agent

CODES_BY_REASON = {
    "TASK_NOT_FOUND": errors.TASK_NOT_FOUND,
    "TASK_NOT_CANCELABLE": errors.NOT_CANCELABLE,
    "PUSH_NOTIFICATION_NOT_SUPPORTED": errors.PUSH_NOT_SUPPORTED,
    "UNSUPPORTED_OPERATION": errors.UNSUPPORTED_OPERATION,
    "CONTENT_TYPE_NOT_SUPPORTED": errors.CONTENT_TYPE_NOT_SUPPORTED,
    "INVALID_AGENT_RESPONSE": -32006,
    "EXTENDED_AGENT_CARD_NOT_CONFIGURED": -32007,
    "EXTENSION_SUPPORT_REQUIRED": -32008,
    "VERSION_NOT_SUPPORTED": -32009,
    "INVALID_REQUEST": errors.INVALID_REQUEST,
    "METHOD_NOT_FOUND": errors.METHOD_NOT_FOUND,
    "INVALID_PARAMS": errors.INVALID_PARAMS,
    "INTERNAL_ERROR": errors.INTERNAL_ERROR,
    "PARSE_ERROR": -32700,
    "UNAUTHENTICATED": errors.UNAUTHENTICATED,
    "UNAUTHORIZED": errors.UNAUTHORIZED,
}
"""Maps HTTP+JSON error reasons to JSON-RPC error codes."""

_ERROR_TEXT_FIELDS = (
    "message",
    "detail",
    "error_description",
    "data",
    "details",
    "title",
    "errors",
)
_PUBLIC_HEADERS = {
    *("host", "accept", "accept-encoding", "user-agent", "content-type", "content-length"),
    *("a2a-version", "a2a-extensions", "x-a2a-extensions", "cache-control", "pragma"),
}
_MAX_RETRY_AFTER = 3600
_MIN_SECRET_LENGTH = 4
_MAX_ERROR_TEXT_LENGTH = 65536


def is_credential_error(status: int | None, code: int | None) -> bool:
    return status in (401, 403) or code in (errors.UNAUTHENTICATED, errors.UNAUTHORIZED)


def parse_response(description: str, response: HttpResponse, agent: Agent, now: float) -> object:
    """Return the JSON body of `response`, or raise AgentError prefixed with `description`."""
    try:
        document = read_json(response.body)
    except ValueError as error:
        if response.status < 300:
            error_text = quote_redacted(_decode_body(response), _list_request_secrets(response))
            summary = _format_response_summary(description, response)
            error_message = f"{summary} with a body that is not JSON ({error}): {error_text}"
            raise AgentError(error_message, refused=False, status=response.status) from None
        document = None
    if response.status >= 300 or (isinstance(document, dict) and document.get("error")):
        raise _build_error_response(description, response, document, agent, now)
    return document


def _format_response_summary(description: str, response: HttpResponse) -> str:
    return f"{description} {redact_url(str(response.request.url))} got HTTP {response.status}"


def _build_error_response(
    description: str, response: HttpResponse, document: object, agent: Agent, now: float
) -> AgentError:
    code = _parse_error_code(document)
    error_text = ": ".join(dict.fromkeys(_iter_error_texts(document))) or _decode_body(response)
    error_text = redact_secrets(
        error_text, _list_request_secrets(response), max_length=_MAX_ERROR_TEXT_LENGTH
    )
    error_message = _format_response_summary(description, response)
    if code is not None:
        error_message += f", error {code}"
    if error_text:
        error_message += f" {quote_redacted(error_text)}"
    if is_credential_error(response.status, code):
        error_message += "; check the credentials in Agent(headers=...) or Agent(auth=...)"
        if agent.auth_for:
            error_message += ", or those that auth_for returns for task requests"
    return AgentError(
        error_message,
        refused=False,
        status=response.status,
        code=code,
        retry_after=_parse_retry_after(response.headers.get("Retry-After", "").strip(), now),
    )


def _parse_error_code(document: object) -> int | None:
    error_object = document.get("error", document) if isinstance(document, dict) else None
    match error_object:
        case {"code": int(code)} if code < 0:
            return code
        case {"details": list(details)}:
            reasons = (str(detail.get("reason")) for detail in details if isinstance(detail, dict))
            return next(filter(None, map(CODES_BY_REASON.get, reasons)), None)
    return None


def _iter_error_texts(error_object: object) -> Iterator[str]:
    """Yield the error text from each field of `error_object` that servers use for it."""
    if isinstance(error_object, str):
        yield error_object
    elif isinstance(error_object, dict):
        yield from _iter_error_texts(error_object.get("error"))
        for value in map(error_object.get, _ERROR_TEXT_FIELDS):
            if isinstance(value, list):
                value = [detail for detail in value if not _is_redundant_detail(detail)]
            if value:
                yield value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_redundant_detail(detail: object) -> bool:
    is_reason = isinstance(detail, dict) and str(detail.get("reason")) in CODES_BY_REASON
    return is_reason and isinstance(detail, dict) and not detail.get("metadata")


def _decode_body(response: HttpResponse) -> str:
    return " ".join(response.body[:_MAX_ERROR_TEXT_LENGTH].decode(errors="replace").split())


def _list_request_secrets(response: HttpResponse) -> list[str]:
    """Return the request's secrets, longest first. Agents may echo them in error responses."""
    headers, query = response.request.headers, response.request.url.query.decode()
    values = [
        value.split()[-1]
        for name, value in headers.items()
        if name not in _PUBLIC_HEADERS and value.strip()
    ]
    values += [pair.partition("=")[2] or pair for pair in query.split("&")]
    secrets = {*values, *map(unquote, values)}
    long_secrets = (secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH)
    return sorted(long_secrets, key=len)[::-1]


def _parse_retry_after(header_value: str, now: float) -> float:
    if header_value.isdecimal():
        return min(float(header_value[:12]), _MAX_RETRY_AFTER)
    with suppress(ValueError, OverflowError):
        # HTTP dates are GMT even without a time zone.
        retry_at = parsedate_to_datetime(header_value)
        seconds = retry_at.replace(tzinfo=retry_at.tzinfo or UTC).timestamp() - now
        return min(max(0, seconds), _MAX_RETRY_AFTER)
    return 0
