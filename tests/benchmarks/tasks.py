"""Benchmark a complete task: round trips to PostgreSQL, and CPU time against a2a-sdk."""

import asyncio
import socket
import time
from contextlib import AsyncExitStack

from a2a_receiver import Receiver

from ..sdks.launch import run_sdk_agent
from ..support.postgres import Cluster, find_binaries
from ..support.tcp_proxy import TcpProxy
from .light_agent import run_light_agent
from .load import time_concurrent_calls
from .peers import SdkReceiver
from .web import ResultCollector, serve_app, serve_receiver
from .workload import (
    WEBHOOK_URL,
    assert_accepted,
    print_row,
    print_table_header,
    run_push_sender,
    temporary_directory,
    time_interleaved,
)

SIX_PUSH_SCRIPT = "work chunks done"


def measure_round_trips(count=40):
    async def count_task_round_trips(proxy, agent_url):
        results = ResultCollector()
        async with serve_receiver(store=proxy.url, on_update=results.on_update) as receiver:
            for task_count in (10, count):  # The first ten tasks open the connections.
                await asyncio.sleep(0.05)
                initial_count = proxy.round_trip_count
                for _ in range(task_count):
                    # The sleeps prevent two steps from sharing a transaction.
                    await results.run_task(receiver, agent_url, "sleep:0.02 work sleep:0.03 done")
            await asyncio.sleep(0.05)
            return (proxy.round_trip_count - initial_count) / count

    def count_call_round_trips(proxy, function, items):
        function(items[0])
        initial_count = proxy.round_trip_count
        for item in items[1:]:
            function(item)
        return f"{(proxy.round_trip_count - initial_count) / len(items[1:]):.1f}"

    print_table_header("Round trips to PostgreSQL", "Counted by a proxy")
    with Cluster(find_binaries()) as cluster, run_light_agent() as url, run_push_sender() as agent:
        with TcpProxy(cluster.create_database()) as proxy:
            mean_round_trips = asyncio.run(count_task_round_trips(proxy, url))
            print_row(
                "A task: send, two pushes, reconciliation, two deliveries",
                f"{mean_round_trips:.1f}",
            )
        with (
            TcpProxy(cluster.create_database()) as proxy,
            Receiver(WEBHOOK_URL, store=proxy.url, background=False) as receiver,
        ):
            print_row(
                "A send",
                count_call_round_trips(proxy, lambda _: receiver.send(url, "hang"), range(count)),
            )
            pushes = agent.build_status_pushes(
                agent.assign_remote_ids([receiver.bind(agent.url)]), count
            )
            print_row(
                "A signed push",
                count_call_round_trips(
                    proxy, lambda push: assert_accepted(receiver.handle(*push)), pushes
                ),
            )


async def create_task_runners(stack, agent_url, directory):
    """Return, by name, functions that each run one task and return its text."""
    results = ResultCollector()
    wait_receiver = await stack.enter_async_context(serve_receiver(store=directory / "wait.db"))
    handler_receiver = await stack.enter_async_context(
        serve_receiver(store=directory / "handler.db", on_update=results.on_update)
    )
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    peer = SdkReceiver(f"http://127.0.0.1:{listener.getsockname()[1]}/a2a", directory / "peer.db")
    await peer.connect(agent_url)
    stack.push_async_callback(peer.close)
    await stack.enter_async_context(serve_app(peer.app, listener))

    async def run_with_wait():
        task = await wait_receiver.send(agent_url, SIX_PUSH_SCRIPT)
        return (await wait_receiver.wait(task.id)).text

    async def run_with_handler():
        return (await results.run_task(handler_receiver, agent_url, SIX_PUSH_SCRIPT)).text

    return {
        "`wait`": run_with_wait,
        "`on_update`": run_with_handler,
        "D": lambda: peer.run_task(SIX_PUSH_SCRIPT),
    }


def measure_cpu():
    print_table_header(
        "A complete task, with its result from",
        "Concurrency",
        "Receiver, µs of CPU",
        "Peer D, µs",
        "Ratio",
    )
    with (
        run_sdk_agent("python-1", "--keep-alive") as agent,
        temporary_directory() as directory,
        asyncio.Runner() as runner,
    ):

        def create_timer(run_task, concurrency):
            async def run_and_check(_):
                assert await run_task() == "one two three"

            def time_batch(batch):
                started_at = time.process_time()
                runner.run(time_concurrent_calls(run_and_check, batch, concurrency))
                return (time.process_time() - started_at) / len(batch) * 1e6

            return time_batch

        stack = AsyncExitStack()
        task_runners = runner.run(create_task_runners(stack, agent.url, directory))
        for concurrency, batch in ((1, range(12)), (8, range(24))):
            timers = {
                name: create_timer(run_task, concurrency) for name, run_task in task_runners.items()
            }
            durations = time_interleaved(timers, lambda batch=batch: batch, round_count=5)
            peer_duration = durations.pop("D")
            for name, receiver_duration in durations.items():
                print_row(
                    name,
                    str(concurrency),
                    receiver_duration,
                    peer_duration,
                    f"{peer_duration / receiver_duration:.2f}x",
                )
        runner.run(stack.aclose())


def main(cases=(measure_round_trips, measure_cpu)):
    for case in cases:
        case()
