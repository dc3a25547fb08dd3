from email.utils import formatdate
from itertools import accumulate, pairwise

import httpx
import pytest

from a2a_receiver import AgentError, Settings
from a2a_receiver.testing import Harness

from ..support.pushes import Webhook


def record_poll_intervals(harness, agent, response=None):
    timestamps = [harness.now]

    def intercept(name, respond):
        if name != "GetTask":
            return respond()
        timestamps.append(harness.now)
        return response or respond()

    agent.intercept = intercept
    return lambda: [later - earlier for earlier, later in pairwise(timestamps)]


def approximate_intervals(*seconds):
    return pytest.approx(list(seconds), rel=0.11)


def test_poll_interval_without_pushes_is_one_tenth_of_task_age(harness):
    agent = harness.agent(pushes=False)
    get_intervals = record_poll_intervals(harness, agent)
    harness.receiver.send(agent.url, "Do it")
    harness.advance(minutes=10)
    ages = [0, *accumulate(get_intervals())][:-1]
    assert get_intervals() == approximate_intervals(*(min(max(age / 10, 0.5), 30) for age in ages))
    assert all(
        interval <= max(age / 10, 0.5) for age, interval in zip(ages, get_intervals(), strict=True)
    )


def test_poll_interval_with_pushes_is_half_of_task_age_then_doubles(harness):
    get_intervals = record_poll_intervals(harness, Webhook(harness).agent)
    harness.advance(minutes=30)
    ages = [0, *accumulate(get_intervals())]
    initial_ages = [age for age in ages if age < 60]
    assert get_intervals()[: len(initial_ages)] == approximate_intervals(
        *(max(age / 2, 2) for age in initial_ages)
    )
    assert get_intervals()[len(initial_ages) :][:5] == approximate_intervals(60, 120, 240, 300, 300)


