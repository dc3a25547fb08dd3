"""Benchmark the latency from a terminal state to `wait` returning, against a2a-sdk streaming."""

import asyncio
import socket
import time
from contextlib import ExitStack
from datetime import datetime

import httpx
from a2a.client import A2AClientError, ClientConfig, create_client
from a2a.utils.errors import A2AError

from a2a_receiver import AsyncReceiver

from ..sdks.launch import run_sdk_agent
from .peers import build_sdk_request
from .web import serve_receiver
from .workload import format_latencies, print_row, print_table_header, temporary_directory

TASK_COUNT = 5
START_INTERVAL = 0.7


async def fetch_terminal_timestamp(http, agent, remote_id):
    """Return the timestamp of the task's terminal status. The agent uses this machine's clock."""
    sdk, url = agent
    method, version = ("tasks/get", "0.3") if sdk == "python-0.3" else ("GetTask", "1.0")
    rpc_request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"id": remote_id}}
    response = await http.post(url, json=rpc_request, headers={"A2A-Version": version})
    status = response.json()["result"]["status"]
    assert status["state"].lower().endswith(("completed", "failed")), status
    return datetime.fromisoformat(status["timestamp"]).timestamp()


async def measure_latencies(http, agent, receiver, script):
    """Return `TASK_COUNT` latencies for `receiver`, and as many for the streaming client."""
    client = await create_client(agent[1], ClientConfig(httpx_client=http))

    async def run_with_receiver():
        return (await receiver.wait((await receiver.send(agent[1], script)).id)).remote_id

    async def run_with_sdk():
        events = client.send_message(build_sdk_request(script))
        remote_id = (await anext(events)).task.id
        try:
            async for _ in events:
                pass
        except A2AError, A2AClientError:
            assert "raise" in script
        return remote_id

    async def measure_latency(run_task, start_delay):
        await asyncio.sleep(start_delay)
        remote_id = await run_task()
        return time.time() - await fetch_terminal_timestamp(http, agent, remote_id)

    return await asyncio.gather(
        asyncio.gather(
            *(
                measure_latency(run_with_receiver, index * START_INTERVAL)
                for index in range(TASK_COUNT)
            )
        ),
        asyncio.gather(
            *(
                measure_latency(run_with_sdk, (index + 0.5) * START_INTERVAL)
                for index in range(TASK_COUNT)
            )
        ),
    )


async def measure_cases(agent_v1, agent_v03, directory, closed_port):
    async with (
        asyncio.timeout(120),
        httpx.AsyncClient(timeout=None, trust_env=False) as http,
        AsyncReceiver(store=directory / "none.db") as no_webhook_receiver,
        AsyncReceiver(
            f"http://127.0.0.1:{closed_port}/a2a", store=directory / "unreachable.db"
        ) as unreachable_receiver,
        serve_receiver(store=directory / "reachable.db") as reachable_receiver,
    ):
        cases = {
            "1.x, no webhook, a 9 s task": (agent_v1, no_webhook_receiver, "work sleep:9 done"),
            "1.x, a webhook that the agent cannot reach": (
                agent_v1,
                unreachable_receiver,
                "work sleep:9 done",
            ),
            "1.x, a crash at 2 s that is never pushed": (
                agent_v1,
                reachable_receiver,
                "work sleep:2 raise",
            ),
            "0.3, no webhook, a 40 s task": (agent_v03, no_webhook_receiver, "work sleep:40 done"),
        }
        results = await asyncio.gather(*(measure_latencies(http, *case) for case in cases.values()))
    print_table_header("Latency after the terminal state", "`wait`", "a2a-sdk's streaming client")
    for name, (receiver_latencies, sdk_latencies) in zip(cases, results, strict=True):
        print_row(
            name, format_latencies(receiver_latencies, "s"), format_latencies(sdk_latencies, "s")
        )


def main():
    with ExitStack() as stack:
        agents = [
            (sdk, stack.enter_context(run_sdk_agent(sdk)).url) for sdk in ("python-1", "python-0.3")
        ]
        closed_socket = stack.enter_context(socket.socket())
        closed_socket.bind(("127.0.0.1", 0))  # Not listening, so it refuses connections.
        asyncio.run(
            measure_cases(
                *agents, stack.enter_context(temporary_directory()), closed_socket.getsockname()[1]
            )
        )
