"""Extraction of a task's questions, and conversion of replies to the agent's format."""

import re
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from ..frameworks.base import (
    JSON_MEDIA_TYPE,
    FrameworkAdapter,
    Prompt,
    QuestionKind,
    build_answer_error,
    expand_answers,
    format_as_text,
    format_boolean,
)
from ..frameworks.registry import ADAPTERS
from ..wire.models import Artifact, Message, Part, TaskSnapshot, TaskState, TaskStatus
from .result import get_history_text
from .serialization import decode_json, encode_json

_QUESTION_STATES = (TaskState.INPUT_REQUIRED, TaskState.AUTH_REQUIRED)
_YES_OR_NO_PATTERN = re.compile(r"\by(es)?(\W+or\W+|\s*/\s*)no?\b", re.IGNORECASE)
_ALTERNATIVES_PATTERN = re.compile(
    r"""(?:^|[.?!:(\[]\s*|\s(?=['"]))"""
    r"""((?:['"]?\w+['"]?(?:, |/)){0,20}['"]?\w+['"]?(?:,? or |/)['"]?\w+['"]?)[.?!)\]]"""
)
"""Matches a clause of nothing but options, as in "Approve or reject?" and "Pay? (now/later)"."""
_BOOLEANS_BY_TEXT = {"yes": True, "y": True, "no": False, "n": False}


@dataclass(frozen=True, slots=True)
class Question:
    """A request from the agent for input or authorization. Pass `id` to `reply` as `to`."""

    id: str
    message: Message | None
    state: TaskState = TaskState.INPUT_REQUIRED
    """The task's state while it asks: `input_required` or `auth_required`."""

    @property
    def kind(self) -> QuestionKind:
        """What is requested: a credential ("auth"), a tool "approval", or any other "input"."""
        kinds = {prompt.kind for prompt in _parse_prompts(self.message)[1]}
        if self.state is TaskState.AUTH_REQUIRED or "auth" in kinds:
            return "auth"
        return "approval" if kinds == {"approval"} else "input"

    @property
    def data(self) -> Any:
        """The content of the data part: a list if there are several, or None if there are none."""
        values = [part.data for part in _get_data_parts(self.message)]
        return values[0] if len(values) == 1 else values or None

    @property
    def text(self) -> str:
        """The question as text, including every action that `answer(True)` would approve."""
        message_text = self.message.text if self.message else ""
        _, prompts = _parse_prompts(self.message)
        lines = [
            message_text,
            *(prompt.prompt_text for prompt in prompts if prompt.prompt_text not in message_text),
        ]
        return "\n".join(filter(None, lines)) or "\n".join(
            format_as_text(part.data) for part in _get_data_parts(self.message)
        )

    def answer(self, value: Any) -> Message:
        """Return a reply that encodes `value` (a bool, text or other JSON) in the agent's format.

        If the question has several prompts, a list answers them in order, and any other value
        answers all of them. Raise `ValueError` if the agent would misinterpret `value`.
        """
        adapter, prompts = _parse_prompts(self.message)
        values = expand_answers(value, len(prompts)) if len(prompts) > 1 else [value]
        if any(answer is None for answer in values):
            raise build_answer_error(
                "an answer must not be None, which agents treat as a missing value", "False"
            )
        if adapter:
            pairs = zip(prompts, values, strict=True)
            parts = adapter.build_parts(
                [(prompt.identifier, prompt.convert_answer(answer)) for prompt, answer in pairs]
            )
        elif isinstance(value, str | bool):
            parts = [Part(text=format_boolean(value))]
        else:
            parts = [Part(data=value)]
        metadata = adapter.build_metadata(parts) if adapter else None
        return Message(role="user", parts=tuple(parts), metadata=metadata)

    def to_json(self) -> str:
        """Return the question as JSON that `from_json` accepts."""
        return encode_json(self)

    @classmethod
    def from_json(cls, json: str | bytes) -> Self:
        """Parse the output of `to_json`, or raise `ValueError`. Unknown fields are ignored."""
        return decode_json(cls, json)

    def __setstate__(self, values: list[Any]) -> None:
        type(self).__init__(self, *values)  # A pickle in a job queue may predate a field.


