"""Stores agent content as A2A 1.0 JSON, split into segments if it is large.

A large document is replaced by a reference to its segments. Stored inline, it would be copied twice
on insertion, and read by every query that accesses its row.
"""

import json
from typing import Any

import msgspec
from pydantic import ConfigDict, TypeAdapter

from ..settings import KIB
from ..task.record import Content
from ..wire.models import Artifact, ArtifactUpdate, Message
from .database import Transaction

_LARGE_DOCUMENT_BYTES = 64 * KIB
_SEGMENT_BYTES = 64 * KIB
_REFERENCE_PREFIX = b"@"  # No JSON text starts with this byte.

_DECODER = json.JSONDecoder()
_NON_FINITE_FLOATS_CONFIG = ConfigDict(ser_json_inf_nan="constants")
_MESSAGE_ADAPTER = TypeAdapter[Any](Message | None)
_DICT_ADAPTER = TypeAdapter[Any](dict[str, Any], config=_NON_FINITE_FLOATS_CONFIG)
_TYPE_ADAPTERS: dict[Content, TypeAdapter[Any]] = {
    Content.MESSAGE: _MESSAGE_ADAPTER,
    Content.STANDALONE_MESSAGE: _MESSAGE_ADAPTER,
    Content.ARTIFACTS: TypeAdapter(tuple[Artifact, ...], config=_NON_FINITE_FLOATS_CONFIG),
    Content.HISTORY: TypeAdapter(tuple[Message, ...], config=_NON_FINITE_FLOATS_CONFIG),
    Content.METADATA: _DICT_ADAPTER,
    Content.OUTGOING: _DICT_ADAPTER,
}


class Document:
    """One content field of a task, which is parsed on demand."""

    __slots__ = ("_cached_artifacts", "_name", "json")

    def __init__(self, name: Content, json: bytes) -> None:
        self.json = json
        self._name = name
        self._cached_artifacts: tuple[Artifact, ...] | None = None

    def parse(self) -> Any:
        if self._cached_artifacts is not None:
            return self._cached_artifacts
        value = _TYPE_ADAPTERS[self._name].validate_python(decode_document(self.json))
        # Values with data or metadata are not shared, because a caller could mutate a dict.
        if self._name is Content.ARTIFACTS and all(map(_has_no_data, value)):
            self._cached_artifacts = value
        return value


def encode_content(name: Content, value: object) -> bytes:
    return _TYPE_ADAPTERS[name].dump_json(value, exclude_defaults=True)


def encode_update(content: Message | ArtifactUpdate) -> bytes:
    # msgspec encodes long text five times faster, but would encode a NaN in data as null.
    if isinstance(content, ArtifactUpdate) and content.metadata is None:
        has_large_text = any(
            len(part.text or "") >= _LARGE_DOCUMENT_BYTES for part in content.artifact.parts
        )
        if has_large_text and _has_no_data(content.artifact):
            return msgspec.json.encode(content.to_dict())
    return content.to_json()


def decode_document(document: bytes) -> Any:
    # Wrapping an agent's data can exceed the nesting limit of pydantic's parser, so use `json`.
    return _DECODER.raw_decode(document.decode())[0]


def is_reference(stored: bytes | None) -> bool:
    return stored is not None and stored.startswith(_REFERENCE_PREFIX)


def put_document(tx: Transaction, task_key: int, name: str, document: bytes) -> bytes:
    """Return `document` if it is small. Otherwise insert its segments and return a reference."""
    if len(document) < _LARGE_DOCUMENT_BYTES:
        return document
    for start in range(0, len(document), _SEGMENT_BYTES):
        segment = memoryview(document)[start : start + _SEGMENT_BYTES]
        tx.execute("INSERT INTO a2a_pieces VALUES (?, ?, ?, ?)", task_key, name, start, segment)
    return _REFERENCE_PREFIX + name.encode()


def get_document(tx: Transaction, task_key: int, stored: bytes) -> bytes:
    """Return the full document for `stored`, a value that `put_document` returned."""
    if not is_reference(stored):
        return stored
    sql = "SELECT piece FROM a2a_pieces WHERE task = ? AND name = ? ORDER BY start"
    return b"".join(segment for (segment,) in tx.query(sql, task_key, stored[1:].decode())())


def delete_segments(tx: Transaction, task_key: int, name: str) -> None:
    tx.execute("DELETE FROM a2a_pieces WHERE task = ? AND name = ?", task_key, name)


def _has_no_data(artifact: Artifact) -> bool:
    """Return True if `artifact` has only text and file parts, and no metadata."""
    has_only_plain_parts = all(
        part.data is None and part.metadata is None for part in artifact.parts
    )
    return has_only_plain_parts and artifact.metadata is None
