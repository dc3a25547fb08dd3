"""Direct access to a store's database, with a `numbers` table for tests."""

import time
from contextlib import closing, contextmanager

from a2a_receiver.store.connection_string import create_database
from a2a_receiver.store.database import STORE_TIMEOUT, Mode


def run_transaction(database, function, mode=Mode.WRITE):
    return database.run(function, mode, time.monotonic() + STORE_TIMEOUT)


def run_query(database, sql, *parameters, mode=Mode.WRITE):
    """Run `sql` in its own transaction, and return its rows."""

    def fetch_rows(tx):
        rows = tx.query(sql, *parameters)
        tx.finish()
        return rows()

    return run_transaction(database, fetch_rows, mode)


def insert_number(database, number):
    run_query(database, "INSERT INTO numbers VALUES (?)", number)


def list_numbers(database):
    return [
        number
        for (number,) in run_query(database, "SELECT n FROM numbers ORDER BY n", mode=Mode.READ)
    ]


@contextmanager
def open_database(store, clock=time.time, **options):
    """Yield the database of `store`, with the store's schema and a `numbers` table."""
    with closing(create_database(store, clock, **options)) as database:
        run_query(database, "CREATE TABLE IF NOT EXISTS numbers (n BIGINT PRIMARY KEY)")
        yield database
