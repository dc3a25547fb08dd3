"""OpenTelemetry spans and metrics, recorded only if the application has configured an SDK.

The API is never imported first here: an application that uses tracing or metrics has imported it.
Only IDs, enumerated values and redacted agent URLs are recorded. An error is recorded by its type,
because its text may quote a message.
"""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Protocol

lazy from opentelemetry.metrics import get_meter_provider
lazy from opentelemetry.trace import get_tracer_provider

from ..outcomes import Outcome, Rejection
from ..task.record import TaskRecord
from ..task.rows import StoredUpdate, TaskIdentity
from ..task.values import Update, UpdateKind
from .attributes import (
    Attributes,
    HasBacklog,
    build_attributes,
    build_error_attributes,
    build_task_attributes,
)
lazy from . import metrics, spans


class _Task(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def agent(self) -> str: ...


_TRACE_MODULE, _METRICS_MODULE = "opentelemetry.trace", "opentelemetry.metrics"
_NULL_CONTEXT = nullcontext()
_OFFICIAL_SDK_MODULE = "opentelemetry.sdk"
_last_negative_check_at = -math.inf
_COUNTED_UPDATE_KINDS = UpdateKind.STALLED, UpdateKind.FINISHED
_current_attributes: ContextVar[Attributes | None] = ContextVar(
    "a2a_receiver_operation", default=None
)


def is_enabled() -> bool:
    """Return True if an SDK is configured.

    Querying the API costs 2% of a push's processing time. Until the official SDK is imported, a
    negative result is therefore cached for one second.
    """
    global _last_negative_check_at
    now = time.perf_counter()
    if 0 < now - _last_negative_check_at < 1 and _OFFICIAL_SDK_MODULE not in sys.modules:
        return False
    if _is_tracing_enabled() or _is_metrics_enabled():
        return True
    _last_negative_check_at = now
    return False


def trace_operation(name: str, task: _Task | None = None) -> AbstractContextManager[object]:
    """Return a context manager that records a span and a duration for the operation `name`.

    If `task` is not yet known, call `set_current_task` inside the block.
    """
    if not is_enabled():
        return _NULL_CONTEXT
    return _record_operation(name, build_task_attributes(task.id, task.agent) if task else {})


def set_current_task(task: _Task) -> None:
    """Add the attributes of `task` to the current operation."""
    if (attributes := _current_attributes.get()) is not None:
        attributes |= build_task_attributes(task.id, task.agent)


def set_a2a_attributes(values: dict[str, str | None]) -> None:
    """Add conventional attributes to the current span. The first value for a name is kept."""
    if (attributes := _current_attributes.get()) is not None:
        attributes |= {name: value for name, value in values.items() if value} | attributes


def trace_handler(update: Update, now: float) -> AbstractContextManager[object]:
    """Record the lag of `update`, and return a context manager that traces the handler call."""
    if not is_enabled():
        return _NULL_CONTEXT
    attributes = build_task_attributes(update.task_id, update.task.agent) | build_attributes(
        update_id=update.id, kind=update.kind, source=update.source, attempt=update.attempt
    )
    if _is_metrics_enabled():
        metrics.record_lag(now - update.at.timestamp(), attributes)
    return _record_operation("on_update", attributes)


def get_trace_headers() -> dict[str, str]:
    """Return the current span context as W3C headers, to send to an agent or store with a task."""
    if not (is_enabled() and _is_tracing_enabled()):
        return {}
    return spans.get_trace_headers()


def resume_trace(record: TaskRecord) -> AbstractContextManager[object]:
    """Return a context manager that activates the trace context stored in `record`."""
    if not (record.trace and _is_tracing_enabled()):
        return _NULL_CONTEXT
    return spans.resume_trace(record.trace)


def record_push(outcome: Outcome, task: TaskIdentity | None, started_at_ns: int) -> None:
    """Record a completed webhook request. Its trace is unknown until its binding is resolved."""
    attributes = build_attributes(outcome=type(outcome).__name__, reason=outcome.reason)
    attributes |= build_task_attributes(task.id, task.agent) if task else {}
    if _is_metrics_enabled():
        metrics.count_push(attributes)
    if task and _is_tracing_enabled():
        spans.record_push_span(
            attributes, task.trace, started_at_ns, is_rejected=isinstance(outcome, Rejection)
        )


def record_updates(record: TaskRecord, updates: Sequence[StoredUpdate]) -> None:
    """Count the `stalled` and `finished` updates in the committed `updates`."""
    for update in updates:
        if update.kind in _COUNTED_UPDATE_KINDS and _is_metrics_enabled():
            update_attributes = build_attributes(state=update.state, reason=update.reason or "")
            metrics.count_update(
                update.kind, build_task_attributes(record.id, record.agent) | update_attributes
            )


def observe_backlog(worker: HasBacklog) -> None:
    """Register `worker`, so that its backlog is read at each metric collection."""
    if is_enabled() and _is_metrics_enabled():
        metrics.register_worker(worker)


@contextmanager
def _record_operation(name: str, attributes: Attributes) -> Iterator[None]:
    span: AbstractContextManager[object] = _NULL_CONTEXT
    if _is_tracing_enabled():
        span = spans.start_span(name, attributes)
    started_at, context_token = time.perf_counter(), _current_attributes.set(attributes)
    with span:
        try:
            yield
        except BaseException as error:
            attributes |= build_error_attributes(error)
            raise
        finally:
            _current_attributes.reset(context_token)
            if _is_metrics_enabled():
                metrics.record_duration(name, time.perf_counter() - started_at, attributes)


def _is_tracing_enabled() -> bool:
    return _TRACE_MODULE in sys.modules and _is_sdk_provider(get_tracer_provider())


def _is_metrics_enabled() -> bool:
    return _METRICS_MODULE in sys.modules and _is_sdk_provider(get_meter_provider())


def _is_sdk_provider(provider: object) -> bool:
    """Return False for the API's default providers, which are active until an SDK is configured.

    Other libraries also import the API, so its presence does not imply an SDK.
    """
    return not type(provider).__module__.startswith((_TRACE_MODULE, _METRICS_MODULE))
