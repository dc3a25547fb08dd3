"""A fake A2A 1.0 agent, with configurable faults that reproduce those of real agents."""

import json
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal, NamedTuple, Protocol
from uuid import uuid4

import httpx

from ..outcomes import Outcome
from ..signing import Signer
from .environment import FakeEnvironment
from .remote import Json, Push, RemoteTask
from .response_stream import FakeResponseStream
from .service import RpcService, build_error_response

type ResponseFactory = Callable[[], httpx.Response]
type Interceptor = Callable[[str, ResponseFactory], httpx.Response]


class _Fault(NamedTuple):
    """A failure that replaces the response to one message."""

    build_response: Callable[[Json], httpx.Response]
    stores_task: bool = True


class Webhook(Protocol):
    def post_push(self, binding_id: str, headers: dict[str, str], body: bytes) -> Outcome: ...

    def send_challenge(self, binding_id: str, token: str) -> Outcome: ...

    def get_correlation_ids(self, task_id: str) -> set[str]:
        """Return the IDs by which an agent can identify the receiver's task `task_id`."""


class FakeAgent:
    """A fake agent, created by `Harness.agent`. The test controls the state of its tasks."""

    def __init__(
        self,
        environment: FakeEnvironment,
        webhook: Webhook,
        url: str,
        *,
        signed: bool,
        pushes: bool,
        streams: bool,
        answers_when_done: bool,
        lists_tasks: bool,
        whole_tasks: bool,
        validate_after: float | None,
        idempotent: bool,
        webhook_error: int | None,
    ) -> None:
        self.url = url
        self.tasks: list[RemoteTask] = []
        self.requests: list[str] = []
        """The name of each request received, in order: "card", "jwks", or an A2A method."""
        self.validations: list[Outcome] = []
        """The outcome of each validation callback."""
        self.signer = Signer() if signed else None
        self.sends_token = True
        """Whether pushes include the notification token. Some agents that sign omit it."""
        self.card: Json = {
            "name": "Fake agent",
            "supportedInterfaces": [
                {"url": f"{url}/rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            ],
            "capabilities": {
                "pushNotifications": pushes,
                "streaming": streams,
                "extensions": [self.signer.card_extension(f"{url}/jwks")] if self.signer else [],
            },
        }
        self.timestamp: Callable[[], datetime | None] = self._generate_timestamp
        """Returns each status timestamp. Replace it for equal, skewed or missing timestamps."""
        self.on_message: Callable[[RemoteTask, str], object] = lambda task, text: None
        """Called with the task and the text of each message, before the response is sent."""
        self.intercept: Interceptor = lambda name, respond: respond()
        """Wraps the handling of each request, to delay, replace or drop its response."""
        self.latency: Callable[[str], float] = lambda name: 0
        """Takes the name of a request, and returns the delay of its response in seconds."""
        self._environment = environment
        self._is_idempotent = idempotent
        self._webhook = webhook
        self._whole_tasks = whole_tasks
        self._validate_after = validate_after
        self._unavailable_endpoints: set[str] = set()
        self._injected_faults = deque[_Fault]()
        self._timestamp_count = 0
        self._tasks: dict[str, RemoteTask] = {}
        self._tasks_by_correlation_id: dict[str, RemoteTask] = {}
        self._service = RpcService(
            self._tasks,
            self._receive_message,
            self._register_push_config,
            streams=streams,
            lists_tasks=lists_tasks,
            answers_when_done=answers_when_done,
            webhook_error=webhook_error,
        )

    def task(self, id: str) -> RemoteTask:
        """Return the remote task for the receiver's task `id`, or raise `LookupError`."""
        for correlation_id in self._webhook.get_correlation_ids(id):
            for tasks in (self._tasks, self._tasks_by_correlation_id):
                if task := tasks.get(correlation_id):
                    return task
        raise LookupError(f"task {id!r} has not reached {self.url}; see FakeAgent.tasks")

    def start_task(self, text: str | None = None, *, context_id: str | None = None) -> RemoteTask:
        """Create a task as if another client had sent `text`, for use with `follow`."""
        task_id = f"task-{len(self.tasks) + 1}"
        task = self._tasks[task_id] = RemoteTask(
            task_id,
            context_id or f"{task_id}-context",
            lambda: self.timestamp(),
            self._build_push,
            whole_tasks=self._whole_tasks,
        )
        self.tasks.append(task)
        if text is not None:
            message = {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": [{"text": text}]}
            task.record_message(message)
        return task

    def rotate_key(self, *, keep_previous: bool = True) -> None:
        """Sign with a new key, without changing the card. Raise `ValueError` if there is no signer.

        With `keep_previous`, the JWKS still includes the previous key.
        """
        if self.signer is None:
            raise ValueError("this agent has no signing key; create it with agent(signed=True)")
        self.signer.rotate(keep_previous=keep_previous)

    def go_down(self, *parts: Literal["card", "jwks", "rpc"]) -> None:
        """Refuse connections to the endpoints in `parts`, by default all. Pushes are still sent."""
        self._unavailable_endpoints.update(parts or ("card", "jwks", "rpc"))

    def come_back(self) -> None:
        """Accept connections to all endpoints again."""
        self._unavailable_endpoints.clear()

    def lose_response(self) -> None:
        """Process the next message, but make its response time out."""

        def raise_timeout(rpc_request: Json) -> httpx.Response:
            raise httpx.ReadTimeout("the fake agent dropped the response")

        self._injected_faults.append(_Fault(raise_timeout))

    def fail_response(
        self, code: int | None = None, *, status: int | None = None, stores_task: bool = True
    ) -> None:
        """Process the next message, then return JSON-RPC error `code`, HTTP `status`, or both.

        Without `stores_task`, a new task appears only in `tasks` and is never pushed, listed or
        returned, as when a Go or .NET executor fails before its first event.
        """

        def build_failure_response(rpc_request: Json) -> httpx.Response:
            if code is None:
                return httpx.Response(status or 500, text="Task execution failed")
            return build_error_response(rpc_request, code, "Task execution failed", status or 200)

        self._injected_faults.append(_Fault(build_failure_response, stores_task))

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        """Return the response to `request`, or raise an injected transport error."""
        path = request.url.path
        endpoint = (
            "rpc"
            if request.method == "POST"
            else "jwks"
            if "jwks" in path.rpartition("/")[2]
            else "card"
        )
        if endpoint in self._unavailable_endpoints:
            raise httpx.ConnectError(f"the fake agent's {endpoint} endpoint is unavailable")
        rpc_request = json.loads(request.content) if endpoint == "rpc" else {"method": endpoint}
        self.requests.append(rpc_request["method"])
        name = rpc_request["method"]
        response = self.intercept(name, partial(self._build_response, rpc_request, request))
        if name == "SendMessage" and self._injected_faults:
            response = self._injected_faults.popleft().build_response(rpc_request)
        return self._delay_response(response, request, self.latency(name))

    def _build_response(self, rpc_request: Json, request: httpx.Request) -> httpx.Response:
        if rpc_request["method"] == "card":
            return httpx.Response(200, json=self.card)
        if rpc_request["method"] == "jwks":
            return httpx.Response(200, json=self.signer.jwks() if self.signer else {"keys": []})
        return self._service.handle_request(rpc_request, request)

    def _delay_response(
        self, response: httpx.Response, request: httpx.Request, delay: float
    ) -> httpx.Response:
        if not delay or isinstance(response.stream, FakeResponseStream):
            return response
        stream = FakeResponseStream(request)
        self._environment.call_later(delay, partial(stream.write_and_close, response.content))
        return httpx.Response(response.status_code, headers=response.headers, stream=stream)

    def _receive_message(self, task: RemoteTask | None, params: Json) -> RemoteTask:
        message, is_new = params["message"], task is None
        if self._is_idempotent and message["messageId"] in self._tasks_by_correlation_id:
            return self._tasks_by_correlation_id[message["messageId"]]
        task = task or self.start_task(context_id=message.get("contextId"))
        task.record_message(message)
        if is_new and self._injected_faults and not self._injected_faults[0].stores_task:
            return self._tasks.pop(task.id)
        self._tasks_by_correlation_id[message["messageId"]] = task
        if config := params.get("configuration", {}).get("taskPushNotificationConfig"):
            self._register_push_config(task, config)
        if is_new:
            task.push_snapshot()  # Before the response, as the official SDKs do.
        self.on_message(task, task.received[-1])
        return task

    def _register_push_config(self, task: RemoteTask, config: Json) -> None:
        def validate_config() -> None:
            self.validations.append(self._webhook.send_challenge(config["id"], config["token"]))
            if self.validations[-1].status == 200:
                task.configs[config["id"]] = config

        self._tasks_by_correlation_id[config["id"]] = task
        if self._validate_after is None:
            task.configs[config["id"]] = config
        else:
            self._environment.call_later(self._validate_after, validate_config)

    def _build_push(self, task: RemoteTask, body: bytes) -> Push:
        headers_by_binding = {}
        for binding_id, config in task.configs.items():
            headers = headers_by_binding[binding_id] = {"Content-Type": "application/json"}
            if self.sends_token:
                headers["X-A2A-Notification-Token"] = config["token"]
            if self.signer:
                jwt = self.signer.sign(body, now=self._environment.now)
                headers["Authorization"] = f"Bearer {jwt}"
        return Push(body, headers_by_binding, self._webhook.post_push)

    def _generate_timestamp(self) -> datetime:
        self._timestamp_count += 1
        now = datetime.fromtimestamp(self._environment.now, UTC)
        return now + timedelta(microseconds=self._timestamp_count)
