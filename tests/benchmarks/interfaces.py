"""Benchmark the receiver's methods, blocking and async, on SQLite and on PostgreSQL."""

import asyncio
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx

from a2a_receiver import Receiver, Settings

from ..sdks.launch import run_sdk_agent
from ..support.pushes import TOKEN_HEADER, Key
from ..support.servers import GUNICORN, run_server
from .load import time_http_pushes
from .workload import (
    RECEIVER_TYPES,
    WEBHOOK_URL,
    create_store_factories,
    maybe_await,
    print_row,
    print_table_header,
    run_push_sender,
    temporary_directory,
)

UNTHROTTLED_SETTINGS = Settings(poll_after=3600, poll_rate=1e6)


async def time_sequential_calls(function, items):
    """Call a blocking or async `function` on each of `items`. Return the mean microseconds."""
    started_at = time.perf_counter()
    for item in items:
        await maybe_await(function(item))
    return (time.perf_counter() - started_at) / len(items) * 1e6


def build_invalid_pushes(valid_push):
    """Return invalid variants of `valid_push` with their expected HTTP status, by name."""
    return {
        "wrong token": (valid_push._replace(headers={TOKEN_HEADER: "wrong"}), 401),
        "unknown binding": (valid_push._replace(binding_id="0" * 32), 404),
        "unknown `kid`": (
            valid_push._replace(headers=Key("unknown").headers(valid_push.body)),
            503,
        ),
    }


async def time_methods(receiver_type, store, signing_agent, token_agent, sdk_agent):
    """Return the mean microseconds of each method, by label."""
    receiver = receiver_type(
        WEBHOOK_URL, store=store, settings=UNTHROTTLED_SETTINGS, background=False
    )
    durations = {}

    async def handle_push(push, expected_status=200):
        assert (await maybe_await(receiver.handle(*push))).status == expected_status

    for name, agent in (("signed", signing_agent), ("token only", token_agent)):
        tasks = agent.assign_remote_ids(
            [await maybe_await(receiver.bind(agent.url)) for _ in range(50)]
        )
        durations[f"`handle`, {name}"] = await time_sequential_calls(
            handle_push, agent.build_status_pushes(tasks, 1000)
        )
    valid_push = signing_agent.build_status_push(
        *signing_agent.assign_remote_ids([await maybe_await(receiver.bind(signing_agent.url))])[0]
    )
    for name, (invalid_push, status) in build_invalid_pushes(valid_push).items():
        durations[f"`handle`, {name}"] = await time_sequential_calls(
            lambda push, status=status: handle_push(push, status), [invalid_push] * 1000
        )

    task_ids = [binding.task_id for binding, _ in tasks] * 10
    durations["`get`"] = await time_sequential_calls(receiver.get, task_ids)
    durations["`explain`"] = await time_sequential_calls(receiver.explain, task_ids)
    durations["`updates`, 20 results"] = await time_sequential_calls(receiver.updates, task_ids)
    durations["`tasks`, 100 results"] = await time_sequential_calls(
        lambda _: receiver.tasks(limit=100), range(20)
    )
    await maybe_await(receiver.close())

    poller = receiver_type(store=store, background=False)
    await maybe_await(poller.send(sdk_agent.url, "done"))
    durations["`send` to an a2a-sdk agent"] = await time_sequential_calls(
        lambda _: poller.send(sdk_agent.url, "done"), range(100)
    )
    await maybe_await(poller.close())
    return durations


async def time_tick(receiver_type, store, agent, poll_count=2000):
    receiver = receiver_type(store=store, settings=UNTHROTTLED_SETTINGS, background=False)
    for _ in range(poll_count):
        await maybe_await(receiver.send(agent.url, "Hi"))
    await asyncio.sleep(1.2)
    initial_request_count = len(agent.server.requests)
    poll_duration = await time_sequential_calls(lambda _: receiver.tick(), [0]) / poll_count
    assert len(agent.server.requests) - initial_request_count == poll_count
    await maybe_await(receiver.close())
    return {"`tick` with 2,000 polls due, per poll": poll_duration}


async def measure_httpx_requests(sdk_agent, agent):
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "done"}]}
    params = {"message": message, "configuration": {"returnImmediately": True}}
    rpc_request = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
    with httpx.Client(headers={"A2A-Version": "1.0"}) as http:
        for name, url in (("`SendMessage`", sdk_agent.url), ("poll", agent.url)):
            print_row(
                f"A direct httpx {name}, for comparison",
                await time_sequential_calls(
                    lambda _, url=url: http.post(url, json=rpc_request), range(200)
                ),
            )


def measure_gunicorn_pushes(name, store, agent, directory):
    with run_server(f"{GUNICORN} --workers 2", directory, store, agent.url) as server:
        with Receiver(WEBHOOK_URL, store=store, background=False) as receiver:
            tasks = agent.assign_remote_ids([receiver.bind(agent.url) for _ in range(96)])
        port = int(server.url.rpartition(":")[2])
        durations = [
            time_http_pushes(
                port, "/a2a", agent.build_status_pushes(tasks, 1000), connection_count=8
            )
            for _ in range(3)
        ]
    print_row(
        f"A signed push through Flask and gunicorn, with delivery, on {name}",
        statistics.mean(durations[1:]),
    )


def time_import(modules):
    script = (
        f"import time; t = time.perf_counter(); import {modules}; print(time.perf_counter() - t)"
    )
    return float(subprocess.check_output([sys.executable, "-c", script])) * 1e6


def print_store_comparison(heading, store_factories, measure_column):
    """Print a table with a column for each store and receiver type.

    `measure_column(receiver_type, create_store)` returns the column's values, by row label.
    """
    columns = {
        f"{name}, {type_name}": asyncio.run(measure_column(receiver_type, create_store))
        for name, create_store in store_factories.items()
        for type_name, receiver_type in RECEIVER_TYPES.items()
    }
    print_table_header(heading, *columns)
    for label in next(iter(columns.values())):
        print_row(label, *(durations[label] for durations in columns.values()))


def measure_methods(store_factories, signing_agent, token_agent, sdk_agent):
    async def measure_column(receiver_type, create_store):
        durations = await time_methods(
            receiver_type, create_store(), signing_agent, token_agent, sdk_agent
        )
        return durations | await time_tick(receiver_type, create_store(), token_agent)

    print_store_comparison("µs per call", store_factories, measure_column)


def measure_baselines_and_imports(store_factories, signing_agent, token_agent, sdk_agent):
    print_table_header("Operation", "µs")
    asyncio.run(measure_httpx_requests(sdk_agent, token_agent))
    for name, create_store in store_factories.items():
        with temporary_directory() as directory:
            measure_gunicorn_pushes(name, create_store(), signing_agent, directory)
    for modules in ("a2a_receiver", "httpx, joserfc.jws, pydantic.main"):
        print_row(f"`import {modules}`", statistics.median(time_import(modules) for _ in range(7)))


def main(cases=(measure_methods, measure_baselines_and_imports)):
    with ExitStack() as stack:
        context_managers = [
            create_store_factories(),
            run_push_sender(),
            run_push_sender(None),
            run_sdk_agent("python-1"),
        ]
        resources = list(map(stack.enter_context, context_managers))
        for case in cases:
            case(*resources)
