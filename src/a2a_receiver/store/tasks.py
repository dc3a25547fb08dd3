"""The SQL for tasks and their updates, within one transaction and one namespace.

Most queries return a function that fetches the result, so that several can share one round trip.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from ..agent.urls import get_agent_key
from ..task.record import Content, TaskRecord
from ..task.rows import DeferredPush, StoredBinding, StoredUpdate
from ..task.values import Source, StallReason, UpdateKind
from ..wire.models import ArtifactUpdate, Message, TaskState
from . import documents, listing
from .database import Transaction

NO_LIMIT = 2**62
_COUNT_SHARDS = 8

decode_record: Callable[[bytes], TaskRecord] = msgspec.json.Decoder(TaskRecord).decode
encode_record: Callable[[TaskRecord], bytes] = msgspec.json.Encoder().encode

_PUBLIC_CONTENTS = (Content.MESSAGE, Content.ARTIFACTS, Content.HISTORY, Content.METADATA)
_SELECT_TASKS = "SELECT r.task, r.record, r.message" + "".join(
    f", (SELECT document FROM a2a_documents d WHERE d.task = r.task AND d.name = '{name}')"
    for name in (*_PUBLIC_CONTENTS[1:], "data")
)
_LABEL_CONDITION = "namespace = ? AND name = ? AND value = ? AND task = ?"
_UPDATE_RECORD = (
    "UPDATE a2a_task_records SET version = ?, written = ?, delivered = ?, failures = ?, record = ?,"
    " message = ? WHERE task = ?"
)
_UPDATE_RECORD_AND_STATE_KEY = _UPDATE_RECORD.replace("SET", "SET state = ?, stalled = ?,")
_INSERT_UPDATE = "INSERT INTO a2a_updates VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
# A dict lookup is ten times faster than calling the enum class.
_KINDS = {kind.value: kind for kind in UpdateKind}
_STATES = {state.value: state for state in TaskState}
_SOURCES = {source.value: source for source in Source}
UPDATE_COLUMNS = "u.sequence, u.id, u.kind, u.state, u.source, u.at, u.reason, u.detail, u.content"


type StateKey = tuple[TaskState, StallReason | None]
"""The state and the stall reason, by which tasks are listed and counted."""


class TaskRef(NamedTuple):
    """Identifies a task across transactions.

    The key alone does not: after a failover or a restore, the database issues keys again.
    """

    task_key: int
    nonce: str


class TaskRow(NamedTuple):
    """A task row, as `select_tasks` returns it."""

    task_key: int
    record: TaskRecord
    contents: dict[Content, bytes]
    """JSON, or a reference to the segments of a large document."""
    data: Any

    @property
    def ref(self) -> TaskRef:
        return TaskRef(self.task_key, self.record.nonce)


class UpdateRow(NamedTuple):
    """A row of `a2a_updates`."""

    sequence: int
    id: str
    kind: str
    state: str
    source: str
    created_at: float
    reason: str | None
    detail: str | None
    content: bytes | None
    """JSON, or a reference to the segments of a large document."""


class TaskFilter(NamedTuple):
    """The criteria and pagination of a task listing."""

    state: str | None = None
    agent: str | None = None
    labels: Mapping[str, str] = {}
    stalled: str | bool | None = None
    """A stall reason, True for any stalled task, or False for tasks that are not stalled."""
    before: str | None = None
    """The ID of the last task of the previous page."""
    limit: int | None = None


class TaskTables(msgspec.Struct):
    _tx: Transaction
    _namespace: str

    # Task IDs

    def insert_id(self, task_id: str) -> int | None:
        """Insert `task_id` and return its new task key, or None if the ID is in use."""
        sql = "INSERT INTO a2a_ids (namespace, id) VALUES (?, ?) ON CONFLICT DO NOTHING"
        rows = self._tx.query(f"{sql} RETURNING task", self._namespace, task_id)()
        return rows[0][0] if rows else None

    def get_task_key(self, task_id: str) -> Callable[[], int | None]:
        """Return the task key for `task_id`, even if the task was pruned."""
        sql = "SELECT task FROM a2a_ids WHERE namespace = ? AND id = ?"
        rows = self._tx.query(sql, self._namespace, task_id)
        return lambda: next((task_key for (task_key,) in rows()), None)

    def delete_id(self, task_key: int, task_id: str) -> None:
        self._tx.execute("DELETE FROM a2a_ids WHERE task = ? AND id = ?", task_key, task_id)

    # Reading

    def select_tasks(self, from_clause: str, *parameters: object) -> Callable[[], list[TaskRow]]:
        """Return the tasks that `from_clause` selects. `r` must alias `a2a_task_records`."""
        rows = self._tx.query(f"{_SELECT_TASKS} FROM {from_clause}", *parameters)
        return lambda: [
            TaskRow(
                task_key,
                decode_record(record),
                {
                    name: stored
                    for name, stored in zip(_PUBLIC_CONTENTS, contents, strict=True)
                    if stored
                },
                data and json.loads(data),
            )
            for task_key, record, *contents, data in rows()
        ]

    def get_by_key(self, task_key: int) -> Callable[[], list[TaskRow]]:
        return self.select_tasks("a2a_task_records r WHERE task = ?", task_key)

    def get_by_id(self, task_id: str) -> Callable[[], list[TaskRow]]:
        from_clause = (
            "a2a_ids i JOIN a2a_task_records r USING (task) WHERE i.namespace = ? AND i.id = ?"
        )
        return self.select_tasks(from_clause, self._namespace, task_id)

    def find_task(self, task_id: str) -> Callable[[], tuple[int | None, TaskRow | None]]:
        """Return the task key if `task_id` is in use, and the row unless the task was pruned."""
        get_key, rows = self.get_task_key(task_id), self.get_by_id(task_id)
        return lambda: (get_key(), next(iter(rows()), None))

    def list_tasks(
        self, task_filter: TaskFilter, before_key: int | None
    ) -> Callable[[], list[TaskRow]]:
        """Return the tasks that match `task_filter` with keys below `before_key`, newest first."""
        limit = NO_LIMIT if task_filter.limit is None else task_filter.limit
        conditions = listing.build_conditions(
            self._tx,
            self._namespace,
            state=task_filter.state,
            agent=task_filter.agent and get_agent_key(task_filter.agent),
            stalled=task_filter.stalled,
            labels=task_filter.labels,
        )
        if not conditions:
            from_clause = (
                "a2a_task_records r WHERE namespace = ? AND task < ? ORDER BY task DESC LIMIT ?"
            )
            return self.select_tasks(from_clause, self._namespace, before_key or NO_LIMIT, limit)
        if task_keys := listing.list_matching_keys(conditions, before_key or NO_LIMIT, limit):
            return self.select_tasks(
                "a2a_task_records r WHERE task = ANY(?) ORDER BY task DESC", task_keys
            )
        return list

    def get_record(self, task_key: int) -> Callable[[], TaskRecord | None]:
        rows = self._tx.query("SELECT record FROM a2a_task_records WHERE task = ?", task_key)
        return lambda: next((decode_record(stored) for (stored,) in rows()), None)

    def get_versions(self, task_keys: list[int]) -> Callable[[], list[tuple[int, int]]]:
        return self._tx.query(
            "SELECT task, version FROM a2a_task_records WHERE task = ANY(?)", task_keys
        )

    def get_content(self, task_key: int, name: Content) -> bytes | None:
        """Return the full JSON of the content `name`, or None if the task has none."""
        if name is Content.MESSAGE:
            rows = self._tx.query("SELECT message FROM a2a_task_records WHERE task = ?", task_key)()
        else:
            sql = "SELECT document FROM a2a_documents WHERE task = ? AND name = ?"
            rows = self._tx.query(sql, task_key, str(name))()
        stored = rows[0][0] if rows else None
        return documents.get_document(self._tx, task_key, stored) if stored else None

    def list_updates(
        self, task_key: int, first: int = 1, last: int = NO_LIMIT
    ) -> Callable[[], list[UpdateRow]]:
        sql = f"SELECT {UPDATE_COLUMNS} FROM a2a_updates u WHERE task = ?"
        rows = self._tx.query(
            f"{sql} AND sequence BETWEEN ? AND ? ORDER BY sequence", task_key, first, last
        )
        return lambda: list(map(UpdateRow._make, rows()))

    def load_full_update(self, task_key: int, row: UpdateRow) -> UpdateRow:
        """Return `row` with its content reassembled, if it is stored in segments."""
        return row._replace(
            content=row.content and documents.get_document(self._tx, task_key, row.content)
        )

    def get_update_content(self, task_key: int, update_id: str) -> bytes | None:
        sql = "SELECT content FROM a2a_updates WHERE task = ? AND id = ? AND content IS NOT NULL"
        rows = self._tx.query(sql, task_key, update_id)()
        return documents.get_document(self._tx, task_key, rows[0][0]) if rows else None

    def get_update_sequence(self, task_key: int, update_id: str) -> int | None:
        sql = "SELECT sequence FROM a2a_updates WHERE task = ? AND id = ?"
        return next((sequence for (sequence,) in self._tx.query(sql, task_key, update_id)()), None)

    def get_binding(
        self, binding_id: str
    ) -> Callable[[], tuple[TaskRef, StoredBinding, TaskRecord] | None]:
        """Return the task reference, the binding and the task's record, or None."""
        rows = self._tx.query(
            "SELECT b.task, b.id, b.agent, b.url, b.token_hash, b.jwks_uri, r.record"
            " FROM a2a_bindings b JOIN a2a_task_records r USING (task)"
            " WHERE b.id = ? AND r.namespace = ?",
            *(binding_id, self._namespace),
        )

        def get_result() -> tuple[TaskRef, StoredBinding, TaskRecord] | None:
            for task_key, *binding, record_json in rows():
                record = decode_record(record_json)
                return TaskRef(task_key, record.nonce), StoredBinding(*binding), record
            return None

        return get_result

    def list_deferred_pushes(self, task_key: int) -> list[DeferredPush]:
        rows = self._tx.query("SELECT * FROM a2a_held WHERE task = ? ORDER BY number", task_key)()
        return [DeferredPush(*row[1:]) for row in rows]

    # Writing

    def insert_record(self, task_key: int, record: TaskRecord, message: bytes | None) -> None:
        json, state_key = encode_record(record), get_state_key(record)
        columns = get_agent_key(record.agent), *_encode_state_key(state_key)
        self._tx.execute(
            "INSERT INTO a2a_task_records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(task_key, self._namespace, *columns, *_get_progress_columns(record), json, message),
        )
        for label in record.labels.items():
            sql = "INSERT INTO a2a_labels VALUES (?, ?, ?, ?, ?, ?, ?)"
            self._tx.execute(sql, self._namespace, *label, task_key, *columns)
        self._adjust_counts(task_key, record, {state_key: 1})

    def update_record(
        self, task_key: int, record: TaskRecord, message: bytes | None, previous_state_key: StateKey
    ) -> None:
        """Update a record. `previous_state_key` is its state key when it was read."""
        json = encode_record(record)
        values = (*_get_progress_columns(record), json, message, task_key)
        if (state_key := get_state_key(record)) == previous_state_key:
            self._tx.execute(_UPDATE_RECORD, *values)
            return
        # Setting `state` and `stalled` also writes their indexes, so set them only on a change.
        self._tx.execute(_UPDATE_RECORD_AND_STATE_KEY, *_encode_state_key(state_key), *values)
        for label in record.labels.items():
            sql = f"UPDATE a2a_labels SET state = ?, stalled = ? WHERE {_LABEL_CONDITION}"
            self._tx.execute(sql, *_encode_state_key(state_key), self._namespace, *label, task_key)
        self._adjust_counts(task_key, record, {previous_state_key: -1, state_key: 1})

    def insert_update(self, task_key: int, update: StoredUpdate, content: bytes | None) -> None:
        enum_values = str(update.kind), str(update.state), str(update.source)
        values = task_key, update.sequence, update.id, *enum_values, update.created_at
        reason = update.reason and str(update.reason)
        self._tx.execute(_INSERT_UPDATE, *values, reason, update.detail, content)

    def put_document(self, task_key: int, name: str, stored: bytes) -> None:
        self._tx.execute(
            "INSERT INTO a2a_documents VALUES (?, ?, ?)"
            " ON CONFLICT (task, name) DO UPDATE SET document = excluded.document",
            *(task_key, name, stored),
        )

    def delete_document(self, task_key: int, name: str) -> None:
        self._tx.execute("DELETE FROM a2a_documents WHERE task = ? AND name = ?", task_key, name)

    def delete_task(self, task_key: int, record: TaskRecord, previous_state_key: StateKey) -> None:
        """Delete all rows of a task except the one in `a2a_ids`."""
        tx = self._tx
        for table in ("task_records", "documents", "updates", "pieces", "held", "seen", "jobs"):
            tx.execute(f"DELETE FROM a2a_{table} WHERE task = ?", task_key)
        for binding_id in record.bindings.states:
            tx.execute("DELETE FROM a2a_bindings WHERE id = ?", binding_id)
        for label in record.labels.items():
            sql = f"DELETE FROM a2a_labels WHERE {_LABEL_CONDITION}"
            tx.execute(sql, self._namespace, *label, task_key)
        self._adjust_counts(task_key, record, {previous_state_key: -1})

    def rebuild_counts(self) -> None:
        """Recompute the totals of all namespaces from the records."""
        shard = f"task - task / {_COUNT_SHARDS} * {_COUNT_SHARDS}"
        columns = f"namespace, agent, state, {listing.STALL_REASON}, {shard}"
        self._tx.execute("DELETE FROM a2a_counts")
        self._tx.execute(
            f"INSERT INTO a2a_counts SELECT {columns}, count(*) FROM a2a_task_records"
            f" GROUP BY {columns}"
        )

    def _adjust_counts(
        self, task_key: int, record: TaskRecord, deltas: dict[StateKey, int]
    ) -> None:
        scope = self._namespace, get_agent_key(record.agent)
        values = list[object]()
        # Lock the rows in a consistent order, so that concurrent changes cannot deadlock.
        rows = sorted(
            (str(state), str(stall or ""), delta) for (state, stall), delta in deltas.items()
        )
        for state, stall, delta in rows:
            values += *scope, state, stall, task_key % _COUNT_SHARDS, delta
        self._tx.execute(
            f"INSERT INTO a2a_counts VALUES {', '.join(['(?, ?, ?, ?, ?, ?)'] * len(deltas))}"
            " ON CONFLICT (namespace, agent, state, stalled, shard)"
            " DO UPDATE SET tasks = a2a_counts.tasks + excluded.tasks",
            *values,
        )


def get_state_key(record: TaskRecord) -> StateKey:
    return record.state, record.stalled


def _encode_state_key(state_key: StateKey) -> tuple[str, str | None]:
    state, stall = state_key
    return str(state), stall and str(stall)


def _get_progress_columns(record: TaskRecord) -> tuple[int, int, int, int]:
    return (
        record.version,
        record.outbox.written,
        record.outbox.delivered,
        record.outbox.failure_count,
    )


def decode_update(row: UpdateRow) -> StoredUpdate:
    sequence, update_id, kind, state, source, created_at, reason, detail, content = row
    model = ArtifactUpdate if kind == UpdateKind.ARTIFACT else Message
    return StoredUpdate(
        *(sequence, update_id, _KINDS[kind], _STATES[state], _SOURCES[source]),
        *(created_at, reason, detail),
        content=model.model_validate(documents.decode_document(content)) if content else None,
    )
