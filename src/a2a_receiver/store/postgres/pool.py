"""The connection pool of one process.

psycopg_pool is not used because it needs threads to connect, hides the cause of a connection
failure, and checks each connection with a round trip.
"""

import os
import queue
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .connection import Connection
from .liveness import LivenessMonitor


class Pool:
    def __init__(self, options: dict[str, Any], size: int) -> None:
        self._permits = queue.SimpleQueue[bool]()
        for _ in range(size):
            self._permits.put(True)
        self._options = options
        self._liveness_monitor = LivenessMonitor(options)
        self._idle_connections = deque[Connection]()
        self._is_closed = False
        weakref.finalize(self, _close_connections, self._idle_connections, os.getpid())

    def call_with_permit[T](self, function: Callable[[], T]) -> T:
        """Call `function`, which may acquire one connection, once the pool has capacity.

        There is no timeout, because the holders of the permits detect an outage.
        """
        permits: list[bool] = []
        try:
            # One C call, so KeyboardInterrupt cannot leak the permit as with threading.Semaphore.
            permits.extend(map(self._permits.get, [True]))
            return function()
        finally:
            if permits:
                self._permits.put(True)

    def acquire_connection(self) -> Connection:
        while connection := _pop_connection(self._idle_connections):
            is_usable = False
            try:
                is_usable = not connection.is_disconnected()
            finally:
                if not is_usable:
                    connection.close()
            if is_usable:
                return connection
        return Connection(self._options, self._liveness_monitor.get_last_active_at)

    def release_connection(self, connection: Connection) -> None:
        if connection.is_broken:
            connection.close()
        else:
            self._idle_connections.append(connection)
        if self._is_closed:
            self.close_idle_connections()

    def close_idle_connections(self) -> None:
        _close_connections(self._idle_connections, os.getpid())

    def close(self) -> None:
        """Close the idle connections now, and the others when they are released."""
        self._is_closed = True
        self.close_idle_connections()


def _pop_connection(connections: deque[Connection]) -> Connection | None:
    with suppress(IndexError):
        return connections.pop()
    return None


def _close_connections(connections: deque[Connection], owner_pid: int) -> None:
    while owner_pid == os.getpid() and (connection := _pop_connection(connections)):
        connection.close()
