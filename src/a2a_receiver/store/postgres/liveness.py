"""Distinguishing a slow server from an unresponsive one, by querying it on another connection."""

import math
import threading
import time
from contextlib import closing, suppress
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import make_conninfo

from .connection import Connection, ServerTimeoutError, Statement

# Exclude backends that wait for the client, which have lost their connection, and backends that
# wait for a standby, which may never finish.
_ACTIVE_BACKENDS_SQL = """
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND pid <> pg_backend_pid()
    AND coalesce(wait_event, '') NOT IN ('ClientRead', 'ClientWrite', 'SyncRep')
    AND coalesce(xact_start < now() - interval '0.25 s', true)
"""


class LivenessMonitor:
    """Tracks which backends of the session's role were recently active in a long transaction."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._probe_lock = threading.Lock()
        self._active_at_by_pid: dict[int | None, float] = {}
        self._connection_rejected_at = -math.inf

    def get_last_active_at(self, pid: int | None) -> float:
        """Return when backend `pid`, or any backend if None, was last active.

        Also start a new probe. It runs on a thread, so that the caller can keep waiting for its own
        response.
        """
        if self._probe_lock.acquire(blocking=False):
            try:
                threading.Thread(
                    target=self._probe_server, name="a2a-store-check", daemon=True
                ).start()
            except RuntimeError:
                self._probe_lock.release()
        return max(self._active_at_by_pid.get(pid, -math.inf), self._connection_rejected_at)

    def _probe_server(self) -> None:
        try:
            with closing(Connection(self._options, lambda pid: -math.inf)) as connection:
                connection.execute_batch([query := Statement(_ACTIVE_BACKENDS_SQL)])
            if pids := [pid for (pid,) in query.rows or ()]:
                self._active_at_by_pid = dict.fromkeys([None, *pids], time.monotonic())
        except ServerTimeoutError, psycopg.errors.ConnectionTimeout:
            pass
        except psycopg.Error:
            # A server that rejects connections at its connection limit is alive. Assume that its
            # backends are active.
            with suppress(psycopg.Error):
                if pq.PGconn.ping(make_conninfo(**self._options).encode()) == pq.Ping.OK:
                    self._connection_rejected_at = time.monotonic()
        finally:
            self._probe_lock.release()
