"""A Django site with strict middleware, whose `on_update`, `auth_for` and `agents` use the ORM."""

import asyncio
import gc
import os
import time
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import models, transaction
from django.http import HttpResponse
from django.urls import include, path
from django.views.decorators.csrf import csrf_exempt

from a2a_receiver import Agent, AsyncReceiver, Receiver, Settings
from a2a_receiver.django import respond, urls, with_lifespan

gc.disable()  # The garbage collector would close leaked connections and mask the leak.

database_url = urlsplit(os.environ["DATABASE"])
settings.configure(
    ROOT_URLCONF=__name__,
    SECRET_KEY="made-up",
    ALLOWED_HOSTS=["127.0.0.1", "testserver"],
    DATA_UPLOAD_MAX_MEMORY_SIZE=100,
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ],
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": database_url.path[1:],
            "USER": database_url.username,
            "HOST": database_url.hostname,
            "PORT": database_url.port,
            "ATOMIC_REQUESTS": True,
            "CONN_MAX_AGE": None,
            "OPTIONS": {"application_name": "site"},
        }
    },
)
django.setup()


class JournalEntry(models.Model):
    text = models.TextField()

    class Meta:
        app_label, db_table = "site", "journal_entries"


def on_update(update):
    JournalEntry.objects.create(text=f"{update.task_id} {update.kind} {update.attempt}")
    if update.task_id == "slow":
        time.sleep(0.5)
        JournalEntry.objects.create(text="slept")
    elif update.attempt == 1 and update.task_id == "failing":
        raise LookupError


async def on_update_async(update):
    await JournalEntry.objects.acreate(text=f"{update.task_id} {update.kind} {update.attempt}")
    if update.task_id == "slow":
        await asyncio.sleep(0.5)
        await JournalEntry.objects.acreate(text="slept")
    elif update.attempt == 1 and update.task_id == "failing":
        raise LookupError


def auth_for(task):
    JournalEntry.objects.create(text="auth_for")


def get_agent(url):
    JournalEntry.objects.create(text="agents")
    return Agent(url, auth_for=auth_for)


async def get_agent_async(url):
    await JournalEntry.objects.acreate(text="agents")
    return Agent(url, auth_for=auth_for)


options = {"store": os.environ["STORE"], "settings": Settings(max_body_bytes=1000)}
if os.environ["RECEIVER"] == "async":
    receiver = AsyncReceiver(
        os.environ["URL"], on_update=on_update_async, agents=get_agent_async, **options
    )

    async def custom_view(request, id):
        return await respond(receiver, request, id)

else:
    receiver = Receiver(os.environ["URL"], on_update=on_update, agents=get_agent, **options)

    def custom_view(request, id):
        if "log" in request.GET:
            assert request.body
        return respond(receiver, request, id)


urlpatterns = [
    *urls(receiver),
    path("<tenant>/included/", include(urls(receiver))),
    path(
        "custom/<id>", transaction.non_atomic_requests(login_not_required(csrf_exempt(custom_view)))
    ),
    path("private", transaction.non_atomic_requests(lambda request: HttpResponse())),
]


def create_wsgi_app():
    receiver.start()
    return get_wsgi_application()


def create_asgi_app():
    return with_lifespan(get_asgi_application(), receiver)
