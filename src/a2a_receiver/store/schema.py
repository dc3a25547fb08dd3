"""The tables and indexes of the store, and the check and upgrade of its format version."""

from ..errors import StoreError
from .database import Transaction
from .jobs import SLOW_OR_RECLAIMED_JOB
from .listing import STALL_REASON, STATE_KEY, TASK_ORDER
from .migrations import migrate_from_format_1, migrate_from_format_2, upgrade_records

FORMAT = 3

_TABLES = {
    "meta": "(name TEXT PRIMARY KEY, value BIGINT NOT NULL)",
    "namespaces": """(
        namespace TEXT PRIMARY KEY,
        has_handler BOOLEAN NOT NULL,
        worker_seen_at DOUBLE PRECISION
    )""",
    # A task ID is retained after pruning, so that it is never sent again. `task` is the task key
    # that the other tables reference. A store that loses commits issues a key again.
    "ids": """(
        task BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        namespace TEXT NOT NULL,
        id TEXT NOT NULL,
        UNIQUE (namespace, id)
    )""",
    # The columns before `record` are denormalized from it, for queries.
    "task_records": """(
        task BIGINT PRIMARY KEY,
        namespace TEXT NOT NULL,
        agent TEXT NOT NULL,
        state TEXT NOT NULL,
        stalled TEXT,
        version BIGINT NOT NULL,
        written BIGINT NOT NULL,
        delivered BIGINT NOT NULL,
        failures BIGINT NOT NULL,
        record BYTEA NOT NULL,
        message BYTEA
    )""",
    # A label row duplicates its task's agent and state key, so one index covers a combined filter.
    "labels": """(
        namespace TEXT NOT NULL,
        name TEXT NOT NULL,
        value TEXT NOT NULL,
        task BIGINT NOT NULL,
        agent TEXT NOT NULL,
        state TEXT NOT NULL,
        stalled TEXT,
        PRIMARY KEY (namespace, name, value, task)
    ) /* WITHOUT ROWID */""",
    # Running totals, because counting a million tasks is too slow for a health check. Each total is
    # sharded to reduce row lock contention.
    "counts": """(
        namespace TEXT NOT NULL,
        agent TEXT NOT NULL,
        state TEXT NOT NULL,
        stalled TEXT NOT NULL,
        shard BIGINT NOT NULL,
        tasks BIGINT NOT NULL,
        PRIMARY KEY (namespace, agent, state, stalled, shard)
    ) /* WITHOUT ROWID */""",
    # What has been learned about each agent, as named values.
    "agents": """(
        namespace TEXT NOT NULL,
        agent TEXT NOT NULL,
        name TEXT NOT NULL,
        value TEXT NOT NULL,
        PRIMARY KEY (namespace, agent, name)
    ) /* WITHOUT ROWID */""",
    "documents": """(
        task BIGINT NOT NULL,
        name TEXT NOT NULL,
        document BYTEA NOT NULL,
        PRIMARY KEY (task, name)
    )""",
    "pieces": """(
        task BIGINT NOT NULL,
        name TEXT NOT NULL,
        start BIGINT NOT NULL,
        piece BYTEA NOT NULL,
        PRIMARY KEY (task, name, start)
    )""",
    "updates": """(
        task BIGINT NOT NULL,
        sequence BIGINT NOT NULL,
        id TEXT NOT NULL,
        kind TEXT NOT NULL,
        state TEXT NOT NULL,
        source TEXT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        reason TEXT,
        detail TEXT,
        content BYTEA,
        PRIMARY KEY (task, sequence)
    )""",
    "bindings": """(
        id TEXT PRIMARY KEY,
        task BIGINT NOT NULL,
        agent TEXT NOT NULL,
        url TEXT NOT NULL,
        token_hash BYTEA NOT NULL,
        jwks_uri TEXT
    ) /* WITHOUT ROWID */""",
    "held": """(
        task BIGINT NOT NULL,
        number BIGINT NOT NULL,
        binding TEXT NOT NULL,
        arrived_at DOUBLE PRECISION NOT NULL,
        reason TEXT NOT NULL,
        has_token BOOLEAN NOT NULL,
        jwt TEXT NOT NULL,
        body BYTEA NOT NULL,
        PRIMARY KEY (task, number)
    )""",
    "seen": """(
        task BIGINT NOT NULL,
        digest BYTEA NOT NULL,
        PRIMARY KEY (task, digest)
    ) /* WITHOUT ROWID */""",
    # The `due_at` of a leased job is its lease expiry, so one index also finds abandoned jobs.
    "jobs": """(
        task BIGINT NOT NULL,
        kind TEXT NOT NULL,
        namespace TEXT NOT NULL,
        queue TEXT NOT NULL,
        due_at DOUBLE PRECISION NOT NULL,
        lease TEXT,
        started_at DOUBLE PRECISION,
        attempts BIGINT NOT NULL DEFAULT 0,
        PRIMARY KEY (task, kind)
    ) /* WITHOUT ROWID */""",
}
_STATE_INDEX_COLUMNS = f"({STATE_KEY}), ({TASK_ORDER})"
_AGENT_INDEX_COLUMNS = f"agent, state, ({STALL_REASON}), ({TASK_ORDER})"
_INDEXES = {
    "records_by_age": "a2a_task_records (namespace, task)",
    "records_by_standing": f"a2a_task_records (namespace, {_STATE_INDEX_COLUMNS})",
    "records_by_agent": f"a2a_task_records (namespace, {_AGENT_INDEX_COLUMNS})",
    "labels_by_standing": f"a2a_labels (namespace, name, value, {_STATE_INDEX_COLUMNS})",
    "labels_by_agent": f"a2a_labels (namespace, name, value, {_AGENT_INDEX_COLUMNS})",
    "records_failing": "a2a_task_records (namespace, task) WHERE failures > 0",
    "jobs_in_trouble": f"a2a_jobs (namespace, queue, started_at) WHERE {SLOW_OR_RECLAIMED_JOB}",
    "jobs_by_queue": "a2a_jobs (namespace, queue, due_at)",
}


