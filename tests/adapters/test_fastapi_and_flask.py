import asyncio

import fastapi
import flask
import httpx
import pytest

import a2a_receiver.fastapi
import a2a_receiver.flask
from a2a_receiver import AsyncReceiver, Receiver, Settings
from a2a_receiver.testing import AsyncHarness, Harness

from ..support.pushes import TOKEN_HEADER, build_status_body

SMALL_BODY_SETTINGS = Settings(max_body_bytes=1000)


@pytest.fixture
def receiver(serve_receiver):
    with serve_receiver(store=":memory:") as receiver:
        yield receiver


@pytest.mark.parametrize("slash", ["", "/"])
def test_adapter_handles_pushes_and_challenges_over_http(receiver, agent, slash):
    binding = receiver.bind(agent.url, id="t")
    url, token_headers = binding.url + slash, {TOKEN_HEADER: binding.config["token"]}
    with httpx.Client() as http:
        challenge = http.get(url, params={"validationToken": "é <b>"})
        assert (challenge.text, challenge.headers["X-Content-Type-Options"]) == ("é <b>", "nosniff")
        assert http.post(url, content=build_status_body()).status_code == 401
        assert (
            http.post(url, content=iter([build_status_body()]), headers=token_headers).text
            == "accepted"
        )
        form_headers = token_headers | {"Content-Type": "application/x-www-form-urlencoded"}
        assert (
            http.post(url, content=build_status_body("failed"), headers=form_headers).text
            == "accepted"
        )
    assert receiver.get("t").state == "failed"


def test_flask_respond_in_custom_route_accepts_body_read_by_hook():
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 500

    @app.before_request
    def log_body():
        if "log" in flask.request.args:
            app.logger.debug(flask.request.get_data())

    @app.post("/hooks/<id>")
    def handle_webhook(id):
        return a2a_receiver.flask.respond(harness.receiver, flask.request, id)

    with Harness(settings=SMALL_BODY_SETTINGS) as harness:
        binding = harness.receiver.bind(harness.agent().url)
        token_headers, post = {TOKEN_HEADER: binding.config["token"]}, app.test_client().post
        assert (
            post(f"/hooks/{binding.id}?log=1", data=build_status_body(), headers=token_headers).text
            == "accepted"
        )
        assert (
            post(
                f"/hooks/{binding.id}", data=build_status_body().ljust(1000), headers=token_headers
            ).status_code
            == 200
        )
        assert (
            "max_body_bytes"
            in post(f"/hooks/{binding.id}", data=b" " * 1001, headers=token_headers).text
        )


def test_fastapi_respond_in_custom_route_enforces_body_limit():
    app = fastapi.FastAPI()

    @app.post("/hooks/{id}")
    async def handle_webhook(id: str, request: fastapi.Request):
        return await a2a_receiver.fastapi.respond(harness.receiver, request, id)

    async def generate_infinite_body():
        while True:
            yield b" " * 100

    async def run_scenario():
        async with harness, httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            binding = await harness.receiver.bind(harness.agent().url)
            url, token_headers = (
                f"http://me.test/hooks/{binding.id}",
                {TOKEN_HEADER: binding.config["token"]},
            )
            bodies = build_status_body().ljust(1000), b" " * 1001, generate_infinite_body()
            return [
                (await http.post(url, content=body, headers=token_headers)).status_code
                for body in bodies
            ]

    harness = AsyncHarness(settings=SMALL_BODY_SETTINGS)
    assert asyncio.run(run_scenario()) == [200, 413, 413]


def test_wrong_receiver_type_error_names_required_type():
    with pytest.raises(TypeError, match="requires an AsyncReceiver"):
        a2a_receiver.fastapi.router(Receiver(store=":memory:"))
    with pytest.raises(TypeError, match="requires a Receiver"):
        a2a_receiver.flask.blueprint(AsyncReceiver(store=":memory:"))


def test_router_without_prefix_accepts_pushes_and_does_not_shadow_routes():
    async def run_scenario():
        async with (
            AsyncHarness() as harness,
            httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http,
        ):
            app.include_router(a2a_receiver.fastapi.router(harness.receiver))
            app.get("/health")(lambda: "ok")
            binding = await harness.receiver.bind(harness.agent().url)
            token_headers = {TOKEN_HEADER: binding.config["token"]}
            push_response = await http.post(
                binding.url, content=build_status_body(), headers=token_headers
            )
            return push_response.text, (await http.get("https://receiver.test/health")).json()

    app = fastapi.FastAPI()
    assert asyncio.run(run_scenario()) == ("accepted", "ok")
