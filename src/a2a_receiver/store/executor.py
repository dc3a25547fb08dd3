"""Runs transactions, on threads if needed so that an event loop never blocks on a lock or I/O."""

import asyncio
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from ..errors import StoreError
from ..runtime.base import Runtime
from .database import (
    CLOSED_MESSAGE,
    STORE_TIMEOUT,
    Database,
    Mode,
    StoreUnavailableError,
    Transaction,
    TransactionFunction,
)
from .unit_of_work import Tables

_MAX_BATCH_SIZE = 64


class _TransactionRequest(Struct):
    """A queued transaction, and its result or error."""

    function: TransactionFunction[Any]
    mode: Mode
    future: asyncio.Future[Any]
    deadline: float = 0
    value: object = None
    error: Exception | None = None


class _ThreadExecutor:
    """A queue of transactions, and the threads that run them.

    ThreadPoolExecutor is unsuitable: it cannot batch transactions into one commit, and it rejects
    submissions during interpreter shutdown.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        # With a single writer, queued transactions share a commit. With several, batches would
        # acquire row locks in arbitrary order and deadlock.
        self._max_batch_size = _MAX_BATCH_SIZE if database.max_writers == 1 else 1
        self._lock = threading.Lock()
        self._is_closed = False
        self._pending_requests: list[_TransactionRequest] = []
        self._request_queue = queue.SimpleQueue[_TransactionRequest | None]()
        self._threads: list[threading.Thread] = []

    def submit[T](self, function: TransactionFunction[T], mode: Mode) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        request = _TransactionRequest(function, mode, future)
        with self._lock:
            if self._is_closed:
                raise StoreError(CLOSED_MESSAGE)
            if len(self._threads) < self._database.max_writers:
                self._add_thread()
            is_first = (
                not self._pending_requests
                or self._pending_requests[-1].future.get_loop() is not loop
            )
            self._pending_requests.append(request)
        if mode is Mode.READ or self._max_batch_size == 1:
            self._enqueue_pending()
        elif is_first:
            # Enqueue after this event loop iteration, so that its transactions can share a commit.
            loop.call_soon(self._enqueue_pending)
        return future

    def close(self) -> None:
        """Run the queued transactions and stop the threads. This blocks."""
        with self._lock:
            self._is_closed = True
        self._enqueue_pending()
        for _ in self._threads:
            self._request_queue.put(None)
        for thread in self._threads:
            thread.join()

    def _enqueue_pending(self) -> None:
        with self._lock:
            deadline = time.monotonic() + STORE_TIMEOUT
            for request in self._pending_requests:
                request.deadline = deadline
                self._request_queue.put(request)
            self._pending_requests.clear()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._process_requests, name="a2a-store", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            if not self._threads:
                raise StoreError(f"the store could not start a thread: {error}") from error
        else:
            self._threads.append(thread)

    def _process_requests(self) -> None:
        while True:
            batch = [self._request_queue.get()]
            while (
                batch[-1] and len(batch) < self._max_batch_size and not self._request_queue.empty()
            ):
                batch.append(self._request_queue.get())
            if requests := [request for request in batch if request]:
                self._run_batch(requests)
                _publish_results(requests)
            if batch[-1] is None:
                return
            del batch, requests  # An idle thread must not retain a large push body.

    def _run_batch(self, batch: list[_TransactionRequest]) -> None:
        """Run `batch`, and set the `value` or `error` of each request."""

        def run_requests(tx: Transaction) -> None:
            for request in batch:
                request.value = request.function(tx)

        modes = [request.mode for request in batch]
        mode = Mode.DURABLE if Mode.DURABLE in modes else modes[0]
        try:
            self._database.run(run_requests, mode, batch[0].deadline)
        except Exception as error:
            for request in batch:
                if len(batch) == 1 or isinstance(error, StoreUnavailableError):
                    request.error = error
                else:  # One request raised and rolled back the batch, so rerun each separately.
                    self._run_batch([request])


def _publish_results(requests: list[_TransactionRequest]) -> None:
    requests_by_loop = defaultdict(list)
    for request in requests:
        requests_by_loop[request.future.get_loop()].append(request)
    for loop, loop_requests in requests_by_loop.items():
        with suppress(RuntimeError):  # The loop is closed, so the futures have no waiters.
            loop.call_soon_threadsafe(_resolve_futures, loop_requests)


def _resolve_futures(requests: list[_TransactionRequest]) -> None:
    for request in requests:
        future, error = request.future, request.error
        if future.cancelled():
            continue
        if isinstance(error, StopIteration):  # A future rejects it, and would stay pending.
            future.set_exception(RuntimeError(repr(error)))
        elif error:
            future.set_exception(error)
        else:
            future.set_result(request.value)


class TransactionExecutor:
    """Runs transactions on the calling thread, or on dedicated threads if it must not block."""

    def __init__(self, runtime: Runtime, database: Database, namespace: str) -> None:
        self.namespace = namespace
        self._runtime = runtime
        self._database = database
        self._executors = []
        if not runtime.may_block:
            # Two executors, so that reads do not queue behind writes that are waiting for a lock.
            self._executors = [_ThreadExecutor(database), _ThreadExecutor(database)]

    def run[T](self, function: Callable[[Tables], T], mode: Mode = Mode.READ) -> Awaitable[T]:
        """Run `function` in one transaction."""
        return self._submit_transaction(lambda tx: function(Tables(tx, self.namespace)), mode)

    def run_batch[T](
        self, query: Callable[[Tables], Callable[[], T]], mode: Mode = Mode.READ
    ) -> Awaitable[T]:
        """Run the mutually independent statements of `query` in one round trip."""

        def run_query(tables: Tables) -> T:
            get_result = query(tables)
            tables.tx.finish()
            return get_result()

        return self.run(run_query, mode)

    def read_blocking[T](self, function: Callable[[Tables], T]) -> T:
        """Run `function` in a read transaction on the calling thread, under any runtime."""
        deadline = time.monotonic() + STORE_TIMEOUT
        return self._database.run(
            lambda tx: function(Tables(tx, self.namespace)), Mode.READ, deadline
        )

    def _submit_transaction[T](self, function: TransactionFunction[T], mode: Mode) -> Awaitable[T]:
        if self._runtime.may_block:
            deadline = time.monotonic() + STORE_TIMEOUT
            run_transaction = partial(self._database.run, function, mode, deadline)
            return self._runtime.run_in_executor(run_transaction)
        if self._database.is_closed:
            raise StoreError(CLOSED_MESSAGE)
        read_executor, write_executor = self._executors
        return (read_executor if mode is Mode.READ else write_executor).submit(function, mode)

    async def close(self) -> None:
        """Run the queued transactions and close the database."""

        def close_blocking() -> None:
            for executor in self._executors:
                executor.close()
            self._database.close()

        try:
            await self._runtime.run_in_executor(close_blocking)
        except RuntimeError:  # No thread can be started. Block briefly instead of leaking.
            close_blocking()
