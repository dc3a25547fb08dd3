"""PostgreSQL behavior: round trips, lost connections, poolers, roles and notifications."""

import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from a2a_receiver import Receiver, StoreError
from a2a_receiver.store.connection_string import create_database
from a2a_receiver.store.database import Mode
from a2a_receiver.testing import Harness

from ..support.databases import (
    insert_number,
    list_numbers,
    open_database,
    run_query,
    run_transaction,
)
from ..support.postgres import PASSWORD, find_pgbouncer
from ..support.pushes import TOKEN_HEADER, build_status_body
from ..support.tcp_proxy import COMMIT_RESPONSE_MARKER, TcpProxy
from ..support.web_apps import wait_until

NON_ASCII_TEXT = "é \N{GRINNING FACE}"


@pytest.fixture
def url(cluster):
    return cluster.create_database()


@pytest.fixture
def proxy(url):
    with TcpProxy(url) as proxy:
        yield proxy


@pytest.fixture
def pgbouncer_url(cluster, url):
    if not find_pgbouncer():
        pytest.skip("PgBouncer is not installed")
    with cluster.pgbouncer(url) as pgbouncer_url:
        yield pgbouncer_url


def run_task_to_completion(store, task_id=NON_ASCII_TEXT):
    with Harness(store=store) as harness:
        agent = harness.agent()
        harness.receiver.send(agent.url, "Do it", id=task_id)
        agent.task(task_id).complete(NON_ASCII_TEXT)
        task = harness.receiver.wait(task_id)
    assert (task.id, task.text) == (task_id, NON_ASCII_TEXT)


def list_listener_pids(url):
    with psycopg.connect(url) as connection:
        sql = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
        return connection.execute(f"{sql} AND query ^@ 'LISTEN' AND state = 'idle'").fetchall()


@pytest.mark.parametrize("mode", [Mode.WRITE, Mode.DURABLE])
def test_transaction_uses_one_round_trip_per_fetch_and_one_for_commit(proxy, mode):
    def read_then_write(tx):
        count = tx.query("SELECT count(*) FROM numbers")
        maximum = tx.query("SELECT max(n) FROM numbers")
        tx.execute("INSERT INTO numbers VALUES (?)", count()[0][0] + maximum()[0][0])
        tx.notify(1)

    with open_database(proxy.url) as database:
        proxy.round_trip_count = 0
        insert_number(database, 1)
        assert proxy.round_trip_count == 1
        for _ in range(10):
            run_transaction(database, read_then_write, mode)
        assert proxy.round_trip_count == 21
        assert len(list_numbers(database)) == 11
        assert (proxy.round_trip_count, proxy.connections) == (22, 1)


@pytest.mark.parametrize("fetches_rows", [False, True])
def test_exception_rolls_back_transaction_and_keeps_connection(proxy, fetches_rows):
    def insert_and_raise(tx):
        rows = tx.query("INSERT INTO numbers VALUES (1) RETURNING n")
        raise KeyError(fetches_rows and rows())

    with open_database(proxy.url) as database:
        with pytest.raises(KeyError):
            run_transaction(database, insert_and_raise)
        assert (list_numbers(database), proxy.connections) == ([], 1)


def test_failed_statement_rolls_back_pipelined_statements(url):
    with open_database(url) as database:
        with pytest.raises(StoreError, match="duplicate key"):
            run_transaction(
                database, lambda tx: [tx.execute("INSERT INTO numbers VALUES (?)", 1) for _ in "ab"]
            )
        insert_number(database, 2)
        assert list_numbers(database) == [2]


def test_cached_query_plan_is_replaced_after_table_grows(url):
    def count_scanned_rows(tx):
        sql = "SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'numbers'"
        initial_count = tx.query(sql)
        tx.query("SELECT n FROM numbers WHERE n = ?", 1)
        return tx.query(sql)()[0][0] - initial_count()[0][0]

    with open_database(url) as database:
        run_query(database, "ALTER TABLE numbers SET (autovacuum_enabled = off)")
        insert_number(database, 1)
        run_query(database, "ANALYZE numbers")
        assert {run_transaction(database, count_scanned_rows) for _ in range(10)} == {1}
        run_query(database, "INSERT INTO numbers SELECT generate_series(2, 20000)")
        wait_until(lambda: run_transaction(database, count_scanned_rows) == 0)


def test_large_pipelined_requests_and_responses_do_not_deadlock(url):
    payload = os.urandom(1 << 20)

    def echo_payloads(tx):
        results = [tx.query("SELECT ?::bytea", payload) for _ in range(30)]
        return [rows() == [(payload,)] for rows in results]

    with open_database(url) as database:
        assert run_transaction(database, echo_payloads) == [True] * 30


def test_connection_lost_before_commit_is_replaced(proxy):
    def insert_and_fetch(tx):
        tx.query("INSERT INTO numbers VALUES (2) RETURNING n")()

    with open_database(proxy.url) as database:
        proxy.disconnect_all()
        insert_number(database, 1)
        proxy.disconnect_at_response()
        run_transaction(database, insert_and_fetch)
        assert (list_numbers(database), proxy.connections) == ([1, 2], 3)


def test_commit_with_lost_response_is_not_retried(proxy):
    with open_database(proxy.url) as database:
        insert_number(database, 1)
        proxy.disconnect_at_response(COMMIT_RESPONSE_MARKER)
        with pytest.raises(StoreError):
            run_query(database, "UPDATE numbers SET n = n + 1")
        assert list_numbers(database) == [2]


