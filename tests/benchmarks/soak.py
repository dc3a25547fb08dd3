"""A soak test of two receivers that fails if their resource usage grows. `.ci/soak` runs it."""

import itertools
import signal
import sqlite3
import statistics
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing
from typing import NamedTuple

import psycopg

from a2a_receiver import Settings

from ..sdks.launch import run_sdk_agent
from ..support.web_apps import WEB_APPS, wait_until
from .light_agent import run_light_agent
from .process import count_sockets, count_threads, create_process_pool, get_memory_mb
from .workload import create_store_factories, print_row, print_table_header

TASKS_PER_SECOND = 1.5
RETENTION_SECONDS = 10
PERIOD_COUNT = 10
SCRIPTS = ("work sleep:2 chunks done", "work sleep:1.5 ask", "work sleep:1.5 fail", "work hang")
SQLITE_SIZE_SQL = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
POSTGRES_SIZE_SQL = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


class Sample(NamedTuple):
    finished_count: float
    megabytes: float
    thread_count: float
    socket_count: float
    store_kib: float


def get_store_size(store):
    """Return the size of `store` in bytes, excluding the write-ahead log, which is bounded."""
    if isinstance(store, str):
        with psycopg.connect(store, autocommit=True) as connection:
            connection.execute("VACUUM")  # Autovacuum would make the size oscillate over minutes.
            return float(connection.execute(POSTGRES_SIZE_SQL).fetchone()[0])
    with closing(sqlite3.connect(store)) as db:
        return db.execute(SQLITE_SIZE_SQL).fetchone()[0]


def run_soak_test(framework, store, agent_urls, seconds):
    """Return each period's median sample, the update counts, and the fraction of a core used."""
    update_counts = Counter()

    def on_update(update):
        if update.kind == "question":
            if update.attempt == 1:
                raise RuntimeError("injected failure, to exercise delivery retries")
            receiver.reply(update.task_id, "work chunks done", to=update.id)
        update_counts.update([update.source, update.kind])

    settings = Settings(retention=RETENTION_SECONDS)
    with WEB_APPS[framework](store=store, on_update=on_update, settings=settings) as receiver:
        workload = itertools.cycle(itertools.product(SCRIPTS, agent_urls))
        periods, sent_count = [], 0
        started_at, initial_cpu_seconds = time.monotonic(), time.process_time()
        for period in range(1, PERIOD_COUNT + 1):
            samples = []
            while time.monotonic() < started_at + seconds * period / PERIOD_COUNT:
                script, agent_url = next(workload)
                task = receiver.send(agent_url, script, deadline=3 if "hang" in script else None)
                if (sent_count := sent_count + 1) % 13 == 0:
                    receiver.wait(task.id, timeout=60, until="finished")
                samples.append((get_memory_mb(), count_threads(), count_sockets()))
                time.sleep(max(0.05, started_at + sent_count / TASKS_PER_SECOND - time.monotonic()))
            medians = map(statistics.median, zip(*samples, strict=True))
            periods.append(
                Sample(update_counts["finished"], *medians, get_store_size(store) / 1024)
            )
        cpu_fraction = (time.process_time() - initial_cpu_seconds) / seconds
        wait_until(lambda: update_counts["finished"] == sent_count, timeout=60)
    return periods, update_counts, cpu_fraction


def find_leaks(periods):
    """Yield an error for each value that grew too much after the warm-up half of `periods`."""
    middle, end = periods[PERIOD_COUNT // 2 - 2 : PERIOD_COUNT // 2 + 1], periods[-3:]
    before, after = (
        Sample(*map(statistics.median, zip(*samples, strict=True))) for samples in (middle, end)
    )
    task_count = after.finished_count - before.finished_count
    # A pruned task's ID stays in the store, and PostgreSQL's files grow in steps.
    store_kib = 0.2 * task_count + 0.2 * before.store_kib
    megabytes = 2 + min(task_count, 10_000) / 1024  # The binding cache is still filling.
    growth_limits = Sample(
        task_count, megabytes, thread_count=4, socket_count=4, store_kib=store_kib
    )
    for name, first, last, growth_limit in zip(
        Sample._fields, before, after, growth_limits, strict=True
    ):
        if last - first > growth_limit:
            yield f"{name} grew from {first:,.1f} to {last:,.1f}"


def main(minutes):
    with ExitStack() as stack:
        store_factories = list(stack.enter_context(create_store_factories()).items())
        urls = [
            stack.enter_context(run_sdk_agent("python-1", "--signed")).url,
            stack.enter_context(run_sdk_agent("python-1", "--no-sender")).url,  # Streamed.
            stack.enter_context(run_light_agent(pushes=False)),  # Polled.
        ]
        pool, futures, errors = stack.enter_context(create_process_pool(2)), {}, []
        for framework, (name, create_store) in zip(
            WEB_APPS, (store_factories[0], store_factories[-1]), strict=True
        ):
            futures[f"{framework} on {name}"] = pool.submit(
                run_soak_test, framework, create_store(), urls, minutes * 60
            )
        for name, future in futures.items():
            periods, update_counts, cpu_fraction = future.result()
            print_table_header(
                f"Minute, {name}", "Tasks finished", "MB", "Threads", "Sockets", "Store, KiB"
            )
            for period, sample in enumerate(periods, 1):
                finished_count, megabytes, *other_values = map(float, sample)
                print_row(
                    f"{minutes * period / PERIOD_COUNT:g}",
                    finished_count,
                    f"{megabytes:.1f}",
                    *other_values,
                )
            sources = {source: update_counts[source] for source in ("push", "stream", "poll")}
            print(f"\nUpdates by source: {sources}. CPU usage: {cpu_fraction:.1%} of a core.")
            errors += [f"{name}: {leak}" for leak in find_leaks(periods)]
            errors += [
                f"{name}: no update had source {source!r}"
                for source, count in sources.items()
                if not count
            ]
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the servers on SIGTERM.
    main(float(sys.argv[1]))
