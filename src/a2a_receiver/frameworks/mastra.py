"""Mastra adapter: a question is a suspended tool call, and the reply is its resume data."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

from ..wire.models import Part
from .base import (
    JSON_MEDIA_TYPE,
    FrameworkAdapter,
    Prompt,
    convert_to_schema,
    format_as_text,
    format_call,
    get_nested,
    require_boolean,
)

_APPROVAL_FIELDS = ("approved", "approve", "confirmed", "confirm")
"""The boolean fields for which True is known to mean consent, unlike in a field such as `skip`."""


def _read_prompts(part: Part) -> list[Prompt]:
    call = get_nested(part.data, "suspendPayload")
    if not get_nested(call, "toolName"):
        return []
    schema = part.data.get("resumeSchema")
    with suppress(TypeError, ValueError):
        schema = json.loads(schema)
    call_text = format_call(call["toolName"], call.get("args"))
    request = call.get("suspendPayload")
    prefix = f"{format_as_text(request)} " if request else ""
    for name in _APPROVAL_FIELDS:
        is_boolean = get_nested(schema, "properties", name, "type") == "boolean"
        if is_boolean and get_nested(schema, "required") == [name]:
            convert = partial(_convert_approval, name)
            return [Prompt(None, f"{prefix}Approve {call_text}?", convert, "approval")]
    convert, is_untyped = partial(convert_to_schema, schema), not get_nested(schema, "type")
    return [Prompt(None, f"{prefix}{call_text} needs input.", convert, text_may_approve=is_untyped)]


def _convert_approval(field_name: str, value: Any) -> Any:
    return value if isinstance(value, dict) else {field_name: require_boolean(value)}


def _build_parts(answers: list[tuple[Any, Any]]) -> list[Part]:
    return [
        Part(data=value)
        if isinstance(value, dict)
        else Part(text=json.dumps(value), media_type=JSON_MEDIA_TYPE)
        for _, value in answers
    ]


ADAPTER = FrameworkAdapter(_read_prompts, _build_parts, answer_key=None)
