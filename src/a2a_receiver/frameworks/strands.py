"""Strands adapter: a question lists interrupts in one part, and the reply has a part for each."""

from typing import Any

from ..wire.models import Part
from .base import FrameworkAdapter, Prompt, get_nested, require_boolean


def _read_prompts(part: Part) -> list[Prompt]:
    interrupts = get_nested(part.data, "interrupts")
    return [
        _build_prompt(interrupt)
        for interrupt in (interrupts if isinstance(interrupts, list) else [])
        if get_nested(interrupt, "interruptId")
    ]


def _build_prompt(interrupt: dict[str, Any]) -> Prompt:
    name = str(interrupt.get("name") or "")
    prompt_text = str(interrupt.get("reason") or name)  # The same text as in the status message.
    if name.startswith("steering_input_"):
        # The steering plugin runs the tool for any truthy value, including the text "no".
        return Prompt(interrupt["interruptId"], prompt_text, require_boolean, "approval")
    return Prompt(interrupt["interruptId"], prompt_text, _return_unchanged)


def _return_unchanged(value: Any) -> Any:
    return value


def _build_parts(answers: list[tuple[Any, Any]]) -> list[Part]:
    return [
        Part(data={"interruptResponse": {"interruptId": interrupt_id, "response": value}})
        for interrupt_id, value in answers
    ]


ADAPTER = FrameworkAdapter(_read_prompts, _build_parts, "interruptResponse")
