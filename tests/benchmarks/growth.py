"""Benchmark cost by task length, store size and push size, and notification latency."""

import asyncio
import base64
import os
import sqlite3
import statistics
import threading
import time
from contextlib import closing

from a2a_receiver import AsyncReceiver, Receiver, Settings

from ..support.stub_agent import build_ok_responder
from .load import monitor_event_loop_lag
from .process import create_process_pool, get_memory_mb, run_in_subprocess
from .workload import (
    MIB,
    WEBHOOK_URL,
    assert_accepted,
    format_latencies,
    print_row,
    print_table_header,
    run_push_sender,
    temporary_directory,
    time_sync_calls,
)

NO_POLL_SETTINGS = Settings(poll_after=3600)
LARGE_PUSHES = [(part_type, size_mib) for part_type in ("text", "raw") for size_mib in (1, 10)]


def time_push_and_delivery(receiver, pushes):
    """Return the median microseconds to handle one of `pushes`, and to deliver its update."""
    durations = [
        (
            time_sync_calls(lambda push: assert_accepted(receiver.handle(*push)), [push]),
            time_sync_calls(lambda _: receiver.tick(), [0]),
        )
        for push in pushes
    ]
    return tuple(map(statistics.median, zip(*durations, strict=True)))


def print_comparison(label, time_small, time_large):
    """Print the ratio of `time_large` to `time_small`, which return push and delivery times."""
    durations = [(time_small(), time_large()) for _ in range(10)]
    for phase_index, name in enumerate(("Push", "Delivery")):
        small_duration, large_duration = (
            statistics.median(pair[size_index][phase_index] for pair in durations)
            for size_index in (0, 1)
        )
        ratio = large_duration / small_duration
        print_row(
            f"{name}, {label}",
            f"{small_duration:.0f} µs and {large_duration:.0f} µs: {ratio:.2f}x",
        )


def create_receiver(store_path):
    return Receiver(
        WEBHOOK_URL,
        store=store_path,
        on_update=lambda update: None,
        settings=NO_POLL_SETTINGS,
        background=False,
    )


def create_chunk_timer(chunk_count, receiver, agent):
    """Create a task with `chunk_count` chunks, and return a function that times ten more."""
    (task,) = agent.assign_remote_ids([receiver.bind(agent.url)])
    for _ in range(chunk_count):
        assert_accepted(receiver.handle(*agent.build_chunk_push(*task)))
    # Poll once, so that each later delivery includes all the previous parts.
    agent.set_poll_response(task[1], parts=[{"text": "chunk " * 10}] * chunk_count)
    receiver.get(task[0].task_id, refresh=True)
    receiver.tick()
    return lambda: time_push_and_delivery(
        receiver, [agent.build_chunk_push(*task) for _ in range(10)]
    )


def measure_long_tasks(agent, directory):
    with create_receiver(directory / "chunks.db") as receiver:
        time_short, time_long = (
            create_chunk_timer(chunk_count, receiver, agent) for chunk_count in (100, 10_000)
        )
        print_comparison("100th and 10,000th chunk", time_short, time_long)


def fill_store(agent, store_path, task_count):
    """Create 100 open tasks and return them. Copy their rows until there are `task_count`."""
    with create_receiver(store_path) as receiver:
        tasks = agent.assign_remote_ids([receiver.bind(agent.url) for _ in range(100)])
        for push in agent.build_status_pushes(tasks, 100):
            assert_accepted(receiver.handle(*push))
        receiver.tick()
    with closing(sqlite3.connect(store_path)) as db, db:
        for pragma in ("journal_mode = OFF", "synchronous = OFF", "cache_size = -500000"):
            db.execute(f"PRAGMA {pragma}")
        db.execute("UPDATE a2a_jobs SET due_at = due_at + 3000")
        db.execute("CREATE TEMP TABLE copies (shift INTEGER)")
        db.executemany(
            "INSERT INTO copies VALUES (?)", [(index,) for index in range(100, task_count, 100)]
        )
        column_expressions = {"task": "task + shift", "id": "id || '-' || shift"}
        for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = [column[1] for column in db.execute(f"PRAGMA table_info({name})")]
            if "task" in columns:
                values = ", ".join(column_expressions.get(column, column) for column in columns)
                db.execute(f"INSERT INTO {name} SELECT {values} FROM copies CROSS JOIN {name}")
    return tasks


