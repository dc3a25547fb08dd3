"""A receiver application for gunicorn and uvicorn that appends its events to a journal file."""

import json
import os
import resource
import time

from a2a_receiver import (
    Accepted,
    Agent,
    AgentError,
    AsyncReceiver,
    DispatchUnknown,
    Receiver,
    Settings,
    StoreError,
)

AGENT_URL = os.environ["AGENT"]
STATUS_CODES_BY_ERROR = {DispatchUnknown: 409, AgentError: 502, StoreError: 503}

if memory_limit := int(os.environ.get("MEMORY_LIMIT", 0)):
    resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))


def append_journal_entry(*entry):
    with open(os.environ["JOURNAL"], "ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\n")


def on_update(update):
    if seconds := float(os.environ.get("HANDLER_SECONDS", 0)):
        append_journal_entry("started")
        time.sleep(seconds)
    append_journal_entry(
        "delivered", update.task_id, update.id, update.reason or update.kind, update.task.text
    )


def record_outcome(outcome):
    """Record an accepted push before the response is sent, so that every 2xx is in the journal."""
    if isinstance(outcome, Accepted):
        event = outcome.event
        content = event.artifact.text[:20] if hasattr(event, "artifact") else event.status.state
        append_journal_entry("accepted", outcome.task_id, content)
    return outcome


def build_message(id):
    return {"messageId": id, "parts": [{"text": "work chunks done"}]}


RECEIVER_OPTIONS = {
    "url": os.environ["URL"],
    "store": os.environ["STORE"],
    "on_update": on_update,
    "agents": [Agent(AGENT_URL, idempotent="IDEMPOTENT" in os.environ)],
    "settings": Settings(lease=3, poll_after=2, request_timeout=8),
}


def create_flask_app():
    import flask

    from a2a_receiver.flask import blueprint

    class JournalingReceiver(Receiver):
        def handle(self, *args, **options):
            return record_outcome(super().handle(*args, **options))

    receiver, app = JournalingReceiver(**RECEIVER_OPTIONS), flask.Flask(__name__)
    receiver.start()  # With --preload, each worker is forked from a receiver that is running.
    app.register_blueprint(blueprint(receiver))
    app.get("/pid", endpoint="pid")(lambda: str(os.getpid()))
    app.post("/send/<id>", endpoint="send")(
        lambda id: receiver.send(AGENT_URL, build_message(id), id=id).state
    )
    for error, status in STATUS_CODES_BY_ERROR.items():
        app.register_error_handler(error, lambda error, status=status: (str(error), status))
    return app


def create_fastapi_app():
    import fastapi

    from a2a_receiver.fastapi import router

    class JournalingReceiver(AsyncReceiver):
        async def handle(self, *args, **options):
            return record_outcome(await super().handle(*args, **options))

    receiver, app = JournalingReceiver(**RECEIVER_OPTIONS), fastapi.FastAPI()
    app.include_router(router(receiver), prefix="/a2a")
    app.get("/pid")(lambda: os.getpid())

    @app.post("/send/{id}")
    async def send_message(id: str):
        try:
            return (await receiver.send(AGENT_URL, build_message(id), id=id)).state
        except tuple(STATUS_CODES_BY_ERROR) as error:
            return fastapi.Response(str(error), STATUS_CODES_BY_ERROR[type(error)])

    return app
