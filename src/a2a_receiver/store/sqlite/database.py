"""The SQLite implementation of `Database`: schema initialization and transactions."""

import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from ...errors import StoreError
from ...log import logger
from .. import schema
from ..clock import Clock, InjectedClock, MachineClock
from ..database import (
    CLOSED_MESSAGE,
    MIGRATE_HINT,
    Mode,
    StoreUnavailableError,
    Transaction,
    TransactionFunction,
)
from .connection import IN_MEMORY_PATH, Connection, is_busy_error

_CHANGE_POLL_INTERVAL = 0.1
_APPLICATION_TABLES_SQL = (
    "SELECT 1 FROM sqlite_master WHERE NOT (name GLOB 'a2a_*' OR name GLOB 'sqlite_*')"
)


class Sqlite:
    max_writers = 1

    def __init__(
        self, path: str, wall_clock: Clock, monotonic_clock: Clock, may_upgrade: bool
    ) -> None:
        self.is_closed = False
        self._clock = (
            InjectedClock(wall_clock)
            if monotonic_clock is wall_clock
            else MachineClock(wall_clock, monotonic_clock)
        )
        self.now = self._clock.now
        self._may_upgrade = may_upgrade
        self._is_prepared = False
        self._was_outdated = False
        self._path = path if path == IN_MEMORY_PATH else str(Path(path).expanduser().absolute())
        self._writer = Connection(self._path, may_upgrade)
        # A separate connection, so that reads do not queue behind a writer waiting for a lock.
        self._reader = (
            self._writer if path == IN_MEMORY_PATH else Connection(self._path, may_upgrade)
        )

    def run[T](self, function: TransactionFunction[T], mode: Mode, deadline: float) -> T:
        connection = self._reader if mode is Mode.READ else self._writer
        while True:
            # `with` cannot leak the lock on KeyboardInterrupt. Never sleep while holding it: a lock
            # created before gevent's monkey-patching blocks all greenlets, including its holder.
            with connection.lock:
                if self.is_closed:
                    raise StoreUnavailableError(CLOSED_MESSAGE)
                try:
                    if not self._is_prepared:
                        self._prepare_schema(connection)
                    return connection.run_transaction(function, mode, self._clock.read)
                except (sqlite3.Error, OSError) as error:
                    if not is_busy_error(error):
                        raise StoreError(f"the store {self._path} failed: {error}") from error
                    # Another process may be upgrading the store, which has no timeout.
                    is_upgrading = self._was_outdated and not self._is_prepared
                    if not (is_upgrading or connection.should_retry(deadline)):
                        raise StoreUnavailableError(f"the store {self._path} is locked") from error
            time.sleep(0.02 if is_upgrading else 0.001)

    def listen(self, on_change: Callable[[int], None]) -> float:
        return _CHANGE_POLL_INTERVAL

    def close(self) -> None:
        self.is_closed = True
        for connection in (self._reader, self._writer):
            with connection.lock:
                connection.close()

    def _prepare_schema(self, connection: Connection) -> None:
        if not connection.run_transaction(schema.is_current, Mode.READ, self._get_local_time):
            self._upgrade_schema(connection)
        if self._may_upgrade:
            # A restored backup may use another journal mode.
            connection.open().execute_native("PRAGMA journal_mode = WAL").fetchall()
        self._is_prepared = True

    def _upgrade_schema(self, connection: Connection) -> None:
        message = f"the store {self._path} has no tables, or older ones"
        if not self._may_upgrade:
            raise StoreError(f"{message}; {MIGRATE_HINT}")
        if not self._was_outdated:
            logger.info("creating or upgrading the tables of the store %s", self._path)
        self._was_outdated = True

        def upgrade_schema(tx: Transaction) -> None:
            if not schema.is_current(tx):
                schema.upgrade(tx)
                self._clock.read(tx, may_write=True)

        try:
            execute = connection.open().execute_native
            execute("PRAGMA journal_mode = WAL").fetchall()
            # auto_vacuum lets pruning shrink the file. Enabling it rewrites the file, so skip it if
            # the file also contains application tables.
            if (
                execute("PRAGMA auto_vacuum").fetchall() == [(0,)]
                and not execute(_APPLICATION_TABLES_SQL).fetchall()
            ):
                execute("PRAGMA auto_vacuum = FULL")
                execute("VACUUM")
            connection.run_transaction(upgrade_schema, Mode.DURABLE, self._get_local_time)
        except sqlite3.Error as error:
            if is_busy_error(error):
                raise
            raise StoreError(
                f"{message}, and the migration failed: {error}; {MIGRATE_HINT}"
            ) from error

    def _get_local_time(self, tx: Transaction, may_write: bool) -> float:
        return self._clock.now()