@pytest.mark.parametrize("push_interval", [1, 3, 5, 8])
def test_one_hour_of_pushes_causes_at_most_five_polls(harness, push_interval):
    webhook = Webhook(harness)
    for _ in range(3600 // push_interval):
        harness.advance(push_interval)
        webhook.remote.work()
    assert webhook.agent.requests.count("GetTask") <= 5


def test_scheduled_polls_are_rate_limited_and_reconciliation_has_priority():
    with Harness(settings=Settings(poll_rate=5)) as harness:
        agent = harness.agent()
        webhooks = [Webhook(harness, agent, str(index)) for index in range(50)]
        harness.sleep(10)
        harness.receiver.tick(budget=4)
        assert 20 <= agent.requests.count("GetTask") <= 25
        webhooks[0].remote.complete()
        started_at = harness.now
        harness.receiver.tick(budget=0.01)
        assert (webhooks[0].task.finished, harness.now) == (True, started_at)


def test_failed_refresh_preserves_earlier_retry_after(harness):
    webhook = Webhook(harness)
    for response in (httpx.Response(429, headers={"Retry-After": "200"}), httpx.Response(500)):
        get_intervals = record_poll_intervals(harness, webhook.agent, response)
        with pytest.raises(AgentError):
            harness.receiver.get("t", refresh=True)
    harness.advance(199)
    assert get_intervals() == [0]


def test_poll_interval_is_long_during_question_and_short_after_reply(harness):
    agent = harness.agent(pushes=False)
    agent.on_message = lambda remote, text: text == "Do it" and remote.ask("Sure?")
    get_intervals = record_poll_intervals(harness, agent)
    harness.receiver.send(agent.url, "Do it", id="t")
    harness.advance(100)
    assert get_intervals() == approximate_intervals(30, 60)
    harness.receiver.reply("t", "Yes")
    harness.advance(0.5)
    assert len(get_intervals()) == 3


def test_simultaneous_tasks_have_distinct_poll_times(harness):
    agent = harness.agent()
    for index in range(10):
        Webhook(harness, agent, f"task {index}")
    assert (
        len({harness.receiver.explain(task.id).next_poll for task in harness.receiver.tasks()})
        == 10
    )


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_delays_next_poll(harness, as_date):
    webhook = Webhook(harness)
    value = formatdate(harness.now + 200, usegmt=True) if as_date else "200"
    get_intervals = record_poll_intervals(
        harness, webhook.agent, httpx.Response(429, headers={"Retry-After": value})
    )
    with pytest.raises(AgentError):
        harness.receiver.get("t", refresh=True)
    webhook.post(b"refused")
    harness.advance(200.5)
    assert get_intervals()[:2] == approximate_intervals(0, 200)


@pytest.mark.parametrize(
    ("response", "reason", "summary"),
    [
        (httpx.Response(503), "agent_unreachable", "polls have failed"),
        (
            httpx.Response(200, json={"result": {"id": "x", "status": {}}}),
            "agent_unreachable",
            "failed",
        ),
        (httpx.Response(200, json={"error": {"code": -32001}}), "task_not_found", "its owner"),
    ],
)
def test_poll_failures_stall_once_and_back_off_without_failing_task(
    harness, delivered_updates, caplog, response, reason, summary
):
    webhook = Webhook(harness)
    get_intervals = record_poll_intervals(harness, webhook.agent, response)
    harness.advance(days=1)
    assert [update.reason for update in delivered_updates if update.kind == "stalled"] == [reason]
    assert (webhook.task.state, webhook.task.stalled) == ("submitted", reason)
    assert get_intervals()[-1:] == approximate_intervals(300)
    assert caplog.text.count(reason) == 1
    assert summary in harness.receiver.explain("t").summary

    record_poll_intervals(harness, webhook.agent)
    harness.advance(minutes=6)
    assert webhook.task.stalled != reason


def test_one_hour_without_progress_stalls_unless_question_is_open(harness):
    idle_webhook, question_webhook = Webhook(harness, id="idle"), Webhook(harness, id="asking")
    question_webhook.remote.ask("Sure?")
    harness.advance(minutes=59)
    assert idle_webhook.task.stalled is None
    harness.advance(hours=3)
    assert [update.reason for update in idle_webhook.updates("stalled")] == ["no_progress"]
    assert question_webhook.task.stalled is None
    idle_webhook.remote.work()
    assert idle_webhook.task.stalled is None


def test_poll_uses_new_endpoint_after_card_changes(harness):
    old_agent, new_agent = (
        harness.agent("https://a.test/v1", pushes=False),
        harness.agent("https://a.test/v2"),
    )
    harness.receiver.send(old_agent.url, "Do it", id="t")
    old_agent.card = new_agent.card
    old_agent.go_down("rpc")
    new_agent.start_task().complete("report")
    assert harness.receiver.wait("t", timeout=120).text == "report"


def test_tick_returns_next_due_time_and_respects_budget():
    with Harness() as harness:
        assert harness.receiver.tick() is None
        webhook = Webhook(harness)
        assert 2 <= harness.receiver.tick() <= 2.2
        webhook.remote.complete()
        assert harness.receiver.tick(budget=0) == 0
        assert not webhook.task.finished
        assert harness.receiver.tick(budget=1) == 7 * 24 * 3600


def test_tick_returns_next_poll_time_after_deliveries():
    handled_updates = []
    with Harness(handled_updates.append) as harness:
        for task_id in "abc":
            Webhook(harness, id=task_id)
        assert 2 <= harness.receiver.tick() <= 2.2
        assert {update.task_id for update in handled_updates} == set("abc")


def test_tick_runs_jobs_created_by_handler():
    def start_second_task(update):
        handled_task_ids.append(update.task_id)
        if handled_task_ids == ["first"]:
            Webhook(harness, id="second").remote.complete()

    handled_task_ids = []
    with Harness(start_second_task) as harness:
        Webhook(harness, id="first")
        harness.receiver.tick()
        assert "second" in handled_task_ids


def test_tick_discards_jobs_of_task_forgotten_by_handler():
    with Harness(lambda update: harness.receiver.forget("t")) as harness:
        Webhook(harness)
        assert harness.receiver.tick() is None


def test_explain_reports_timestamps_errors_and_undelivered_count(harness):
    webhook = Webhook(harness)
    webhook.post(b"{")
    webhook.agent.go_down()
    harness.drain()
    webhook.remote.work()
    explanation = harness.receiver.explain("t")
    assert explanation.last_push.timestamp() == explanation.last_poll.timestamp() == harness.now
    assert explanation.next_poll > explanation.last_poll
    assert "invalid_json" in explanation.last_refusal
    assert "ConnectError" in explanation.last_error
    assert "undelivered updates: 1" in str(explanation)


def test_agent_that_exhausts_tick_budget_does_not_starve_other_agents(harness):
    def simulate_timeout(name, respond):
        harness.sleep(1)
        raise httpx.ReadTimeout("read timed out")

    slow_webhook, fast_webhook = Webhook(harness, id="slow"), Webhook(harness, id="quick")
    harness.drain()
    slow_webhook.agent.intercept = simulate_timeout
    for webhook in (slow_webhook, fast_webhook):
        webhook.remote.complete()
    for _ in range(2):
        harness.receiver.tick(budget=1)
    assert fast_webhook.task.finished
