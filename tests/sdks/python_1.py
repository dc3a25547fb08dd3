"""A scripted agent on a2a-sdk 1.x."""

import argparse
import asyncio
from functools import partial

import httpx
from a2a import helpers, plugins
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import (
    BasePushNotificationSender,
    InMemoryPushNotificationConfigStore,
    InMemoryTaskStore,
    TaskUpdater,
)
from a2a.types import AgentCard, GetTaskRequest, TaskState
from a2a.utils.errors import JSON_RPC_ERROR_CODE_MAP, InvalidParamsError
from google.protobuf.json_format import ParseDict
from starlette.applications import Starlette
from starlette.authentication import (
    AuthCredentials,
    AuthenticationBackend,
    AuthenticationError,
    SimpleUser,
)
from starlette.exceptions import HTTPException
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from . import script

JWKS_PATH = "/.well-known/jwks.json"
ERROR_FACTORIES = {error.__name__: error for error in JSON_RPC_ERROR_CODE_MAP} | {
    f"HTTP{status}": partial(HTTPException, status)
    for status in (401, 402, 403, 404, 405, 407, 413, 415, 429)
}


class ScriptRun(script.ScriptRun):
    error_factories = ERROR_FACTORIES

    def __init__(self, context, queue, signer):
        self.task_id = context.task_id
        self.updater = TaskUpdater(queue, context.task_id, context.context_id)
        self.queue = queue
        self.signer = signer

    async def publish_status(self, state, text=None):
        message = self.updater.new_agent_message([helpers.new_text_part(text)]) if text else None
        name = "TASK_STATE_" + state.upper().replace("-", "_")
        await self.updater.update_status(TaskState.Value(name), message)

    async def publish_chunk(self, text, *, append, is_last):
        parts = [helpers.new_text_part(text)]
        await self.updater.add_artifact(parts, "report", append=append, last_chunk=is_last)

    async def publish_data(self):
        file = helpers.new_raw_part(script.FILE_BYTES, script.FILE_MEDIA_TYPE, script.FILE_NAME)
        await self.updater.add_artifact([helpers.new_data_part(script.DATA), file], "data")

    async def rotate_key(self):
        # Drain both queues, so that the pushes of earlier events are signed with the old key.
        await self.queue.test_only_join_incoming_queue()
        await self.queue.queue.join()
        self.signer.rotate()


class Executor(AgentExecutor):
    def __init__(self, signer):
        self.signer = signer

    async def execute(self, context, event_queue):
        text = context.get_user_input()
        script.record_message(context.message.message_id, context.task_id, text)
        if text == "hello":
            await event_queue.enqueue_event(helpers.new_text_message("Hello"))
            return
        if context.current_task is None and not text.startswith("early"):
            await event_queue.enqueue_event(helpers.new_task_from_user_message(context.message))
        await ScriptRun(context, event_queue, self.signer).run_script(text)

    async def cancel(self, context, event_queue):
        await ScriptRun(context, event_queue, self.signer).publish_status("canceled")


class TenantValidationPlugin(plugins.ServerPlugin):
    """Rejects requests whose tenant is not `tenant`. The SDK does not validate it."""

    def __init__(self, tenant):
        self.tenant = tenant

    async def before_handler_run(self, request):
        if request.context.tenant != self.tenant:
            raise InvalidParamsError(message="Wrong or missing tenant")


class BearerUsernameBackend(AuthenticationBackend):
    """Uses the bearer token as the username, by which the SDK's stores scope tasks."""

    async def authenticate(self, conn):
        if conn.url.path.startswith(("/.well-known/", "/received", "/errors")):
            return None
        scheme, _, user = conn.headers.get("Authorization", "").partition(" ")
        if scheme != "Bearer" or not user:
            raise AuthenticationError
        return AuthCredentials(), SimpleUser(user)


def build_unauthorized_response(conn, error):
    return Response(status_code=401, headers={"WWW-Authenticate": "Bearer"})


