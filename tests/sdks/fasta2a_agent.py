"""A scripted agent on fasta2a.

fasta2a supports neither push notifications nor status messages. It creates a task for every
message, including replies and `hello`, and appends the agent's messages to the task's history.
"""

import argparse
from base64 import b64encode
from contextlib import asynccontextmanager
from uuid import uuid4

from fasta2a import FastA2A, Worker
from fasta2a.broker import InMemoryBroker
from fasta2a.storage import InMemoryStorage

from . import script


class ScriptRun(script.ScriptRun):
    def __init__(self, storage, task_id):
        self.task_id = task_id
        self.storage = storage

    async def publish_status(self, state, text=None):
        message = {"role": "agent", "message_id": str(uuid4()), "parts": [{"text": text}]}
        await self.storage.update_task(self.task_id, state, new_messages=[message] if text else [])

    async def publish_chunk(self, text, *, append, is_last):
        # The storage cannot append, so each chunk is a separate artifact with the same ID.
        await self.add_artifact("report", [{"text": text}])

    async def publish_data(self):
        file = {
            "raw": b64encode(script.FILE_BYTES).decode(),
            "filename": script.FILE_NAME,
            "media_type": script.FILE_MEDIA_TYPE,
        }
        await self.add_artifact("data", [{"data": script.DATA}, file])

    async def wait_for_cancellation(self):
        """Return immediately: the worker is serial, so waiting would block `cancel_task`."""

    async def add_artifact(self, artifact_id, parts):
        task = await self.storage.load_task(self.task_id)
        artifacts = [{"artifact_id": artifact_id, "parts": parts}]
        await self.storage.update_task(self.task_id, task["status"]["state"], artifacts)


class ScriptWorker(Worker):
    async def run_task(self, params):
        message = params["message"]
        text = "".join(part.get("text", "") for part in message["parts"])
        script.record_message(message["message_id"], params["id"], text)
        run = ScriptRun(self.storage, params["id"])
        if text == "hello":
            await run.publish_status("completed", "Hello")
        else:
            await run.run_script(text)

    async def cancel_task(self, params):
        task = await self.storage.load_task(params["id"])
        if task and task["status"]["state"] not in ("completed", "failed"):
            await ScriptRun(self.storage, params["id"]).publish_status("canceled")

    def build_message_history(self, history):
        return history

    def build_artifacts(self, result):
        return []


def build_app(url):
    storage, broker = InMemoryStorage(), InMemoryBroker()

    @asynccontextmanager
    async def lifespan(app):
        async with app.task_manager, ScriptWorker(broker, storage).run():
            yield

    return FastA2A(storage=storage, broker=broker, name="fasta2a", url=url, lifespan=lifespan)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    script.serve_app(build_app)
