"""Extract the credentials, size and event from a webhook request."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from ..outcomes import Ignored, Malformed
from ..wire.models import Event
from ..wire.parsing import EventParseError, parse_event


class _HasItems(Protocol):
    def items(self) -> Iterable[tuple[Any, Any]]: ...


type Headers = _HasItems | Iterable[tuple[str, str]] | Iterable[tuple[bytes, bytes]]
type Body = bytes | bytearray | memoryview | str

_FIELDS_BY_HEADER = {
    "authorization": "authorization",
    "x-a2a-notification-token": "token",
    "a2a-notification-token": "token",
    "content-length": "length",
}
_FIELDS_BY_RAW_HEADER: dict[str | bytes, str] = {
    header_name: field
    for name, field in _FIELDS_BY_HEADER.items()
    for header_name in (name, name.encode())
}


@dataclass(slots=True, repr=False)
class Request:
    body: bytes
    size: int
    """Content-Length if `body` is empty, because adapters do not read an oversized body."""
    tokens: list[str]
    """Candidate notification tokens. SDKs send the token in different headers."""
    jwt: str | None


def build_too_large_outcome(max_body_bytes: int) -> Malformed:
    return Malformed("too_large", f"The body is too large: max_body_bytes is {max_body_bytes}.")


def read_request(headers: Headers, body: Body) -> Request:
    if not isinstance(body, bytes):
        body = _convert_to_bytes(body)
    size, tokens, jwt = len(body), [], None
    for name, value in headers.items() if hasattr(headers, "items") else headers:
        field = _FIELDS_BY_RAW_HEADER.get(name.lower())
        if field is None or (size and field == "length"):
            continue
        text = (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip()
        if field == "length":
            size = parse_content_length(text)
        elif field == "token":
            if text:
                tokens.append(text)
        elif text[:7].lower() == "bearer ":
            if text.count(".") == 2:
                jwt = text[7:].lstrip()
            else:
                tokens.append(text[7:].lstrip())
    return Request(body, size, tokens, jwt)


def read_body(body: bytes) -> Event | Ignored | Malformed:
    """Return the event in `body`, or an outcome with the parse error."""
    try:
        return parse_event(body)
    except EventParseError as error:
        if error.reason == "unknown_event":
            return Ignored(error.reason, str(error))
        return Malformed(error.reason, str(error))


def parse_content_length(content_length: str) -> int:
    return int(content_length[:20]) if content_length.isdecimal() else 0


def _convert_to_bytes(body: object) -> bytes:
    if isinstance(body, str):
        return body.encode(errors="surrogatepass")
    if isinstance(body, bytearray | memoryview):
        return bytes(body)
    raise TypeError(
        f"body must be the request's raw bytes, not {type(body).__name__}: "
        "the signature is verified against the exact bytes sent"
    )
