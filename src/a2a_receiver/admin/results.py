"""The result types of `Admin`."""

from dataclasses import dataclass
from datetime import datetime

from ..task.values import Explanation, Source, StallReason, Task, UpdateKind
from ..wire.models import TaskState


@dataclass(frozen=True, kw_only=True, slots=True)
class Backlog:
    """A count of pending items. Counting stops at a limit."""

    count: int
    is_exact: bool
    """If False, `count` is a lower bound, and the oldest item may be older than `oldest`."""
    oldest: datetime | None


@dataclass(frozen=True, kw_only=True, slots=True)
class HandlerTrouble:
    """A task whose `on_update` raises, hangs or terminates its process."""

    task_id: str
    update_id: str
    """The ID of the first update that is not marked as delivered."""
    attempts: int
    error: str | None
    """The last exception that the handler raised."""
    hanging_since: datetime | None
    retry_at: datetime | None


@dataclass(frozen=True, kw_only=True, slots=True)
class Stats:
    """The health of one namespace."""

    at: datetime
    """The time of the query, on the store's clock."""
    by_state: dict[TaskState, int]
    by_stall: dict[StallReason, int]
    by_agent: dict[str, int]
    has_handler: bool
    """Whether any process has run with an `on_update`. If False, no update is delivered."""
    undelivered: Backlog
    """Updates that have not been delivered to the handler."""
    troubled: Backlog
    """Tasks whose handler fails or hangs."""
    handlers: tuple[HandlerTrouble, ...]
    """The first 20 of the tasks counted in `troubled`."""
    overdue: Backlog
    """Jobs that have been due for over a minute and that no worker has claimed."""
    worker_seen_at: datetime | None

    @property
    def is_healthy(self) -> bool:
        """Whether no delivery is failing and no job is overdue. Stalls count as agent faults."""
        return not (self.troubled.count or self.overdue.count)


@dataclass(frozen=True, kw_only=True, slots=True)
class Step:
    """One update in a task's timeline."""

    id: str
    at: datetime
    kind: UpdateKind
    state: TaskState
    source: Source
    text: str
    """The first 200 characters of the update's text."""
    is_delivered: bool
    """Whether the update was delivered to the handler or skipped by an operator."""


@dataclass(frozen=True, kw_only=True, slots=True)
class TaskReport:
    """The stored state, diagnosis and timeline of one task."""

    at: datetime
    """The time of the query, on the store's clock."""
    task: Task
    explanation: Explanation
    handler: HandlerTrouble | None
    timeline: tuple[Step, ...]
