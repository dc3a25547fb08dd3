"""Benchmark `Admin.stats` and filtered pages on stores of a million tasks with overdue jobs.

Every task has an undelivered update and an overdue poll, and one in two has a failing handler.
"""

import statistics
import time
from contextlib import closing, suppress

import psycopg

from a2a_receiver.admin import Admin
from a2a_receiver.store.connection_string import create_database
from a2a_receiver.testing import Harness

from ..support.databases import run_transaction
from ..support.postgres import Cluster, find_binaries
from .workload import print_row, print_table_header, temporary_directory

TASK_COUNT = 1_000_000
OLD_AGENT, RARE_AGENT = "https://old.test", "https://agent-7.test"

# Distributions that mislead a query planner: common values that occur only in old rows, and
# values that never occur together.
STATE_SQL = """CASE WHEN task <= {task_count} / 10 THEN 'failed'
    WHEN task % 10007 = 0 THEN 'input_required'
    WHEN task % 2 = 0 THEN 'working' ELSE 'completed' END"""
STALL_SQL = """CASE WHEN task <= {task_count} / 10 OR task % 2 = 1 THEN NULL
    WHEN task % 4 = 0 THEN 'no_progress' ELSE 'agent_unreachable' END"""
AGENT_SQL = f"""CASE WHEN task <= {{task_count}} / 10 THEN '{OLD_AGENT}'
    ELSE 'https://agent-' || (task % 100) || '.test' END"""
LABEL_SOURCE_SQL = "task, agent, state, stalled FROM a2a_task_records"
COPY_ROWS_SQL = f"""
    WITH RECURSIVE n (task) AS
        (SELECT 2 UNION ALL SELECT task + 1 FROM n WHERE task < {{task_count}})
    INSERT INTO a2a_ids (namespace, id) SELECT '', 'order-' || task FROM n;
    INSERT INTO a2a_task_records
    SELECT task, '', {AGENT_SQL}, {STATE_SQL}, {STALL_SQL}, 1, 1, 0, task % 2,
        (SELECT record FROM a2a_task_records WHERE task = 1), NULL
    FROM a2a_ids WHERE task > 1 ORDER BY task;
    INSERT INTO a2a_updates (task, sequence, id, kind, state, source, at)
    SELECT task, 1, 'u' || task, 'status', 'working', 'poll', {{overdue_at}}
    FROM a2a_task_records WHERE task > 1;
    INSERT INTO a2a_jobs (task, kind, namespace, queue, due_at)
    SELECT task, 'deliver', '', 'deliver', {{overdue_at}} FROM a2a_task_records WHERE task > 1;
    INSERT INTO a2a_jobs (task, kind, namespace, queue, due_at)
    SELECT task, 'poll', '', 'poll ' || agent, {{overdue_at}} FROM a2a_task_records WHERE task > 1;
    INSERT INTO a2a_labels SELECT '', 'shop', 'main', {LABEL_SOURCE_SQL};
    INSERT INTO a2a_labels SELECT '', 'customer', 'c' || (task / 20), {LABEL_SOURCE_SQL};
    INSERT INTO a2a_labels SELECT '', 'batch', 'even', {LABEL_SOURCE_SQL} WHERE task % 2 = 0;
    DELETE FROM a2a_counts;
    INSERT INTO a2a_counts SELECT '', agent, state, coalesce(stalled, ''), task % 8, count(*)
    FROM a2a_task_records GROUP BY 2, 3, 4, 5
"""
COMMON_LABELS = {"shop": "main"}
PAGE_FILTERS = {
    "no filter": {},
    "no filter, deep pagination": {"before": "order-500"},
    "a common state": {"state": "working"},
    "a rare state": {"state": "input_required"},
    "a state of old tasks only": {"state": "failed"},
    "an agent of old tasks only": {"agent": OLD_AGENT},
    "an agent and a state, no match": {"agent": RARE_AGENT, "state": "working"},
    "any stall": {"stalled": True},
    "one stall": {"stalled": "no_progress"},
    "a state and no stall, no match": {"state": "working", "stalled": False},
    "a common label": {"labels": COMMON_LABELS},
    "a common label and a rare one": {"labels": COMMON_LABELS | {"customer": "c77"}},
    "a common label and a rare state": {"labels": COMMON_LABELS, "state": "input_required"},
    "a common label and a state of old tasks": {"labels": COMMON_LABELS, "state": "failed"},
    "a common label and any stall": {"labels": COMMON_LABELS, "stalled": True},
    "a label and an agent, no match": {"labels": {"batch": "even"}, "agent": RARE_AGENT},
    "a label and a state in alternating rows, no match": {
        "labels": {"batch": "even"},
        "state": "completed",
    },
}


def fill_store(store, task_count):
    """Create one task whose handler fails, and copy its rows until there are `task_count` tasks."""
    with Harness(lambda update: 1 / 0, store=store) as harness, suppress(ZeroDivisionError):
        harness.receiver.send(harness.agent().url, "Do it", id="order-1")
        harness.drain()
    script = COPY_ROWS_SQL.format(task_count=task_count, overdue_at=time.time() - 3600)
    statements = script.split(";")
    with closing(create_database(store, time.time)) as database:
        run_transaction(database, lambda tx: [tx.query(sql)() for sql in statements])


def measure_queries(store):
    """Return the median and maximum milliseconds of up to nine runs of each query, by name."""
    with Admin(store) as admin:
        assert sum(admin.stats().by_state.values()) == TASK_COUNT
        queries = {"stats": admin.stats} | {
            f"50 tasks: {name}": lambda filters=filters: admin.tasks(limit=50, **filters)
            for name, filters in PAGE_FILTERS.items()
        }
        results = {}
        for name, run_query in queries.items():
            durations = []
            # PostgreSQL may switch to a generic plan at the sixth execution.
            while len(durations) < 9 and sum(durations) < 2000:
                started_at = time.perf_counter()
                run_query()
                durations.append((time.perf_counter() - started_at) * 1000)
            results[name] = f"{statistics.median(durations):,.1f} ({max(durations):,.1f})"
        return results


def main():
    with temporary_directory() as directory:
        fill_store(directory / "tasks.db", TASK_COUNT)
        sqlite_results = measure_queries(directory / "tasks.db")
    with Cluster(find_binaries()) as cluster:
        fill_store(url := cluster.create_database(), TASK_COUNT)
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("VACUUM ANALYZE")  # Autovacuum would do this after a minute.
        postgres_results = measure_queries(url)
    print_table_header(f"With {TASK_COUNT:,} tasks: median ms (max)", "SQLite", "PostgreSQL")
    for name in sqlite_results:
        print_row(name, sqlite_results[name], postgres_results[name])
