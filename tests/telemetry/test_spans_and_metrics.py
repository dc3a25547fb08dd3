import asyncio
import json
from contextlib import suppress
from types import SimpleNamespace

import pytest

from a2a_receiver import AgentError, AsyncReceiver, Receiver
from a2a_receiver.testing import Harness

from ..package.conftest import run_python
from ..sdks.launch import ROOT
from ..support import stub_agent
from ..support.pushes import TOKEN_HEADER, Webhook, build_status_body
from . import sdk

URL = "https://receiver.test/a2a"


def start_span(name):
    return sdk.state.start_span(name)


def filter_spans(name, spans):
    return [span for span in spans if span["name"] == name]


def get_span_id(span):
    return span["context"]["span_id"]


def send_task(is_async, store, agent):
    from opentelemetry import baggage, context

    async def run_async():
        async with AsyncReceiver(URL, store=store) as receiver:
            await receiver.send(agent, "Go", id="t")

    context_token = context.attach(baggage.set_baggage("user", "private"))
    with start_span("checkout"):
        if is_async:
            asyncio.run(run_async())
        else:
            with Receiver(URL, store=store) as receiver:
                receiver.send(agent, "Go", id="t")
    context.detach(context_token)


def receive_push(is_async, store, config):
    push = config["id"], {TOKEN_HEADER: config["token"]}, build_status_body("completed")

    def on_update(update):
        with start_span(f"application work on {update.kind}"):
            pass

    async def run_async():
        async with AsyncReceiver(URL, store=store, on_update=on_update) as receiver:
            with start_span("POST"):
                await receiver.handle(*push)
            await receiver.wait("t", timeout=20)

    if is_async:
        return asyncio.run(run_async())
    with Receiver(URL, store=store, on_update=on_update) as receiver:
        with start_span("POST"):
            receiver.handle(*push)
        receiver.wait("t", timeout=20)
    return None


@pytest.mark.parametrize("is_async", [False, True])
def test_caller_send_push_and_handler_share_one_trace_across_processes(
    capture_telemetry, capture_in_second_process, is_async, store, agent, monkeypatch
):
    def record_headers(request, endpoint, respond=stub_agent.StubAgentHandler.answer):
        rpc_headers.extend([request.headers] if endpoint == "rpc" else [])
        respond(request, endpoint)

    rpc_headers = []
    monkeypatch.setattr(stub_agent.StubAgentHandler, "answer", record_headers)
    sender_spans = capture_telemetry(send_task, is_async, store, agent.url).spans
    agent.responders["rpc"] = stub_agent.build_task_responder("completed")
    config = json.loads(agent.request_bodies[1])["params"]["pushNotificationConfig"]
    receiver_spans = capture_in_second_process(receive_push, is_async, store, config).spans

    [caller_span] = filter_spans("checkout", sender_spans)
    [send_span] = filter_spans("a2a send", sender_spans)
    [request_span] = filter_spans("POST", receiver_spans)
    [push_span] = filter_spans("a2a push", receiver_spans)
    poll_span = filter_spans("a2a poll", receiver_spans)[-1]
    [application_span] = filter_spans("application work on finished", receiver_spans)
    handler_span = filter_spans("a2a on_update", receiver_spans)[-1]
    assert send_span["parent_id"] == get_span_id(caller_span)
    assert {span["parent_id"] for span in (push_span, poll_span, handler_span)} == {
        get_span_id(send_span)
    }
    assert application_span["parent_id"] == get_span_id(handler_span)
    trace_id = caller_span["context"]["trace_id"]
    assert {
        span["context"]["trace_id"]
        for span in (send_span, push_span, poll_span, handler_span, application_span)
    } == {trace_id}
    assert [link["context"]["span_id"] for link in push_span["links"]] == [
        get_span_id(request_span)
    ]
    for span in (send_span, push_span, poll_span, handler_span):
        assert span["attributes"]["a2a_receiver.task_id"] == "t"
        assert span["attributes"]["a2a_receiver.agent"] == agent.url

    assert send_span["attributes"]["a2a.method.name"] == "SendMessage"
    assert {
        name: poll_span["attributes"][f"a2a.{name}"]
        for name in ("method.name", "task.state", "protocol.version")
    } == {"method.name": "GetTask", "task.state": "completed", "protocol.version": "0.3"}
    assert send_span["attributes"]["a2a.task.id"] == poll_span["attributes"]["a2a.task.id"]

    trace_parents = [
        tuple(f"0x{hex_id}" for hex_id in headers["traceparent"].split("-")[1:3])
        for headers in rpc_headers
    ]
    assert trace_parents[0] == (trace_id, get_span_id(send_span))
    assert (trace_id, get_span_id(poll_span)) in trace_parents
    assert not any("baggage" in headers for headers in rpc_headers)


