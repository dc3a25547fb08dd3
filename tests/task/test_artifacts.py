"""Chunks are delivered as previews, and the result comes from the agent's snapshot."""

import httpx
import pytest

from a2a_receiver import AgentError

from ..support.pushes import Webhook, build_status_body


def list_previews(webhook):
    return [(update.text, update.append) for update in webhook.updates("artifact")]


def test_lost_and_duplicate_chunks_do_not_affect_result(harness, delivered_updates):
    webhook = Webhook(harness)
    webhook.remote.chunk("a")
    webhook.remote.chunk("a").send()
    webhook.remote.chunk("b", push=False)
    webhook.remote.complete()
    assert (webhook.task.state, webhook.task.finished) == ("completed", False)
    assert "waits for one poll" in harness.receiver.explain("t").summary
    harness.drain()
    assert list_previews(webhook) == [("a", False), ("a", True), ("a", True)]
    assert (
        delivered_updates[-1].kind,
        delivered_updates[-1].task.text,
        delivered_updates[-1].task.partial,
    ) == ("finished", "aab", False)
    assert webhook.remote.chunk("late").outcome.reason == "illegal_transition"


def test_poll_before_delayed_pushes_does_not_duplicate_previews(harness):
    webhook = Webhook(harness)
    queued_pushes = [webhook.remote.chunk(text, push=False) for text in "ab"]
    harness.receiver.get("t", refresh=True)
    for push in queued_pushes:
        push.send()
    webhook.remote.complete("c")
    assert harness.receiver.wait("t").text == "abc"
    assert "".join(text for text, _ in list_previews(webhook)) == "abc"


def test_task_with_question_includes_current_artifacts(harness):
    webhook = Webhook(harness)
    webhook.remote.chunk("draft")
    webhook.remote.ask("Good?")
    assert harness.receiver.wait("t").artifacts[0].text == "draft"


def test_snapshot_pushes_emit_updates_only_for_changes(harness):
    webhook = Webhook(harness, harness.agent(whole_tasks=True))
    webhook.remote.work()
    first_push = webhook.remote.chunk("a")
    webhook.remote.chunk("b").send()
    assert first_push.send().reason == "duplicate"
    assert webhook.task.text == "ab"
    webhook.remote.artifacts["result"] = ["rewritten"]
    webhook.remote.chunk("c", artifact="other")
    webhook.remote.complete()
    assert list_previews(webhook) == [("a", False), ("b", True), ("rewritten", False), ("c", False)]
    assert [update.state for update in webhook.updates("status")] == ["submitted", "working"]
    assert harness.receiver.wait("t").text == "rewritten\nc"


def test_slow_poll_does_not_revert_snapshot_push(harness):
    webhook = Webhook(harness, harness.agent(whole_tasks=True))
    webhook.agent.intercept = lambda method, respond: (respond(), webhook.remote.chunk("a"))[0]
    assert harness.receiver.get("t", refresh=True).text == "a"


@pytest.mark.parametrize("fault", ["unavailable", "stale_snapshot"])
def test_failed_reconciliation_yields_partial_result_that_is_later_corrected(
    harness, delivered_updates, fault
):
    webhook = Webhook(harness)
    stale_response = httpx.Response(200, json={"result": webhook.remote.to_dict()})
    webhook.remote.chunk("a")
    webhook.remote.chunk("b", push=False)
    webhook.remote.complete("c")
    response = httpx.Response(503) if fault == "unavailable" else stale_response
    webhook.agent.intercept = lambda method, respond: response
    harness.advance(5)
    assert delivered_updates[-1].kind == "artifact"
    if fault == "unavailable":
        harness.advance(minutes=14)
        assert (delivered_updates[-1].reason, webhook.task.finished) == ("agent_unreachable", False)
    harness.advance(minutes=1)
    assert (
        delivered_updates[-1].kind,
        delivered_updates[-1].task.text,
        delivered_updates[-1].task.partial,
    ) == ("finished", "ac", True)
    assert "assembled from chunks" in harness.receiver.explain("t").summary

    webhook.agent.intercept = lambda method, respond: respond()
    harness.advance(hours=1)
    assert (webhook.task.text, webhook.task.partial) == ("abc", False)
    assert (
        delivered_updates[-1].kind,
        delivered_updates[-1].text,
        delivered_updates[-1].append,
    ) == ("artifact", "abc", False)
    assert len(webhook.updates("finished")) == 1


def test_many_artifacts_produce_no_duplicate_previews(harness):
    webhook = Webhook(harness)
    for index in range(100):
        webhook.remote.chunk("x", artifact=str(index))
    webhook.remote.complete(push=False)
    assert len(harness.receiver.wait("t").artifacts) == len(list_previews(webhook)) == 100


def test_mutating_returned_task_does_not_affect_later_reads(harness):
    webhook = Webhook(harness)
    artifact = {"artifactId": "a", "parts": [{"data": {"rows": [1]}}]}
    webhook.post({"id": "task-1", "status": {"state": "working"}, "artifacts": [artifact]})
    webhook.task.artifacts[0].parts[0].data.clear()
    assert webhook.task.artifacts[0].parts[0].data == {"rows": [1]}


def test_message_is_delivered_once_and_text_falls_back_to_status(harness):
    webhook = Webhook(harness)
    message = {"message": {"messageId": "m", "parts": [{"text": "By the way"}]}}
    assert [webhook.post(message).reason for _ in range(2)] == ["accepted", "duplicate"]
    assert [update.text for update in webhook.updates("message")] == ["By the way"]
    webhook.post(
        build_status_body("working", message={"parts": [{"text": "One"}, {"text": "Two"}]})
    )
    assert webhook.task.text == "One\nTwo"


def test_final_message_comes_from_snapshot(harness):
    webhook = Webhook(harness)
    webhook.remote.move("completed", "42" * 50_000, push=False)
    webhook.post(build_status_body("completed", message={"parts": [{"text": "4" * 100_000}]}))
    assert harness.receiver.wait("t").text == "42" * 50_000


def test_aborted_poll_does_not_increment_poll_failure_count(harness):
    def raise_timeout(method, respond):
        harness.sleep(0.25)
        raise httpx.ReadTimeout("request aborted")

    webhook = Webhook(harness)
    webhook.remote.chunk("full result", push=False)
    webhook.remote.complete()
    webhook.agent.intercept = raise_timeout
    for _ in range(50):
        with pytest.raises(TimeoutError):
            harness.receiver.wait("t", timeout=0.25)
        with pytest.raises(AgentError):
            harness.receiver.get("t", refresh=True)
    webhook.agent.intercept = lambda method, respond: respond()
    assert harness.receiver.wait("t").text == "full result"
