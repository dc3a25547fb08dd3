"""Models of the A2A objects that agents send, shared by all protocol dialects.

Parsing is lenient because agents do not retry: an invalid optional field is replaced by its default
and the event is accepted. Serialization produces A2A 1.0 JSON only.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    OnErrorOmit,
    PlainSerializer,
    PlainValidator,
    ValidationError,
)
from pydantic.alias_generators import to_camel
from pydantic_core import core_schema, to_json

T = TypeVar("T")  # A `type` alias would put its name in users' JSON schemas.


class TaskState(StrEnum):
    """The state of a task. The agent reports every state except `binding_pending`."""

    BINDING_PENDING = "binding_pending"
    # In the order of the protocol's enum numbers.
    SUBMITTED = "submitted"
    WORKING = "working"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELED = "canceled"
    INPUT_REQUIRED = "input_required"
    REJECTED = "rejected"
    AUTH_REQUIRED = "auth_required"


TERMINAL_STATES = frozenset(
    {TaskState.COMPLETED, TaskState.FAILED, TaskState.CANCELED, TaskState.REJECTED}
)


class _EnumAliases(dict[str, T | None]):
    """Maps names and aliases to enum members. 1.0 names convert without running Python code."""

    def __init__(self, prefix: str, members: Iterable[T], **aliases: T) -> None:
        self._prefix, self._members_by_alias = prefix.replace("_", "").lower(), aliases
        self._names: dict[T | None, str] = {None: f"{prefix}UNSPECIFIED"}
        for number, member in enumerate(members, 1):  # ProtoJSON also allows enum numbers.
            name = self._names[member] = f"{prefix}{member}".upper()
            self[name] = self[str(number)] = member
            self._members_by_alias[str(member).replace("_", "")] = member

    def __missing__(self, name: str) -> T | None:
        return self._members_by_alias.get(
            re.sub(r"[-_\s]", "", name.lower()).removeprefix(self._prefix)
        )

    def __get_pydantic_core_schema__(self, *_: object) -> core_schema.CoreSchema:
        validator = core_schema.no_info_after_validator_function(
            self.__getitem__, core_schema.str_schema()
        )
        serializer = core_schema.plain_serializer_function_ser_schema(
            self._names.__getitem__, return_schema=core_schema.str_schema(), when_used="json"
        )
        return core_schema.with_default_schema(
            validator, default=None, on_error="default", serialization=serializer
        )


def _convert_to_utc(timestamp: datetime) -> datetime | None:
    if not 1970 < timestamp.year < 9999:  # Go and protobuf encode an unset time as the zero time.
        return None
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def decode_base64(value: object) -> bytes:
    """Decode standard or URL-safe base64, with optional padding and line breaks."""
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise ValueError(f"expected a base64 string, not {type(value).__name__}")
    text = "".join(value.split()).replace("-", "+").replace("_", "/").rstrip("=")
    return b64decode(text, padded=False, validate=True)


def _encode_base64(raw: bytes) -> str:
    return b64encode(raw).decode()


def use_default_on_error(default: object) -> GetPydanticSchema:
    """Return a field annotation that replaces an invalid value with `default`."""
    return GetPydanticSchema(
        lambda type_, handler: core_schema.with_default_schema(
            handler(type_), default=default, on_error="default"
        )
    )


LenientOptional = Annotated[T | None, use_default_on_error(None)]
LenientTuple = Annotated[tuple[OnErrorOmit[T], ...], use_default_on_error(())]
LenientBool = Annotated[bool, use_default_on_error(False)]
Id = Annotated[str, Field(min_length=1)]
Base64 = Annotated[
    bytes, PlainValidator(decode_base64), PlainSerializer(_encode_base64, when_used="json")
]


class WireModel(BaseModel):
    """The base of the A2A models. Accepts camelCase and snake_case field names."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
        ser_json_inf_nan="constants",
    )

    def to_dict(self) -> dict[str, Any]:
        """Return this object as an A2A 1.0 JSON dict."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def to_json(self) -> bytes:
        """Return this object as A2A 1.0 JSON bytes."""
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)


_CONTENT_FIELDS = frozenset({"text", "raw", "url", "data"})
_PART_FIELDS = (*_CONTENT_FIELDS, "filename", "mediaType", "media_type", "metadata")
_LEGACY_FILE_FIELDS = {
    "bytes": "raw",
    "uri": "url",
    "name": "filename",
    "mimeType": "mediaType",
    "mime_type": "mediaType",
}
_THOUGHT_METADATA_KEYS = ("adk_thought", "kagent_thought", "thought")
_UNREADABLE_MEDIA_TYPE = "application/x-unreadable-a2a-part+json"


class Part(WireModel):
    """One unit of content: `text`, a file (`raw` or `url`), or `data`.

    A part that cannot be parsed is preserved unchanged in `data`, and `unreadable` is True.
    """

    model_config = ConfigDict(extra="forbid")

    text: str | None = None
    raw: Base64 | None = None
    url: str | None = None
    data: Any = None
    filename: LenientOptional[str] = None
    media_type: LenientOptional[str] = None
    metadata: LenientOptional[dict[str, Any]] = None

    @property
    def unreadable(self) -> bool:
        return self.media_type == _UNREADABLE_MEDIA_TYPE

    @property
    def is_thought(self) -> bool:
        """Whether this part is marked as model reasoning, which the parent's `text` excludes."""
        return bool(self.metadata and any(map(self.metadata.get, _THOUGHT_METADATA_KEYS)))

    def to_dict(self) -> dict[str, Any]:
        """Return this part as an A2A 1.0 JSON dict."""
        return super().to_dict() | ({"data": None} if _has_null_data(self) else {})

    def to_json(self) -> bytes:
        """Return this part as A2A 1.0 JSON bytes."""
        return to_json(self.to_dict()) if _has_null_data(self) else super().to_json()


