"""The client for the operations on an agent's existing tasks."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from .. import telemetry
from ..errors import INVALID_PARAMS, NOT_CANCELABLE, TASK_NOT_FOUND, AgentError
from ..redaction import quote_redacted
from ..runtime.base import OneShotEvent
from ..task.result import select_result_artifacts
from ..task.values import get_status_text
from ..transport.messages import (
    HttpResponse,
    RequestTimeoutError,
    ResponseTooLargeError,
)
from ..wire.models import Event, TaskSnapshot, TaskState
from ..wire.parsing import EventParseError, read_event
from .config import get_allowed_origins
from .encoding import Json, Operation
from .endpoint import Endpoint
from .http import AgentHttp
from .rejections import MAX_TASK_PAGES, TaskListing
from .remote import ConnectionLimiter

type EventCallback = Callable[[Event], Awaitable[None]]

STREAM_READ_TIMEOUT = 300
"""Seconds without an event after which a subscription is closed."""
_FULL_HISTORY_LENGTH = 100_000
_SHORT_HISTORY_LENGTH = 10
"""The maximum `historyLength` that LangGraph accepts."""
_MAX_CLOCK_SKEW = 300
_MAX_CONFIG_PAGES = 100
_TASKS_PER_PAGE = 100


class AgentClient:
    """A client for one agent, with one task's credentials. Failed requests raise AgentError."""

    def __init__(
        self,
        http: AgentHttp,
        endpoint: Endpoint,
        connection_limiter: ConnectionLimiter,
        context_id: str | None = None,
    ) -> None:
        self.http = http
        self.endpoint = endpoint
        self.connection_limiter = connection_limiter
        self.context_id = context_id
        self._interface = endpoint.interface

    @property
    def can_subscribe(self) -> bool:
        return self.endpoint.card.supports_subscription(get_allowed_origins(self.http.agent))

    @property
    def has_task_credentials(self) -> bool:
        return self.http.agent.auth_for is not None

    def get_routing(self) -> dict[str, str]:
        return self.endpoint.session.get_routing()

    @property
    def can_list_tasks(self) -> bool:
        return self._interface.is_1_x and not self._interface.is_streaming_only

    async def subscribe_to_task(
        self, remote_id: str, on_event: EventCallback, stop_event: OneShotEvent
    ) -> None:
        """Call `on_event` per event until the stream ends, times out or `stop_event` is set."""
        callback_errors: list[Exception] = []

        async def forward_event(event: Event) -> None:
            try:
                await on_event(event)
            except Exception as error:
                callback_errors.append(error)
                raise

        request = self.endpoint.build_request("subscribe", {"id": remote_id})
        request.read_timeout, request.abort_event = STREAM_READ_TIMEOUT, stop_event
        request.on_event = partial(self.handle_stream_event, "subscribe", forward_event)
        try:
            async with self.connection_limiter.acquire_for_long_request(stop_event) as has_permit:
                if not has_permit:
                    return
                response = await self.http.send_request(request)
        except AgentError as error:
            is_read_timeout = isinstance(error, RequestTimeoutError) and not error.refused
            if (stop_event.is_set or is_read_timeout) and error not in callback_errors:
                return
            raise
        if not response.was_streamed:
            await self._handle_event_response("subscribe", on_event, response)

    async def get_task(self, remote_id: str) -> TaskSnapshot:
        """Return the current snapshot of task `remote_id`, including its history."""
        try:
            if self._interface.is_1_x:
                task = await self._call_task_operation("get", remote_id)
                if not may_omit_result(task):
                    return task
            return await self.fetch_task_with_history(remote_id)
        except AgentError as error:
            # If the URL path names the task or operation, a 404 without a code is TASK_NOT_FOUND.
            if error.status == 404 and (
                self._interface.is_rest or self._interface.is_streaming_only
            ):
                error.code = error.code or TASK_NOT_FOUND
            raise

    async def fetch_task_with_history(self, remote_id: str) -> TaskSnapshot:
        """Set `historyLength`, without which @a2a-js/sdk 0.3 and others omit the history."""
        try:
            return await self._call_task_operation(
                "get", remote_id, historyLength=_FULL_HISTORY_LENGTH
            )
        except AgentError as error:
            if error.code != INVALID_PARAMS:
                raise
        params = {"historyLength": _SHORT_HISTORY_LENGTH} if self._interface.is_1_x else {}
        return await self._call_task_operation("get", remote_id, **params)

    async def cancel_task(self, remote_id: str) -> TaskSnapshot:
        try:
            return await self._call_task_operation("cancel", remote_id)
        except AgentError as error:
            if error.status == 409 and self._interface.is_rest:  # On 0.3, errors have no code.
                error.code = error.code or NOT_CANCELABLE
            raise

    async def list_tasks(
        self, *, context_id: str | None, updated_after: float, max_pages: int = MAX_TASK_PAGES
    ) -> TaskListing:
        """Return the tasks of `context_id`, or else those updated after `updated_after`.

        To bound memory, each task has only its status and the user messages of its history.
        """
        params: Json = {"pageSize": _TASKS_PER_PAGE}
        if context_id:
            params["contextId"] = context_id
        else:
            start_time = datetime.fromtimestamp(max(0, int(updated_after) - _MAX_CLOCK_SKEW), UTC)
            params["statusTimestampAfter"] = start_time.strftime("%Y-%m-%dT%H:%M:%SZ")
        try:
            return await self._list_task_pages(params, _FULL_HISTORY_LENGTH, max_pages)
        except AgentError as error:
            if error.code != INVALID_PARAMS and not isinstance(error, ResponseTooLargeError):
                raise
        return await self._list_task_pages(params, _SHORT_HISTORY_LENGTH, max_pages)

    async def create_push_config(self, remote_id: str, config: Json) -> None:
        await self._call_operation("register", config | {"taskId": remote_id})

    async def delete_push_config(self, remote_id: str, config_id: str) -> None:
        await self._call_operation("delete", {"taskId": remote_id, "id": config_id})

    async def list_push_configs(self, remote_id: str) -> dict[str, str]:
        """Return the IDs of the push configs of task `remote_id`, keyed by URL.

        This uses the list operation because some agents return the wrong config from a get.
        """
        config_ids = {}
        params = {"taskId": remote_id}
        entries, _ = await self._read_pages("list", params, "configs", _MAX_CONFIG_PAGES)
        for entry in entries:
            match entry:
                case (
                    {"url": str(url), "id": str(config_id)}
                    | {"pushNotificationConfig": {"url": str(url), "id": str(config_id)}}
                    | {"push_notification_config": {"url": str(url), "id": str(config_id)}}
                ) if config_id:
                    config_ids[url.rstrip("/")] = config_id
        return config_ids

    def get_missing_extensions(self) -> list[str]:
        return self.endpoint.get_missing_extensions()

    async def handle_stream_event(
        self, operation: Operation, on_event: EventCallback, response: HttpResponse
    ) -> None:
        if response.body.lstrip().startswith(b"{"):  # Skip pings and sentinels such as [DONE].
            await self._handle_event_response(operation, on_event, response)

    async def _call_operation(self, operation: Operation, params: Json) -> object:
        """Send a short, non-streaming request for `operation` and return its result."""
        request = self.endpoint.build_request(operation, params)
        async with self.connection_limiter.request_semaphore:
            response = await self.http.send_request(request)
        return self.endpoint.parse_result(operation, response)

    async def _call_task_operation(
        self, operation: Operation, remote_id: str, **params: object
    ) -> TaskSnapshot:
        document = await self._call_operation(
            operation, self._build_task_params(remote_id) | params
        )
        task = self._parse_task(document, remote_id)
        add_task_attributes(task)
        return task

    async def _list_task_pages(
        self, params: Json, history_length: int, max_pages: int
    ) -> TaskListing:
        params = params | {"historyLength": history_length}
        tasks, is_complete = await self._read_pages(
            "find", params, "tasks", max_pages, _parse_listed_task
        )
        is_complete = is_complete and all(task and task.history for task in tasks)
        return TaskListing(list({task.id: task for task in tasks if task}.values()), is_complete)

    async def _read_pages(
        self,
        operation: Operation,
        params: Json,
        entries_field: str,
        max_pages: int,
        parse_entry: Callable[[object], Any] = lambda entry: entry,
    ) -> tuple[list[Any], bool]:
        """Return the entries of up to `max_pages` pages, and True if the last was read."""
        parsed_entries: list[Any] = []
        for _ in range(max_pages):
            result = await self._call_operation(operation, params)
            page = result if isinstance(result, dict) else {entries_field: result}
            entries = page.get(entries_field)
            parsed_entries += map(parse_entry, entries if isinstance(entries, list) else ())
            if not (page_token := page.get("nextPageToken") or page.get("next_page_token")):
                return parsed_entries, isinstance(result, dict)
            params = params | {"pageToken": str(page_token)}
        return parsed_entries, False

    async def _handle_event_response(
        self, operation: Operation, on_event: EventCallback, response: HttpResponse
    ) -> None:
        try:
            event = read_event(self.endpoint.parse_result(operation, response))
        except EventParseError:
            return
        await on_event(event)

    def _build_task_params(self, remote_id: str) -> Json:
        if self._interface.is_streaming_only and self.context_id:  # Agno requires both IDs.
            return {"id": remote_id, "contextId": self.context_id}
        return {"id": remote_id}

    def _parse_task(self, document: object, remote_id: str) -> TaskSnapshot:
        reason = "received another task or event type"
        try:
            if isinstance(task := read_event(document), TaskSnapshot) and task.id == remote_id:
                return task
        except EventParseError as error:
            reason = str(error)
        raise self.endpoint.build_response_error(
            f"expected task {quote_redacted(remote_id)}: {reason}"
        )


def add_task_attributes(task: TaskSnapshot) -> None:
    telemetry.set_a2a_attributes({"a2a.task.id": task.id, "a2a.task.state": str(task.status.state)})


def may_omit_result(task: TaskSnapshot) -> bool:
    """Return True if `task` has stopped with no content, which may be in an omitted history."""
    has_stopped = task.status.state in (TaskState.COMPLETED, TaskState.INPUT_REQUIRED)
    if task.history or not has_stopped:
        return False
    message = task.status.message
    parts = [*artifact.parts for artifact in select_result_artifacts(task.artifacts)]
    if message and (get_status_text(message) or not message.text):
        parts += message.parts
    return all(part.is_thought for part in parts)


def _parse_listed_task(entry: object) -> TaskSnapshot | None:
    with suppress(EventParseError):
        if isinstance(task := read_event(entry), TaskSnapshot):
            history = tuple(message for message in task.history if message.role != "agent")
            return task.model_copy(update={"history": history, "artifacts": (), "metadata": None})
    return None