def measure_large_stores(agent, directory):
    small_store_tasks = fill_store(agent, directory / "small.db", 1000)
    large_store_tasks = fill_store(agent, directory / "large.db", 1_000_000)
    with (
        create_receiver(directory / "small.db") as small_receiver,
        create_receiver(directory / "large.db") as large_receiver,
    ):
        print_comparison(
            "1,000 and 1,000,000 tasks stored",
            lambda: time_push_and_delivery(
                small_receiver, agent.build_status_pushes(small_store_tasks, 100)
            ),
            lambda: time_push_and_delivery(
                large_receiver, agent.build_status_pushes(large_store_tasks, 100)
            ),
        )


def sample_idle_usage(store_path):
    with Receiver(WEBHOOK_URL, store=store_path, on_update=print):
        time.sleep(1)
        started_at = time.process_time()
        time.sleep(5)
        return get_memory_mb("VmHWM"), (time.process_time() - started_at) / 5


def measure_idle_worker(agent, directory):
    fill_store(agent, directory / "idle.db", 100_000)
    megabytes, cpu_fraction = run_in_subprocess(sample_idle_usage, directory / "idle.db")
    print_row("Idle with 100,000 open tasks", f"{megabytes:.0f} MB, {cpu_fraction:.2%} of a core")


def handle_large_push(directory, warm_up_push, binding_id, headers):
    with Receiver(
        WEBHOOK_URL, store=directory / "large.db", settings=NO_POLL_SETTINGS, background=False
    ) as receiver:
        assert_accepted(receiver.handle(*warm_up_push))
        initial_memory = get_memory_mb("VmRSS")
        body = (directory / "body").read_bytes()
        duration = time_sync_calls(
            lambda _: assert_accepted(receiver.handle(binding_id, headers, body)), [0]
        )
        return duration / 1000, (get_memory_mb("VmHWM") - initial_memory) * MIB / len(body)