def convert_reply(question: Question, reply: Message) -> Message:
    """Convert a plain-text `reply` to the format of `question`, or raise `ValueError`."""
    adapter, prompts = _parse_prompts(question.message)
    if adapter is None or any(_is_answer_part(adapter, part) for part in reply.parts):
        return reply
    if any(part.text is None for part in reply.parts):
        raise build_answer_error(
            "message has non-text parts that are not in the agent's answer format", "value"
        )
    if len(prompts) > 1:
        reason = f"the question has {len(prompts)} prompts; pass a list, or one answer for all"
        raise build_answer_error(reason, "True")
    value = _convert_text(prompts[0], reply.text)
    return reply.model_copy(update={"parts": question.answer(value).parts})


def requires_blocking_reply(question: Question) -> bool:
    """Return True if a reply must block until the task's next question or terminal state."""
    adapter, _ = _parse_prompts(question.message)
    return adapter is not None and adapter.requires_blocking_reply


def get_status_message(snapshot: TaskSnapshot) -> Message | None:
    """Return the status message of `snapshot`, with the question's content from elsewhere."""
    message = snapshot.status.message
    if snapshot.status.state not in _QUESTION_STATES:
        return message
    parts = tuple(*adapter.read_snapshot_prompts(snapshot) for adapter in ADAPTERS)
    if not parts and snapshot.artifacts and not Question("", message).text:
        parts = tuple(_get_data_parts(snapshot.artifacts[-1]))
    if message is None and (history_text := get_history_text(snapshot.history)):
        parts = (Part(text=history_text), *parts)  # Gemini CLI ends every turn in this way.
    if not parts:
        return message
    message = message or Message(role="agent")
    return message.model_copy(update={"parts": message.parts + parts})


def normalize_status(status: TaskStatus) -> TaskStatus:
    """Return `status` for the state machine, which identifies a question by its message ID."""
    if status.message and status.state in _QUESTION_STATES:
        for part, adapter in product(status.message.parts, ADAPTERS):
            if adapter.is_progress(part) and not _parse_prompts(status.message)[1]:
                return status.model_copy(update={"state": TaskState.WORKING})
            if identity := adapter.get_question_identity(part):
                message = status.message.model_copy(update={"message_id": identity})
                return status.model_copy(update={"message": message})
    return status


def _convert_text(prompt: Prompt, text: str) -> str | bool:
    """Return the answer that plain `text` stands for, or raise `ValueError` if it is ambiguous."""
    if not prompt.text_may_approve:
        return text
    normalized_text = text.strip(" \n.!").casefold()
    for option in prompt.options:
        if option.casefold() == normalized_text:
            return option
    clauses = " ".join(_ALTERNATIVES_PATTERN.findall(prompt.prompt_text.casefold()))
    if normalized_text in set(re.findall(r"\w+", clauses)) - {"or", "not"}:
        return text
    if normalized_text not in _BOOLEANS_BY_TEXT:
        reason = (
            "the agent may evaluate any text as True, so message must be yes, no or an offered "
            "option; pass a bool, or question.answer(text) to send the text"
        )
        raise build_answer_error(reason, "False")
    if _BOOLEANS_BY_TEXT[normalized_text] or _YES_OR_NO_PATTERN.search(prompt.prompt_text):
        return text
    return False


def _is_answer_part(adapter: FrameworkAdapter, part: Part) -> bool:
    if adapter.answer_key is None:
        return part.data is not None or part.media_type == JSON_MEDIA_TYPE
    return isinstance(part.data, dict) and adapter.answer_key in part.data


def _get_data_parts(content: Message | Artifact | None) -> list[Part]:
    parts = content.parts if content else ()
    return [part for part in parts if part.data is not None and not part.is_thought]


def _parse_prompts(message: Message | None) -> tuple[FrameworkAdapter | None, list[Prompt]]:
    parts = message.parts if message else ()
    for adapter in ADAPTERS:
        if prompts := [prompt for part in parts for prompt in adapter.read_prompts(part)]:
            return adapter, prompts
    return None, []
