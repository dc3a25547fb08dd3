"""The PostgreSQL implementation of `Database`: schema initialization, transactions and retries."""

import math
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg
from psycopg import errors, pq
from psycopg.conninfo import conninfo_to_dict

from ...errors import StoreError
from ...redaction import quote_redacted
from .. import schema
from ..clock import Clock, ServerClock
from ..database import (
    CLOSED_MESSAGE,
    MIGRATE_HINT,
    STORE_TIMEOUT,
    Mode,
    StoreUnavailableError,
    TransactionFunction,
)
from .connection import ServerTimeoutError
from .listener import Listener
from .pool import Pool
from .transaction import PostgresTransaction

_DEFAULT_OPTIONS = {
    "connect_timeout": STORE_TIMEOUT,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "fallback_application_name": "a2a-receiver",
}
_CHANGE_POLL_INTERVAL = 0.5
_RETRY_DELAY = 0.05
_FAIL_FAST_QUEUE_TIME = 0.25
_TIMEOUT_ERRORS = (ServerTimeoutError, errors.ConnectionTimeout)
_SUPPORTED_ENCODINGS = ("UTF8", "SQL_ASCII")


def _get_default_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults for the parameters that no `PG*` variable or service file sets."""
    if "service" in options:
        return {}  # Only libpq reads that section of the file, as it connects.
    configured_names = {
        option.keyword.decode() for option in pq.Conninfo.get_defaults() if option.val
    }
    return {name: value for name, value in _DEFAULT_OPTIONS.items() if name not in configured_names}


class _ProcessResources(NamedTuple):
    """Per-process resources. A forked child must neither use nor close those of its parent."""

    sender_id: str
    pool: Pool
    listener: Listener


class Postgres:
    max_writers = 4

    def __init__(
        self, connection_string: str, wall_clock: Clock, monotonic_clock: Clock, may_upgrade: bool
    ) -> None:
        try:
            parsed_options = conninfo_to_dict(connection_string)
        except psycopg.Error:  # Its message would quote the password.
            raise ValueError(
                "store is not a valid postgresql:// URL or connection string"
            ) from None
        self.is_closed = False
        self._options: dict[str, Any] = (
            _get_default_options(parsed_options) | parsed_options | {"client_encoding": "UTF8"}
        )
        self._clock = ServerClock(wall_clock, monotonic_clock)
        self._may_upgrade = may_upgrade
        self._is_prepared = False
        self._resources_by_pid: dict[int, _ProcessResources] = {}
        self._succeeded_at = dict.fromkeys(Mode, -math.inf)
        self._last_outage = -math.inf, ""

    def now(self) -> float:
        return self._clock.now()

    def run[T](self, function: TransactionFunction[T], mode: Mode, deadline: float) -> T:
        resources = self._get_process_resources()
        resources.listener.start_if_needed()

        def run_with_permit() -> T:
            if self.is_closed:
                raise StoreUnavailableError(CLOSED_MESSAGE)
            outage_at, message = self._last_outage
            queued_at = deadline - STORE_TIMEOUT
            if outage_at > queued_at + _FAIL_FAST_QUEUE_TIME:
                # The outage was detected while this call was queued, so skip a second timeout.
                raise StoreUnavailableError(message)
            try:
                if not self._is_prepared:
                    self._run_transaction(resources, self._prepare_schema, Mode.DURABLE)
                    self._is_prepared = True
                result = self._run_transaction(resources, function, mode)
            except psycopg.Error as error:
                raise self._translate_error(resources, error, mode) from None
            self._succeeded_at[mode] = time.monotonic()
            return result

        return resources.pool.call_with_permit(run_with_permit)

    def listen(self, on_change: Callable[[int], None]) -> float:
        if not self.is_closed:
            self._get_process_resources().listener.add_callback(on_change)
        return _CHANGE_POLL_INTERVAL

    def close(self) -> None:
        self.is_closed = True
        if resources := self._resources_by_pid.pop(os.getpid(), None):
            resources.pool.close()
            resources.listener.close()

    def _get_process_resources(self) -> _ProcessResources:
        if resources := self._resources_by_pid.get(os.getpid()):
            return resources
        sender_id = secrets.token_hex(6)
        pool = Pool(self._options, 2 * self.max_writers)
        listener = Listener(self._options, sender_id)
        return self._resources_by_pid.setdefault(
            os.getpid(), _ProcessResources(sender_id, pool, listener)
        )

    def _run_transaction[T](
        self, resources: _ProcessResources, function: Callable[[PostgresTransaction], T], mode: Mode
    ) -> T:
        """Run `function` in a transaction. Retry transient errors that guarantee a rollback."""
        retry_deadline = time.monotonic() + STORE_TIMEOUT
        while True:
            tx = None
            try:
                tx = PostgresTransaction(
                    resources.pool.acquire_connection(), mode, self._clock, resources.sender_id
                )
                result = function(tx)
                tx.commit()
                return result
            except psycopg.OperationalError as error:
                if not self._may_retry(error, tx) or time.monotonic() > retry_deadline:
                    raise
            finally:
                if tx:
                    with suppress(psycopg.Error):
                        tx.roll_back()
                    resources.pool.release_connection(tx.connection)
            time.sleep(_RETRY_DELAY)

    def _may_retry(self, error: psycopg.Error, tx: PostgresTransaction | None) -> bool:
        if self.is_closed or isinstance(error, _TIMEOUT_ERRORS):
            return False
        if tx is None:
            # A refused first connection is more likely a configuration error than a restart.
            return self._is_prepared
        if isinstance(error, errors.DeadlockDetected):
            return True
        was_disconnected = error.sqlstate is None or error.sqlstate.startswith(("08", "57P"))
        return was_disconnected and not tx.may_have_committed

    def _translate_error(
        self, resources: _ProcessResources, error: psycopg.Error, mode: Mode
    ) -> StoreError:
        """Return the `StoreError` for `error`.

        After a connection failure or a lock timeout, also record an outage unless a transaction of
        `mode` has succeeded recently, so that queued calls fail immediately.
        """
        message = f"PostgreSQL failed: {self._format_redacted_error(error)}"
        if not isinstance(error, psycopg.OperationalError):
            return StoreError(message)
        if isinstance(error, _TIMEOUT_ERRORS):
            # Otherwise each idle connection would cause another timeout.
            resources.pool.close_idle_connections()
        is_unresponsive = error.sqlstate is None or isinstance(error, errors.LockNotAvailable)
        if is_unresponsive and time.monotonic() - self._succeeded_at[mode] > STORE_TIMEOUT / 2:
            self._last_outage = time.monotonic(), message
        return StoreUnavailableError(message)

    def _format_redacted_error(self, error: psycopg.Error) -> str:
        return quote_redacted(error, filter(None, [self._options.get("password")]))

    def _prepare_schema(self, tx: PostgresTransaction) -> None:
        # The advisory lock serializes initialization. Its holder may be running a migration, so
        # disable the timeouts.
        tx.execute("SET LOCAL lock_timeout = 0")
        tx.execute("SET LOCAL statement_timeout = 0")
        tx.execute("SELECT pg_advisory_xact_lock(hashtext('a2a-receiver'))")
        if schema.is_current(tx):
            return
        message = "the PostgreSQL database has no tables for the store, or older ones"
        if not self._may_upgrade:
            raise StoreError(f"{message}; {MIGRATE_HINT}")
        [(encoding,)] = tx.query("SHOW server_encoding")()
        if encoding not in _SUPPORTED_ENCODINGS and not tx.has_table("a2a_meta"):
            raise StoreError(f"the database's encoding is {encoding}, and the store needs UTF8")

        tx.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        tx.now, tx.connection.response_timeout = self.now(), math.inf
        try:
            schema.upgrade(tx)
            tx.commit()
        except psycopg.OperationalError:
            raise
        except psycopg.Error as error:
            reason = self._format_redacted_error(error)
            raise StoreError(
                f"{message}, and the migration failed: {reason}; {MIGRATE_HINT}"
            ) from None
        finally:
            tx.connection.response_timeout = STORE_TIMEOUT