def time_large_push(agent, directory, task, part_type, size_mib):
    """Return one push's milliseconds and peak memory relative to its body, in a subprocess."""
    push = agent.build_chunk_push(
        *task, {part_type: base64.b64encode(os.urandom(size_mib * MIB * 3 // 4)).decode()}
    )
    (directory / "body").write_bytes(push.body)
    return run_in_subprocess(
        handle_large_push, directory, agent.build_status_push(*task), *push[:2]
    )


def measure_large_pushes(agent, directory):
    with create_receiver(directory / "large.db") as receiver:
        (task,) = agent.assign_remote_ids([receiver.bind(agent.url)])
    for part_type, size_mib in LARGE_PUSHES:
        runs = [time_large_push(agent, directory, task, part_type, size_mib) for _ in range(3)]
        duration, memory_ratio = map(statistics.median, zip(*runs, strict=True))
        print_row(
            f"A {size_mib} MiB `{part_type}` push",
            f"{duration:.1f} ms, {memory_ratio:.1f} times the body size in memory",
        )


def complete_tasks(store, task_ids, delay):
    """Complete each of `task_ids` after about `delay` seconds, and return the start times."""
    start_times = []
    with Receiver(store=store, background=False) as receiver:
        for index, task_id in enumerate(task_ids):
            time.sleep(delay + index / 100)
            start_times.append(time.time())
            receiver.attach(task_id, {"id": task_id, "status": {"state": "completed"}})
    return start_times


def print_latencies(label, start_times, end_times):
    print_row(
        label,
        format_latencies(end - start for start, end in zip(start_times, end_times, strict=True)),
    )


def measure_latencies(agent, directory):
    handler_times, update_semaphore = [], threading.Semaphore(0)

    def on_update(update):
        handler_times.append(time.time())
        update_semaphore.release()

    with Receiver(WEBHOOK_URL, store=directory / "blocking.db", on_update=on_update) as receiver:
        push_times = []
        tasks = agent.assign_remote_ids([receiver.bind(agent.url)])
        for push in agent.build_status_pushes(tasks, 200):
            push_times.append(time.time())
            assert_accepted(receiver.handle(*push))
            update_semaphore.acquire()
            time.sleep(0.003)
    print_latencies("The start of `handle` to `on_update`, blocking", push_times, handler_times)

    async def time_async_deliveries():
        async def on_update(update):
            handler_times.append(time.time())

        handler_times, push_times = [], []
        async with AsyncReceiver(
            WEBHOOK_URL, store=directory / "async.db", on_update=on_update
        ) as receiver:
            tasks = agent.assign_remote_ids([await receiver.bind(agent.url)])
            for push in agent.build_status_pushes(tasks, 200):
                push_times.append(time.time())
                assert_accepted(await receiver.handle(*push))
                await asyncio.sleep(0.005)
        return push_times, handler_times

    print_latencies(
        "The start of `handle` to `on_update`, async", *asyncio.run(time_async_deliveries())
    )

    with Receiver(store=directory / "wait.db") as receiver:
        task_ids = [receiver.bind(agent.url).task_id for _ in range(40)]
        change_times, wakeup_times = [], []
        for task_id in task_ids[:20]:
            waiter = threading.Thread(
                target=lambda task_id=task_id: (
                    receiver.wait(task_id) and wakeup_times.append(time.time())
                )
            )
            waiter.start()
            time.sleep(0.02)
            change_times.append(time.time())
            receiver.attach(task_id, {"id": task_id, "status": {"state": "completed"}})
            waiter.join()
        print_latencies("The start of a change to `wait` returning", change_times, wakeup_times)
        with create_process_pool() as pool:
            change_times = pool.submit(complete_tasks, directory / "wait.db", task_ids[20:], 0.25)
            wakeup_times = [receiver.wait(task_id) and time.time() for task_id in task_ids[20:]]
            print_latencies("The same, from another process", change_times.result(), wakeup_times)


async def measure_max_lag(url, store_path, pushes):
    """Return the maximum event loop lag in milliseconds.

    Run it in a new process, so that it includes the first request and the first JWKS fetch.
    """
    async with (
        monitor_event_loop_lag() as lags,
        AsyncReceiver(WEBHOOK_URL, store=store_path) as receiver,
    ):
        for _ in range(50):
            await receiver.send(url, "Hi")
        for push in pushes[1:]:
            assert_accepted(await receiver.handle(*push))
        with closing(sqlite3.connect(store_path, isolation_level=None)) as lock_connection:
            lock_connection.execute("BEGIN IMMEDIATE")
            assert (await receiver.handle(*pushes[0])).status == 503
    return max(lags) * 1000


def run_max_lag_measurement(*arguments):
    return asyncio.run(measure_max_lag(*arguments))


def measure_event_loop_lag(agent, directory):
    agent.server.responders["rpc"] = build_ok_responder(
        {"result": {"id": "1", "status": {"state": "completed"}}}
    )
    with create_receiver(directory / "loop.db") as receiver:
        pushes = agent.build_status_pushes(
            agent.assign_remote_ids([receiver.bind(agent.url)]), 5000
        )
    max_lag = run_in_subprocess(run_max_lag_measurement, agent.url, directory / "loop.db", pushes)
    print_row("Maximum event loop lag: sends, checkpoints, a locked store", f"{max_lag:.0f} ms")


def main(
    cases=(
        measure_long_tasks,
        measure_large_stores,
        measure_idle_worker,
        measure_large_pushes,
        measure_latencies,
        measure_event_loop_lag,
    ),
):
    print_table_header("Scenario", "Measured")
    for case in cases:
        with run_push_sender() as agent, temporary_directory() as directory:
            case(agent, directory)
