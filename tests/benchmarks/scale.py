"""Benchmark one and four receiver processes on one PostgreSQL, with 1 ms of latency each way."""

import asyncio
import os
import re
import subprocess
import time
from collections import Counter
from pathlib import Path

import psycopg

from a2a_receiver import Receiver

from ..support.postgres import Cluster, find_binaries
from ..support.tcp_proxy import TcpProxy
from .light_agent import run_light_agent
from .process import create_process_pool
from .web import serve_receiver
from .workload import print_row, print_table_header

MEASUREMENT_SECONDS = 5
SCRIPT = "work sleep:0.02 done"
WAL_TOTALS_SQL = (
    "SELECT txid_snapshot_xmax(txid_current_snapshot()), wal_sync, wal_bytes FROM pg_stat_wal"
)
WAIT_EVENTS_SQL = """SELECT coalesce(wait_event_type || ':' || wait_event, 'CPU')
    FROM pg_stat_activity
    WHERE state = 'active' AND backend_type = 'client backend' AND pid <> pg_backend_pid()
    AND wait_event_type IS DISTINCT FROM 'Client'"""


async def generate_load(store, agent_url, concurrency, start_at):
    """Return the tasks finished during the measurement, the total tasks, and the CPU seconds."""
    finish_times = []

    async def on_update(update):
        pass

    async def send_tasks(receiver):
        while time.time() < start_at + MEASUREMENT_SECONDS:
            task = await receiver.wait((await receiver.send(agent_url, SCRIPT)).id, timeout=60)
            assert task.state == "completed"
            finish_times.append(time.time())

    async with serve_receiver(store=store, on_update=on_update) as receiver:
        await asyncio.sleep(start_at - 1 - time.time())  # Warm up for one second.
        started_at = time.process_time()
        await asyncio.gather(*(send_tasks(receiver) for _ in range(concurrency)))
    measured_count = sum(
        start_at <= finished_at < start_at + MEASUREMENT_SECONDS for finished_at in finish_times
    )
    return measured_count, len(finish_times), time.process_time() - started_at


def run_load_generator(*arguments):
    return asyncio.run(generate_load(*arguments))


def get_server_totals(cluster, url):
    """Return the server's cumulative CPU seconds, write commits, WAL syncs and WAL bytes."""
    time.sleep(0.3)  # A backend process flushes its statistics when it exits.
    pid = (cluster.directory / "data/postmaster.pid").read_text().split()[0]
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    stats = [
        Path(f"/proc/{process_id}/stat").read_text().split() for process_id in (pid, *children)
    ]
    cpu_ticks = sum(int(ticks) for stat in stats for ticks in stat[13:17])
    cpu_seconds = cpu_ticks / os.sysconf("SC_CLK_TCK")
    with psycopg.connect(url) as connection:
        return cpu_seconds, *map(float, connection.execute(WAL_TOTALS_SQL).fetchone())


def measure_configuration(cluster, pool, process_count, concurrency):
    url, wait_event_counts = cluster.create_database(), Counter()
    with Receiver(store=url, background=False):
        pass
    initial_totals = get_server_totals(cluster, url)
    with (
        TcpProxy(url, delay=0.001) as proxy,
        run_light_agent() as agent_url,
        psycopg.connect(url, autocommit=True) as observer,
    ):
        arguments = proxy.url, agent_url, concurrency, time.time() + 1.5
        futures = [pool.submit(run_load_generator, *arguments) for _ in range(process_count)]
        while not all(future.done() for future in futures):
            wait_event_counts.update(
                wait_event for (wait_event,) in observer.execute(WAIT_EVENTS_SQL)
            )
            time.sleep(0.05)
    measured_count, task_count, cpu_seconds = map(
        sum, zip(*(future.result() for future in futures), strict=True)
    )
    server_cpu, commits, syncs, wal_bytes = (
        (final - initial) / task_count
        for final, initial in zip(get_server_totals(cluster, url), initial_totals, strict=True)
    )
    print_row(
        str(process_count),
        str(concurrency),
        measured_count / MEASUREMENT_SECONDS,
        f"{cpu_seconds / task_count * 1000:.1f}",
        f"{server_cpu * 1000:.1f}",
        f"{commits:.1f}",
        f"{syncs:.1f}",
        f"{wal_bytes / 1024:.1f}",
    )
    return wait_event_counts


def measure_throughput(cluster):
    print_table_header(
        "Processes",
        "Concurrent tasks per process",
        "Tasks per second",
        "Receiver CPU, ms per task",
        "Server CPU, ms",
        "Commits that write or notify",
        "Syncs",
        "WAL, KiB",
    )
    with create_process_pool(4) as pool:
        list(pool.map(time.sleep, [2] * 4))  # Start all four processes.
        for concurrency in (1, 32):
            for process_count in (1, 4):
                wait_event_counts = measure_configuration(cluster, pool, process_count, concurrency)
    print_table_header("Wait event of active backends, in the last run", "Share")
    for wait_event, count in wait_event_counts.most_common(5):
        print_row(f"`{wait_event}`", f"{count / wait_event_counts.total():.0%}")


def measure_server_limits(cluster):
    """Measure commit and `NOTIFY` rates. `NOTIFY` holds a server-wide lock until its commit."""
    url, script_path = cluster.create_database(), cluster.directory / "script.sql"
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE log (n BIGINT)")
    insert_sql, notify_sql = "INSERT INTO log VALUES (1);\n", "NOTIFY tasks;\n"
    print_table_header("The server alone, with 16 pgbench clients", "Per second")
    for name, sql in {
        "Synced commits": insert_sql,
        "`NOTIFY` after the commit, as in the receiver": notify_sql,
        "Commits that include a `NOTIFY`": f"BEGIN;\n{insert_sql}{notify_sql}COMMIT;\n",
    }.items():
        script_path.write_text(sql)
        command = [find_binaries() / "pgbench", "-n", "-c16", "-T2", "-f", script_path, url]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        print_row(name, float(re.search(r"tps = ([\d.]+)", output)[1]))


def main(cases=(measure_throughput, measure_server_limits)):
    with Cluster(find_binaries()) as cluster:
        for case in cases:
            case(cluster)
