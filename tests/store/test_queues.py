"""Transactions queue for a busy store, from threads and from an event loop."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from a2a_receiver import StoreError
from a2a_receiver.runtime.aio import AsyncRuntime
from a2a_receiver.store.database import STORE_TIMEOUT, Mode
from a2a_receiver.store.executor import TransactionExecutor

from ..support.databases import insert_number, list_numbers, open_database, run_transaction


def build_insert(number):
    return lambda tables: tables.tx.execute("INSERT INTO numbers VALUES (?)", number)


def run_on_event_loop(database, run_scenario):
    async def main():
        runtime = AsyncRuntime()
        transactions = TransactionExecutor(runtime, database, "")
        try:
            return await run_scenario(transactions)
        finally:
            await transactions.close()
            await runtime.close()

    return asyncio.run(main())


def test_long_sqlite_transaction_does_not_time_out_other_writers(tmp_path):
    started_event = threading.Event()

    def write_slowly(tx):
        tx.execute("CREATE TABLE blobs (blob BYTEA)")
        started_event.set()
        for _ in range(5):
            tx.execute("INSERT INTO blobs VALUES (?)", os.urandom(3 << 20))
            time.sleep(STORE_TIMEOUT / 4)

    with (
        open_database(tmp_path / "db") as database,
        open_database(tmp_path / "db") as other_database,
    ):
        with ThreadPoolExecutor(7) as pool:
            slow_future = pool.submit(run_transaction, database, write_slowly)
            started_event.wait()
            list(pool.map(insert_number, [database, other_database] * 3, range(6)))
            slow_future.result()
        assert list_numbers(database) == list(range(6))


def test_one_failure_among_10000_concurrent_transactions_is_isolated(store):
    async def run_scenario(transactions):
        futures = [
            transactions.run(build_insert(number), Mode.WRITE) for number in [0, *range(10_000)]
        ]
        return await asyncio.gather(*futures, return_exceptions=True)

    with open_database(store) as database:
        assert [type(error) for error in run_on_event_loop(database, run_scenario) if error] == [
            StoreError
        ]
    with open_database(store) as database:
        assert list_numbers(database) == list(range(10_000))


def test_executor_and_listener_recover_after_thread_start_failure(store, monkeypatch):
    def fail_thread_start(thread):
        raise RuntimeError("can't start new thread")

    async def run_scenario(transactions):
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", fail_thread_start)
            database.listen(print)
            with pytest.raises(StoreError, match="thread"):
                await transactions.run(build_insert(1), Mode.WRITE)
            insert_number(database, 2)
        await transactions.run(build_insert(3), Mode.WRITE)
        is_listening = "a2a-listen" in {thread.name for thread in threading.enumerate()}
        assert is_listening == store.startswith("postgresql")
        assert list_numbers(database) == [2, 3]

    with open_database(store) as database:
        run_on_event_loop(database, run_scenario)
