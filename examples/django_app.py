"""A single-file Django site that sends orders to an agent and stores the results with the ORM.

gunicorn --pythonpath examples --threads 8 django_app:application
curl -X POST localhost:8000/orders/17 && sleep 2 && curl localhost:8000/orders/17
"""

import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, models
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path

from a2a_receiver import Receiver, Update
from a2a_receiver.django import urls

AGENT_URL = os.environ.get("AGENT_URL", "http://127.0.0.1:9999")
PUBLIC_URL = os.environ.get("PUBLIC_URL", "http://127.0.0.1:8000")

# settings.py
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "orders.db"}},
)
application = get_wsgi_application()


# models.py
class Order(models.Model):
    id = models.TextField(primary_key=True)
    state = models.TextField(default="new")
    text = models.TextField(default="")

    class Meta:
        app_label = "shop"


if Order._meta.db_table not in connection.introspection.table_names():
    with connection.schema_editor() as editor:  # A real project would use a migration.
        editor.create_model(Order)


# agents.py
def on_update(update: Update) -> None:
    Order.objects.filter(id=update.task_id).update(state=update.state, text=update.task.text)
    if update.kind == "question":
        receiver.reply(update.task_id, "Yes", to=update.id)


receiver = Receiver(f"{PUBLIC_URL}/a2a", store="tasks.db", on_update=on_update)


# views.py and urls.py
def handle_order(request: HttpRequest, id: str) -> JsonResponse:
    if request.method == "POST":
        Order.objects.get_or_create(id=id)
        receiver.send(AGENT_URL, "Write the annual report", id=id)
    order = get_object_or_404(Order, id=id)
    return JsonResponse({"state": order.state, "text": order.text})


urlpatterns = [path("orders/<id>", handle_order), *urls(receiver)]

# wsgi.py
receiver.start()
