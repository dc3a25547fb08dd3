"""Selects one page of task keys without scanning the other tasks.

A bad query plan can read a million rows for a page of fifty. Each query is therefore written so
that only one index can serve it, and the results are intersected in Python.
"""

from collections.abc import Callable, Mapping
from typing import Protocol

from .database import Rows, Transaction

STALL_REASON = "coalesce(stalled, '')"
STATE_KEY = f"state || ' ' || {STALL_REASON}"
TASK_ORDER = "task + 0"
"""The task key, as an expression whose order the primary key index cannot provide."""

_SELECT_BY_LABEL = "SELECT task FROM a2a_labels WHERE namespace = ? AND name = ? AND value = ?"
_INITIAL_BATCH_SIZE = 128
_MAX_BATCH_SIZE = 4096


class Condition(Protocol):
    """One condition of a task filter."""

    def list_newest_keys(self, before_key: int, limit: int) -> Callable[[], list[int]]:
        """Return up to `limit` matching task keys below `before_key`, in descending order."""

    def filter_keys(self, task_keys: list[int]) -> set[int]:
        """Return the subset of `task_keys` that matches."""


def build_conditions(
    tx: Transaction,
    namespace: str,
    *,
    state: str | None,
    agent: str | None,
    stalled: str | bool | None,
    labels: Mapping[str, str],
) -> list[Condition]:
    if not (state or agent or stalled is not None):
        return [_LabelFilter(tx, namespace, *label) for label in labels.items()]
    # The label indexes include the state key, so only multiple labels need an intersection.
    state_keys = _list_state_keys(tx, namespace, state, agent, stalled)
    label_conditions: list[Condition] = [
        _StateFilter(tx, namespace, agent, state_keys, label) for label in labels.items()
    ]
    return label_conditions or [_StateFilter(tx, namespace, agent, state_keys, None)]


def list_matching_keys(conditions: list[Condition], before_key: int, limit: int) -> list[int]:
    """Return up to `limit` task keys below `before_key` that match all `conditions`, descending.

    In each iteration, the most selective condition just below `before_key` provides the candidates.
    """
    if len(conditions) == 1:
        return conditions[0].list_newest_keys(before_key, limit)()
    matching_keys, batch_size = list[int](), _INITIAL_BATCH_SIZE
    while len(matching_keys) < limit:
        queries = {
            condition: condition.list_newest_keys(before_key, batch_size)
            for condition in conditions
        }
        batches = {condition: get_keys() for condition, get_keys in queries.items()}
        most_selective = min(
            batches, key=lambda condition: (len(batches[condition]), batches[condition][-1:])
        )
        task_keys = batch = batches[most_selective]
        for condition in conditions:
            if task_keys and condition is not most_selective:
                task_keys = sorted(condition.filter_keys(task_keys), reverse=True)
        matching_keys += task_keys
        if len(batch) < batch_size:
            break
        before_key, batch_size = batch[-1], min(2 * batch_size, _MAX_BATCH_SIZE)
    return matching_keys[:limit]


class _LabelFilter:
    def __init__(self, tx: Transaction, namespace: str, name: str, value: str) -> None:
        self._tx = tx
        self._label = namespace, name, value

    def list_newest_keys(self, before_key: int, limit: int) -> Callable[[], list[int]]:
        sql = f"{_SELECT_BY_LABEL} AND task < ? ORDER BY task DESC LIMIT ?"
        return _merge_pages([self._tx.query(sql, *self._label, before_key, limit)], limit)

    def filter_keys(self, task_keys: list[int]) -> set[int]:
        # Use a subquery per key: a planner that underestimates the label would scan all its rows.
        has_label = f"({_SELECT_BY_LABEL} AND task = r.task) IS NOT NULL"
        sql = f"SELECT task FROM a2a_task_records r WHERE task = ANY(?) AND {has_label}"
        return {task_key for (task_key,) in self._tx.query(sql, task_keys, *self._label)()}


class _StateFilter:
    """Matches tasks with one of `state_keys`, and optionally with `agent` and `label`."""

    def __init__(
        self,
        tx: Transaction,
        namespace: str,
        agent: str | None,
        state_keys: list[tuple[str, str]],
        label: tuple[str, str] | None,
    ) -> None:
        self._tx = tx
        self._label = label and _LabelFilter(tx, namespace, *label)
        select = (
            _SELECT_BY_LABEL if label else "SELECT task FROM a2a_task_records WHERE namespace = ?"
        )
        state_condition = (
            f"agent = ? AND state = ? AND {STALL_REASON} = ?" if agent else f"{STATE_KEY} = ?"
        )
        self._sql = (
            f"{select} AND {state_condition} AND {TASK_ORDER} < ?"
            f" ORDER BY {TASK_ORDER} DESC LIMIT ?"
        )
        self._index_ranges = [
            (namespace, *(label or ()), *((agent, *state_key) if agent else (" ".join(state_key),)))
            for state_key in state_keys
        ]

    def list_newest_keys(self, before_key: int, limit: int) -> Callable[[], list[int]]:
        pages = [
            self._tx.query(self._sql, *parameters, before_key, limit)
            for parameters in self._index_ranges
        ]
        return _merge_pages(pages, limit)

    def filter_keys(self, task_keys: list[int]) -> set[int]:
        """Check only the label: `task_keys` come from a filter that is otherwise identical."""
        return self._label.filter_keys(task_keys) if self._label else set(task_keys)


def _list_state_keys(
    tx: Transaction,
    namespace: str,
    state: str | None,
    agent: str | None,
    stalled: str | bool | None,
) -> list[tuple[str, str]]:
    """Return the matching `(state, stalled)` pairs that have tasks. Each is one index range."""
    scope = "namespace = ? AND agent = ?" if agent else "namespace = ?"
    sql = f"SELECT DISTINCT state, stalled FROM a2a_counts WHERE {scope} AND tasks > 0"
    return [
        (row_state, stall_reason)
        for row_state, stall_reason in tx.query(sql, namespace, *([agent] if agent else []))()
        if state in (None, row_state) and stalled in (None, stall_reason, bool(stall_reason))
    ]


def _merge_pages(pages: list[Rows], limit: int) -> Callable[[], list[int]]:
    def get_task_keys() -> list[int]:
        task_keys = (task_key for rows in pages for (task_key,) in rows())
        return sorted(task_keys, reverse=True)[:limit]

    return get_task_keys
