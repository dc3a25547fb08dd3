"""A CrewAI agent with a scripted model, at http://127.0.0.1:PORT

CrewAI has an executor and a card but no server, so a2a-sdk serves them.
"""

import asyncio
import os

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from scripted import LOG_FILE, PORT, run_task

# CrewAI reads these variables at import time.
os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_TRACKING="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    OTEL_SDK_DISABLED="true",
    CREWAI_STORAGE_DIR=os.path.join(os.path.dirname(LOG_FILE), "crewai"),
)
os.environ.pop("REDIS_URL", None)

from crewai import Agent, BaseLLM
from crewai.a2a import A2AServerConfig
from crewai.a2a.utils import task


class ScriptedModel(BaseLLM):
    def call(self, messages, *args, from_task=None, **kwargs):
        return f"Final Answer: {run_task(from_task.description)}"

    async def acall(self, *args, **kwargs):
        return await asyncio.to_thread(self.call, *args, **kwargs)


def build_agent():
    return Agent(
        role="crewai",
        goal="Answer",
        backstory="A scripted agent",
        llm=ScriptedModel(model="scripted"),
        max_retry_limit=0,  # By default, CrewAI runs a failing task three times.
        a2a=A2AServerConfig(),
    )


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        await task.execute(build_agent(), context, event_queue)

    async def cancel(self, context, event_queue):
        await task.cancel(context, event_queue)


card = build_agent().to_agent_card(f"http://127.0.0.1:{PORT}")
app = A2AStarletteApplication(card, DefaultRequestHandler(Executor(), InMemoryTaskStore())).build()
uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="warning")
