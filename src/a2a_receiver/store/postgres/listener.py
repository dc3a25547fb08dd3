"""Notifying other processes of changed tasks, with LISTEN and NOTIFY."""

import math
import selectors
import socket
import threading
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from itertools import batched
from typing import Any

import psycopg

from ...log import logger
from .connection import Connection, Selector, Statement

_CHANNEL = "a2a_receiver"
_MAX_KEYS_PER_NOTIFICATION = 300  # A payload is limited to 8,000 bytes.
_RECONNECT_DELAY = 0.5


def build_notify_statements(sender_id: str, task_keys: Collection[int]) -> list[Statement]:
    """Return NOTIFY statements whose payload is `sender_id` followed by some of `task_keys`."""
    return [
        Statement(f"SELECT pg_notify('{_CHANNEL}', ?)", [" ".join([sender_id, *keys])])
        for keys in batched(map(str, task_keys), _MAX_KEYS_PER_NOTIFICATION, strict=False)
    ]


class Listener:
    """A thread with its own connection that dispatches notifications not sent by `sender_id`."""

    def __init__(self, options: dict[str, Any], sender_id: str) -> None:
        self._options = options
        self._sender_id = sender_id
        self._lock = threading.Lock()
        self._callbacks = frozenset[Callable[[int], None]]()
        self._thread: threading.Thread | None = None
        self._closed_event = threading.Event()
        self._interrupt_select: Callable[[], None] = lambda: None

    def add_callback(self, on_change: Callable[[int], None]) -> None:
        with self._lock:
            self._callbacks |= {on_change}
        self.start_if_needed()

    def start_if_needed(self) -> None:
        """Start the thread if a callback is registered. If that fails, the next call retries."""
        if self._callbacks and not self._thread:
            with self._lock, suppress(RuntimeError):
                if not self._thread:
                    thread = threading.Thread(
                        target=self._run_reconnect_loop, name="a2a-listen", daemon=True
                    )
                    thread.start()
                    self._thread = thread

    def close(self) -> None:
        self._closed_event.set()
        self._interrupt_select()
        if self._thread:
            # A thread that is connecting to an unresponsive server exits after its timeout.
            self._thread.join(0.2)

    def _run_reconnect_loop(self) -> None:
        while not self._closed_event.is_set():
            try:
                with closing(Connection(self._options, lambda pid: -math.inf)) as connection:
                    connection.execute_batch([pid_query := Statement("SELECT pg_backend_pid()")])
                    if pid_query.rows != [(connection.pid,)]:
                        return  # A pooler would send the notifications to its other clients.
                    connection.execute_batch([Statement(f"LISTEN {_CHANNEL}")])
                    self._receive_notifications(connection)
            except psycopg.Error, OSError:
                self._closed_event.wait(_RECONNECT_DELAY)

    def _receive_notifications(self, connection: Connection) -> None:
        wakeup_reader, wakeup_writer = socket.socketpair()
        with wakeup_reader, wakeup_writer, Selector() as selector:

            def interrupt_select() -> None:
                with suppress(OSError):
                    wakeup_writer.send(b".")

            self._interrupt_select = interrupt_select
            selector.register(wakeup_reader, selectors.EVENT_READ)
            selector.register(connection.socket, selectors.EVENT_READ)
            while not self._closed_event.is_set():
                for payload in connection.read_notifications():
                    self._dispatch_notification(payload)
                selector.select()

    def _dispatch_notification(self, payload: bytes) -> None:
        sender_id, *keys = payload.split(b" ")
        if sender_id == self._sender_id.encode():
            return
        for task_key in filter(bytes.isdigit, keys):
            for on_change in self._callbacks:
                try:
                    on_change(int(task_key))
                except Exception:
                    logger.exception("a callback for a store notification failed")
