"""Locks a task for a change, and saves the change with its updates, content and jobs."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from ..settings import Settings
from ..task.change import Change
from ..task.diagnosis import JobState
from ..task.record import Content, TaskRecord, WebhookSupport
from ..task.rows import StoredBinding, StoredUpdate
from ..task.schedule import JobKind
from ..task.values import UpdateKind
from ..wire.models import ArtifactUpdate
from . import documents
from .agents import AgentTable
from .database import Rows, Transaction
from .documents import Document
from .jobs import JobChanges, JobTable, Lease
from .tasks import (
    StateKey,
    TaskRef,
    TaskRow,
    TaskTables,
    decode_record,
    decode_update,
    get_state_key,
)

_DIGEST_BATCH_SIZE = 16
"""The number of digests that accumulate in a record before one batched insert into `a2a_seen`."""


class TaskDeletedError(Exception):
    """The task was forgotten or pruned, or the store lost it."""


class LeaseLostError(Exception):
    """The lease that a mutation requires has expired, or another worker has acquired it."""


class CommitResult(Struct):
    """The result of a committed change, for the caller and the commit listeners."""

    task_key: int
    committed_at: float
    record: TaskRecord
    updates: list[StoredUpdate]
    jobs: JobChanges
    has_observable_change: bool
    new_bindings: Sequence[StoredBinding] = ()
    is_deleted: bool = False
    has_new_agent_facts: bool = False
    webhook_support: WebhookSupport | None = None
    get_rows: Callable[[], list[TaskRow]] | None = None
    """Returns the committed row. It is set only if the caller or a watch needs the row."""

    @property
    def ref(self) -> TaskRef:
        return TaskRef(self.task_key, self.record.nonce)

    @property
    def row(self) -> TaskRow:
        """The committed row, if it was requested. Raises TaskDeletedError for a deleted task."""
        assert self.get_rows
        for row in self.get_rows():
            return row
        raise TaskDeletedError


class Tables:
    """The store's queries, within one transaction and one namespace."""

    def __init__(self, tx: Transaction, namespace: str) -> None:
        self.tx = tx
        self.namespace = namespace
        self.now = tx.now
        self.tasks = TaskTables(tx, namespace)
        self.jobs = JobTable(tx, namespace)
        self.agents = AgentTable(tx, namespace)


