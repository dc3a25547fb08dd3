"""The request that sends a message: the only operation that starts work on an agent."""

from collections.abc import Awaitable, Callable
from functools import partial

from ..errors import AgentError
from ..redaction import quote_redacted
from ..runtime.base import OneShotEvent
from ..transport.messages import HttpResponse
from ..wire.models import Event, Message, StatusUpdate, TaskSnapshot
from ..wire.parsing import EventParseError, read_event
from .client import AgentClient, EventCallback, add_task_attributes, may_omit_result
from .encoding import Json
from .http import AgentHttp
from .rejections import EXTENSION_SUPPORT_REQUIRED, is_rejection
from .remote import ConnectionLimiter


async def send_message(
    client: AgentClient,
    message: Message,
    options: Json,
    push_config: Json | None,
    *,
    before_write: Callable[[], Awaitable[None]],
    on_event: EventCallback,
    abort_event: OneShotEvent | None = None,
) -> None:
    """Send `message`, and call `on_event` with the response or with each streamed event.

    `options` may contain "metadata", "acceptedOutputModes" and "returnImmediately".
    `before_write` is awaited after the connection is open and before the first byte is written,
    and again if an auth flow repeats a rejected request.
    Exceptions from either callback propagate unchanged.
    """
    is_reserved = has_events = False

    async def reserve_once() -> None:
        nonlocal is_reserved
        if not is_reserved:
            await before_write()
            is_reserved = True

    async def confirm_rejection(response: HttpResponse) -> bool:
        nonlocal is_reserved
        is_reserved = False
        return await _confirm_rejection(client, message, started_at, response)

    async def forward_event(event: Event) -> None:
        nonlocal has_events
        has_events = True
        await on_event(event)

    endpoint = client.endpoint
    request = endpoint.build_request("send", _build_send_params(message, options, push_config))
    request.before_write = reserve_once
    request.read_timeout = endpoint.response_timeout
    request.on_event = partial(client.handle_stream_event, "send", forward_event)
    request.confirm_rejection = confirm_rejection
    request.abort_event = abort_event
    started_at = client.http.runtime.now()
    async with client.connection_limiter.acquire_for_long_request():
        response = await client.http.send_request(request)
        if not response.was_streamed:
            result = await _parse_send_result(client, message, started_at, response)
    if response.was_streamed:
        if not has_events:
            raise endpoint.build_response_error("the stream ended with no event")
        return
    try:
        event = read_event(result)
    except EventParseError as error:
        raise endpoint.build_response_error(error) from None
    if isinstance(event, TaskSnapshot) and may_omit_result(event):
        event = await _add_history(client, event)
    if isinstance(event, TaskSnapshot):
        add_task_attributes(event)
    await on_event(event)


def _build_send_params(message: Message, options: Json, push_config: Json | None) -> Json:
    configuration: Json = {"returnImmediately": options.get("returnImmediately", True)}
    if push_config:
        configuration["taskPushNotificationConfig"] = push_config
    if modes := options.get("acceptedOutputModes"):
        configuration["acceptedOutputModes"] = list(modes)
    params: Json = {"message": message.to_dict(), "configuration": configuration}
    if metadata := options.get("metadata"):
        params["metadata"] = metadata
    return params


async def _add_history(client: AgentClient, task: TaskSnapshot) -> Event:
    """Return `task` with its history, or in an outage only its status, which causes a poll."""
    try:
        return await client.fetch_task_with_history(task.id)
    except AgentError as error:
        status_update = StatusUpdate(
            task_id=task.id, context_id=task.context_id, status=task.status
        )
        return status_update if error.is_outage else task


async def _parse_send_result(
    client: AgentClient, message: Message, started_at: float, response: HttpResponse
) -> object:
    """Return the result in `response`, or raise its error with `refused` determined."""
    try:
        return client.endpoint.parse_result("send", response)
    except AgentError as error:
        probe_client = _create_probe_client(client, client.http)
        error.refused = await is_rejection(error, response, message, probe_client, started_at)
        if error.code == EXTENSION_SUPPORT_REQUIRED and (uris := client.get_missing_extensions()):
            uri_list = quote_redacted(" ".join(uris))
            error.add_hint(f"its card requires Agent(extensions=...) with {uri_list}")
        raise


async def _confirm_rejection(
    client: AgentClient, message: Message, started_at: float, response: HttpResponse
) -> bool:
    """Return True if `response`, after which an auth flow wants to retry, is a rejection."""
    try:
        client.endpoint.parse_result("send", response)
    except AgentError as error:
        # The flow may have renewed its token, so probe with the rejected credentials.
        http = client.http.copy_with_credentials_of(response.request)
        probe_client = _create_probe_client(client, http)
        return await is_rejection(error, response, message, probe_client, started_at)
    return False


def _create_probe_client(client: AgentClient, http: AgentHttp) -> AgentClient:
    """Return a client that needs no connection permit, because the send still holds one."""
    return AgentClient(http, client.endpoint, ConnectionLimiter(http.runtime, 1), client.context_id)
