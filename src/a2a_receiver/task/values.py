"""The public task types."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, Self, get_args

from pydantic import TypeAdapter

from ..binding_tracker import BindingState
from ..frameworks.registry import ADAPTERS
from ..wire.models import Artifact, Message, Part, TaskState
from .questions import Question
from .result import (
    get_artifacts_text,
    get_history_text,
    get_last_agent_turn,
    is_tool_call,
    select_result_artifacts,
)
from .serialization import decode_json, encode_json


class Lazy[T]:
    """A descriptor for a field set to a value, or to a function that is called on first access.

    Every update includes its task. Parsing the task's content for each update would take time
    quadratic in the chunk count, although most handlers never access that content.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> T:
        if instance is None:
            raise AttributeError(self._name)  # `dataclass` interprets this as having no default.
        values = vars(instance)
        if callable(value := values[self._name]):
            value = values[self._name] = value()
        return value  # type: ignore[no-any-return]

    def __set__(self, instance: Any, value: T | Callable[[], T]) -> None:
        vars(instance)[self._name] = value

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, build_schema: Callable[[Any], Any]) -> Any:
        return build_schema(get_args(source)[0])  # pydantic validates the field as `T`.


_CODE_BLOCK_PATTERN = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)
_PLACEHOLDER_TEXTS = frozenset(*adapter.placeholder_texts for adapter in ADAPTERS)


class UpdateKind(StrEnum):
    """The type of an update."""

    STATUS = "status"
    ARTIFACT = "artifact"
    MESSAGE = "message"
    QUESTION = "question"
    STALLED = "stalled"
    FINISHED = "finished"


class Source(StrEnum):
    """The channel through which an update was received."""

    PUSH = "push"
    POLL = "poll"
    RESPONSE = "response"
    STREAM = "stream"
    LOCAL = "local"


class StallReason(StrEnum):
    """The reason that a task is not progressing. The task stays open until the caller acts."""

    DISPATCH_UNKNOWN = "dispatch_unknown"
    TASK_NOT_FOUND = "task_not_found"
    AGENT_UNREACHABLE = "agent_unreachable"
    WEBHOOK_UNVERIFIABLE = "webhook_unverifiable"
    NO_PROGRESS = "no_progress"
    DEADLINE_EXCEEDED = "deadline_exceeded"


class FailureReason(StrEnum):
    """Why this library, and not the agent, marked a task as failed."""

    SIGNATURE_INVALID = "signature_invalid"
    WEBHOOK_UNVERIFIABLE = "webhook_unverifiable"
    ABANDONED = "abandoned"
    DISPATCH_UNKNOWN = "dispatch_unknown"

    @property
    def remedy(self) -> Literal["quarantine", "retry"] | None:
        """The recommended action: stop using the agent, retry later, or None if neither helps."""
        if self in (FailureReason.ABANDONED, FailureReason.DISPATCH_UNKNOWN):
            return None
        return "quarantine" if self is FailureReason.SIGNATURE_INVALID else "retry"


FAILURE_MESSAGES = {
    FailureReason.SIGNATURE_INVALID: "A push had the task's token and an invalid signature.",
    FailureReason.WEBHOOK_UNVERIFIABLE: "The agent's pushes are unverifiable, and polls fail.",
    FailureReason.ABANDONED: "An operator abandoned the task.",
    FailureReason.DISPATCH_UNKNOWN: (
        "The task was canceled, and the agent may or may not have acted on its message."
    ),
}


def get_status_text(message: Message | None) -> str:
    text = message.text if message else ""
    return "" if text in _PLACEHOLDER_TEXTS else text


