"""LangGraph adapter: a question is an artifact of interrupts, and the reply has resume values."""

import re
from functools import partial
from typing import Any

from ..wire.models import Part, TaskSnapshot
from .base import (
    FrameworkAdapter,
    Prompt,
    convert_to_schema,
    expand_answers,
    format_as_text,
    format_call,
    get_nested,
    require_boolean,
)

_INTERRUPT_METADATA_KEY = "langgraph_interrupt"
_INTERRUPT_ID_PATTERN = re.compile("[0-9a-f]{32}")


def _read_interrupts(snapshot: TaskSnapshot) -> tuple[Part, ...]:
    """Return the interrupts in `snapshot`, tagged to distinguish them from similar data parts."""
    metadata = {_INTERRUPT_METADATA_KEY: True}
    last_artifact = snapshot.artifacts[-1] if snapshot.artifacts else None
    if last_artifact is None or not last_artifact.parts:
        # GetTask may omit the interrupts. A placeholder ensures that False is sent as `false`.
        is_langgraph = snapshot.id.startswith(f"{snapshot.context_id}:")
        return (
            (Part(text="", metadata=metadata),)
            if is_langgraph and not snapshot.status.message
            else ()
        )
    return tuple(
        Part(data=part.data, metadata=metadata)
        for part in last_artifact.parts
        if last_artifact.name == "Interrupt"
        and isinstance(part.data, dict)
        and "value" in part.data
    )


def _read_prompts(part: Part) -> list[Prompt]:
    if not get_nested(part.metadata, _INTERRUPT_METADATA_KEY):
        return []
    value, schema = get_nested(part.data, "value"), get_nested(part.data, "response_schema")
    build_prompt = partial(Prompt, str(get_nested(part.data, "id")))
    match value:  # These cases are the two modes of LangChain's HumanInTheLoopMiddleware.
        case {"action_requests": list(actions)}:
            return [
                build_prompt(
                    "\n".join(map(_format_action, actions)),
                    partial(_convert_decisions, len(actions)),
                    "approval",
                )
            ]
        case {"type": "tool_approval", "tool_call_id": _}:
            return [build_prompt(_format_action(value), _convert_decision, "approval")]
    prompt_text = "" if value is None else format_as_text(value)
    schema_type = get_nested(schema, "type")
    return [
        build_prompt(
            prompt_text,
            partial(convert_to_schema, schema),
            "approval" if schema_type == "boolean" else "input",
            text_may_approve=schema_type is None,
            options=_read_options(value) + _read_options(schema),
        )
    ]


def _read_options(document: object) -> tuple[str, ...]:
    """Return the strings in the field of `document` that lists the allowed answers."""
    fields = (get_nested(document, name) for name in ("options", "choices", "enum"))
    options = next((value for value in fields if isinstance(value, list)), [])
    return tuple(option for option in options if isinstance(option, str))


def _format_action(action: object) -> str:
    name, args, description = (get_nested(action, key) for key in ("name", "args", "description"))
    is_default = str(description).endswith(f"Args: {args}")
    return f"{'' if is_default else description or ''} Approve {format_call(name, args)}?".strip()


def _convert_decision(value: Any) -> Any:
    if get_nested(value, "type") in ("approve", "edit", "reject", "respond"):
        return value
    return {"type": "approve" if require_boolean(value) else "reject"}


def _convert_decisions(action_count: int, value: Any) -> Any:
    answers = value.get("decisions", value) if isinstance(value, dict) else value
    return {
        "decisions": [_convert_decision(answer) for answer in expand_answers(answers, action_count)]
    }


def _build_parts(answers: list[tuple[Any, Any]]) -> list[Part]:
    (interrupt_id, value), *other_answers = answers
    # LangGraph treats a map with any other ID format as the resume value, which is truthy.
    is_keyed_by_id = other_answers or _INTERRUPT_ID_PATTERN.fullmatch(interrupt_id)
    return [Part(data={"resume": dict(answers) if is_keyed_by_id else value})]


ADAPTER = FrameworkAdapter(
    _read_prompts,
    _build_parts,
    "resume",
    requires_blocking_reply=True,
    read_snapshot_prompts=_read_interrupts,
    placeholder_texts=frozenset({"Task completed successfully"}),
)
