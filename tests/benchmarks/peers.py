"""Baseline receivers built from other libraries, each configured for maximum speed."""

import asyncio
import hashlib
import secrets
import uuid
from datetime import datetime

import fastapi
import httpx
import jwt
from a2a.client import ClientConfig, create_client
from a2a.server.context import ServerCallContext
from a2a.server.tasks import DatabaseTaskStore, TaskManager
from a2a.types import Role, SendMessageRequest, StreamResponse, Task, TaskState
from google.protobuf.json_format import Parse
from joserfc import jwk, jws
from joserfc import jwt as jose
from pydantic import BaseModel
from sqlalchemy import event
from sqlalchemy.ext.asyncio import create_async_engine

from ..support.pushes import TOKEN_HEADER


class PyJwtAndSdk:
    """Peer A."""

    def __init__(self, push_sender):
        self.keys = jwt.PyJWKClient(f"{push_sender.url}/jwks", cache_keys=True)
        self.algorithms = [push_sender.key.alg]

    def verify(self, headers, body):
        token = headers["Authorization"].removeprefix("Bearer ")
        key = self.keys.get_signing_key_from_jwt(token)
        claims = jwt.decode(token, key, self.algorithms, options={"require": ["iat"]})
        assert claims["request_body_sha256"] == hashlib.sha256(body).hexdigest()
        return Parse(body, StreamResponse())


class Part(BaseModel):
    text: str | None = None


class Message(BaseModel):
    messageId: str
    role: str
    parts: list[Part]


class Status(BaseModel):
    state: str
    message: Message | None = None
    timestamp: datetime | None = None


class StatusUpdate(BaseModel):
    taskId: str
    contextId: str
    status: Status


class Envelope(BaseModel):
    statusUpdate: StatusUpdate


class JoserfcAndPydantic:
    """Peer B."""

    def __init__(self, push_sender):
        self.keys = jwk.KeySet.import_key_set({"keys": [push_sender.key.jwk()]})
        self.registry = jws.JWSRegistry(algorithms=[push_sender.key.alg])
        self.claims_registry = jose.JWTClaimsRegistry(iat={"essential": True})

    def verify(self, headers, body):
        token = headers["Authorization"].removeprefix("Bearer ")
        claims = jose.decode(token, self.keys, registry=self.registry).claims
        self.claims_registry.validate(claims)
        assert claims["request_body_sha256"] == hashlib.sha256(body).hexdigest()
        return Envelope.model_validate_json(body)


def create_sqlite_engine(path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{path}", connect_args={"timeout": 30})

    @event.listens_for(engine.sync_engine, "connect")
    def set_pragmas(connection, _):
        connection.cursor().execute("PRAGMA journal_mode = WAL")
        connection.cursor().execute("PRAGMA synchronous = NORMAL")

    return engine


class SdkTaskStore:
    """Peer C."""

    def __init__(self, push_sender, path):
        self.verifier, self.context = PyJwtAndSdk(push_sender), ServerCallContext()
        self.engine = create_sqlite_engine(path)
        self.store = DatabaseTaskStore(self.engine)

    async def add_tasks(self, task_ids):
        for task_id in task_ids:
            await self.store.save(Task(id=task_id, context_id=task_id), self.context)

    async def handle(self, headers, body):
        update = self.verifier.verify(headers, body).status_update
        task = await self.store.get(update.task_id, self.context)
        task.status.CopyFrom(update.status)
        await self.store.save(task, self.context)


def build_sdk_request(text):
    message = {"message_id": uuid.uuid4().hex, "role": Role.ROLE_USER, "parts": [{"text": text}]}
    return SendMessageRequest(message=message)


class SdkReceiver:
    """Peer D. It builds the result from the pushes, and never calls `GetTask`."""

    def __init__(self, url, path):
        self.url, self.context, self.app = url, ServerCallContext(), fastapi.FastAPI()
        self.engine = create_sqlite_engine(path)
        self.store, self.result_futures = DatabaseTaskStore(self.engine), {}
        self.app.post("/a2a")(self.handle_push)

    async def connect(self, agent_url):
        http = httpx.AsyncClient(timeout=60, trust_env=False)
        config = ClientConfig(streaming=False, polling=True, httpx_client=http)
        self.client = await create_client(agent_url, config)
        await self.store.initialize()

    async def run_task(self, text):
        token, request = secrets.token_urlsafe(), build_sdk_request(text)
        result_future = self.result_futures[token] = asyncio.Future()
        config = request.configuration.task_push_notification_config
        config.url, config.token = self.url, token
        async for _ in self.client.send_message(request):
            pass
        task = await result_future
        del self.result_futures[token]
        return "".join(part.text for artifact in task.artifacts for part in artifact.parts)

    async def handle_push(self, request: fastapi.Request):
        result_future = self.result_futures[request.headers[TOKEN_HEADER]]
        push = Parse(await request.body(), StreamResponse())
        payload = getattr(push, push.WhichOneof("payload"))
        task_id = payload.id if isinstance(payload, Task) else payload.task_id
        task = await TaskManager(self.store, self.context, task_id, None, None).save_task_event(
            payload
        )
        if task.status.state == TaskState.TASK_STATE_COMPLETED:
            result_future.set_result(task)
        return fastapi.Response(b"accepted")

    async def close(self):
        await self.client.close()
        await self.engine.dispose()
