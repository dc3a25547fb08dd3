"""Parsing of A2A events from JSON. The dialect is detected from the body only."""

import codecs
import re
from typing import Any, Literal

from pydantic import ValidationError
from pydantic_core import from_json

from ..redaction import quote_redacted
from .limits import MAX_PARTS, MAX_UNCHECKED_BYTES, get_remaining_bytes, is_within_model_limits
from .models import ArtifactUpdate, Event, Message, StatusUpdate, TaskSnapshot

_MODELS_BY_KIND: dict[str, type[Event]] = {
    "task": TaskSnapshot,
    "message": Message,
    "status-update": StatusUpdate,
    "artifact-update": ArtifactUpdate,
}
_MODELS_BY_WRAPPER: dict[str, type[Event]] = {
    "statusUpdate": StatusUpdate,
    "artifactUpdate": ArtifactUpdate,
    "task": TaskSnapshot,
    "message": Message,
    "status_update": StatusUpdate,
    "artifact_update": ArtifactUpdate,
}
_TOO_LARGE_DETAIL = (
    f"The push exceeds the limit of {MAX_PARTS:,} parts and artifacts, or has so many small JSON "
    "values that parsing would use over 8 times its size in memory. Polling has no such limit."
)
_SURROGATE_ESCAPE_PATTERN = re.compile(rb"(?i)\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))")


class EventParseError(ValueError):
    """The input contains no valid A2A event. `reason` classifies the failure."""

    def __init__(
        self,
        reason: Literal["invalid_json", "not_an_event", "too_large", "unknown_event"],
        detail: str,
    ) -> None:
        super().__init__(detail)
        self.reason = reason


def read_json(body: bytes) -> Any:
    """Parse `body`, or raise a ValueError that has the error position but no content."""
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        return from_json(body, cache_strings="keys")
    except ValueError:
        # A JavaScript agent that splits text inside a surrogate pair emits a lone surrogate. That
        # is valid JSON, and rejecting it would make the task permanently unparsable.
        sanitized_body = _SURROGATE_ESCAPE_PATTERN.sub(
            lambda match: rb"\ufffd" if match[1] else match[0], body
        )
        return from_json(sanitized_body, cache_strings="keys")


def parse_event(body: bytes) -> Event:
    """Return the event in the push `body`, or raise EventParseError."""
    is_large = len(body) > MAX_UNCHECKED_BYTES
    remaining_bytes = get_remaining_bytes(body) if is_large else 0
    if remaining_bytes < 0:
        raise EventParseError("too_large", _TOO_LARGE_DETAIL)
    try:
        document = read_json(body)
    except ValueError as error:
        if "recursion limit" in str(error):
            detail = "The body is nested deeper than the limit of 200 levels."
            raise EventParseError("too_large", detail) from None
        raise EventParseError("invalid_json", f"The body is not JSON: {error}.") from None
    if is_large and not is_within_model_limits(document, remaining_bytes):
        raise EventParseError("too_large", _TOO_LARGE_DETAIL)
    return read_event(document)


def read_event(document: object) -> Event:
    """Return the event in `document`, parsed JSON of any dialect, or raise EventParseError."""
    if not isinstance(document, dict):
        raise EventParseError("not_an_event", "The body must be a JSON object.")
    if "jsonrpc" in document and isinstance(document.get("result"), dict):
        document = document["result"]
    model, content = _detect_event_model(document)
    if model is None:
        raise _build_parse_error(document)
    try:
        event: Event = model.__pydantic_validator__.validate_python(content)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        field_path = ".".join(map(str, first_error["loc"]))
        detail = f"The {model.__name__} is invalid: {field_path}: {first_error['msg']}."
        raise EventParseError("not_an_event", detail) from None
    return event


def _detect_event_model(document: dict[str, Any]) -> tuple[type[Event] | None, object]:
    kind = document.get("kind")
    if isinstance(kind, str) and kind in _MODELS_BY_KIND:
        return _MODELS_BY_KIND[kind], document
    if kind is None and "status" in document and isinstance(document["status"], dict):
        is_update = "taskId" in document or "task_id" in document or "final" in document
        return StatusUpdate if is_update else TaskSnapshot, document
    for name, model in _MODELS_BY_WRAPPER.items():
        if isinstance(content := document.get(name), dict):
            return model, content
    if "artifact" in document and kind is None:
        return ArtifactUpdate, document
    if "parts" in document and kind is None:
        return Message, document
    return None, None


def _build_parse_error(document: dict[str, Any]) -> EventParseError:
    # A later protocol version would identify a new event type by `kind` or by a wrapper field.
    wrappers = (name for name, value in document.items() if isinstance(value, dict))
    if kind := document.get("kind") or next(wrappers, None):
        return EventParseError(
            "unknown_event", f"{quote_redacted(kind)} is not a known event kind."
        )
    return EventParseError(
        "not_an_event", "The body contains no task, message, status update or artifact update."
    )