@dataclass(frozen=True, kw_only=True, repr=False)
class Task:
    """The state of a task at the time it was read."""

    id: str
    remote_id: str | None
    """The agent's ID for the task, once known."""
    context_id: str | None
    agent: str
    state: TaskState
    finished: bool
    """The task is in a terminal state and its result has been fetched."""
    question: Lazy[Question | None] = Lazy()
    """The question that awaits an answer."""
    message: Lazy[Message | None] = Lazy()
    """The message of the agent's latest status."""
    artifacts: Lazy[tuple[Artifact, ...]] = Lazy()
    history: Lazy[tuple[Message, ...]] = Lazy()
    """The latest messages of the agent's history for the task."""
    metadata: Lazy[dict[str, Any]] = Lazy()
    """The agent's metadata for the task."""
    partial: bool
    """The agent returned no artifacts when polled, so they were assembled from chunks."""
    binding_state: BindingState
    stalled: StallReason | None
    failure_reason: FailureReason | None
    """None if the task has not failed, or if the agent reported the failure."""
    cancel_requested: bool = False
    """True after `cancel` or the deadline. The receiver then sends no message for the task."""
    data: Any
    labels: dict[str, str]
    created_at: datetime
    updated_at: datetime

    @property
    def text(self) -> str:
        """The result text: from the artifacts, else the status message, else the history."""
        text = get_artifacts_text(self.artifacts) or get_status_text(self.message)
        if not text and self.state is TaskState.COMPLETED:
            text = get_history_text(self.history)
        return text

    @property
    def files(self) -> tuple[Part, ...]:
        """The file parts of the result, each with `raw` or `url`."""
        parts = self._list_result_parts()
        return tuple(part for part in parts if part.raw is not None or part.url is not None)

    def parse_result[T](self, type: type[T]) -> T:
        """Return the result's data part, or else its text as JSON, validated as `type` by pydantic.

        Several data parts are validated as a list. Raise `ValueError` if the task has not
        completed, and pydantic's `ValidationError` if the result is not a valid `type`.
        """
        if not (self.finished and self.state is TaskState.COMPLETED):
            reason = f": {self.error_message}" if self.error_message else ""
            raise ValueError(f"task {self.id!r} has no result, since it is {self.state}{reason}")
        values = [part.data for part in self._list_result_parts() if part.data is not None]
        text = json.dumps(values[0] if len(values) == 1 else values) if values else self.text
        # Models often put JSON in a Markdown code block.
        match = _CODE_BLOCK_PATTERN.fullmatch(text.strip())
        return TypeAdapter(type).validate_json(match[1] if match else text)

    def _list_result_parts(self) -> list[Part]:
        """Return the parts of the same content as `text`, without reasoning and tool calls."""
        containers: Sequence[Artifact | Message] = (
            select_result_artifacts(self.artifacts)
            or ([self.message] if self.message and self.message.parts else [])
            or get_last_agent_turn(self.history)
        )
        parts = (part for container in containers for part in container.parts)
        return [
            part for part in parts if not (part.is_thought or part.unreadable or is_tool_call(part))
        ]

    @property
    def error_message(self) -> str | None:
        """Why the task failed or was rejected, as the agent or this library stated it."""
        if self.failure_reason:
            return FAILURE_MESSAGES[self.failure_reason]
        if self.state not in (TaskState.FAILED, TaskState.REJECTED):
            return None
        return get_status_text(self.message) or None

    @property
    def remedy(self) -> Literal["quarantine", "retry"] | None:
        """The recommended action for `failure_reason`."""
        return self.failure_reason.remedy if self.failure_reason else None

    def to_json(self) -> str:
        """Return the task as JSON that `from_json` accepts."""
        return encode_json(self)

    @classmethod
    def from_json(cls, json: str | bytes) -> Self:
        """Parse the output of `to_json`, or raise `ValueError`. Unknown fields are ignored."""
        return decode_json(cls, json)

    def __repr__(self) -> str:
        names = "id", "remote_id", "state", "finished", "stalled", "failure_reason"
        return f"Task({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def __getstate__(self) -> dict[str, Any]:
        # A copy or pickle contains the loaded content, not the functions that load it.
        return {member.name: getattr(self, member.name) for member in fields(self)}


@dataclass(frozen=True, kw_only=True)
class Update:
    """One event in a task's lifecycle."""

    id: str
    """Unique, and stable across redeliveries of this update."""
    kind: UpdateKind
    task: Task = field(repr=False)
    """The task's current state, which may be newer than this update."""
    state: TaskState
    """The task's state as of this update."""
    source: Source
    at: datetime
    message: Message | None = None
    artifact: Artifact | None = None
    """A preview chunk. The result is `task.artifacts`, once the task has finished."""
    append: bool = False
    """Whether the chunk extends the artifact of the same id, or else replaces it."""
    last_chunk: bool = False
    reason: StallReason | FailureReason | None = None
    detail: str | None = None
    attempt: int = field(default=1, compare=False)
    """The delivery attempt number. It increases after a handler error or a crash."""

    @property
    def task_id(self) -> str:
        return self.task.id

    @property
    def question(self) -> Question | None:
        """The question of a `question` update, or None for other kinds."""
        if self.kind is not UpdateKind.QUESTION:
            return None
        # The question's data may have been fetched after the push that created this update.
        open_question = self.task.question
        is_same_question = open_question is not None and open_question.id == self.id
        return open_question if is_same_question else Question(self.id, self.message, self.state)

    @property
    def text(self) -> str:
        """The text of the question, the chunk or the message, or the detail of a stall."""
        if question := self.question:
            return question.text
        content = self.artifact or self.message
        return content.text if content else self.detail or ""

    def to_json(self) -> str:
        """Return the update and its task as JSON that `from_json` accepts."""
        return encode_json(self)

    @classmethod
    def from_json(cls, json: str | bytes) -> Self:
        """Parse the output of `to_json`, or raise `ValueError`. Unknown fields are ignored."""
        update = decode_json(cls, json)
        if update.kind is not UpdateKind.STALLED and update.reason in list(FailureReason):
            # A `StallReason` and a `FailureReason` can have the same value.
            return replace(update, reason=FailureReason(update.reason))
        return update


@dataclass(frozen=True, slots=True)
class Binding:
    """A webhook binding for a task that the application sends with an external client."""

    task_id: str
    id: str | None
    url: str | None
    config: dict[str, Any] | None = field(repr=False)
    """The push config to send, in A2A 1.0 JSON. None if the task can only be polled."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Diagnostics for a task's state. `str()` returns a human-readable report."""

    summary: str
    last_push: datetime | None
    last_refusal: str | None
    last_poll: datetime | None
    last_error: str | None
    next_poll: datetime | None
    held_pushes: int
    undelivered_updates: int

    def __str__(self) -> str:
        values_by_label = {
            "last push": self.last_push,
            "last refusal": self.last_refusal,
            "last poll": self.last_poll,
            "last error": self.last_error,
            "next poll": self.next_poll,
            "held pushes": self.held_pushes,
            "undelivered updates": self.undelivered_updates,
        }
        lines = (f"  {label}: {_format_value(value)}" for label, value in values_by_label.items())
        return "\n".join([self.summary, *lines])


def _format_value(value: object) -> str:
    return format_timestamp(value) if isinstance(value, datetime) else str(value or "none")


def format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%d %H:%M:%S} UTC"
