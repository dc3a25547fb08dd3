"""An a2a-sdk agent that signs its pushes, and rotates its key while a task is running.

    python examples/signing_agent.py [port]

It drafts a report, requests approval, and completes the task when it receives a reply.
"""

import asyncio
import sys
from collections import Counter

import httpx
import uvicorn
from a2a import helpers
from a2a.server import routes, tasks
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.types import AgentCard
from fastapi import FastAPI
from google.protobuf.json_format import ParseDict

from a2a_receiver.signing import Signer


class ReportWriter(AgentExecutor):
    def __init__(self, signer):
        self.signer = signer
        self.execution_counts = Counter()

    async def execute(self, context, event_queue):
        updater, text = (
            tasks.TaskUpdater(event_queue, context.task_id, context.context_id),
            context.get_user_input(),
        )
        self.execution_counts[text] += 1
        if context.current_task is None:
            await event_queue.enqueue_event(helpers.new_task_from_user_message(context.message))
        await updater.start_work()
        await asyncio.sleep(0.3)
        if context.current_task is None and "report" in text:
            self.signer.rotate()
            await updater.requires_input(
                updater.new_agent_message([helpers.new_text_part("Include Q4?")])
            )
        else:
            await updater.add_artifact([helpers.new_text_part("Revenue is up 12%.")])
            await updater.complete()

    async def cancel(self, context, event_queue):
        await tasks.TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def create_agent_app(url, *, sends_pushes=True):
    signer = Signer()  # Signer("keys.json") persists its key across restarts.
    card = {
        "name": "Report writer",
        "description": "Writes reports.",
        "version": "1.0.0",
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "write", "name": "Write", "description": "A report.", "tags": ["text"]}],
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        ],
        "capabilities": {
            "streaming": True,
            "pushNotifications": True,
            "extensions": [signer.card_extension(f"{url}/.well-known/jwks.json")],
        },
    }
    card, writer = ParseDict(card, AgentCard()), ReportWriter(signer)
    push_config_store = tasks.InMemoryPushNotificationConfigStore()
    sender = tasks.BasePushNotificationSender(httpx.AsyncClient(auth=signer), push_config_store)
    handler = DefaultRequestHandler(
        writer,
        tasks.InMemoryTaskStore(),
        card,
        push_config_store=push_config_store,
        push_sender=sender if sends_pushes else None,
    )

    app = FastAPI()
    app.routes.extend(
        routes.create_agent_card_routes(card) + routes.create_jsonrpc_routes(handler, "/")
    )
    app.get("/.well-known/jwks.json")(signer.jwks)
    app.state.writer = writer
    return app


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 9999
    uvicorn.run(create_agent_app(f"http://127.0.0.1:{port}"), port=port)
