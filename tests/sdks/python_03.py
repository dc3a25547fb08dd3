"""A scripted agent on a2a-sdk 0.3."""

import argparse
from base64 import b64encode
from functools import partial
from typing import get_args

import httpx
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2ARESTFastAPIApplication, A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
    TaskUpdater,
)
from a2a.types import (
    A2AError,
    AgentCapabilities,
    AgentCard,
    DataPart,
    FilePart,
    FileWithBytes,
    Part,
    TaskState,
    TextPart,
)
from a2a.utils import new_agent_text_message, new_task
from a2a.utils.errors import ServerError

from . import script


def create_error_factory(error_type):
    return lambda: ServerError(error_type())


ERROR_FACTORIES = {
    error_type.__name__: create_error_factory(error_type)
    for error_type in get_args(A2AError.model_fields["root"].annotation)
}


class ScriptRun(script.ScriptRun):
    error_factories = ERROR_FACTORIES

    def __init__(self, context, queue):
        self.task_id = context.task_id
        self.updater = TaskUpdater(queue, context.task_id, context.context_id)

    async def publish_status(self, state, text=None):
        message = self.updater.new_agent_message([Part(TextPart(text=text))]) if text else None
        await self.updater.update_status(TaskState(state), message, final=state != "working")

    async def publish_chunk(self, text, *, append, is_last):
        parts = [Part(TextPart(text=text))]
        await self.updater.add_artifact(parts, "report", append=append, last_chunk=is_last)

    async def publish_data(self):
        file = FileWithBytes(
            bytes=b64encode(script.FILE_BYTES).decode(),
            name=script.FILE_NAME,
            mime_type=script.FILE_MEDIA_TYPE,
        )
        parts = [Part(DataPart(data=script.DATA)), Part(FilePart(file=file))]
        await self.updater.add_artifact(parts, "data")


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        text = context.get_user_input()
        script.record_message(context.message.message_id, context.task_id, text)
        if text == "hello":
            await event_queue.enqueue_event(new_agent_text_message("Hello"))
            return
        if context.current_task is None and not text.startswith("early"):
            await event_queue.enqueue_event(new_task(context.message))
        await ScriptRun(context, event_queue).run_script(text)

    async def cancel(self, context, event_queue):
        await ScriptRun(context, event_queue).publish_status("canceled")


def build_app(options, url):
    is_rest = options.binding == "rest"
    card = AgentCard(
        name="python-0.3",
        description="Runs each message as a script.",
        version="1.0.0",
        url=url if is_rest else f"{url}/",
        preferred_transport="HTTP+JSON" if is_rest else "JSONRPC",
        capabilities=AgentCapabilities(streaming=True, push_notifications=True),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[],
    )
    config_store = InMemoryPushNotificationConfigStore()
    handler = DefaultRequestHandler(
        Executor(),
        InMemoryTaskStore(),
        push_config_store=config_store,
        push_sender=BasePushNotificationSender(httpx.AsyncClient(trust_env=False), config_store),
    )
    return (A2ARESTFastAPIApplication if is_rest else A2AStarletteApplication)(
        card, handler
    ).build()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binding", choices=["jsonrpc", "rest"], default="jsonrpc")
    script.serve_app(partial(build_app, parser.parse_args()), ERROR_FACTORIES)
