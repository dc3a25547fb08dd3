"""A FastAPI service that sends orders to an agent and replies to its questions automatically.

uvicorn --app-dir examples fastapi_app:app
curl -X POST localhost:8000/orders/17 && sleep 2 && curl localhost:8000/orders/17
"""

import os

from fastapi import FastAPI

from a2a_receiver import AsyncReceiver, Update
from a2a_receiver.fastapi import router

AGENT_URL = os.environ.get("AGENT_URL", "http://127.0.0.1:9999")
PUBLIC_URL = os.environ.get("PUBLIC_URL", "http://127.0.0.1:8000")


async def on_update(update: Update) -> None:
    if (question := update.question) and question.kind != "auth":
        await receiver.reply(update.task_id, question.answer(True), to=question.id)
    elif update.kind == "finished":
        print(update.task_id, update.task.state, update.task.text)


receiver = AsyncReceiver(f"{PUBLIC_URL}/a2a", store="tasks.db", on_update=on_update)
app = FastAPI()
app.include_router(router(receiver), prefix="/a2a")


@app.post("/orders/{id}")
async def create_order(id: str) -> str:
    return (await receiver.send(AGENT_URL, "Write the annual report", id=id)).state


@app.get("/orders/{id}")
async def get_order(id: str) -> dict[str, str]:
    task = await receiver.get(id)
    return {"state": task.state, "text": task.text}
