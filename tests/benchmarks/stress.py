"""Benchmark bursts, many concurrent tasks and large content, with default settings."""

import asyncio
import resource
import threading
import time
from collections import Counter

from a2a_receiver import AsyncReceiver, Receiver, Settings

from .growth import complete_tasks, create_receiver
from .light_agent import fetch_counters, run_light_agent
from .load import monitor_event_loop_lag, time_concurrent_calls
from .process import (
    count_sockets,
    count_threads,
    create_process_pool,
    get_memory_mb,
    run_in_subprocess,
)
from .web import ResultCollector, serve_receiver
from .workload import (
    RECEIVER_TYPES,
    assert_accepted,
    create_store_factories,
    format_latencies,
    maybe_await,
    print_row,
    print_table_header,
    run_push_sender,
)


def run_async(function, *arguments):
    return asyncio.run(function(*arguments))


async def send_burst(store, url):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    async with AsyncReceiver(store=store) as receiver, monitor_event_loop_lag() as lags:
        started_at = time.perf_counter()
        sends = (receiver.send(url, "hang") for _ in range(10_000))
        results = await asyncio.gather(*sends, return_exceptions=True)
        sent_count = sum(not isinstance(result, Exception) for result in results)
        elapsed_seconds = time.perf_counter() - started_at
    return f"{sent_count:,} sent in {elapsed_seconds:.1f} s, max event loop lag {max(lags):.2f} s"


def measure_burst(store_factories):
    for name, create_store in store_factories.items():
        with run_light_agent() as url:
            result = run_in_subprocess(run_async, send_burst, create_store(), url)
            peak_connections = fetch_counters(url)["peak connections"]
        label = f"10,000 concurrent sends under `ulimit -n 1024`, {name}"
        print_row(label, f"{result}, {peak_connections} connections")


async def time_pushes_under_load(store, url, script):
    results, latencies = ResultCollector(), []
    async with serve_receiver(store=store, on_update=results.on_update) as receiver:
        await time_concurrent_calls(lambda _: receiver.send(url, script), range(2000))
        await asyncio.sleep(1)
        for _ in range(10):
            task = await results.run_task(receiver, url, "work sleep:0.1 done")
            latencies.append(time.time() - float(task.text))
            if latencies[-1] > 10:
                break
    return latencies


def measure_latency_under_load(store_factories):
    for label, script in (("are polled", "hang"), ("have polls that hang", "sleep:inf")):
        with run_light_agent() as url:
            latencies = run_async(time_pushes_under_load, store_factories["SQLite"](), url, script)
        print_row(
            f"From a pushed terminal state to `finished`, while 2,000 others {label}",
            format_latencies(latencies),
        )


async def time_concurrent_waiters(receiver_type, store, url, pool):
    receiver, wakeup_times, waiters = receiver_type(store=store), {}, []
    task_ids = [(await maybe_await(receiver.bind(url))).task_id for _ in range(500)]

    async def record_wakeup(task_id):
        await receiver.wait(task_id)
        wakeup_times[task_id] = time.time()

    for task_id in task_ids:
        if receiver_type is Receiver:
            waiters.append(
                threading.Thread(
                    target=lambda task_id=task_id: wakeup_times.update(
                        wait_blocking(receiver, task_id)
                    )
                )
            )
            waiters[-1].start()
        else:
            waiters.append(asyncio.create_task(record_wakeup(task_id)))
    await asyncio.sleep(1)
    started_at = time.process_time()
    await asyncio.sleep(2)
    cpu_fraction = (time.process_time() - started_at) / 2
    change_times = await asyncio.wrap_future(
        pool.submit(complete_tasks, store, task_ids[:15], 0.05)
    )
    await asyncio.sleep(0.6)
    latencies = [
        wakeup_times[task_id] - changed_at
        for task_id, changed_at in zip(task_ids, change_times, strict=False)
    ]
    for task_id in task_ids[15:]:
        await maybe_await(
            receiver.attach(task_id, {"id": task_id, "status": {"state": "completed"}})
        )
    while len(wakeup_times) < len(task_ids):
        await asyncio.sleep(0.01)
    await maybe_await(receiver.close())
    return f"{cpu_fraction:.1%} of a core; another process's change: {format_latencies(latencies)}"


def wait_blocking(receiver, task_id):
    return {receiver.wait(task_id).id: time.time()}


def measure_waiters(store_factories):
    with run_light_agent() as url, create_process_pool() as pool:
        for name, create_store in store_factories.items():
            for type_name, receiver_type in RECEIVER_TYPES.items():
                print_row(
                    f"500 in `wait`, {name}, {type_name}",
                    run_async(time_concurrent_waiters, receiver_type, create_store(), url, pool),
                )


async def run_streaming_tasks(receiver_type, store, url):
    finished_counts, peaks = Counter(), Counter()

    def count_update(update):
        finished_counts[update.task.state] += update.kind == "finished"

    async def count_update_async(update):
        count_update(update)

    receiver = receiver_type(
        store=store, on_update=count_update if receiver_type is Receiver else count_update_async
    )
    await maybe_await(receiver.start())
    initial_memory, end_at = get_memory_mb(), time.time() + 15
    for _ in range(2000):
        await maybe_await(
            receiver.send(url, f"work sleep:{max(0, end_at - time.time())} chunks done")
        )
    assert not finished_counts.total(), (
        "a task finished before all 2,000 were sent; the machine is too slow"
    )
    while finished_counts.total() < 2000 and time.time() < end_at + 120:
        peaks |= Counter(threads=count_threads(), sockets=count_sockets())
        await asyncio.sleep(0.1)
    elapsed_seconds = time.time() - end_at
    await maybe_await(receiver.close())
    return (
        f"{peaks['threads']} threads, {get_memory_mb('VmHWM') - initial_memory:.0f} MB more; "
        f"{finished_counts['completed']:,} completed "
        f"within {elapsed_seconds:.0f} s of their terminal state"
    )


