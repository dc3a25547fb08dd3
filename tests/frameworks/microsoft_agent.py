"""A Microsoft Agent Framework agent with a scripted model, at http://127.0.0.1:PORT"""

import asyncio

import uvicorn
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCard
from agent_framework import Agent, BaseChatClient, ChatResponse, Message
from agent_framework.a2a import A2AExecutor
from scripted import PORT, run_task
from starlette.applications import Starlette


class ScriptedModel(BaseChatClient):
    async def _inner_get_response(self, *, messages, **kwargs):
        answer = await asyncio.to_thread(run_task, messages[-1].text)
        return ChatResponse(messages=[Message("assistant", [answer])])


card = AgentCard(
    name="microsoft",
    description="A scripted agent",
    version="1",
    supported_interfaces=[
        {
            "url": f"http://127.0.0.1:{PORT}/",
            "protocol_binding": "JSONRPC",
            "protocol_version": "1.0",
        }
    ],
    capabilities={"streaming": True},
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
)
# By default the executor creates no artifact, so the result is only in the history.
executor = A2AExecutor(Agent(client=ScriptedModel(), name="microsoft"))
handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
app = Starlette(routes=create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/"))
uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="warning")
