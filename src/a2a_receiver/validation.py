"""Validation of API arguments, and conversion of built-in and a2a-sdk types to wire models."""

import json
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.alias_generators import to_camel
from pydantic_core import from_json, to_json
lazy from google.protobuf.json_format import MessageToDict  # Only for a2a-sdk's own objects.

from . import telemetry
from .agent.urls import normalize_agent_url
from .errors import UnknownTask
from .store.tasks import TaskFilter
from .store.unit_of_work import TaskDeletedError
from .task.record import TaskSpec
from .task.values import StallReason
from .wire.models import Event, Message, Part, TaskState
from .wire.parsing import EventParseError, read_event

type TaskId = str | uuid.UUID
type Deadline = float | timedelta | datetime | None

MAX_ID_LENGTH = 512
_MAX_DEADLINE_SECONDS = 10**9
"""Seconds, about 30 years. A larger `deadline` is a Unix timestamp passed by mistake."""
_VALIDATED_MESSAGE_FIELDS = {
    name: to_camel(name)
    for name in ("metadata", "extensions", "reference_task_ids", "context_id", "message_id")
}


class SendArguments(NamedTuple):
    """The unvalidated arguments of `send`."""

    agent: str
    message: object
    id: TaskId | None
    context_id: str | None
    data: object
    labels: Mapping[str, str] | None
    deadline: Deadline
    metadata: object
    accepted_output_modes: object

    def validate(self) -> tuple[TaskSpec, Message, dict[str, Any]]:
        spec = build_task_spec(self.agent, self.id, self.data, self.labels, self.deadline)
        message = build_message(self.message, self.context_id)
        if message.task_id:
            raise ValueError(
                "message has a taskId, but send starts a new task; to continue a task, use reply"
            )
        return spec, message, build_send_options(self.metadata, self.accepted_output_modes)


@contextmanager
def translate_task_errors(task_id: TaskId) -> Iterator[str]:
    """Yield the validated `task_id`, and convert TaskDeletedError in the block to UnknownTask."""
    task_id = validate_task_id(task_id)
    try:
        yield task_id
    except TaskDeletedError:
        raise UnknownTask(
            task_id, "was forgotten, or lost by the store, during this call"
        ) from None


def validate_task_id(task_id: object) -> str:
    if isinstance(task_id, uuid.UUID):
        return str(task_id)
    if not isinstance(task_id, str):
        raise TypeError(f"a task id must be a str or a UUID, not {type(task_id).__name__}")
    if not (0 < len(task_id) <= MAX_ID_LENGTH and task_id.isprintable()):
        raise ValueError(
            f"a task id must be 1 to {MAX_ID_LENGTH} printable characters, not {task_id[:80]!r}"
        )
    return task_id


def build_task_spec(
    agent: str,
    task_id: TaskId | None,
    data: object,
    labels: Mapping[str, str] | None,
    deadline: Deadline = None,
) -> TaskSpec:
    deadline = deadline.total_seconds() if isinstance(deadline, timedelta) else deadline
    is_seconds = isinstance(deadline, int | float) and not isinstance(deadline, bool)
    if not (deadline is None or is_seconds or isinstance(deadline, datetime)):
        raise TypeError(
            f"deadline must be seconds, a timedelta or a datetime, not {type(deadline).__name__}"
        )
    if isinstance(deadline, int | float) and not 0 <= deadline < _MAX_DEADLINE_SECONDS:
        raise ValueError(
            f"deadline must be seconds from now (0 <= deadline < {_MAX_DEADLINE_SECONDS}) "
            f"or a datetime, not {deadline}"
        )
    try:
        encoded_data = json.dumps(data).encode()
    except (TypeError, ValueError) as error:
        raise TypeError(f"data is not JSON serializable: {error}") from None
    task_id = str(uuid.uuid4()) if task_id is None else validate_task_id(task_id)
    trace_headers = telemetry.get_trace_headers() or None
    return TaskSpec(
        task_id,
        normalize_agent_url(agent),
        encoded_data,
        validate_labels(labels),
        deadline,
        trace_headers,
    )


def validate_namespace(namespace: str | None) -> str:
    if namespace is None:
        return ""
    if not (isinstance(namespace, str) and 0 < len(namespace) <= 100 and namespace.isprintable()):
        raise ValueError(f"namespace must be 1 to 100 printable characters, not {namespace!r}")
    return namespace


def build_task_filter(
    state: str | None,
    agent: str | None,
    labels: Mapping[str, str] | None,
    stalled: str | bool | None,
    before: TaskId | None,
    limit: int | None,
) -> TaskFilter:
    if limit is not None and (limit < 0 or limit % 1):
        raise ValueError(f"limit must be a non-negative integer, not {limit!r}")
    return TaskFilter(
        state=None if state is None else str(TaskState(state)),
        agent=agent and normalize_agent_url(agent),
        labels=validate_labels(labels),
        stalled=stalled if isinstance(stalled, bool | None) else str(StallReason(stalled)),
        before=None if before is None else validate_task_id(before),
        limit=None if limit is None else int(limit),
    )


