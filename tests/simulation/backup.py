"""Reverts a SQLite store to an earlier state under running processes, as a failover does."""

import math

from a2a_receiver.store.database import Mode


class Backup:
    def __init__(self, database):
        self._run_transaction = database.run  # Before any faults are injected into `run`.
        self._rows_by_table = {}

    def save(self):
        def read_tables(tx):
            return {name: tx.query(f"SELECT * FROM {name}")() for name in _list_task_tables(tx)}

        self._rows_by_table = self._run_transaction(read_tables, Mode.READ, math.inf)

    def restore(self):
        """Revert to the last `save`, or to an empty store."""

        def write_tables(tx):
            for name in _list_task_tables(tx):
                tx.execute(f"DELETE FROM {name}")
                for row in self._rows_by_table.get(name, ()):
                    tx.execute(f"INSERT INTO {name} VALUES ({', '.join('?' * len(row))})", *row)

        self._run_transaction(write_tables, Mode.WRITE, math.inf)


def _list_task_tables(tx):
    """Return the table names. `sqlite_sequence` is last, since other inserts alter it."""
    sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name <> 'a2a_meta' ORDER BY name"
    return [name for (name,) in tx.query(sql)()]
