"""The store adapts to libpq's environment variables and to the SQLite version."""

import os
import sqlite3

import psycopg
import pytest

from a2a_receiver import Receiver, StoreError
from a2a_receiver.store.sqlite import checkpoints

from ..support.databases import open_database, run_query


@pytest.mark.parametrize(
    ("variable", "query", "expected"), [(None, "", 2), ("5", "", 5), ("5", "?connect_timeout=7", 7)]
)
def test_connect_timeout_follows_libpq_precedence(monkeypatch, variable, query, expected):
    timeouts = []

    def connect(**options):
        timeouts.append(psycopg.conninfo.timeout_from_conninfo(options))
        raise psycopg.OperationalError

    monkeypatch.setattr(psycopg, "connect", connect)
    if variable:
        monkeypatch.setenv("PGCONNECT_TIMEOUT", variable)
    with pytest.raises(StoreError):
        Receiver(store=f"postgresql://127.0.0.1/tasks{query}").start()
    assert timeouts == [expected]


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        *(((3, *version), True) for version in [(40, 1), (44, 5), (45, 9), (50, 6), (51, 2)]),
        *(((3, *version), False) for version in [(44, 6), (50, 7), (51, 3), (54, 0)]),
    ],
)
def test_versions_with_wal_reset_bug(monkeypatch, version, expected):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    assert checkpoints.has_wal_reset_bug() == expected


def test_affected_version_checkpoints_only_under_write_lock(tmp_path, monkeypatch):
    path, connect, lock_errors = tmp_path / "db", sqlite3.connect, []

    def try_write_during_checkpoint(statement):
        if "wal_checkpoint" in statement:
            other = connect(path, timeout=0)
            try:
                other.execute("BEGIN IMMEDIATE")
                lock_errors.append(None)
            except sqlite3.OperationalError as error:
                lock_errors.append(str(error))
            other.close()

    def connect_with_trace(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(try_write_during_checkpoint)
        return connection

    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 40, 1))
    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    with open_database(path) as database:
        assert run_query(database, "PRAGMA wal_autocheckpoint") == [(0,)]
        run_query(database, "CREATE TABLE blobs (blob BYTEA)")
        for _ in range(60):
            run_query(database, "INSERT INTO blobs VALUES (zeroblob(1000000))")
        assert os.path.getsize(f"{path}-wal") < 18 * 2**20
        assert run_query(database, "PRAGMA integrity_check") == [("ok",)]
    assert lock_errors == ["database is locked"] * 3