def _has_null_data(part: Part) -> bool:
    """Return True if the content of `part` is `data: null`, which must be serialized explicitly."""
    is_empty = part.text is None and part.data is None and part.raw is None and part.url is None
    return is_empty and "data" in part.model_fields_set


def _serialize_part(part: Part) -> object:
    return part.to_dict() if part.text is None and _has_null_data(part) else part


def _parse_nonstandard_part(value: Any) -> Part:
    """Parse a part that is not strict 1.0: a 0.3 part, one with extra fields, or an invalid one."""
    if isinstance(value, dict):
        fields = {name: value[name] for name in _PART_FIELDS if value.get(name) is not None}
        if isinstance(file := value.get("file"), dict):
            fields |= {
                name: file[legacy_name]
                for legacy_name, name in _LEGACY_FILE_FIELDS.items()
                if file.get(legacy_name) is not None
            }
        if "data" in value and value.get("kind", "data") == "data":
            fields["data"] = value["data"]  # Even if it is null.
        if not _CONTENT_FIELDS.isdisjoint(fields):
            with suppress(ValidationError):
                return Part.model_validate(fields)
    return Part(data=value, media_type=_UNREADABLE_MEDIA_TYPE)


def _build_part_schema(type_: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
    # A union, so that a strict 1.0 part is parsed without running Python code.
    fallback_schema = core_schema.no_info_plain_validator_function(_parse_nonstandard_part)
    part_schema = core_schema.union_schema([handler(type_), fallback_schema], mode="left_to_right")
    return core_schema.json_or_python_schema(
        part_schema,
        part_schema,
        serialization=core_schema.plain_serializer_function_ser_schema(_serialize_part),
    )


Parts = LenientTuple[Annotated[Part, GetPydanticSchema(_build_part_schema)]]


class Message(WireModel):
    """One turn of the conversation."""

    message_id: LenientOptional[Id] = None
    role: Annotated[
        Literal["user", "agent"] | None,
        _EnumAliases("ROLE_", ["user", "agent"]),
    ] = None
    parts: Parts = ()
    task_id: LenientOptional[Id] = None
    context_id: LenientOptional[Id] = None
    metadata: LenientOptional[dict[str, Any]] = None
    extensions: LenientTuple[str] = ()
    reference_task_ids: LenientTuple[str] = ()

    @property
    def text(self) -> str:
        """The text parts, joined with newlines."""
        return "\n".join([part.text for part in self.parts if part.text and not part.is_thought])


class Artifact(WireModel):
    """A result of the task, or one chunk of it."""

    artifact_id: Annotated[str, use_default_on_error("")] = ""
    name: LenientOptional[str] = None
    description: LenientOptional[str] = None
    parts: Parts = ()
    metadata: LenientOptional[dict[str, Any]] = None
    extensions: LenientTuple[str] = ()

    @property
    def is_thought(self) -> bool:
        """Whether the entire artifact is marked as model reasoning, which `text` excludes."""
        metadata = self.metadata or {}
        is_marked = any(map(metadata.get, _THOUGHT_METADATA_KEYS))
        return is_marked or metadata.get("agno_content_category") == "reasoning"

    @property
    def text(self) -> str:
        """The text parts, concatenated without a separator because chunks can split anywhere."""
        if self.is_thought:
            return ""
        return "".join([part.text for part in self.parts if part.text and not part.is_thought])


class TaskStatus(WireModel):
    """A status reported by the agent. `state` is None if the state name is unknown."""

    state: Annotated[
        TaskState | None,
        _EnumAliases("TASK_STATE_", list(TaskState)[1:], cancelled=TaskState.CANCELED),
    ] = None
    message: LenientOptional[Message] = None
    timestamp: LenientOptional[Annotated[datetime, AfterValidator(_convert_to_utc)]] = None


class TaskSnapshot(WireModel):
    """The protocol's `Task`: the agent's full task state at one point in time."""

    id: Id
    context_id: LenientOptional[Id] = None
    status: TaskStatus
    artifacts: LenientTuple[Artifact] = ()
    history: LenientTuple[Message] = ()
    metadata: LenientOptional[dict[str, Any]] = None

    @property
    def task_id(self) -> str:
        return self.id

    @property
    def has_ended(self) -> bool:
        return self.status.state in TERMINAL_STATES


class _TaskEvent(WireModel):
    task_id: Id = Field(validation_alias=AliasChoices("taskId", "task_id", "id"))
    context_id: LenientOptional[Id] = None
    metadata: LenientOptional[dict[str, Any]] = None


class StatusUpdate(_TaskEvent):
    """The protocol's `TaskStatusUpdateEvent`."""

    status: TaskStatus


class ArtifactUpdate(_TaskEvent):
    """The protocol's `TaskArtifactUpdateEvent`: a chunk that starts or extends an artifact."""

    artifact: Artifact
    append: LenientBool = False
    last_chunk: LenientBool = False


Event = TaskSnapshot | StatusUpdate | ArtifactUpdate | Message