def measure_streams(store_factories):
    """Run both receiver types concurrently, because both mostly wait for `poll_rate`."""
    with (
        run_light_agent(streams=True) as blocking_url,
        run_light_agent(streams=True) as async_url,
        create_process_pool(2) as pool,
    ):
        urls = dict(zip(RECEIVER_TYPES, (blocking_url, async_url), strict=True))
        futures = {
            type_name: pool.submit(
                run_async,
                run_streaming_tasks,
                receiver_type,
                store_factories["SQLite"](),
                urls[type_name],
            )
            for type_name, receiver_type in RECEIVER_TYPES.items()
        }
        for type_name, future in futures.items():
            receiver_summary, agent_counters = future.result(), fetch_counters(urls[type_name])
            peak_streams = agent_counters["peak streams"]
            peak_connections = agent_counters["peak connections"]
            peaks = f"{peak_streams} streams, {peak_connections} connections"
            print_row(
                f"2,000 running tasks on one streaming agent, {type_name}",
                f"At most {peaks}, {receiver_summary}",
            )


def generate_data_chunks(receiver, agent, task, count):
    parts = [{"data": {"row": index, "cells": ["north", index / 7]}} for index in range(count)]
    for index, part in enumerate(parts, 1):
        yield agent.build_chunk_push(*task, part)
        if index % (count // 4) == 0:
            agent.set_poll_response(task[1], parts=parts[:index])
            receiver.get(task[0].task_id, refresh=True)


def generate_chunks_after_large_status(receiver, agent, task, megabytes):
    yield agent.build_status_push(*task)
    message = {"messageId": "long", "parts": [{"text": "0123456789" * megabytes * 100_000}]}
    agent.set_poll_response(task[1], message=message)
    receiver.get(task[0].task_id, refresh=True)
    for _ in range(100):
        yield agent.build_chunk_push(*task)


def generate_growing_text(receiver, agent, task, step_count):
    text = ""
    for index in range(step_count):
        text += f"Line {index:4} of a report that is resent in full after each new line.\n"
        yield agent.build_chunk_push(*task, {"text": text}, append=False)


def measure_large_content(store_factories):
    def measure_pushes(generate_pushes, size):
        """Return the CPU time in milliseconds, and the growth of the store in KiB."""
        store_path = store_factories["SQLite"]()
        with run_push_sender(None) as agent, create_receiver(store_path) as receiver:
            (task,) = agent.assign_remote_ids([receiver.bind(agent.url)])
            initial_size, started_at = get_store_size(receiver, store_path), time.thread_time()
            for push in generate_pushes(receiver, agent, task, size):
                assert_accepted(receiver.handle(*push))
                receiver.tick()
            cpu_seconds = time.thread_time() - started_at
            return cpu_seconds * 1000, (get_store_size(receiver, store_path) - initial_size) / 1024

    for label, generate_pushes, sizes in (
        ("300 and 3,000 data chunks, with four polls", generate_data_chunks, (300, 3000)),
        (
            "A status message of 10 and 20 MB, then 100 chunks",
            generate_chunks_after_large_status,
            (10, 20),
        ),
        ("A growing text resent in full, 100 and 1,000 times", generate_growing_text, (100, 1000)),
    ):
        (small_cpu, small_kib), (large_cpu, large_kib) = (
            measure_pushes(generate_pushes, size) for size in sizes
        )
        print_row(
            label,
            f"CPU {small_cpu:,.0f} and {large_cpu:,.0f} ms: {large_cpu / small_cpu:.1f}x; "
            f"store {small_kib:,.0f} and {large_kib:,.0f} KiB: {large_kib / small_kib:.1f}x",
        )


def get_store_size(receiver, store_path):
    receiver.close()  # This checkpoints the write-ahead log into the file.
    size = store_path.stat().st_size
    receiver.start()
    return size


def measure_pruned_size(store_factories, count=2000):
    store_path, settings = store_factories["SQLite"](), Settings(retention=0.001, poll_rate=1e6)
    with (
        run_light_agent() as url,
        Receiver(store=store_path, settings=settings, background=False) as receiver,
    ):
        initial_size = get_store_size(receiver, store_path)
        for _ in range(count):
            receiver.send(url, "work chunks done")
        while receiver.tick() is not None:
            time.sleep(0.05)
        assert not receiver.tasks()
        print_row(
            "Storage retained per pruned task",
            f"{(get_store_size(receiver, store_path) - initial_size) / count:.0f} bytes",
        )


def main(
    cases=(
        measure_burst,
        measure_latency_under_load,
        measure_waiters,
        measure_streams,
        measure_large_content,
        measure_pruned_size,
    ),
):
    print_table_header("Scenario", "Measured")
    with create_store_factories() as store_factories:
        for case in cases:
            case(store_factories)
