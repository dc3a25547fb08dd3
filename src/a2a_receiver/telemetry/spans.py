"""Span creation, and propagation of the trace context between processes."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .attributes import ERROR_TYPE, Attributes

_tracer = trace.get_tracer("a2a_receiver")
# The application's propagators are not used: their baggage must not reach an agent or the store.
_W3C_PROPAGATOR = TraceContextTextMapPropagator()


@contextmanager
def start_span(name: str, attributes: Attributes) -> Iterator[None]:
    """Start a span. Entries added to `attributes` inside the block are set when the span ends."""
    with _tracer.start_as_current_span(
        f"a2a {name}",
        kind=trace.SpanKind.CONSUMER if name == "on_update" else trace.SpanKind.CLIENT,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as current_span:
        try:
            yield
        finally:
            current_span.set_attributes(attributes)
            if ERROR_TYPE in attributes:
                current_span.set_status(trace.StatusCode.ERROR)


def record_push_span(
    attributes: Attributes,
    parent_headers: dict[str, str] | None,
    started_at_ns: int,
    *,
    is_rejected: bool,
) -> None:
    """Record a span from `started_at_ns` to now, linked to the web server's request span."""
    request_context = trace.get_current_span().get_span_context()
    push_span = _tracer.start_span(
        "a2a push",
        context=_W3C_PROPAGATOR.extract(parent_headers) if parent_headers else None,
        kind=trace.SpanKind.CONSUMER,
        attributes=attributes,
        links=[trace.Link(request_context)] if parent_headers and request_context.is_valid else [],
        start_time=started_at_ns,
    )
    if is_rejected:
        push_span.set_status(trace.StatusCode.ERROR)
    push_span.end()


def get_trace_headers() -> dict[str, str]:
    carrier: dict[str, str] = {}
    _W3C_PROPAGATOR.inject(carrier)
    return carrier


@contextmanager
def resume_trace(parent_headers: dict[str, str]) -> Iterator[None]:
    context_token = context.attach(_W3C_PROPAGATOR.extract(parent_headers))
    try:
        yield
    finally:
        context.detach(context_token)