def validate_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(labels, Mapping | None):
        raise TypeError(f"labels must be a dict of strings, not {type(labels).__name__}")
    for name, value in (labels or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"label names and values must be strings, not {name!r}: {value!r}")
        if not (name and len(name + value) <= MAX_ID_LENGTH and (name + value).isprintable()):
            raise ValueError(
                f"label {name[:80]!r} must have a non-empty name, and at most {MAX_ID_LENGTH} "
                "printable characters in its name and value combined"
            )
    return {str(name): str(value) for name, value in (labels or {}).items()}


def build_message(content: object, context_id: str | None = None) -> Message:
    """Build a complete message from text, a part, a list of those, a `Message` or A2A JSON."""
    if not isinstance(context_id, str | None):
        raise TypeError(f"context_id must be a str, not {type(context_id).__name__}")
    if isinstance(content, str):  # Fast path for the most common type.
        ids = {"messageId": str(uuid.uuid4()), "contextId": context_id}
        document = ids | {"role": "ROLE_USER", "parts": [{"text": content}]}
        return Message.model_validate(_require_json("message", document))
    if isinstance(content, Part | list | tuple):
        parts = content if isinstance(content, list | tuple) else [content]
        content = {"parts": list(map(_convert_part, parts))}
    if isinstance(content, Message):
        message = content
    else:
        document = _convert_to_dict(content)
        _require_json("message", document)
        message = Message.model_validate(document)
        # The models replace invalid optional fields with defaults, so detect them here.
        for name, camel_name in _VALIDATED_MESSAGE_FIELDS.items():
            if (document.get(name) or document.get(camel_name)) and not getattr(message, name):
                raise ValueError(f"the message's {camel_name} field has an invalid type")
    if not message.parts or not all(map(_has_content, message.parts)):
        raise ValueError(
            "message must have at least one part, each with text, data, url or base64 raw"
        )
    message = message.model_copy(
        update={
            "message_id": message.message_id or str(uuid.uuid4()),
            "context_id": context_id or message.context_id,
            "role": "user",
        }
    )
    _require_json("message", message)
    return message


def build_send_options(metadata: object, accepted_output_modes: object) -> dict[str, Any]:
    """Return the request options that accompany the message, as A2A JSON."""
    options: dict[str, Any] = {}
    if metadata is not None:
        if not isinstance(metadata, Mapping):
            raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}")
        options["metadata"] = _require_json("metadata", dict(metadata))
    if (modes := accepted_output_modes) is not None:
        modes = [modes] if isinstance(modes, str) else modes
        if not (isinstance(modes, Collection) and all(isinstance(mode, str) for mode in modes)):
            raise TypeError(
                'accepted_output_modes must be a list of media types, such as ["text/plain"]'
            )
        options["acceptedOutputModes"] = _require_json("accepted_output_modes", list(modes))
    return {name: value for name, value in options.items() if value}


def _convert_part(value: object) -> object:
    if isinstance(value, str):
        return {"text": value}
    return value if isinstance(value, Part) else _convert_to_dict(value)


def _has_content(part: Part) -> bool:
    has_value = any(content is not None for content in (part.text, part.url, part.raw, part.data))
    return not part.unreadable and (has_value or "data" in part.to_dict())


def _require_json(argument_name: str, value: object) -> Any:
    """Return `value` as JSON types, or raise ValueError before the task ID is reserved."""
    try:
        encoded = to_json(value, by_alias=True, exclude_none=True, bytes_mode="base64")
        return from_json(encoded, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(
            f"{argument_name} cannot be sent as JSON, which does not support NaN, infinity, "
            f"lone surrogates or arbitrary objects: {error}"
        ) from None


def parse_attached_event(response: object) -> Event | None:
    """Return the event in a send response or stream item, or None if its kind is unknown."""
    if isinstance(response, tuple) and len(response) == 2:  # a2a-sdk 0.3's (task, update).
        response = response[1] or response[0]
    if isinstance(response, Event):
        return response
    document = _convert_to_dict(response)
    if "error" in document:
        raise ValueError(
            "the response is an error; call forget() if the agent rejected the message"
        )
    try:
        return read_event(document)
    except EventParseError as error:
        if error.reason == "unknown_event":
            return None
        raise ValueError(f"expected a send response or a stream event: {error}") from None


def _convert_to_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json", by_alias=True, exclude_none=True)
    elif hasattr(value, "DESCRIPTOR"):
        value = MessageToDict(value)
    if not isinstance(value, dict):
        raise TypeError(
            f"expected A2A JSON as a dict, or an a2a-sdk object, not {type(value).__name__}"
        )
    return value
