"""One SQLite connection: lazy opening, transactions, lock timeouts and fork safety."""

import math
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...errors import StoreError
from ..database import MIGRATE_HINT, STORE_TIMEOUT, Mode
from . import checkpoints
from .transaction import SqliteTransaction

IN_MEMORY_PATH = ":memory:"
_PRAGMAS = (
    "secure_delete = ON",  # A forgotten task must leave no content in free pages.
    # Applies to new files only. Most commits change one row in each of several pages, and each page
    # is written in full.
    "page_size = 2048",
    "synchronous = NORMAL",
)
_file_creation_lock = threading.Lock()


def is_busy_error(error: Exception) -> bool:
    """Return True if `error` is SQLITE_BUSY: another connection holds the file lock."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


class Connection:
    """A lazily opened connection. Only the thread that holds `lock` may use it."""

    def __init__(self, path: str, may_create: bool) -> None:
        self.lock = threading.Lock()
        self._path = path
        self._wal_path = f"{os.path.realpath(path)}-wal"
        self._may_create = may_create
        self._tx: SqliteTransaction | None = None
        self._finalizer: weakref.finalize[[], Connection] | None = None
        self._is_snapshot = False
        self._is_blocked = False
        self._last_progress_at = -math.inf
        self._wal_mtime_ns = 0
        with _fork_lock:
            _connections.add(self)

    def should_retry(self, deadline: float) -> bool:
        """Return True if the caller should keep waiting for another process's file lock."""
        with suppress(OSError):
            wal_mtime_ns = os.stat(self._wal_path).st_mtime_ns
            if self._is_blocked and wal_mtime_ns != self._wal_mtime_ns:
                # The lock holder is writing to the log, so it is making progress.
                self._last_progress_at = time.monotonic()
            self._wal_mtime_ns = wal_mtime_ns
        self._is_blocked = True
        return not self._has_timed_out(deadline)

    def run_transaction[T](
        self,
        function: Callable[[SqliteTransaction], T],
        mode: Mode,
        read_clock: Callable[[SqliteTransaction, bool], float],
    ) -> T:
        tx = self._tx or self.open()
        is_write, is_durable = mode is not Mode.READ, mode is Mode.DURABLE
        try:
            if is_write and self._path != IN_MEMORY_PATH:
                checkpoints.run_checkpoint_if_due(tx.connection, self._wal_path)
            if is_durable:
                tx.execute_native("PRAGMA synchronous = FULL")
            tx.execute_native("BEGIN IMMEDIATE" if is_write else "BEGIN")
            self._is_blocked = False
            tx.now = read_clock(tx, is_write)
            result = function(tx)
            tx.execute_native("COMMIT")
            self._last_progress_at = time.monotonic()
            return result
        finally:
            if tx.connection.in_transaction:
                tx.execute_native("ROLLBACK")
            if is_durable:
                tx.execute_native("PRAGMA synchronous = NORMAL")
            if self._is_snapshot:
                self.close()

    def open(self) -> SqliteTransaction:
        if self._tx is None:
            connection = sqlite3.connect(
                self._prepare_uri(),
                uri=True,
                # SQLite's busy handler backs off to 100 ms, which starves a process under
                # contention.
                timeout=0.004,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=256,
            )
            self._finalizer = weakref.finalize(self, connection.close)
            self._finalizer.atexit = False  # A daemon thread may be using it at interpreter exit.
            try:
                # Otherwise SQLite replans each execution for bound values such as a LIMIT.
                connection.setconfig(sqlite3.SQLITE_DBCONFIG_ENABLE_QPSG)
                for pragma in (*_PRAGMAS, *checkpoints.get_pragmas()):
                    connection.execute(f"PRAGMA {pragma}")
            except BaseException:
                self._finalizer()
                raise
            self._tx = SqliteTransaction(connection)
        return self._tx

    def close(self) -> None:
        if self._finalizer and self._path == IN_MEMORY_PATH:
            self._finalizer.atexit = True  # Closing it now would discard the in-memory database.
        elif self._finalizer:
            self._tx = None
            self._finalizer()

    def _has_timed_out(self, deadline: float) -> bool:
        return time.monotonic() > max(deadline, self._last_progress_at + STORE_TIMEOUT)

    def _prepare_uri(self) -> str:
        if self._path == IN_MEMORY_PATH:
            return IN_MEMORY_PATH
        path = Path(self._path).resolve()
        if self._may_create:
            # SQLite creates the -wal and -shm files with the same permissions. Closing a file
            # releases all of the process's locks on it, so no other thread may open it meanwhile.
            with _file_creation_lock, suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
        elif not path.exists():
            raise StoreError(
                f"there is no store at {self._path}; check the path, or {MIGRATE_HINT}"
            )
        else:
            # A reader also creates the -wal and -shm files. Without write permission, and with no
            # writer active, open the file as immutable for one transaction.
            may_write = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
            self._is_snapshot = not may_write and not os.path.exists(f"{path}-wal")
        return f"{path.as_uri()}?{'immutable=1' if self._is_snapshot else 'mode=rw'}"


# A child process that inherits an open file assumes that it holds the parent's locks, and can
# corrupt the store even through a new connection. Close all files before a fork; they reopen
# lazily.
_connections = weakref.WeakSet[Connection]()
_locked_connections: list[Connection] = []
_fork_lock = threading.Lock()


def _close_before_fork() -> None:
    _fork_lock.acquire()
    _locked_connections.extend(_connections)
    for connection in _locked_connections:
        connection.lock.acquire()
        connection.close()


def _unlock_after_fork() -> None:
    while _locked_connections:
        _locked_connections.pop().lock.release()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork,
        after_in_parent=_unlock_after_fork,
        after_in_child=_unlock_after_fork,
    )
