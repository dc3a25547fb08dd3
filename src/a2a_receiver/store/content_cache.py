"""Builds the public `Task` from a task row, and caches its content."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from cachetools import TTLCache

from ..settings import KIB, MIB
from ..task.record import Content, TaskRecord
from ..task.values import Task
from .documents import Document, is_reference
from .tasks import TaskRef, TaskRow

_CONTENT_CACHE_MAX_BYTES = 128 * MIB
_CONTENT_CACHE_TTL = 30


class StoredTask(NamedTuple):
    """A loaded task: its reference and record, and the public `Task`."""

    ref: TaskRef
    record: TaskRecord
    task: Task


class ContentCache:
    """Builds tasks from rows. It caches content because every update includes the full task."""

    def __init__(self, read_blocking: Callable[[TaskRow, Content], bytes | None]) -> None:
        """`read_blocking` reads large content from the store on the calling thread."""
        self._read_blocking = read_blocking
        self._lock = threading.Lock()
        self._cache: TTLCache[tuple[str, Content, str], Document] = TTLCache(
            _CONTENT_CACHE_MAX_BYTES,
            _CONTENT_CACHE_TTL,
            getsizeof=_estimate_size,
        )

    def get_cached_documents(self, row: TaskRow) -> dict[Content, Document]:
        """Return the documents of `row` that are inline or cached. The others need a store read."""
        documents: dict[Content, Document] = {}
        for name, stored in row.contents.items():
            if name is not Content.ARTIFACTS and not is_reference(stored):
                documents[name] = Document(name, stored)
                continue
            cache_key = row.record.nonce, name, row.record.content_versions[name]
            with self._lock:
                document = self._cache.get(cache_key)
            if document or not is_reference(stored):
                documents[name] = document or self.cache_document(row.record, name, stored)
        return documents

    def cache_document(self, record: TaskRecord, name: Content, json: bytes) -> Document:
        document = Document(name, json)
        if record.outbox.delivered < record.outbox.written or not record.finished:
            with self._lock, suppress(ValueError):  # The document exceeds the cache size.
                self._cache[record.nonce, name, record.content_versions[name]] = document
        return document

    def build_task(self, row: TaskRow, documents: dict[Content, Document]) -> StoredTask:
        def read_content(name: Content) -> Any:
            if name in documents:
                return documents[name].parse()
            json = self._read_blocking(row, name) if name in row.contents else None
            return Document(name, json).parse() if json else name.get_default()

        return StoredTask(row.ref, row.record, row.record.to_task(row.data, read_content))

    def expire(self) -> None:
        with self._lock:
            self._cache.expire()


def _estimate_size(document: Document) -> int:
    """Return the bytes of `document` once it is parsed, when each JSON object is a model."""
    return 2 * len(document.json) + document.json.count(b"{") * KIB + 16 * KIB
