"""The search for a message with an unknown outcome among an agent's recent tasks."""

import math
import threading
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from ..agent.client import AgentClient
from ..errors import AgentError
from ..task.dispatch import is_in_history
from ..task.record import Dispatch, TaskRecord
from ..task.schedule import compute_backoff
from ..wire.models import TaskSnapshot
from .mutations import MAX_SEARCH_INTERVAL

_MAX_SCAN_INTERVAL = 60
_MAX_CACHED_SCANS = 64


@dataclass
class _Scan:
    """The latest listing of one agent or context, and the schedule of the next."""

    tasks: list[TaskSnapshot] = field(default_factory=list)
    error: AgentError | None = None
    started_at: float = -math.inf
    covers_from: float = math.inf
    """The `updated_after` of the request that returned `tasks`."""
    requested_from: float = math.inf
    """The creation time of the oldest task that is waiting for the next scan."""
    next_scan_at: float = -math.inf
    miss_count: int = 0


class SearchResult(NamedTuple):
    remote_id: str | None = None
    """The ID of the task that contains the message."""
    next_search_at: float = math.inf
    is_conclusive: bool = True
    """False if no recent scan could have contained the message, so the search must not end."""


class MessageSearch:
    """Shares one scan among all unknown messages to an agent, since an outage causes many."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scans = LRUCache[tuple[str | None, ...], _Scan](_MAX_CACHED_SCANS)

    async def find_message(
        self, client: AgentClient, record: TaskRecord, dispatch: Dispatch, now: float
    ) -> SearchResult:
        """Look in the latest scan, or run one if it is due. Raise `AgentError` if it failed."""
        # An agent that restricts a task to its owner lists other tasks for other credentials.
        key = record.agent, dispatch.context_id, record.id if client.has_task_credentials else None
        with self._lock:
            scan = self._scans.setdefault(key, _Scan())
            remote_id = _find_match(scan.tasks, dispatch)
            scan.requested_from = min(scan.requested_from, record.created_at)
            if should_scan := remote_id is None and now >= scan.next_scan_at:
                if now > scan.next_scan_at + 2 * _MAX_SCAN_INTERVAL:
                    scan.miss_count = 0
                scan.next_scan_at = now + compute_backoff(scan.miss_count, 1, _MAX_SCAN_INTERVAL)
                scan.miss_count += 1
                updated_after, scan.requested_from = scan.requested_from, math.inf
        if should_scan:
            try:
                listing = await client.list_tasks(
                    context_id=dispatch.context_id, updated_after=updated_after
                )
                scan.tasks, scan.error = listing.tasks, None
                scan.started_at, scan.covers_from = now, updated_after
            except AgentError as error:
                scan.error = error
            remote_id = _find_match(scan.tasks, dispatch)
        if remote_id:
            scan.miss_count, scan.next_scan_at = 0, min(scan.next_scan_at, now + 1)
        elif scan.error:
            raise copy(scan.error)  # Each raise of one instance would extend its traceback.
        is_recent = scan.started_at >= max(record.sent_at, now - _MAX_SCAN_INTERVAL)
        if not (is_recent and scan.covers_from <= record.created_at):
            return SearchResult(remote_id, scan.next_scan_at, is_conclusive=False)
        delay = min((now - record.sent_at) / 2, MAX_SEARCH_INTERVAL)
        return SearchResult(remote_id, max(scan.next_scan_at, now + delay))


def _find_match(tasks: list[TaskSnapshot], dispatch: Dispatch) -> str | None:
    remote_ids = [task.id for task in tasks if is_in_history(dispatch, task)]
    # Without a resend, several matches mean that the caller reused the message ID.
    return remote_ids[0] if 0 < len(remote_ids) <= 1 + dispatch.resend_count else None
