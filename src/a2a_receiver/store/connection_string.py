"""Parses the `store` argument and creates the corresponding `Database`."""

import os
import re
import time
from urllib.parse import parse_qs

from .clock import Clock, monotonic_clock
from .database import Database
from .sqlite import Sqlite
lazy from .postgres import Postgres

_POSTGRES_URL = re.compile(r"\s*postgres(?:ql)?(?:\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)
_POSTGRES_KEYWORD = re.compile(r"(?:^|\s)(?:host|hostaddr|port|dbname|user|password|service)\s*=")
_SQLITE_URL = re.compile(r"sqlite3?(?:\+\w+)?:///([^?]*)(?:\?(.*))?", re.IGNORECASE | re.DOTALL)
_NON_PATH_PATTERN = re.compile(
    r"://|\?\w+=|^\s*(?:(?:file|sqlite|postgres)[\w+]*:|(?:host|server|data source)=|$)",
    re.IGNORECASE,
)
_IGNORED_OPTIONS = {"timeout", "check_same_thread"}
"""SQLite URL options that are accepted and ignored, because the store sets them itself."""


def create_database(
    location: str | os.PathLike[str],
    clock: Clock,
    *,
    monotonic: Clock | None = None,
    may_upgrade: bool = True,
) -> Database:
    """Return the database for `location`, or raise ValueError. It connects on first use.

    `clock` is the wall clock. `monotonic` defaults to `monotonic_clock` if `clock` is `time.time`,
    and otherwise to `clock`, so that a fake clock can step.

    If `may_upgrade` is False, opening writes nothing, and raises StoreError for a missing or
    outdated store.
    """
    name = os.fspath(location)
    monotonic = monotonic or (monotonic_clock if clock is time.time else clock)
    if url_match := _POSTGRES_URL.fullmatch(name):
        name = f"postgresql://{url_match[1]}"
    elif _SQLITE_URL.fullmatch(name) or not _POSTGRES_KEYWORD.search(name):
        return Sqlite(_parse_sqlite_path(name), clock, monotonic, may_upgrade)
    return Postgres(name, clock, monotonic, may_upgrade)


def _parse_sqlite_path(name: str) -> str:
    if url_match := _SQLITE_URL.fullmatch(name):
        name, query = url_match[1], url_match[2] or ""
        if unsupported := parse_qs(query, keep_blank_values=True).keys() - _IGNORED_OPTIONS:
            raise ValueError(f"store has the unsupported SQLite option {min(unsupported)!r}")
        if query and os.path.exists(legacy_path := f"{name}?{query}"):
            # A new, empty store would allow the task IDs in that file to be sent again.
            raise ValueError(f"a store exists in the file {legacy_path!r}; rename it to {name!r}")
    if _NON_PATH_PATTERN.search(name):  # The error omits `name`, which may contain a password.
        raise ValueError(
            'store must be a file path, ":memory:", a sqlite:/// or postgresql:// URL, '
            'or "host=... dbname=..."'
        )
    return name
