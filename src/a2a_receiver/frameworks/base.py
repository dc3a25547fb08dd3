"""The framework adapter interface, and formatting and validation shared by the adapters.

The protocol does not specify a format for questions and answers, so each framework defines its own.
An answer in another format may fail the task or invert an approval. An invalid answer therefore
raises `ValueError`. The error never includes the value, which may be a credential.
"""

import json
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ..wire.models import Part, TaskSnapshot

type QuestionKind = Literal["approval", "input", "auth"]

JSON_MEDIA_TYPE = "application/json"
"""Marks a text part as an answer that is already encoded."""


class Prompt(NamedTuple):
    """One request for input. A question can contain several prompts."""

    identifier: Any
    """The value that an answer must include to reference this prompt."""
    prompt_text: str
    convert_answer: Callable[[Any], Any]
    """Converts the application's value to the agent's format, or raises `ValueError`."""
    kind: QuestionKind = "input"
    text_may_approve: bool = False
    """The agent may test only the truthiness of the answer, so any non-empty text approves."""
    options: tuple[str, ...] = ()
    """The text answers that the prompt offers."""


class FrameworkAdapter(NamedTuple):
    """One framework's question and answer formats."""

    read_prompts: Callable[[Part], list[Prompt]]
    """Returns the prompts in a part, or an empty list if the part has another format."""
    build_parts: Callable[[list[tuple[Any, Any]]], list[Part]]
    """Returns the reply's parts, from the identifier and converted answer of each prompt."""
    answer_key: str | None
    """A key that is present in the data of every answer, or None if any data is an answer."""
    requires_blocking_reply: bool = False
    """Only the response to a reply is guaranteed to contain the next question's content."""
    read_snapshot_prompts: Callable[[TaskSnapshot], tuple[Part, ...]] = lambda snapshot: ()
    """Returns the parts of a question that are not among the status message's parts."""
    build_metadata: Callable[[list[Part]], dict[str, Any] | None] = lambda parts: None
    """Returns the reply's metadata, from its parts."""
    get_question_identity: Callable[[Part], str | None] = lambda part: None
    """Returns a stable identity, if the framework gives one question many message IDs."""
    is_progress: Callable[[Part], bool] = lambda part: False
    """Returns True if a status with this part asks nothing, although its state says so."""
    is_credential: Callable[[Part], bool] = lambda part: False
    """Returns True if a part is the answer to a request for credentials."""
    placeholder_texts: frozenset[str] = frozenset()
    """Status messages that are not part of the task's result."""


def format_as_text(value: object) -> str:
    """Return `value` as readable text: its message field, if any, then the other fields as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        for key in ("question", "message", "prompt", "description"):
            if isinstance(text := value.get(key), str) and text:
                other_fields = {
                    name: field_value for name, field_value in value.items() if name != key
                }
                return f"{text} {_format_json(other_fields)}" if other_fields else text
    return _format_json(value)


def expand_answers(value: Any, prompt_count: int) -> list[Any]:
    """Return `prompt_count` answers: the items of a list `value`, or else `value` repeated."""
    if not isinstance(value, list | tuple):
        return [value] * prompt_count
    if len(value) != prompt_count:
        raise ValueError(f"value must be a list of {prompt_count} answers, not of {len(value)}")
    return list(value)


def format_boolean(value: Any) -> Any:
    """Return "yes" or "no" for a bool `value`, and any other `value` unchanged."""
    return ("yes" if value else "no") if isinstance(value, bool) else value


def build_answer_error(reason: str, example: str) -> ValueError:
    """Return a `ValueError` with `reason` and a corrected call that passes `example`."""
    return ValueError(f"{reason}; call reply(id, question.answer({example}), to=question.id)")


def _format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def format_call(name: object, args: object) -> str:
    return f"{name}({_format_json(args) if args else ''})"


def get_nested(data: object, *path: str) -> Any:
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def require_boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise build_answer_error(
            "the question is an approval, so value must be True or False", "True"
        )
    return value


def convert_to_schema(schema: object, value: Any) -> Any:
    """Convert `value` for the top-level `type` of `schema`, or raise `ValueError` on a mismatch.

    The agent performs the full JSON Schema validation.
    """
    match get_nested(schema, "type"):
        case "boolean":
            return require_boolean(value)
        case "string":
            return format_boolean(value)
        case "object" | "array" as schema_type if isinstance(value, str | bool):
            example = "{...}" if schema_type == "object" else "[...]"
            raise build_answer_error(
                f"value must be a JSON {schema_type} that matches response_schema", example
            )
    return value
