"""Track two tasks on real a2a-sdk agents: one with a key rotation, and one without pushes."""

import asyncio
import logging
import socket
import sys
import time
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI
from signing_agent import create_agent_app

from a2a_receiver import AsyncReceiver
from a2a_receiver.fastapi import router

STARTED_AT = time.monotonic()


def print_event(text):
    print(f"{time.monotonic() - STARTED_AT:5.1f} s  {text}".rstrip())


def create_receiver_app(url):
    async def on_update(update):
        print_event(f"{update.kind:<9} {update.state:<15} by {update.source:<9} {update.text}")
        if update.kind == "question":
            print_event("replying: Yes")
            await receiver.reply(update.task_id, "Yes", to=update.id)
        elif update.kind == "finished":
            app.state.finished.put_nowait(update.task)

    receiver = AsyncReceiver(f"{url}/a2a", store=":memory:", on_update=on_update)
    app = FastAPI()
    app.include_router(router(receiver), prefix="/a2a")
    app.state.receiver, app.state.finished = receiver, asyncio.Queue()
    return app


@asynccontextmanager
async def serve_app(create_app, **options):
    """Serve the app that `create_app` returns on a free loopback port. Yield its URL and state."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = create_app(url, **options)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            yield url, app.state
        finally:
            server.should_exit = True
            await server_task


async def run_task(app_state, message, *, sends_pushes):
    async with serve_app(create_agent_app, sends_pushes=sends_pushes) as (url, agent_state):
        get_jwks = agent_state.writer.signer.jwks
        first_kid = get_jwks()["keys"][0]["kid"]
        for _ in range(2):  # The second call sends nothing, because the ID is the same.
            await app_state.receiver.send(url, message, id=message)
        task = await asyncio.wait_for(app_state.finished.get(), 15)
        last_kid = get_jwks()["keys"][0]["kid"]
        if last_kid != first_kid:
            print_event(
                f"signing key changed from {first_kid[:8]} to {last_kid[:8]} before the question"
            )
        print_event(f"result: {task.text!r}, webhook {task.binding_state}")
        print_event(f"agent executions: {agent_state.writer.execution_counts[message]}")


async def main():
    async with serve_app(create_receiver_app) as (_, app_state):
        print("1. The agent rotates its signing key, and then asks a question.")
        await run_task(app_state, "Write the annual report", sends_pushes=True)
        print("\n2. The agent advertises push notifications, and never sends one.")
        await run_task(app_state, "Sum up the revenue", sends_pushes=False)


logging.basicConfig(stream=sys.stdout, format="         log: %(message)s")
asyncio.run(main())