def run_failure_scenario():
    def on_update(update):
        if update.kind == "question" and update.attempt == 1:
            raise LookupError(update.text)
        if update.kind == "question":
            harness.receiver.reply(update.task_id, "SECRET answer", to=update.id)

    with Harness(on_update) as harness:
        agent = harness.agent("https://agent.test")
        url = f"{agent.url}?key=SECRET"
        with start_span("checkout"):
            webhook = Webhook(harness, SimpleNamespace(url=url, task=agent.task))
        webhook.post(build_status_body(), {TOKEN_HEADER: "SECRET"})
        webhook.post(b"SECRET")
        harness.receiver.handle("SECRET", {}, b"")
        webhook.remote.ask("SECRET question")
        harness.sleep(7)
        with suppress(LookupError):
            harness.advance(seconds=2)
        agent.go_down()
        with suppress(AgentError):
            harness.receiver.send(url, "SECRET", data="SECRET", labels={"a": "SECRET"})
        harness.advance(minutes=30)
        agent.come_back()
        harness.receiver.cancel("t")
        harness.drain()
        return webhook.config["token"]


@pytest.fixture(scope="module")
def failure_telemetry(capture_telemetry):
    return capture_telemetry(run_failure_scenario)


def test_secrets_and_message_text_are_not_recorded(failure_telemetry):
    recorded = json.dumps([failure_telemetry.spans, failure_telemetry.metrics])
    assert "https://agent.test" in recorded
    assert "SECRET" not in recorded
    assert failure_telemetry.result not in recorded


def test_failed_spans_record_error_type_or_reason(failure_telemetry):
    def get_failure_cause(attributes):
        return attributes.get("error.type") or attributes["a2a_receiver.reason"]

    failed_spans = [
        span for span in failure_telemetry.spans if span["status"]["status_code"] == "ERROR"
    ]
    assert {(span["name"], get_failure_cause(span["attributes"])) for span in failed_spans} == {
        ("a2a push", "bad_token"),
        ("a2a push", "invalid_json"),
        ("a2a on_update", "LookupError"),
        ("a2a send", "AgentError"),
        ("a2a poll", "AgentError"),
    }
    trace_id = filter_spans("checkout", failure_telemetry.spans)[0]["context"]["trace_id"]
    assert {
        span["context"]["trace_id"] for span in filter_spans("a2a push", failure_telemetry.spans)
    } == {trace_id}
    [reply] = filter_spans("a2a reply", failure_telemetry.spans)
    assert reply["parent_id"] in map(
        get_span_id, filter_spans("a2a on_update", failure_telemetry.spans)
    )


def test_metrics_record_outcomes_stalls_and_lag(failure_telemetry):
    metrics = failure_telemetry.metrics
    push_counts = {
        (point["outcome"], point["reason"]): point["value"] for point in metrics["pushes"]
    }
    assert (
        push_counts["Invalid", "bad_token"] == push_counts["PolicyRejected", "unknown_binding"] == 1
    )
    assert push_counts["Accepted", "accepted"] > 1
    assert [(point["reason"], point["value"]) for point in metrics["stalls"]] == [
        ("agent_unreachable", 1)
    ]
    assert [(point["state"], point["value"]) for point in metrics["finished"]] == [("canceled", 1)]
    operations = {(point["operation"], point.get("error.type")) for point in metrics["duration"]}
    assert {("send", None), ("send", "AgentError"), ("cancel", None), ("reply", None)} < operations
    [lag] = [point for point in metrics["lag"] if point["kind"] == "question"]
    assert (round(lag["min"]), round(lag["max"])) == (7, 8)
    assert not any("task_id" in point for points in metrics.values() for point in points)


def sample_backlog(store):
    def on_update(update):
        if should_raise:
            raise LookupError

    def read_backlog():
        points = sdk.collect_metrics().get("backlog", ())
        readings.append({point["job"]: point["value"] for point in points if point["value"]})

    readings, should_raise = [], True
    with Harness(on_update, store=store) as harness:
        agent = harness.agent(pushes=False)
        for task_id in "abc":
            harness.receiver.send(agent.url, "Go", id=task_id)
        with suppress(LookupError):
            harness.drain()
        read_backlog()
        harness.sleep(60)
        read_backlog()
        with harness.store_down():
            read_backlog()
        should_raise = False
        harness.drain()
        read_backlog()
    return readings


def test_backlog_gauge_is_read_from_store(capture_telemetry, store):
    captured = capture_telemetry(sample_backlog, store)
    assert captured.result == [{"deliver": 3}, {"deliver": 3, "poll": 3}, {}, {}]
    assert "backlog" not in captured.metrics  # The receiver has closed.


NO_SDK_SCRIPT = """
import sys
from a2a_receiver.testing import Harness

def run_task():
    with Harness(lambda update: None) as harness:
        agent = harness.agent()
        harness.receiver.send(agent.url, "Go", id="t")
        agent.task("t").complete()
        harness.drain()
        print(harness.receiver.get("t").state, *sorted(set(sys.modules) & {
            "opentelemetry", "django", "a2a_receiver.telemetry.spans",
            "a2a_receiver.telemetry.metrics",
        }))

run_task()
import opentelemetry.trace, opentelemetry.metrics, django.db
run_task()
"""


def test_telemetry_modules_are_not_imported_without_sdk():
    assert (
        run_python("-c", NO_SDK_SCRIPT, cwd=ROOT) == "completed\ncompleted django opentelemetry\n"
    )
