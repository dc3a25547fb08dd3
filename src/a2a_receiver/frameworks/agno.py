"""Agno adapter: a question lists a paused run's requirements, and the reply completes them."""

import json
from typing import Any

from ..wire.models import Part
from .base import (
    FrameworkAdapter,
    Prompt,
    build_answer_error,
    format_call,
    get_nested,
    require_boolean,
)


def _read_prompts(part: Part) -> list[Prompt]:
    requirements = get_nested(part.data, "requirements")
    prompts = []
    for requirement in requirements if isinstance(requirements, list) else []:
        tool = get_nested(requirement, "tool_execution")
        if not get_nested(tool, "tool_name") or _is_resolved(tool):
            continue
        call_text = format_call(tool["tool_name"], tool.get("tool_args"))
        if tool.get("requires_confirmation"):
            prompts.append(
                Prompt(requirement, f"Approve {call_text}?", _convert_confirmation, "approval")
            )
        else:
            prompts.append(Prompt(requirement, f"{call_text} needs input.", _convert_fields))
    return prompts


def _is_resolved(tool: dict[str, Any]) -> bool:
    """Return True if `tool` is resolved. Agno also lists the requirements of earlier pauses."""
    return tool.get("answered") or (tool.get("confirmed"), tool.get("result")) != (None, None)


def _convert_confirmation(value: Any) -> Any:
    return {"confirmation": require_boolean(value)}


def _convert_fields(value: Any) -> Any:
    if not isinstance(value, dict):
        raise build_answer_error(
            "value must be a dict of fields for the requirement in question.data", "{...}"
        )
    return value


def _build_parts(answers: list[tuple[Any, Any]]) -> list[Part]:
    return [Part(data={"requirements": [requirement | fields for requirement, fields in answers]})]


def _get_question_identity(part: Part) -> str | None:
    """Return the question's data as its identity. Agno's message ID changes at each poll."""
    match part.data:
        case {"requirements": [{"tool_execution": _}, *_]} | {"step_requirements": [_, *_]}:
            return json.dumps(part.data, sort_keys=True)
    return None


ADAPTER = FrameworkAdapter(
    _read_prompts, _build_parts, "requirements", get_question_identity=_get_question_identity
)
