"""The README's service on FastAPI, Flask and Django. It records its updates in a journal file."""

import asyncio
import json
import os
import time

from a2a_receiver import AsyncReceiver, Receiver

URL, STORE = os.environ["URL"], os.environ["STORE"]
SLOW_HANDLER_SECONDS = 1


def append_journal_entry(*entry):
    with open(os.environ["JOURNAL"], "ab", buffering=0) as journal:
        journal.write(json.dumps(entry).encode() + b"\n")


def record_update(update):
    append_journal_entry("update", update.task_id, update.kind, update.source, update.task.text)


def is_slow_update(update):
    return update.kind == "finished" and update.task_id == "slow"


def create_receiver():
    def on_update(update):
        record_update(update)
        if question := update.question:
            receiver.reply(update.task_id, "work chunks done", to=question.id)
        elif is_slow_update(update):
            time.sleep(SLOW_HANDLER_SECONDS)
            append_journal_entry("slow handler returned")

    receiver = Receiver(URL, store=STORE, on_update=on_update)
    return receiver


def create_async_receiver():
    async def on_update(update):
        record_update(update)
        if question := update.question:
            await receiver.reply(update.task_id, "work chunks done", to=question.id)
        elif is_slow_update(update):
            await asyncio.sleep(SLOW_HANDLER_SECONDS)
            append_journal_entry("slow handler returned")

    receiver = AsyncReceiver(URL, store=STORE, on_update=on_update)
    return receiver


def create_fastapi_app():
    from fastapi import FastAPI

    from a2a_receiver.fastapi import router

    receiver, app = create_async_receiver(), FastAPI()
    app.include_router(router(receiver), prefix="/a2a")
    app.get("/pid")(lambda: os.getpid())

    @app.post("/send")
    async def send(agent: str, message: str, id: str):
        return (await receiver.send(agent, message, id=id)).state

    return app


def create_flask_app():
    from flask import Flask, request

    from a2a_receiver.flask import blueprint

    receiver, app = create_receiver(), Flask(__name__)
    receiver.start()
    app.register_blueprint(blueprint(receiver))
    app.get("/pid", endpoint="pid")(lambda: str(os.getpid()))
    app.post("/send", endpoint="send")(lambda: receiver.send(**request.args.to_dict()).state)
    return app


def configure_django(receiver, send_view):
    from django.conf import settings
    from django.http import HttpResponse
    from django.urls import path

    from a2a_receiver.django import urls

    settings.configure(ALLOWED_HOSTS=["127.0.0.1"])
    pid_pattern = path("pid", lambda request: HttpResponse(os.getpid()))
    settings.ROOT_URLCONF = (*urls(receiver), path("send", send_view), pid_pattern)


def create_django_wsgi_app():
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse

    receiver = create_receiver()
    configure_django(receiver, lambda request: HttpResponse(receiver.send(**request.GET.dict()).id))
    receiver.start()
    return get_wsgi_application()


def create_django_asgi_app():
    from django.core.asgi import get_asgi_application
    from django.http import HttpResponse

    from a2a_receiver.django import with_lifespan

    async def send(request):
        return HttpResponse((await receiver.send(**request.GET.dict())).id)

    receiver = create_async_receiver()
    configure_django(receiver, send)
    return with_lifespan(get_asgi_application(), receiver)


app = globals()[f"create_{os.environ['FRAMEWORK']}_app"]()
