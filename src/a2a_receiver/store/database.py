"""The interface that the store requires of a database backend."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Protocol

from ..errors import StoreError

type Rows = Callable[[], list[Any]]
"""A deferred query result. Calling it returns the rows."""

STORE_TIMEOUT = 2
"""Seconds that a transaction waits for an unresponsive store. Push senders time out after 5 s."""
CLOSED_MESSAGE = "the receiver is closed; call start() to reopen it"
MIGRATE_HINT = "run `a2a-receiver migrate` as a user with permission to create tables"


class StoreUnavailableError(StoreError):
    """The store failed for a reason that is not specific to one transaction."""


class Mode(Enum):
    READ = auto()
    WRITE = auto()
    """The commit survives a process crash."""
    DURABLE = auto()
    """The commit survives a power failure."""


class Transaction(Protocol):
    """One open transaction.

    A database may queue statements and send them in one round trip, when a result is first fetched
    or at the commit. Issue as many queries as possible before fetching the first result.

    SQL is in PostgreSQL's dialect, with `?` for parameters. `= ANY(?)` takes a list.
    """

    now: float
    """The time on the store clock, which all processes share."""

    def execute(self, sql: str, *parameters: object) -> None: ...

    def query(self, sql: str, *parameters: object) -> Rows: ...

    def query_cached(self, sql: str, *parameters: object) -> Rows:
        """Run a frequent query, whose result may be reused while the store is unchanged.

        Call this before any write in the transaction.
        """

    def finish(self) -> None:
        """Declare that no statement follows, so the commit can be sent with the queued ones.

        Fetching a result may then commit, after which an exception causes no rollback.
        """

    def notify(self, task_key: int) -> None:
        """On commit, notify the other processes that called `listen` that the task changed."""

    def has_table(self, name: str) -> bool: ...


type TransactionFunction[T] = Callable[[Transaction], T]
"""The body of a transaction. It may be rerun after a rollback, so it may modify only the store."""


class Database(Protocol):
    max_writers: int
    """The maximum useful number of concurrent write transactions."""
    is_closed: bool

    @property
    def now(self) -> Callable[[], float]:
        """The store clock."""

    def run[T](self, function: TransactionFunction[T], mode: Mode, deadline: float) -> T:
        """Run `function` in one transaction and return its result, or raise StoreError.

        `deadline`, on the monotonic clock, limits the wait for an unresponsive store. The wait for
        a store that is running other transactions is unlimited.
        """

    def listen(self, on_change: Callable[[int], None]) -> float:
        """Call `on_change`, from any thread, with the task keys that other processes `notify`.

        Return the polling interval in seconds, since notifications may be lost or unsupported.
        """

    def close(self) -> None: ...