async def reject_push_url(url):
    return False


class IdempotentRequestHandler(DefaultRequestHandler):
    """Returns the existing task for a repeated `messageId`."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.responses = {}

    async def on_message_send(self, params, context):
        if (message_id := params.message.message_id) in self.responses:
            task = await self.responses[message_id]
            return await self.on_get_task(GetTaskRequest(id=task.id), context)
        self.responses[message_id] = asyncio.create_task(super().on_message_send(params, context))
        return await asyncio.shield(self.responses[message_id])


def build_card(options, url, signer):
    is_rest = options.binding == "rest"
    card = {
        "name": "python-1",
        "description": "Runs each message as a script.",
        "version": "1.0.0",
        "supportedInterfaces": [
            {
                "url": url if is_rest else f"{url}/",
                "protocolBinding": "HTTP+JSON" if is_rest else "JSONRPC",
                "protocolVersion": "1.0",
                "tenant": options.tenant,
            }
        ],
        "capabilities": {"streaming": True, "pushNotifications": True},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "run", "name": "Run", "description": "Runs a script.", "tags": ["test"]}],
    }
    if signer:
        card["capabilities"]["extensions"] = [signer.card_extension(url + JWKS_PATH)]
    if options.owners:
        card["securitySchemes"] = {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}}
        card["securityRequirements"] = [{"schemes": {"bearer": {}}}]
    return ParseDict(card, AgentCard())


def build_app(options, url):
    signer = None
    if options.signed:
        # Imported lazily, so that the other modes do not depend on the code under test.
        from a2a_receiver.signing import Signer

        signer = Signer()

    card = build_card(options, url, signer)
    config_store = InMemoryPushNotificationConfigStore()
    # `max_connections` is unlimited because a push is dropped after a pool timeout.
    # Keep-alive is disabled by default, which is faster with hundreds of concurrent tasks.
    max_idle_connections = 20 if options.keep_alive else 0
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=max_idle_connections)
    client = httpx.AsyncClient(auth=signer, limits=limits, trust_env=False)
    handler_class = IdempotentRequestHandler if options.idempotent else DefaultRequestHandler
    handler = handler_class(
        Executor(signer),
        InMemoryTaskStore(),
        card,
        push_config_store=config_store,
        push_sender=None if options.no_sender else BasePushNotificationSender(client, config_store),
        push_url_validator=reject_push_url if options.refuse_webhooks else None,
        plugins=plugins.sequential(TenantValidationPlugin(options.tenant))
        if options.tenant
        else None,
    )

    routes = create_agent_card_routes(card)
    if signer:
        routes.append(Route(JWKS_PATH, lambda request: JSONResponse(signer.jwks())))
    if options.binding == "rest":
        routes += create_rest_routes(handler)
    else:
        routes += create_jsonrpc_routes(handler, "/")

    app = Starlette(routes=routes)
    if options.owners:
        app.add_middleware(
            AuthenticationMiddleware,
            backend=BearerUsernameBackend(),
            on_error=build_unauthorized_response,
        )
    return app


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binding", choices=["jsonrpc", "rest"], default="jsonrpc")
    parser.add_argument("--tenant", default="", help="reject requests without this tenant")
    parser.add_argument(
        "--no-sender", action="store_true", help="store push configs but never push"
    )
    parser.add_argument(
        "--refuse-webhooks",
        action="store_true",
        help="reject push URLs, although the card declares push support",
    )
    parser.add_argument(
        "--keep-alive", action="store_true", help="reuse push connections, as httpx does by default"
    )
    parser.add_argument("--idempotent", action="store_true", help="ignore a repeated messageId")
    parser.add_argument("--owners", action="store_true", help="require a bearer token")
    parser.add_argument("--signed", action="store_true", help="sign pushes and serve a JWKS")
    return parser


if __name__ == "__main__":
    script.serve_app(partial(build_app, build_parser().parse_args()), ERROR_FACTORIES)
