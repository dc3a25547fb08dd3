"""Tests of the Django adapter. Django runs in subprocesses, because its settings are global."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psycopg
import pytest

from a2a_receiver import Receiver
from a2a_receiver.django import urls

from ..package.conftest import find_free_url, run_python, run_python_server
from ..sdks.launch import ROOT
from ..support import stub_agent
from ..support.pushes import TOKEN_HEADER, build_status_body
from ..support.web_apps import wait_until

SITE_MODULE = "tests.adapters.django_site"
WSGI_COMMAND = f"-m gunicorn {SITE_MODULE}:create_wsgi_app() --threads 4 --bind 127.0.0.1:{{}}"
ASGI_COMMAND = f"-m uvicorn {SITE_MODULE}:create_asgi_app --factory --no-access-log --port {{}}"


class DjangoSite:
    """The site's database and store, and a receiver without a worker on the same store."""

    def __init__(self, database, receiver, agent, environment):
        self.database, self.receiver, self.agent = database, receiver, agent
        self.environment = environment
        self.url = environment["URL"].removesuffix("/hooks/a2a")

    def run_server(self, command):
        arguments = command.format(self.url.rpartition(":")[2]).split()
        return run_python_server(self.url, *arguments, cwd=ROOT, **self.environment)

    def bind_task(self, id):
        binding = self.receiver.bind(self.agent.url, id=id)
        return binding.id, {TOKEN_HEADER: binding.config["token"]}

    def store_update(self, id):
        self.receiver.handle(*self.bind_task(id), build_status_body())

    def get_journal_entries(self):
        return {text for (text,) in self.database.execute("SELECT text FROM journal_entries")}

    def count_connections(self):
        sql = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'site' AND datname = %s"
        return self.database.execute(sql, [self.database.info.dbname]).rowcount


@contextmanager
def create_site(cluster, directory, receiver_kind):
    url, store, database = (
        f"{find_free_url()[0]}/hooks/a2a",
        directory / "tasks.db",
        cluster.create_database(),
    )
    environment = {"URL": url, "STORE": str(store), "DATABASE": database, "RECEIVER": receiver_kind}
    with (
        psycopg.connect(database, autocommit=True) as connection,
        stub_agent.run_stub_agent() as agent,
        Receiver(url, store=store, background=False) as receiver,
    ):
        connection.execute("CREATE TABLE journal_entries (id SERIAL PRIMARY KEY, text TEXT)")
        yield DjangoSite(connection, receiver, agent, environment)


@pytest.fixture(
    scope="module",
    params=[(WSGI_COMMAND, "blocking"), (ASGI_COMMAND, "blocking"), (ASGI_COMMAND, "async")],
    ids=["wsgi", "asgi-blocking", "asgi-async"],
)
def running_site(request, cluster, tmp_path_factory):
    command, receiver_kind = request.param
    with create_site(cluster, tmp_path_factory.mktemp("django"), receiver_kind) as site:
        site.store_update("stored")
        with site.run_server(command):
            # The receiver starts with the server, before any push.
            wait_until(lambda: "stored status 1" in site.get_journal_entries())
            yield site
            site.store_update("slow")
            wait_until(lambda: "slow status 1" in site.get_journal_entries())
        assert "slept" in site.get_journal_entries(), (
            "shutdown did not wait for the running handler"
        )


@pytest.fixture
def http(running_site):
    with httpx.Client(base_url=running_site.url) as client:
        yield client


def test_pushes_and_challenges_are_exempt_from_csrf_and_login_middleware(running_site, http):
    assert (http.get("/private").status_code, http.post("/private").status_code) == (302, 403)
    binding_id, token_headers = running_site.bind_task("paths")
    form_headers = token_headers | {"Content-Type": "application/x-www-form-urlencoded"}
    for path in (
        f"/hooks/a2a/{binding_id}",
        f"/hooks/a2a/{binding_id}/",
        f"/acme/included/{binding_id}",
        f"/custom/{binding_id}",
    ):
        challenge = http.get(path, params={"validationToken": "é <b>"})
        assert (challenge.text, challenge.headers["X-Content-Type-Options"]) == ("é <b>", "nosniff")
        assert http.post(path, content=build_status_body()).text == "missing_credentials"
        assert http.post(path, content=build_status_body(), headers=form_headers).status_code == 200
        assert http.put(path).status_code == 405
    assert http.post(f"/hooks/a2a/{32 * '0'}").text == "unknown_binding"
    assert (
        http.post(
            f"/custom/{binding_id}?log", content=build_status_body(), headers=token_headers
        ).status_code
        == 200
    )
    assert running_site.receiver.get("paths").state == "working"


