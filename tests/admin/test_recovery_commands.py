"""Tests of `Admin.skip`, `redeliver` and `abandon`, including races with the worker."""

import httpx
import pytest

from a2a_receiver import DispatchUnknown, Settings, TaskExists
from a2a_receiver.admin import NotApplicable

from .conftest import FakeApplication


def test_failing_update_is_reported_skipped_and_redelivered(application, admin):
    application.failing_text = "two"
    application.start_task("bad", "one", "two", "three")
    application.run_worker(4)

    stats, report = admin.stats(), admin.show("bad")
    assert not stats.is_healthy and stats.handlers == (report.handler,)
    assert (stats.undelivered.count, stats.undelivered.is_exact) == (2, True)
    assert (report.handler.attempts, report.handler.error) == (3, "LookupError 'no such customer'")
    undelivered_steps = [step for step in report.timeline if not step.is_delivered]
    assert [step.text for step in undelivered_steps] == ["two", "three"]
    assert report.handler.update_id == undelivered_steps[0].id
    assert stats.undelivered.oldest == undelivered_steps[0].at

    assert [step.text for step in admin.skip("bad")] == ["two"]
    with pytest.raises(NotApplicable, match="no failing or hanging handler"):
        admin.skip("bad")
    application.advance_past_real_time()
    assert application.delivered_texts == ["one", "three"]
    assert admin.stats().is_healthy

    application.failing_text = None
    admin.redeliver("bad", start=undelivered_steps[0].id)
    application.run_worker()
    assert application.delivered_texts == ["one", "three", "two", "three"]
    assert len(admin.redeliver("bad")) == 4
    application.run_worker()
    assert application.delivered_texts[4:] == ["", "one", "two", "three"]


def test_skipping_hanging_delivery_unblocks_later_updates_immediately(store, admin):
    application = FakeApplication(store, Settings(lease=3600))

    def skip_hanging_delivery():
        (failure,) = admin.stats().handlers
        assert failure.hanging_since and failure.attempts == 1
        admin.skip("t")
        other_application.harness.sleep(5)
        other_application.run_worker()
        assert other_application.delivered_texts == ["two"]

    other_application = FakeApplication(store)
    with application.harness, other_application.harness:
        application.start_task("t", "one", "two")
        application.callbacks["one"], application.failing_text = skip_hanging_delivery, "one"
        application.run_worker()
    report = admin.show("t")
    assert not application.callbacks and other_application.delivered_texts == ["two"]
    assert (report.handler, report.explanation.undelivered_updates) == (None, 0)


def test_error_on_skipped_update_is_not_attributed_to_next_update(application, admin):
    webhook, handler_failures = application.start_task("t", "one", "two", "three"), []
    application.failing_text = "two"
    application.callbacks["two"] = lambda: admin.skip("t", through=webhook.updates()[2].id)
    application.callbacks["three"] = lambda: handler_failures.append(admin.show("t").handler)
    application.advance_past_real_time()
    assert (application.delivered_texts, handler_failures) == (["one", "three"], [None])


@pytest.mark.parametrize("was_skipped", [False, True])
def test_running_delivery_does_not_undo_redelivery(application, admin, was_skipped):
    def redeliver_updates():
        if was_skipped:  # `skip` revokes the lease, but the delivery keeps running.
            admin.skip("t", through=webhook.updates()[1].id)
        admin.redeliver("t")

    application.advance_past_real_time()
    webhook = application.start_task("t", "one", "two")
    application.callbacks["one"] = redeliver_updates
    application.harness.drain()
    assert application.delivered_texts == ["one", "two", "", "one", "two"]


def test_unreconciled_question_cannot_be_skipped(application, admin):
    webhook = application.start_task("t")
    application.agent.go_down()
    webhook.remote.ask("Which?")
    application.run_worker()
    with pytest.raises(NotApplicable, match="blocked until the task is reconciled"):
        admin.skip("t", through=webhook.updates("question")[0].id)
    application.agent.come_back()
    application.advance_past_real_time()
    assert application.delivered_texts == ["Which?"]


def test_update_id_must_belong_to_task_and_be_in_range(application, admin):
    other_webhook = application.start_task("other")
    webhook = application.start_task("t", "one", "two")
    first_update, _, last_update = webhook.updates()
    with pytest.raises(ValueError, match="not the id of an update"):
        admin.skip("t", through=other_webhook.updates()[0].id)
    with pytest.raises(NotApplicable, match="already"):
        admin.skip("t", through=first_update.id)
    with pytest.raises(NotApplicable, match="not yet"):
        admin.redeliver("t", start=last_update.id)
    assert [step.text for step in admin.skip("t", through=last_update.id)] == ["one", "two"]


def test_abandoned_task_stays_failed_and_is_never_resent(application, admin):
    webhook = application.start_task("t")
    assert admin.abandon("t").failure_reason == admin.abandon("t").failure_reason == "abandoned"
    application.agent.requests.clear()
    webhook.remote.complete("too late")
    application.advance_past_real_time()
    assert (webhook.task.state, webhook.task.text) == ("failed", "")
    assert application.delivered_texts == ["An operator abandoned the task."]
    for days in (0, 8):  # Before and after the task is pruned.
        application.harness.advance(days=days)
        with pytest.raises(TaskExists):
            application.harness.receiver.send(application.agent.url, "Do it", id="t")
    assert application.agent.requests == []


def test_finished_task_cannot_be_abandoned(application, admin):
    application.start_task("t").remote.complete()
    application.run_worker()
    with pytest.raises(NotApplicable, match="finished as completed"):
        admin.abandon("t")


@pytest.mark.parametrize("response_kind", ["accepted", "rejected", "lost"])
def test_abandon_during_send_keeps_id_reserved_for_any_response(application, admin, response_kind):
    def intercept(name, respond):
        if name == "SendMessage":
            admin.abandon("t")
            if response_kind == "rejected":
                return httpx.Response(401)
        return respond()

    application.agent.intercept = intercept
    if response_kind == "lost":
        application.agent.lose_response()
    assert (
        application.harness.receiver.send(application.agent.url, "Do it", id="t").failure_reason
        == "abandoned"
    )
    application.advance_past_real_time()
    with pytest.raises(TaskExists):
        application.harness.receiver.send(application.agent.url, "Do it", id="t")
    assert application.agent.requests.count("SendMessage") == 1


def test_retry_of_abandoned_send_with_unknown_outcome_raises_task_exists(application, admin):
    agent = application.harness.agent(pushes=False)
    agent.lose_response()
    with pytest.raises(DispatchUnknown):
        application.harness.receiver.send(agent.url, "Do it", id="t")
    assert admin.abandon("t").stalled is None
    with pytest.raises(TaskExists, match="abandoned"):
        application.harness.receiver.send(agent.url, "Do it", id="t")
    assert len(agent.tasks) == 1