class LockedTask:
    """A task whose row is locked. Every change acquires this lock first, to prevent deadlocks."""

    def __init__(self, tables: Tables, task_key: int) -> None:
        self._tables = tables
        self._task_key = task_key
        self._message: bytes | None = None
        self._digests: list[bytes] = []
        self._previous_state_key: StateKey | None = None
        self._prefetched_digests: dict[str, tuple[bytes, Rows]] = {}

    def begin_change(self, record: TaskRecord, settings: Settings) -> Change:
        """Return the first change of a new task."""
        self._digests = record.deduplication_digests
        return Change(record, self, settings, self._tables.now)

    def lock_for_change(
        self, settings: Settings, task: TaskRef | Lease, deduplication_key: str | None = None
    ) -> Change:
        """Lock the task and return a change for it.

        `deduplication_key` is prefetched for `add_deduplication_key`, which saves a round trip. It
        uses a separate statement so that it reads the writes of the previous lock holder.

        Raise TaskDeletedError if the task does not exist, or LeaseLostError if `task` is a lease
        that is no longer held.
        """
        tables = self._tables
        sql = "SELECT record, message FROM a2a_task_records WHERE task = ? FOR UPDATE"
        record_rows = tables.tx.query(sql, self._task_key)
        lease_rows = tables.jobs.lock_lease(task) if isinstance(task, Lease) else None
        if deduplication_key:
            self._prefetched_digests[deduplication_key] = self._query_digest(deduplication_key)
        if not (rows := record_rows()):
            raise TaskDeletedError
        if lease_rows and not lease_rows():
            raise LeaseLostError
        json, self._message = rows[0]
        record = decode_record(json)
        if isinstance(task, TaskRef) and record.nonce != task.nonce:
            raise TaskDeletedError
        self._previous_state_key = get_state_key(record)
        self._digests = record.deduplication_digests
        return Change(record, self, settings, tables.now)

    def save_change(
        self,
        change: Change,
        released_lease: Lease | None = None,
        release_delay: float = 0,
    ) -> CommitResult:
        if change.removal:
            commit = self._delete_task(change)
        else:
            commit = self._write_task(change, released_lease, release_delay)
        # Last, so that every change locks rows in the same order.
        commit.has_new_agent_facts = self._tables.agents.save_facts(change)
        commit.webhook_support = change.webhook_support
        return commit

    def _delete_task(self, change: Change) -> CommitResult:
        tables, task_key, record = self._tables, self._task_key, change.record
        state_key = self._previous_state_key or get_state_key(record)
        tables.tasks.delete_task(task_key, record, state_key)
        if change.removal == "forget":
            tables.tasks.delete_id(task_key, record.id)
        tables.tx.notify(task_key)
        return CommitResult(
            task_key,
            tables.now,
            record,
            [],
            JobChanges(),
            has_observable_change=True,
            is_deleted=True,
        )

    def _write_task(
        self, change: Change, released_lease: Lease | None, release_delay: float
    ) -> CommitResult:
        tables, task_key, record = self._tables, self._task_key, change.record
        has_observable_change = change.finalize()
        self._save_updates_and_contents(change)
        self._save_webhook_rows(change)
        if change.revoked_job:
            released_lease = Lease(task_key, change.revoked_job, token="")
        jobs = tables.jobs.reschedule_jobs(task_key, record, released_lease, release_delay)
        if self._previous_state_key is None:
            tables.tasks.insert_record(task_key, record, self._message)
        else:
            tables.tasks.update_record(task_key, record, self._message, self._previous_state_key)
            if has_observable_change:
                tables.tx.notify(task_key)
        return CommitResult(
            task_key,
            tables.now,
            record,
            change.updates,
            jobs,
            has_observable_change,
            change.new_bindings,
        )

    # Store access for `Change`

    def get_content(self, name: Content) -> Any:
        if name is Content.MESSAGE:
            stored = self._message and documents.get_document(
                self._tables.tx, self._task_key, self._message
            )
        else:
            stored = self._tables.tasks.get_content(self._task_key, name)
        return Document(name, stored).parse() if stored else name.get_default()

    def list_chunks(self) -> Iterator[ArtifactUpdate]:
        tasks = self._tables.tasks
        for row in tasks.list_updates(self._task_key)():
            if row.kind == UpdateKind.ARTIFACT:
                content = decode_update(tasks.load_full_update(self._task_key, row)).content
                assert isinstance(content, ArtifactUpdate)
                yield content

    def lock_job(self, kind: JobKind) -> JobState | None:
        sql = "SELECT due_at, started_at, attempts FROM a2a_jobs WHERE task = ? AND kind = ?"
        rows = self._tables.tx.query(f"{sql} FOR UPDATE", self._task_key, str(kind))()
        return next(map(JobState._make, rows), None)

    def add_deduplication_key(self, deduplication_key: str) -> bool:
        prefetched = self._prefetched_digests.pop(deduplication_key, None)
        digest, digest_rows = prefetched or self._query_digest(deduplication_key)
        if digest in self._digests or digest_rows():
            return False
        self._digests.append(digest)
        if len(self._digests) >= _DIGEST_BATCH_SIZE:
            placeholders = ", ".join(["(?, ?)"] * len(self._digests))
            parameters = [*(self._task_key, pending_digest) for pending_digest in self._digests]
            self._tables.tx.execute(f"INSERT INTO a2a_seen VALUES {placeholders}", *parameters)
            self._digests.clear()
        return True

    def _query_digest(self, deduplication_key: str) -> tuple[bytes, Rows]:
        digest = hashlib.blake2b(deduplication_key.encode(), digest_size=16).digest()
        sql = "SELECT 1 FROM a2a_seen WHERE task = ? AND digest = ?"
        return digest, self._tables.tx.query(sql, self._task_key, digest)

    def _save_updates_and_contents(self, change: Change) -> None:
        tx, task_key, contents = self._tables.tx, self._task_key, change.contents
        stored_message = None
        for update in change.updates:
            stored = None
            if content := update.content:
                json = documents.encode_update(content)
                stored = documents.put_document(tx, task_key, f"update {update.sequence}", json)
                if content is contents.get(Content.MESSAGE):
                    stored_message = stored  # The status message reuses any segments.
            self._tables.tasks.insert_update(task_key, update, stored)
        for name, value in contents.items():
            if name is not Content.MESSAGE:
                self._save_document(name, value, change.record)
                continue
            if documents.is_reference(self._message):
                documents.delete_segments(tx, task_key, str(name))
            self._message = stored_message or (value and self._put_content(name, value))

    def _save_document(self, name: Content, value: object, record: TaskRecord) -> None:
        tasks, task_key = self._tables.tasks, self._task_key
        if self._previous_state_key:
            documents.delete_segments(self._tables.tx, task_key, str(name))
        if name in record.content_versions:
            tasks.put_document(task_key, str(name), self._put_content(name, value))
        else:
            tasks.delete_document(task_key, str(name))

    def _put_content(self, name: Content, value: object) -> bytes:
        return documents.put_document(
            self._tables.tx, self._task_key, str(name), documents.encode_content(name, value)
        )

    def _save_webhook_rows(self, change: Change) -> None:
        tx, task_key = self._tables.tx, self._task_key
        for binding_id, *columns in change.new_bindings:
            tx.execute(
                "INSERT INTO a2a_bindings VALUES (?, ?, ?, ?, ?, ?)", binding_id, task_key, *columns
            )
        for push in change.deferred_pushes:
            tx.execute("INSERT INTO a2a_held VALUES (?, ?, ?, ?, ?, ?, ?, ?)", task_key, *push)
        for push in change.released_pushes:
            tx.execute(
                "DELETE FROM a2a_held WHERE task = ? AND number = ?", task_key, push.sequence_number
            )
