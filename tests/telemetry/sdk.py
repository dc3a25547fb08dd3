"""OpenTelemetry's SDK with in-memory exporters. Only the tests' child processes import it."""

import json
from types import SimpleNamespace

state = SimpleNamespace()


def configure_sdk():
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider
    from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    delta_temporality = dict.fromkeys([Counter, Histogram], AggregationTemporality.DELTA)
    state.span_exporter = InMemorySpanExporter()
    state.metric_reader = InMemoryMetricReader(delta_temporality)
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(state.span_exporter))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([state.metric_reader]))
    state.start_span = trace.get_tracer("application").start_as_current_span


def capture_telemetry(function, *arguments):
    """Call `function`, and return its result, spans and metrics as JSON-compatible values."""
    state.span_exporter.clear()
    result = function(*arguments)
    spans = [json.loads(span.to_json()) for span in state.span_exporter.get_finished_spans()]
    return SimpleNamespace(result=result, spans=spans, metrics=collect_metrics())


def collect_metrics():
    """Return the data points of each metric, with their attributes merged into each point."""
    data = state.metric_reader.get_metrics_data()
    return {
        metric["name"].removeprefix("a2a_receiver."): [
            point
            | {name.removeprefix("a2a_receiver."): value for name, value in attributes.items()}
            for point in metric["data"]["data_points"]
            for attributes in [point["attributes"]]
        ]
        for resource in (json.loads(data.to_json())["resource_metrics"] if data else ())
        for scope in resource["scope_metrics"]
        for metric in scope["metrics"]
    }
