"""Load generation and event loop lag monitoring."""

import asyncio
import time
from contextlib import asynccontextmanager


async def time_concurrent_calls(function, items, concurrency=32):
    """Await `function` on each of `items`, and return the elapsed microseconds per item."""
    partitions = [items[index::concurrency] for index in range(concurrency)]

    async def process_partition(partition):
        for item in partition:
            await function(item)

    started_at = time.perf_counter()
    await asyncio.gather(*map(process_partition, partitions))
    return (time.perf_counter() - started_at) / len(items) * 1e6


@asynccontextmanager
async def monitor_event_loop_lag():
    """Yield a list that collects the duration in seconds of repeated 1 ms sleeps."""
    lags = []

    async def sample_lag():
        while True:
            started_at = time.perf_counter()
            await asyncio.sleep(0.001)
            lags.append(time.perf_counter() - started_at)

    sampler_task = asyncio.create_task(sample_lag())
    await asyncio.sleep(0)
    try:
        yield lags
        await asyncio.sleep(0.002)
    finally:
        sampler_task.cancel()


def time_http_pushes(port, prefix, pushes, connection_count=32):
    """Post `pushes` with a minimal HTTP client, and return the elapsed microseconds per push.

    Run it in a subprocess, so that it does not compete with the server for a core.
    """

    def encode_request(push):
        binding_id, headers, body = push
        lines = [f"POST {prefix}/{binding_id} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        return "\r\n".join(lines).encode() + body

    async def post_pushes():
        idle_connections = [
            await asyncio.open_connection("127.0.0.1", port) for _ in range(connection_count)
        ]

        async def post_request(request):
            reader, writer = connection = idle_connections.pop()
            writer.write(request)
            response = await reader.readuntil(b"accepted")
            assert response.startswith(b"HTTP/1.1 200")
            idle_connections.append(connection)

        async with asyncio.timeout(120):
            duration = await time_concurrent_calls(
                post_request, list(map(encode_request, pushes)), connection_count
            )
        for _, writer in idle_connections:
            writer.close()
        return duration

    return asyncio.run(post_pushes())
