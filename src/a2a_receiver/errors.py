"""Exceptions and A2A error codes. A webhook request returns an outcome and never raises."""

from typing import Any, Literal

TASK_NOT_FOUND = -32001
NOT_CANCELABLE = -32002
PUSH_NOT_SUPPORTED = -32003
UNSUPPORTED_OPERATION = -32004
CONTENT_TYPE_NOT_SUPPORTED = -32005
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
UNAUTHENTICATED = -31401  # The Go SDK defines this code and the next.
UNAUTHORIZED = -31403
EARLY_REPLY_CODES = (INVALID_REQUEST, UNSUPPORTED_OPERATION)
"""The Rust and Go SDKs' errors for a reply while the run that asked is still returning."""


class ReceiverError(Exception):
    """The base class of this library's exceptions."""


class AgentError(ReceiverError):
    """The agent rejected a request or was unreachable. If `send` raises it, no task was started."""

    def __init__(
        self,
        message: str,
        *,
        refused: bool = True,
        status: int | None = None,
        code: int | None = None,
        retry_after: float = 0,
    ) -> None:
        super().__init__(message)
        self.refused = refused
        """Whether the agent definitely did not process the request."""
        self.status = status
        """The HTTP status code, or None if no response was received."""
        self.code = code
        """The JSON-RPC code of the A2A error, regardless of the protocol binding."""
        self.retry_after = retry_after
        """The retry delay that the agent requested, in seconds."""

    def add_hint(self, hint: str) -> None:
        """Append `hint` to the message."""
        self.args = (f"{self}; {hint}",)

    @property
    def is_outage(self) -> bool:
        """Whether the agent was unreachable or temporarily failing, so that a retry may succeed."""
        if self.status is None or self.code == INTERNAL_ERROR:
            return True
        return self.status >= 500 or self.status in (408, 429)


class TaskError(ReceiverError):
    """An error that concerns the task `task_id`."""

    def __init__(self, task_id: str, problem: str) -> None:
        super().__init__(f"task {task_id!r} {problem}")
        self.task_id = task_id
        self._problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        # Job queues and process pools pickle the errors of their jobs.
        return type(self), (self.task_id, self._problem), vars(self)


class DispatchUnknown(TaskError):
    """It is unknown whether the agent processed the message. A retry does not send it again."""

    def __init__(
        self, task_id: str, problem: str, status: int | None = None, code: int | None = None
    ) -> None:
        super().__init__(task_id, problem)
        self.status = status
        """The HTTP status code, or None if no response was received."""
        self.code = code
        """The JSON-RPC code of the A2A error, if the response contained one."""


class TaskExists(TaskError):
    """The task ID is in use, and this request cannot return its task."""

    def __init__(
        self,
        task_id: str,
        problem: str,
        reason: Literal["conflict", "pruned", "abandoned"] = "conflict",
    ) -> None:
        super().__init__(task_id, problem)
        self.reason = reason
        """Whether the ID belongs to a different request, or its task was pruned or abandoned."""


class StaleQuestion(TaskError):
    """The question is no longer open, or has a different reply. No message was sent."""


class UnknownTask(TaskError):
    """The store has no task with the ID `task_id`."""


class StoreError(ReceiverError):
    """The store is unreachable, locked, full or closed, or has a newer format."""


class NotApplicable(TaskError):
    """The operation does not apply to the task's current state. The task is unchanged."""
