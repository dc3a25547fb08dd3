"""A pipelined transaction: one round trip each time rows are read, and one for the commit."""

from typing import Any

import psycopg

from ..clock import ServerClock
from ..database import STORE_TIMEOUT, Mode, Rows
from .connection import Connection, Statement
from .listener import build_notify_statements


def _build_begin_statements(isolation: str, **settings: str) -> tuple[str, str]:
    """Return BEGIN, and a query that applies `settings` and selects the time and backend PID."""
    # Settings are local to the transaction, because a pooler may share the session.
    set_config_calls = "".join(
        f", set_config('{name}', '{value}', true)" for name, value in settings.items()
    )
    return (
        f"BEGIN ISOLATION LEVEL {isolation}",
        f"SELECT date_part('epoch', clock_timestamp()), pg_backend_pid(){set_config_calls}",
    )


# The idle timeout releases the row locks of an unresponsive client.
_WRITE_TIMEOUTS = {
    "lock_timeout": f"{STORE_TIMEOUT}s",
    "idle_in_transaction_session_timeout": "30s",
}
_BEGIN_STATEMENTS = {
    Mode.READ: _build_begin_statements("REPEATABLE READ", lock_timeout=f"{STORE_TIMEOUT}s"),
    Mode.WRITE: _build_begin_statements("READ COMMITTED", **_WRITE_TIMEOUTS),
    Mode.DURABLE: _build_begin_statements(
        "READ COMMITTED", **_WRITE_TIMEOUTS, synchronous_commit="on"
    ),
}


class PostgresTransaction:
    def __init__(
        self, connection: Connection, mode: Mode, clock: ServerClock, sender_id: str
    ) -> None:
        self.now = clock.now()
        self.connection = connection
        self.may_have_committed = False
        self._mode = mode
        self._clock = clock
        self._sender_id = sender_id
        begin_sql, setup_sql = _BEGIN_STATEMENTS[mode]
        self._setup_statement = Statement(setup_sql)
        self._queued_statements = [
            Statement(begin_sql),
            self._setup_statement,
            *connection.get_maintenance_statements(),
        ]
        self._changed_task_keys: set[int] = set()
        self._is_finished = False
        self._has_ended = False

    def execute(self, sql: str, *parameters: object) -> None:
        self._enqueue_statement(Statement(sql, parameters))

    def query(self, sql: str, *parameters: object) -> Rows:
        self._enqueue_statement(statement := Statement(sql, parameters))

        def get_rows() -> list[Any]:
            if statement.rows is None:
                flush = self.commit if self._is_finished else self._flush_statements
                flush()
            assert statement.rows is not None
            return statement.rows

        return get_rows

    query_cached = query

    def finish(self) -> None:
        self._is_finished = True

    def notify(self, task_key: int) -> None:
        self._changed_task_keys.add(task_key)

    def has_table(self, name: str) -> bool:
        # The cache of to_regclass can miss a table that was created during a lock wait.
        sql = "SELECT 1 FROM pg_class WHERE relname = ? AND pg_table_is_visible(oid)"
        return bool(self.query(sql, name)())

    def commit(self) -> None:
        if self._has_ended:
            return
        commit = Statement("COMMIT")
        if (
            self._mode is Mode.READ
            and not self._queued_statements
            and not self.connection.is_broken
        ):
            # The result of a read-only commit is irrelevant, so do not wait for it.
            self.connection.send_batch([commit])
        else:
            # NOTIFY follows the commit in the same round trip. Inside the transaction it would hold
            # a server-wide lock during the disk sync, which prevents group commit.
            self._queued_statements += [
                commit,
                *build_notify_statements(self._sender_id, self._changed_task_keys),
            ]
            self.may_have_committed = self._mode is not Mode.READ
            try:
                self._flush_statements()
            except psycopg.Error:
                if commit.rows is None:
                    raise
        self._has_ended = True

    def roll_back(self) -> None:
        """Send ROLLBACK if the transaction is open, without waiting for the result."""
        if not (self._has_ended or self._setup_statement.rows is None or self.connection.is_broken):
            self.connection.send_batch([Statement("ROLLBACK")])
        self._has_ended = True

    def _enqueue_statement(self, statement: Statement) -> None:
        if self._has_ended:
            raise RuntimeError("cannot execute a statement after the transaction has ended")
        self._queued_statements.append(statement)

    def _flush_statements(self) -> None:
        if self._has_ended or self.connection.is_broken:
            raise psycopg.InterfaceError("the transaction has already failed")
        is_first_batch, sent_at = self._setup_statement.rows is None, self._clock.local()
        statements, self._queued_statements = self._queued_statements, []
        self.connection.execute_batch(statements)
        if is_first_batch and self._setup_statement.rows:
            server_time, pid, *_ = self._setup_statement.rows[0]
            self._clock.adjust(sent_at, server_time)
            self.connection.is_direct = pid == self.connection.pid
