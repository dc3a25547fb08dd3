"""ASGI servers that run on the benchmark's event loop, and a handler that collects results."""

import asyncio
import socket
import uuid
from collections import defaultdict
from contextlib import asynccontextmanager

import fastapi
import uvicorn

from a2a_receiver import AsyncReceiver
from a2a_receiver.fastapi import router


@asynccontextmanager
async def serve_app(app, listener):
    """Serve `app` on the socket `listener` with uvicorn, on the running event loop."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
    server_task = asyncio.create_task(server.serve([listener]))
    while not (server.started or server_task.done()):
        await asyncio.sleep(0.01)
    try:
        yield
    finally:
        server.should_exit = True
        await server_task


@asynccontextmanager
async def serve_receiver(**options):
    """Yield an `AsyncReceiver` created with `options` and served by FastAPI."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        receiver = AsyncReceiver(f"http://127.0.0.1:{listener.getsockname()[1]}/a2a", **options)
        app = fastapi.FastAPI()
        app.include_router(router(receiver), prefix="/a2a")
        async with serve_app(app, listener):
            yield receiver


class ResultCollector:
    """An update handler that passes each finished task to the `run_task` call that sent it."""

    def __init__(self):
        self._futures = defaultdict(asyncio.Future)

    async def on_update(self, update):
        if update.kind == "finished":
            self._futures[update.task_id].set_result(update.task)

    async def run_task(self, receiver, agent_url, script):
        task_id = uuid.uuid4().hex
        await receiver.send(agent_url, script, id=task_id)
        task = await self._futures[task_id]
        del self._futures[task_id]
        return task
