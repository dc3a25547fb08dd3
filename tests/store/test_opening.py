"""Store locations, store creation, upgrades, and opening with `may_upgrade=False`."""

import gzip
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psycopg
import pytest

from a2a_receiver import Receiver, StoreError
from a2a_receiver.store import schema
from a2a_receiver.store.connection_string import create_database
from a2a_receiver.store.database import STORE_TIMEOUT, Mode

from ..support.databases import (
    insert_number,
    list_numbers,
    open_database,
    run_query,
    run_transaction,
)

# Pauses an upgrade before its commit, until a line arrives on stdin.
PAUSED_UPGRADE_SCRIPT = """
import sys, time
from a2a_receiver import Receiver
from a2a_receiver.store import schema

def upgrade(tx, upgrade=schema.upgrade):
    upgrade(tx)
    tx.execute("CREATE TABLE upgraded (n BIGINT)")
    tx.query("SELECT 1")()
    print(flush=True)
    input()

schema.upgrade = upgrade
with Receiver(store=sys.argv[1], background=False):
    pass
"""


@pytest.fixture
def store_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@contextmanager
def start_paused_upgrade(store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PAUSED_UPGRADE_SCRIPT, store], **pipes) as process:
        assert process.stdout.readline()
        yield process


@pytest.mark.parametrize(
    ("location", "name"),
    [
        ("sqlite:///x?timeout=5", "x"),
        ("sqlite+aiosqlite:///x?timeout=5&check_same_thread=false", "x"),
        ("100% #1 a=b.db", "100% #1 a=b.db"),
        (Path("x.db"), "x.db"),
        ("sqlite:///:memory:", None),
    ],
)
def test_location_creates_expected_file(store_directory, location, name):
    with Receiver(store=location, background=False):
        pass
    assert os.listdir(store_directory) == ([name] if name else [])


@pytest.mark.parametrize(
    "location",
    [
        *("", " ", "sqlite://", "sqlite:///", "sqlite://x", "sqlite:x", "sqlite:///x?mode=ro"),
        *("x?timeout=5", "file:x?mode=rwc", "mysql://me:secret@db/x", "postgres:/me:secret@db"),
        *("jdbc:postgresql://db/x", "Host=db;Password=secret", "password=secret hots=db"),
    ],
)
def test_invalid_location_raises_value_error_and_creates_no_file(store_directory, location):
    with pytest.raises(ValueError, match="store") as exc_info:
        Receiver(store=location)
    assert "secret" not in str(exc_info.value)
    assert os.listdir(store_directory) == []


def test_existing_file_named_with_query_string_raises_value_error(store_directory):
    (store_directory / "x?timeout=5").touch()
    with pytest.raises(ValueError, match="rename it to 'x'"):
        Receiver(store="sqlite:///x?timeout=5")


def test_new_file_is_private_and_existing_file_keeps_permissions(store_directory):
    (store_directory / "shared").touch()
    (store_directory / "shared").chmod(0o660)
    (store_directory / "link").symlink_to("new")
    with open_database("link"), open_database("shared"):
        modes = {path.name: path.stat().st_mode & 0o777 for path in store_directory.glob("[ns]*")}
    assert modes == {
        name + suffix: mode
        for name, mode in (("new", 0o600), ("shared", 0o660))
        for suffix in ("", "-wal", "-shm")
    }


def test_deleting_rows_shrinks_file(store_directory):
    def insert_rows(tx):
        for number in range(50_000):
            tx.execute("INSERT INTO numbers VALUES (?)", number)

    with open_database("db"):
        pass
    empty_size = os.path.getsize("db")
    with open_database("db") as database:
        run_transaction(database, insert_rows)
        run_query(database, "DELETE FROM numbers")
    assert os.path.getsize("db") == empty_size


def test_file_with_application_tables_is_not_rewritten(store_directory):
    with closing(sqlite3.connect("db")) as connection:
        connection.executescript("CREATE TABLE own (x); INSERT INTO own (rowid, x) VALUES (7, 1)")
    with open_database("db") as database:
        assert run_query(database, "SELECT rowid FROM own") == [(7,)]


def test_may_upgrade_false_does_not_create_store(store, tmp_path):
    with closing(create_database(store, time.time, may_upgrade=False)) as non_upgrading:
        with pytest.raises(StoreError, match="a2a-receiver migrate"):
            list_numbers(non_upgrading)
        assert os.listdir(tmp_path) == []
        with open_database(store) as database:
            insert_number(non_upgrading, 1)
            assert list_numbers(database) == [1]


def test_may_upgrade_false_rejects_older_format(store, monkeypatch):
    with open_database(store):
        monkeypatch.setattr(schema, "FORMAT", schema.FORMAT + 1)
    with closing(create_database(store, time.time, may_upgrade=False)) as non_upgrading:
        with pytest.raises(StoreError, match=r"older.*a2a-receiver migrate"):
            list_numbers(non_upgrading)


@contextmanager
def make_read_only(directory):
    """Make `directory` read-only. Root bypasses permissions, so switch to an unprivileged user."""
    is_root, paths = os.geteuid() == 0, [directory, *directory.iterdir()]
    for path in paths:
        path.chmod(0o555)
    if is_root:
        os.setresuid(65534, 65534, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
        for path in paths:
            path.chmod(0o755)


def test_may_upgrade_false_reads_read_only_file():
    with tempfile.TemporaryDirectory() as name:
        store_directory = Path(name)
        with open_database(store_directory / "db") as database:
            insert_number(database, 1)
        with closing(
            create_database(store_directory / "db", time.time, may_upgrade=False)
        ) as non_upgrading:
            with make_read_only(store_directory):
                assert list_numbers(non_upgrading) == [1]
                with pytest.raises(StoreError, match="readonly"):
                    insert_number(non_upgrading, 2)
            assert os.listdir(store_directory) == ["db"]
            with open_database(store_directory / "db") as database:
                insert_number(database, 3)
                with make_read_only(store_directory):
                    assert list_numbers(non_upgrading) == [1, 3]


def test_transactions_wait_for_upgrade_longer_than_store_timeout(store):
    with ThreadPoolExecutor(12) as pool, closing(create_database(store, time.time)) as database:
        with start_paused_upgrade(store) as upgrader:
            futures = [
                pool.submit(run_query, database, "SELECT * FROM upgraded", mode=mode)
                for mode in [Mode.READ, Mode.WRITE] * 6
            ]
            time.sleep(STORE_TIMEOUT + 0.3)
            upgrader.communicate(b"\n")
        assert [future.result() for future in futures] == [[]] * 12


def test_killed_upgrade_leaves_format_1_tables_unchanged(store):
    is_postgres = store.startswith("postgresql")
    dump_path = Path(__file__).with_name(
        f"format_1.{'postgres' if is_postgres else 'sqlite'}.sql.gz"
    )
    connect = partial(psycopg.connect, autocommit=True) if is_postgres else sqlite3.connect

    def read_tables():
        tables = "meta tasks data artifacts updates pieces bindings held seen jobs".split()
        with closing(connect(store)) as connection:
            return [set(connection.execute(f"SELECT * FROM a2a_{name}")) for name in tables]

    with closing(connect(store)) as connection:
        (connection.execute if is_postgres else connection.executescript)(
            gzip.decompress(dump_path.read_bytes()).decode()
        )
    original_rows = read_tables()
    with start_paused_upgrade(store) as upgrader:
        upgrader.kill()
    assert read_tables() == original_rows
    with Receiver(store=store, background=False) as receiver:
        assert len(receiver.tasks()) == 4
