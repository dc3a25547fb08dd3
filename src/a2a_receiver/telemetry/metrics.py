"""Metric instruments. None has a task ID dimension, so cardinality does not grow with traffic."""

import os
from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

from opentelemetry.metrics import CallbackOptions, Histogram, Observation, get_meter

from ..errors import StoreError
from ..task.values import UpdateKind
from .attributes import ERROR_TYPE, Attributes, HasBacklog, build_attributes

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_DIMENSIONS = {ERROR_TYPE, *build_attributes(agent="", outcome="", reason="", state="", kind="")}

_meter = get_meter("a2a_receiver")
_worker_pids = WeakKeyDictionary[HasBacklog, int]()
"""Maps each worker to its process ID, because a forked child must not use inherited workers."""


def count_push(attributes: Attributes) -> None:
    _push_counter.add(1, _select_dimensions(attributes))


def count_update(kind: UpdateKind, attributes: Attributes) -> None:
    counter = _stall_counter if kind is UpdateKind.STALLED else _finished_counter
    counter.add(1, _select_dimensions(attributes))


def record_duration(operation: str, seconds: float, attributes: Attributes) -> None:
    _duration_histogram.record(
        seconds, _select_dimensions(attributes) | build_attributes(operation=operation)
    )


def record_lag(seconds: float, attributes: Attributes) -> None:
    _lag_histogram.record(max(0, seconds), _select_dimensions(attributes))


def register_worker(worker: HasBacklog) -> None:
    _worker_pids[worker] = os.getpid()


def _read_backlog(_: CallbackOptions) -> Iterator[Observation]:
    for reference in _worker_pids.keyrefs():
        if (worker := reference()) and _worker_pids[worker] == os.getpid():
            # The worker logs store errors. The backlog is unknown, so report no data point.
            with suppress(StoreError):
                namespace, counts = worker.count_backlog()
                for job_kind, job_count in counts.items():
                    yield Observation(
                        job_count, build_attributes(namespace=namespace, job=job_kind)
                    )


def _select_dimensions(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if name in _DIMENSIONS}


def _create_seconds_histogram(name: str, description: str) -> Histogram:
    try:
        return _meter.create_histogram(
            name, "s", description, explicit_bucket_boundaries_advisory=_BUCKETS
        )
    except TypeError:  # Without the `otel` extra, the installed API may be older than 1.30.
        return _meter.create_histogram(name, "s", description)


_push_counter = _meter.create_counter(
    "a2a_receiver.pushes", "{push}", "Webhook requests, by outcome."
)
_stall_counter = _meter.create_counter("a2a_receiver.stalls", "{stall}", "Stalls, by reason.")
_finished_counter = _meter.create_counter(
    "a2a_receiver.finished", "{task}", "Finished tasks, by terminal state."
)
_duration_histogram = _create_seconds_histogram(
    "a2a_receiver.duration", "Duration of sends, replies, cancels, polls and handler calls."
)
_lag_histogram = _create_seconds_histogram(
    "a2a_receiver.lag", "Time from storing an update to calling the handler with it."
)
_meter.create_observable_gauge(
    "a2a_receiver.backlog", [_read_backlog], "{task}", "Tasks with a waiting job, by job kind."
)
