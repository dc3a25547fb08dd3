"""Checkpoints of the write-ahead log, which avoid the WAL-reset bug of older SQLite versions.

In those versions a checkpoint reads the log's header before it locks the log. If a writer resets
the log in between, the checkpoint marks the new frames as copied, and a later one skips them. On
those versions automatic checkpoints are disabled, and each checkpoint runs under the write lock.
"""

import os
import sqlite3
from contextlib import closing, suppress

_MAX_WAL_BYTES = 16 * 2**20
_FIRST_FIXED_VERSION = (3, 51, 3)
_BACKPORTS = ((3, 44, 6), (3, 50, 7))


def has_wal_reset_bug() -> bool:
    version = sqlite3.sqlite_version_info
    has_backport = any(
        version[:2] == backport[:2] and version >= backport for backport in _BACKPORTS
    )
    return version < _FIRST_FIXED_VERSION and not has_backport


def get_pragmas() -> tuple[str, str]:
    if has_wal_reset_bug():
        # A reset truncates the log to this limit, so a larger file means that a checkpoint is due.
        return "wal_autocheckpoint = 0", f"journal_size_limit = {_MAX_WAL_BYTES}"
    # Each checkpoint syncs twice, which at the default interval is a third of the cost of a push.
    return "wal_autocheckpoint = 8000", f"journal_size_limit = {4 * _MAX_WAL_BYTES}"


def run_checkpoint_if_due(writer: sqlite3.Connection, wal_path: str) -> None:
    """Run a checkpoint if automatic ones are disabled and the log at `wal_path` is too large."""
    if not has_wal_reset_bug():
        return
    with suppress(FileNotFoundError):
        if os.path.getsize(wal_path) > _MAX_WAL_BYTES:
            _run_checkpoint_with_write_lock(writer, wal_path.removesuffix("-wal"))


def _run_checkpoint_with_write_lock(writer: sqlite3.Connection, path: str) -> None:
    # A connection cannot checkpoint in a transaction. The FULL mode is no substitute: when the
    # write lock is busy, it continues without it.
    writer.execute("BEGIN IMMEDIATE")
    try:
        with closing(sqlite3.connect(path, timeout=0)) as checkpointer:
            checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    finally:
        writer.execute("ROLLBACK")
