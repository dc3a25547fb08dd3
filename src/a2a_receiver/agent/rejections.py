"""Decides whether an error response proves that the agent's code did not process a message.

The SDKs return any error that the agent's code raises, also after its work, and code that calls
another agent raises the protocol's own errors. An error is therefore a rejection only on positive
evidence: a header, a platform's error code, or a probe, which is a request that starts no work.
"""

from enum import Enum, auto
from typing import NamedTuple, Protocol
from uuid import uuid4

from ..errors import EARLY_REPLY_CODES, AgentError
from ..transport.messages import REJECTION_STATUSES, HttpResponse
from ..wire.models import Message, TaskSnapshot
from .responses import CODES_BY_REASON

EXTENSION_SUPPORT_REQUIRED = CODES_BY_REASON["EXTENSION_SUPPORT_REQUIRED"]
_PRE_EXECUTION_CODES = {
    CODES_BY_REASON[reason]
    for reason in (
        *("PARSE_ERROR", "INVALID_REQUEST", "METHOD_NOT_FOUND", "VERSION_NOT_SUPPORTED"),
        *("EXTENSION_SUPPORT_REQUIRED", "UNAUTHENTICATED", "UNAUTHORIZED"),
    )
}
_PLATFORM_CODES = range(-32054, -32050)
"""The errors that Bedrock AgentCore returns without invoking the agent."""
_CHALLENGE_HEADERS = ("WWW-Authenticate", "Proxy-Authenticate", "Retry-After", "Payment-Required")
_PAYMENT_HEADERS = ("Payment-Signature", "X-Payment")
MAX_TASK_PAGES = 20


class TaskListing(NamedTuple):
    tasks: list[TaskSnapshot]
    is_complete: bool
    """False if the agent has further pages, or a task is unreadable or lacks its history."""


class ProbeClient(Protocol):
    @property
    def can_list_tasks(self) -> bool: ...

    async def get_task(self, remote_id: str) -> TaskSnapshot: ...

    async def list_tasks(
        self, *, context_id: str | None, updated_after: float, max_pages: int
    ) -> TaskListing: ...

    def get_missing_extensions(self) -> list[str]: ...


class _Lookup(Enum):
    """The result of looking for a message in the agent's task histories."""

    FOUND = auto()
    ABSENT = auto()
    INCONCLUSIVE = auto()


async def is_rejection(
    error: AgentError, response: HttpResponse, message: Message, client: ProbeClient, sent_at: float
) -> bool:
    """Return True if `response`, which reports `error`, proves that `message` was not processed."""
    is_http_error = error.code is None and response.status in REJECTION_STATUSES
    # A gateway can return a 5xx with any body, even after the agent's code has run.
    is_protocol_error = error.code in _PRE_EXECUTION_CODES and response.status < 500
    is_early_reply = (
        bool(message.task_id) and error.code in EARLY_REPLY_CODES and response.status < 500
    )
    if not (is_http_error or is_protocol_error or is_early_reply or error.code in _PLATFORM_CODES):
        return False
    if response.status == 402 and any(map(response.request.headers.get, _PAYMENT_HEADERS)):
        return False  # A paywall settles the payment after the work.

    has_direct_evidence = (
        error.code in _PLATFORM_CODES
        or (is_http_error and any(name in response.headers for name in _CHALLENGE_HEADERS))
        or (error.code == EXTENSION_SUPPORT_REQUIRED and bool(client.get_missing_extensions()))
    )
    # Only a2a-sdk's executors can cause an HTTP error, and a2a-sdk 1.x stores their task. For any
    # other error an absent task is no evidence: Go and .NET store none after an early failure.
    # The exception is a reply, which the 1.x SDKs add to the history before their executor runs.
    is_absence_evidence = (is_http_error or is_early_reply) and client.can_list_tasks
    max_pages = MAX_TASK_PAGES if is_http_error else 1
    try:
        lookup = await _look_up_message(client, message, sent_at, max_pages)
    except AgentError as probe_error:
        if is_http_error and _is_same_error(error, probe_error):
            return True
        lookup = _Lookup.INCONCLUSIVE
    if lookup is _Lookup.FOUND:
        return False
    if has_direct_evidence or (is_absence_evidence and lookup is _Lookup.ABSENT):
        return True
    return (is_http_error or is_protocol_error) and await _is_error_reproducible(error, client)


async def _look_up_message(
    client: ProbeClient, message: Message, sent_at: float, max_pages: int
) -> _Lookup:
    if message.task_id:
        task = await client.get_task(message.task_id)
        listing = TaskListing([task], is_complete=bool(task.history) and not task.has_ended)
    elif client.can_list_tasks:
        listing = await client.list_tasks(
            context_id=message.context_id, updated_after=sent_at, max_pages=max_pages
        )
    else:
        return _Lookup.INCONCLUSIVE
    if message.message_id in (entry.message_id for task in listing.tasks for entry in task.history):
        return _Lookup.FOUND
    return _Lookup.ABSENT if listing.is_complete else _Lookup.INCONCLUSIVE


async def _is_error_reproducible(error: AgentError, client: ProbeClient) -> bool:
    """Return True if `GetTask` for a nonexistent task gets `error` too."""
    try:
        await client.get_task(str(uuid4()))
    except AgentError as probe_error:
        return _is_same_error(error, probe_error)
    return False


def _is_same_error(first: AgentError, second: AgentError) -> bool:
    return (first.status, first.code) == (second.status, second.code)
