"""One connection in pipeline mode, which executes a batch of statements in one round trip.

It calls libpq through `psycopg.pq`, because psycopg's own pipeline cannot time out on an
unresponsive server, and costs a round trip on exit.
"""

import itertools
import re
import selectors
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer

from ..database import STORE_TIMEOUT

# epoll would use an additional file descriptor per connection.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_MAX_PREPARED = 256
_PLAN_TTL = 1
_MAX_UNSENT_BYTES = 256 * 1024
_LIVENESS_CHECK_INTERVAL = STORE_TIMEOUT / 4
_BINARY = pq.Format.BINARY
_HAS_ROWS = pq.ExecStatus.TUPLES_OK
_FAILED = pq.ExecStatus.FATAL_ERROR


class ServerTimeoutError(psycopg.OperationalError):
    """The connection is open, but the server neither responds nor shows activity."""

    def __init__(self) -> None:
        super().__init__(f"no response within {STORE_TIMEOUT} s")


@lru_cache(1024)
def _translate_sql(sql: str) -> bytes:
    parameter_numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(parameter_numbers)}", sql).encode()


class Statement:
    """A statement and, once it has succeeded, its rows."""

    __slots__ = ("parameters", "rows", "sql")

    def __init__(self, sql: str, parameters: Sequence[object] = ()) -> None:
        self.sql = sql
        self.parameters = parameters
        self.rows: list[Any] | None = None


class Connection:
    def __init__(
        self, options: dict[str, Any], get_last_active_at: Callable[[int | None], float]
    ) -> None:
        """`get_last_active_at` returns when a backend PID, or any if None, was last active."""
        self._connection = psycopg.connect(**options, autocommit=True)
        self._get_last_active_at = get_last_active_at
        self._pq = self._connection.pgconn
        self._pq.enter_pipeline_mode()
        self._transformer = Transformer(self._connection)
        self.socket = self._pq.socket
        self._selector = Selector()
        self._selector.register(self.socket, selectors.EVENT_READ)
        self._prepared_names: dict[tuple[str, object], bytes] = {}
        self._replan_at = 0.0
        self._pending_statements = deque[Statement | None]()  # None marks the end of a batch.
        self._is_io_in_progress = False
        self.pid = self._pq.backend_pid
        """The backend PID reported at connection time. A pooler reports a fake PID."""
        self.is_direct = False
        """Whether `pid` is the actual backend, so that prepared statements can be reused."""
        self.response_timeout: float = STORE_TIMEOUT
        """Seconds to wait for a server that neither responds nor shows activity."""

    @property
    def is_broken(self) -> bool:
        """Whether I/O failed or was interrupted, which leaves the protocol state unknown."""
        return self._is_io_in_progress

    def execute_batch(self, statements: Sequence[Statement]) -> None:
        """Execute `statements` in one round trip. Raise at the first failure, skipping the rest."""
        self.send_batch(statements)
        self.receive_results()

    def send_batch(self, statements: Sequence[Statement]) -> None:
        self._is_io_in_progress = True
        unsent_bytes = 0
        for statement in statements:
            unsent_bytes += self._enqueue_statement(statement)
            # Otherwise libpq would buffer a copy of an entire artifact.
            if unsent_bytes > _MAX_UNSENT_BYTES:
                self._flush_output()
                unsent_bytes = 0
        self._pq.pipeline_sync()
        self._pending_statements.append(None)
        self._flush_output()
        self._is_io_in_progress = False

    def receive_results(self) -> None:
        """Read the results of all sent statements."""
        self._is_io_in_progress = True
        connection, pending_statements = self._pq, self._pending_statements
        while pending_statements:
            while connection.is_busy():
                self._wait_for_socket()
                connection.consume_input()
            result = connection.get_result()
            if result is None:  # libpq returns None after each statement's result.
                if connection.status != pq.ConnStatus.OK:
                    raise psycopg.OperationalError("the connection was lost")
                continue
            statement, status = pending_statements.popleft(), result.status
            if status == _FAILED:
                raise _build_error(result)
            if statement and status == _HAS_ROWS:
                self._transformer.set_pgresult(result)
                statement.rows = self._transformer.load_rows(0, result.ntuples, tuple)
                self._transformer.set_pgresult(None)
            elif statement:
                statement.rows = []
        self._is_io_in_progress = False

    def get_maintenance_statements(self) -> list[Statement]:
        """Return the maintenance statements that the next transaction should execute."""
        if not self._prepared_names or time.monotonic() < self._replan_at:
            return []
        # A plan cached for a small table keeps its sequential scan after the table has grown.
        self._replan_at = time.monotonic() + _PLAN_TTL
        return [Statement("DISCARD PLANS")]

    def is_disconnected(self) -> bool:
        """Return True if the server has closed the connection. This needs no round trip."""
        try:
            self.receive_results()  # The pending result of a ROLLBACK or a read-only COMMIT.
            while self._selector.select(0):
                self._pq.consume_input()
        except ServerTimeoutError:
            raise
        except psycopg.Error:
            return True
        return False

    def read_notifications(self) -> list[bytes]:
        """Return the payloads of the notifications received so far, without blocking."""
        self._pq.consume_input()
        return [notification.extra for notification in iter(self._pq.notifies, None)]

    def close(self) -> None:
        self._connection.close()

    def _enqueue_statement(self, statement: Statement) -> int:
        """Queue `statement` in libpq, and return the size of its parameters in bytes."""
        sql, parameters, transformer = statement.sql, statement.parameters, self._transformer
        values = transformer.dump_sequence(parameters, [PyFormat.AUTO] * len(parameters))
        types, formats = transformer.types, transformer.formats
        name = self._prepared_names.get((sql, types))
        if name is None and self.is_direct and len(self._prepared_names) < _MAX_PREPARED:
            name = self._prepared_names[sql, types] = b"a2a_%d" % len(self._prepared_names)
            self._pq.send_prepare(name, _translate_sql(sql), types)
            self._pending_statements.append(Statement(sql))
        if name:
            self._pq.send_query_prepared(name, values, formats, _BINARY)
        else:
            self._pq.send_query_params(_translate_sql(sql), values, types, formats, _BINARY)
        self._pending_statements.append(statement)
        return sum(map(len, filter(None, values)))

    def _flush_output(self) -> None:
        while self._pq.flush():
            self._selector.modify(self.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._wait_for_socket()
            self._selector.modify(self.socket, selectors.EVENT_READ)
            # The server stops reading requests while its results are unread.
            self._pq.consume_input()

    def _wait_for_socket(self) -> None:
        """Wait until the socket is ready.

        Raise `ServerTimeoutError` if the server shows no activity for `response_timeout` seconds.
        """
        started_at = time.monotonic()
        while not self._selector.select(_LIVENESS_CHECK_INTERVAL):
            last_active_at = self._get_last_active_at(self.pid if self.is_direct else None)
            if time.monotonic() - max(started_at, last_active_at) >= self.response_timeout:
                if self._selector.select(0):  # This process was suspended, not the server.
                    return
                raise ServerTimeoutError


def _build_error(result: pq.abc.PGresult) -> psycopg.Error:
    """Return an exception with only the primary message, as details can contain task content."""
    sqlstate = result.error_field(pq.DiagnosticField.SQLSTATE) or b""
    message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    try:
        error_type = psycopg.errors.lookup(sqlstate.decode())
    except KeyError:
        error_type = psycopg.OperationalError
    return error_type(message.decode(errors="replace"))
