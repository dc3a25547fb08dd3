"""SQLite transactions, which translate the store's SQL from the PostgreSQL dialect."""

import json
import sqlite3
from functools import lru_cache

from ..database import Rows

_DIALECT_REPLACEMENTS = {
    " FOR UPDATE SKIP LOCKED": "",  # A writer locks the entire file.
    " FOR NO KEY UPDATE SKIP LOCKED": "",
    " FOR UPDATE": "",
    " FOR KEY SHARE": "",
    # SQLite does not evaluate the subquery twice, and materializing it takes time.
    " AS MATERIALIZED": " AS",
    "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "= ANY(?)": "IN (SELECT value FROM json_each(?))",
    "BIGINT": "INTEGER",
    "BYTEA": "BLOB",
    "/* WITHOUT ROWID */": "WITHOUT ROWID",
}


@lru_cache(1024)
def _translate_sql(sql: str) -> tuple[str, bool]:
    """Return `sql` in the SQLite dialect, and whether it has a list parameter."""
    has_list_parameter = "= ANY(?)" in sql
    for postgres_syntax, sqlite_syntax in _DIALECT_REPLACEMENTS.items():
        sql = sql.replace(postgres_syntax, sqlite_syntax)
    return sql, has_list_parameter


def _encode_list_parameters(parameters: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(json.dumps(value) if isinstance(value, list) else value for value in parameters)


class SqliteTransaction:
    """Executes each statement immediately. One instance is reused for a connection's lifetime."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.now = 0.0
        self.connection = connection
        self.execute_native = connection.cursor().execute
        """Executes SQL in the SQLite dialect, without translation."""
        self._cache_key: object = None
        self._cached_rows: Rows = list

    def execute(self, sql: str, *parameters: object) -> None:
        sql, has_list_parameter = _translate_sql(sql)
        self.execute_native(
            sql, _encode_list_parameters(parameters) if has_list_parameter else parameters
        )

    def query(self, sql: str, *parameters: object) -> Rows:
        sql, has_list_parameter = _translate_sql(sql)
        rows = self.execute_native(
            sql, _encode_list_parameters(parameters) if has_list_parameter else parameters
        ).fetchall()
        return rows.copy

    def query_cached(self, sql: str, *parameters: object) -> Rows:
        # `data_version` counts other connections' commits, `total_changes` this one's writes.
        version = (
            self.execute_native("PRAGMA data_version").fetchall(),
            self.connection.total_changes,
        )
        if self._cache_key != (cache_key := (version, sql, parameters)):
            self._cached_rows, self._cache_key = self.query(sql, *parameters), cache_key
        return self._cached_rows

    def finish(self) -> None:
        pass

    def notify(self, task_key: int) -> None:
        pass

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = ?", name)())