def test_unresponsive_server_causes_503_without_blocking_callers(proxy, agent):
    with Receiver("https://me.test", store=proxy.url, background=False) as receiver:
        binding = receiver.bind(agent.url, id="t")

        def send_push(_=None):
            headers = {TOKEN_HEADER: binding.config["token"]}
            return receiver.handle(binding.id, headers, build_status_body()).status

        assert send_push() == 200
        proxy.stop_forwarding()
        with ThreadPoolExecutor(41) as pool:
            get_future = pool.submit(receiver.get, "t")
            assert set(pool.map(send_push, range(40))) == {503}
            assert isinstance(get_future.exception(), StoreError)
        proxy.resume_forwarding()
        assert send_push() == 200


def test_unresponsive_connection_times_out_but_slow_statements_do_not(url, proxy, pgbouncer_url):
    def run_slow_query(database):
        return run_query(database, "SELECT 1 FROM pg_sleep(2.6)", mode=Mode.READ)

    with (
        open_database(url) as direct,
        open_database(pgbouncer_url) as pooled,
        open_database(proxy.url) as unresponsive,
    ):
        proxy.stop_forwarding(include_new_connections=False)
        with ThreadPoolExecutor(12) as pool:
            slow_futures = [
                pool.submit(run_slow_query, database) for database in [direct] * 8 + [pooled]
            ]
            with pytest.raises(StoreError, match="no response"):
                list_numbers(unresponsive)
            assert list_numbers(unresponsive) == list_numbers(direct) == []
            assert [future.result() for future in slow_futures] == [[(1,)]] * 9


def test_pgbouncer_in_transaction_mode_needs_no_configuration(url, pgbouncer_url):
    run_task_to_completion(pgbouncer_url)
    with open_database(pgbouncer_url) as database, ThreadPoolExecutor(8) as pool:
        database.listen(print)
        list(pool.map(lambda n: insert_number(database, n) or list_numbers(database), range(200)))
        assert list_numbers(database) == list(range(200))
        assert list_listener_pids(url) == []
    with psycopg.connect(pgbouncer_url, autocommit=True, prepare_threshold=None) as other_client:
        for _ in range(3):
            assert other_client.execute("SHOW lock_timeout").fetchall() == [("0",)]
            assert other_client.execute("SELECT * FROM pg_prepared_statements").fetchall() == []


def test_role_without_create_privilege_requires_existing_tables(cluster, url):
    with pytest.raises(StoreError, match=r"permission denied.*a2a-receiver migrate"):
        run_task_to_completion(cluster.create_role(url, "ALL"))
    with open_database(url) as database:
        insert_number(database, 1)
    run_task_to_completion(cluster.create_role(url, "SELECT, INSERT, UPDATE, DELETE"))

    reader = cluster.create_role(url, "SELECT") + "?options=-cdefault_transaction_read_only%3Don"
    with closing(create_database(reader, time.time, may_upgrade=False)) as database:
        assert list_numbers(database) == [1]


def test_sql_ascii_encoding_is_accepted_and_latin1_is_rejected(cluster):
    run_task_to_completion(cluster.create_database("SQL_ASCII"))
    with pytest.raises(StoreError, match="encoding is LATIN1, and the store needs UTF8"):
        run_task_to_completion(cluster.create_database("LATIN1"))


def test_keyword_and_driver_url_connection_strings_are_accepted(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    connection_strings = make_conninfo(url, sslmode="disable"), url.replace("ql:", "ql+psycopg:")
    for index, connection_string in enumerate(connection_strings):
        run_task_to_completion(connection_string, task_id=str(index))
    assert list(tmp_path.iterdir()) == []

    with pytest.raises(StoreError, match="missing") as exc_info:
        run_task_to_completion(make_conninfo(url, dbname="missing"))
    assert PASSWORD not in str(exc_info.value)


def test_notifications_reach_other_listeners_after_commit_and_reconnect(url, proxy):
    def notify_and_raise(tx):
        tx.notify(-1)
        tx.query("SELECT 1")()
        raise KeyError

    notifications = queue.SimpleQueue()
    with open_database(url) as writer, open_database(proxy.url) as reader:
        assert proxy.connections == 1
        assert {reader.listen(notifications.put) for _ in range(5)} == {0.5}
        wait_until(lambda: list_listener_pids(url))
        assert proxy.connections == 2
        with pytest.raises(KeyError):
            run_transaction(writer, notify_and_raise)
        run_transaction(reader, lambda tx: tx.notify(0))
        task_keys = range(2**60, 2**60 + 1000)
        run_transaction(writer, lambda tx: [tx.notify(task_key) for task_key in task_keys])
        assert {notifications.get(timeout=5) for _ in task_keys} == set(task_keys)

        previous_pids = list_listener_pids(url)
        proxy.disconnect_all()
        wait_until(lambda: set(list_listener_pids(url)) - set(previous_pids))
        run_transaction(writer, lambda tx: tx.notify(7))
        assert notifications.get(timeout=5) == 7
    wait_until(lambda: not list_listener_pids(url))
    assert "a2a-listen" not in {thread.name for thread in threading.enumerate()}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_does_not_use_or_close_parent_connections(url, proxy):
    notifications = queue.SimpleQueue()
    with open_database(proxy.url) as database:
        database.listen(notifications.put)
        wait_until(lambda: list_listener_pids(url))
        if not (child_pid := os.fork()):
            try:
                run_transaction(database, lambda tx: tx.notify(7))
                database.close()
            finally:
                os._exit(0)
        os.waitpid(child_pid, 0)
        assert notifications.get(timeout=5) == 7
        assert (list_numbers(database), proxy.connections) == ([], 3)
