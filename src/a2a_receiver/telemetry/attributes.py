"""Span and metric attributes for tasks and errors, and the protocol of the backlog gauge."""

from functools import lru_cache
from typing import Protocol

from ..errors import AgentError, DispatchUnknown
from ..redaction import redact_url

type Attributes = dict[str, str | int]

ERROR_TYPE = "error.type"

_redact_url_cached = lru_cache(4096)(redact_url)


class HasBacklog(Protocol):
    def count_backlog(self) -> tuple[str, dict[str, int]]:
        """Return the namespace and the number of waiting jobs of each kind. This call blocks."""


def build_attributes(**values: str | int) -> Attributes:
    """Return `values` with the library's prefix on each name, and enums converted to strings."""
    return {
        f"a2a_receiver.{name}": value if isinstance(value, int) else str(value)
        for name, value in values.items()
    }


def build_task_attributes(task_id: str, agent: str) -> Attributes:
    return {"a2a_receiver.task_id": task_id, "a2a_receiver.agent": _redact_url_cached(agent)}


def build_error_attributes(error: BaseException) -> Attributes:
    attributes: Attributes = {ERROR_TYPE: type(error).__name__}
    if isinstance(error, AgentError | DispatchUnknown):
        if isinstance(error, AgentError):  # Its subclasses are not public.
            attributes[ERROR_TYPE] = AgentError.__name__
        if error.status is not None:
            attributes["http.response.status_code"] = error.status
        if error.code is not None:
            attributes |= build_attributes(error_code=error.code)
    return attributes
