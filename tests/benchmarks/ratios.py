"""Benchmark the receiver against the peers, interleaved, on the same pushes."""

import asyncio
import socket
import time
from contextlib import AsyncExitStack

import fastapi

from a2a_receiver import AsyncReceiver, Receiver, Settings, Verifier
from a2a_receiver.fastapi import router

from .load import time_concurrent_calls, time_http_pushes
from .peers import JoserfcAndPydantic, PyJwtAndSdk, SdkTaskStore
from .process import create_process_pool
from .web import serve_app
from .workload import (
    WEBHOOK_URL,
    assert_accepted,
    print_row,
    print_table_header,
    run_push_sender,
    temporary_directory,
    time_interleaved,
    time_sync_calls,
)

TASK_COUNT = 96
NO_POLL_SETTINGS = Settings(poll_rate=0.001)
"""The receiver's tasks are idle while a peer runs, and polling them would slow the peer."""


def compare_verify(agent, directory, run_coroutine):
    with Receiver(WEBHOOK_URL, store=":memory:") as receiver, Verifier(agent.url) as verifier:
        tasks = agent.assign_remote_ids([receiver.bind(agent.url) for _ in range(TASK_COUNT)])
        receiver.close()
        peer_a, peer_b = PyJwtAndSdk(agent), JoserfcAndPydantic(agent)
        durations = time_interleaved(
            {
                "receiver": lambda batch: time_sync_calls(
                    lambda push: assert_accepted(verifier.verify(push.headers, push.body)), batch
                ),
                "A": lambda batch: time_sync_calls(
                    lambda push: peer_a.verify(push.headers, push.body), batch
                ),
                "B": lambda batch: time_sync_calls(
                    lambda push: peer_b.verify(push.headers, push.body), batch
                ),
            },
            lambda: agent.build_status_pushes(tasks, 300),
            round_count=25,
        )
    return [("`Verifier.verify`", durations["receiver"], peer, durations[peer]) for peer in "AB"]


def compare_with_peer_c(name, agent, directory, run_coroutine, tasks, time_receiver, time_peer):
    peer = SdkTaskStore(agent, directory / "peer.db")
    run_coroutine(peer.add_tasks(remote_id for _, remote_id in tasks))
    timers = {"receiver": time_receiver, "C": lambda batch: time_peer(peer, batch)}
    durations = time_interleaved(timers, lambda: agent.build_status_pushes(tasks, 4 * TASK_COUNT))
    run_coroutine(peer.engine.dispose())
    return [(name, durations["receiver"], "C", durations["C"])]


def compare_handle(agent, directory, run_coroutine):
    with Receiver(
        WEBHOOK_URL, store=directory / "receiver.db", settings=NO_POLL_SETTINGS
    ) as receiver:
        return compare_with_peer_c(
            "`Receiver.handle`",
            agent,
            directory,
            run_coroutine,
            agent.assign_remote_ids([receiver.bind(agent.url) for _ in range(TASK_COUNT)]),
            lambda batch: time_sync_calls(
                lambda push: assert_accepted(receiver.handle(*push)), batch
            ),
            lambda peer, batch: run_coroutine(
                time_concurrent_calls(lambda push: peer.handle(push.headers, push.body), batch, 1)
            ),
        )


def compare_async_handle(agent, directory, run_coroutine):
    async def handle_push(push):
        assert_accepted(await receiver.handle(*push))

    receiver = AsyncReceiver(
        WEBHOOK_URL, store=directory / "receiver.db", settings=NO_POLL_SETTINGS
    )
    try:
        return compare_with_peer_c(
            "`AsyncReceiver.handle`, 32 concurrent",
            agent,
            directory,
            run_coroutine,
            agent.assign_remote_ids(
                [run_coroutine(receiver.bind(agent.url)) for _ in range(TASK_COUNT)]
            ),
            lambda batch: run_coroutine(time_concurrent_calls(handle_push, batch)),
            lambda peer, batch: run_coroutine(
                time_concurrent_calls(lambda push: peer.handle(push.headers, push.body), batch)
            ),
        )
    finally:
        run_coroutine(receiver.close())


def compare_http(agent, directory, run_coroutine):
    undelivered_count, peers = 0, []

    async def on_update(update):
        nonlocal undelivered_count
        undelivered_count -= 1

    receiver = AsyncReceiver(
        WEBHOOK_URL, store=directory / "receiver.db", settings=NO_POLL_SETTINGS, on_update=on_update
    )
    app = fastapi.FastAPI()

    @app.post("/peer/{binding_id}")
    async def handle_peer_push(request: fastapi.Request):
        await peers[-1].handle(request.headers, await request.body())
        return fastapi.Response(b"accepted")

    app.include_router(router(receiver), prefix="/a2a")

    async def time_batch(prefix, batch):
        """Return the microseconds per push of `batch`, including the delivery of its updates."""
        port = listener.getsockname()[1]
        duration = await asyncio.wrap_future(
            client_pool.submit(time_http_pushes, port, prefix, list(map(tuple, batch)))
        )
        responded_at = time.perf_counter()
        while undelivered_count:
            await asyncio.sleep(0.001)
        return duration + (time.perf_counter() - responded_at) / len(batch) * 1e6

    def time_receiver(batch):
        nonlocal undelivered_count
        undelivered_count += len(batch)
        return run_coroutine(time_batch("/a2a", batch))

    with socket.create_server(("127.0.0.1", 0)) as listener, create_process_pool() as client_pool:
        server = AsyncExitStack()
        run_coroutine(server.enter_async_context(serve_app(app, listener)))
        rows = compare_with_peer_c(
            "FastAPI under uvicorn, with delivery",
            agent,
            directory,
            run_coroutine,
            agent.assign_remote_ids(
                [run_coroutine(receiver.bind(agent.url)) for _ in range(TASK_COUNT)]
            ),
            time_receiver,
            lambda peer, batch: peers.append(peer) or run_coroutine(time_batch("/peer", batch)),
        )
        run_coroutine(server.aclose())
    return rows


def main(cases=(compare_verify, compare_handle, compare_async_handle, compare_http)):
    print_table_header("Interface", "Algorithm", "Receiver, µs", "Peer", "Peer, µs", "Ratio")
    for case in cases:
        for alg in ("ES256", "RS256"):
            with (
                run_push_sender(alg) as agent,
                temporary_directory() as directory,
                asyncio.Runner() as runner,
            ):
                rows = case(agent, directory, runner.run)
                for name, receiver_duration, peer, peer_duration in rows:
                    print_row(
                        name,
                        alg,
                        receiver_duration,
                        peer,
                        peer_duration,
                        f"{peer_duration / receiver_duration:.2f}x",
                    )