@pytest.mark.parametrize("chunked", [False, True])
def test_max_body_bytes_overrides_django_upload_limit(running_site, http, chunked):
    binding_id, token_headers = running_site.bind_task(f"limit {chunked}")

    def post_body(size):
        body = build_status_body().rjust(size)
        return http.post(
            f"/hooks/a2a/{binding_id}",
            content=iter([body]) if chunked else body,
            headers=token_headers,
        )

    assert post_body(1000).text == "accepted"
    assert "max_body_bytes is 1000" in post_body(1001).text


def test_database_connections_are_not_leaked(running_site, http):
    running_site.agent.responders["rpc"] = stub_agent.build_task_responder("completed")
    task_ids = ["failing", *"abcdefghij"]
    for task_id in task_ids:
        binding_id, token_headers = running_site.bind_task(task_id)
        http.post(
            f"/hooks/a2a/{binding_id}",
            content=build_status_body("completed"),
            headers=token_headers,
        )
    expected = {
        "agents",
        "auth_for",
        "failing finished 2",
        *(f"{task_id} finished 1" for task_id in task_ids),
    }
    wait_until(lambda: expected <= running_site.get_journal_entries())
    wait_until(lambda: running_site.count_connections() == 0, timeout=10)


CALLER_THREAD_SCRIPT = f"""
from {SITE_MODULE} import JournalEntry, get_agent, on_update
from django.db import connection, transaction
from a2a_receiver.testing import Harness

with Harness(on_update, agents=get_agent) as harness:
    agent = harness.agent()
    harness.receiver.send(agent.url, "Go", id="a")
    harness.drain()
    assert connection.connection is None

    # A server-side cursor is invalidated if its connection is closed.
    for entry in JournalEntry.objects.iterator(chunk_size=1):
        harness.receiver.send(agent.url, "Go", id=str(entry.id))

    with transaction.atomic():
        harness.receiver.send(agent.url, "Go", id="b")
        harness.drain()
        assert JournalEntry.objects.filter(text="b status 1").exists()

    # Simulate a connection lost in a database restart. Only one attempt fails.
    harness.receiver.send(agent.url, "Go", id="c")
    connection.connection.close()
    try:
        harness.drain()
    except Exception as error:
        print(type(error).__name__)
    harness.advance(seconds=5)
    assert JournalEntry.objects.filter(text="c status 2").exists()
"""


def test_caller_connection_is_closed_only_if_broken(cluster, tmp_path):
    with create_site(cluster, tmp_path, "blocking") as site:
        assert (
            run_python("-c", CALLER_THREAD_SCRIPT, cwd=ROOT, **site.environment)
            == "OperationalError\n"
        )


def test_async_receiver_under_wsgi_raises_configuration_error(cluster, tmp_path):
    script = (
        f"import {SITE_MODULE}, django.test; django.test.Client().post('/hooks/a2a/{32 * '0'}')"
    )
    with create_site(cluster, tmp_path, "async") as site:
        assert "an AsyncReceiver requires an ASGI server" in run_failing_python(site, "-c", script)


def test_store_open_failure_aborts_asgi_startup(cluster, tmp_path):
    with create_site(cluster, tmp_path, "async") as site:
        site.environment["STORE"] = str(tmp_path)
        assert "StoreError" in run_failing_python(site, *ASGI_COMMAND.format(0).split())


def test_urls_rejects_non_receiver():
    with pytest.raises(TypeError, match="a Receiver or an AsyncReceiver, not str"):
        urls("https://receiver.test/a2a")


def run_failing_python(site, *arguments):
    options = {
        "env": os.environ | site.environment,
        "capture_output": True,
        "timeout": 30,
    }
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, text=True, **options)
    assert result.returncode
    return result.stderr
