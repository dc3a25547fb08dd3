"""The service under each server, with that server's default settings. `.ci/stacks` runs it."""

import pytest

from .scenario import APP, GUNICORN, UVICORN, check_stack, run_agents

STACKS = {
    "uvicorn[standard]": ("fastapi", UVICORN),
    "uvicorn": ("fastapi", f"{UVICORN} --loop asyncio --http h11"),
    "granian": ("fastapi", f"granian --interface asgi {APP} --port {{port}}"),
    "hypercorn": ("fastapi", f"hypercorn {APP} --bind 127.0.0.1:{{port}}"),
    "gunicorn-asgi": ("fastapi", f"{GUNICORN} -k asgi"),
    "django-wsgi": ("django_wsgi", GUNICORN),
    "django-asgi": ("django_asgi", UVICORN),
} | {
    f"gunicorn-{worker}{preload}": ("flask", f"{GUNICORN} -k {worker} {preload}")
    for worker in ("sync", "gthread", "gevent")
    for preload in ("", "--preload")
}


@pytest.fixture(scope="module")
def agents():
    with run_agents() as running_agents:
        yield running_agents


@pytest.mark.parametrize("stack", STACKS)
def test_service_completes_tasks(stack, agents, tmp_path):
    check_stack(*STACKS[stack], agents, tmp_path)


@pytest.mark.parametrize("repetition", range(5))
def test_preloaded_gevent_workers_share_sqlite(agents, tmp_path, repetition):
    command = f"{GUNICORN} -k gevent --preload --workers 4"
    check_stack("flask", command, agents, tmp_path, order_count=30)