def is_current(tx: Transaction) -> bool:
    """Return True if the tables have format `FORMAT`. Raise StoreError for a newer format.

    This does not write to the store.
    """
    return _read_format(tx) == FORMAT


def upgrade(tx: Transaction) -> None:
    """Create or migrate the tables. `tx` must exclude other processes that open the store."""
    stored_format = _read_format(tx)
    if stored_format == FORMAT:
        return
    if stored_format == 1:
        migrate_from_format_1(tx, _create_tables)
    elif stored_format == 2:
        migrate_from_format_2(tx, _create_tables)
    else:
        _create_tables(tx)
    upgrade_records(tx)
    tx.execute("DELETE FROM a2a_meta WHERE name = 'format'")
    tx.execute("INSERT INTO a2a_meta VALUES ('format', ?)", FORMAT)


def _read_format(tx: Transaction) -> int | None:
    if not tx.has_table("a2a_meta"):
        return None
    rows = tx.query("SELECT value FROM a2a_meta WHERE name = 'format'")()
    stored_format: int | None = rows[0][0] if rows else None
    if stored_format and stored_format > FORMAT:
        raise StoreError(
            f"the store has format {stored_format}, but this version of a2a-receiver supports "
            f"formats up to {FORMAT}; upgrade a2a-receiver"
        )
    return stored_format


def _create_tables(tx: Transaction) -> None:
    for name, columns in _TABLES.items():
        tx.execute(f"CREATE TABLE IF NOT EXISTS a2a_{name} {columns}")
    for name, columns in _INDEXES.items():
        tx.execute(f"CREATE INDEX IF NOT EXISTS a2a_{name} ON {columns}")
