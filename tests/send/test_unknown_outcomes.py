"""A message with an unknown outcome is searched for on the agent, and a retry sends nothing."""

import httpx
import pytest

from a2a_receiver import DispatchUnknown, Message, Part
from a2a_receiver.testing import Harness


@pytest.fixture
def fake_agent(harness):
    return harness.agent(pushes=False)


def send_with_lost_response(harness, agent, message="Do it", **options):
    agent.lose_response()
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(agent.url, message, id="t", **options)


def drop_send_requests(agent):
    def drop_request(name, respond):
        if name == "SendMessage":
            raise httpx.ReadError("request dropped")
        return respond()

    agent.intercept = drop_request


def restart_after_send(harness, agent):
    def respond_and_restart(name, respond):
        response = respond()
        if name == "SendMessage":
            harness.restart()
        return response

    agent.intercept = respond_and_restart


def start_task_with_question(harness, agent):
    harness.receiver.send(agent.url, "Do it", id="t")
    agent.task("t").ask("Approve?")
    harness.receiver.wait("t")
    return agent.task("t")


@pytest.mark.parametrize("restart", [False, True])
def test_unknown_dispatch_is_recovered_and_finishes(
    harness, delivered_updates, fake_agent, restart
):
    send_with_lost_response(harness, fake_agent)
    if restart:
        harness.restart()
    fake_agent.task("t").complete("report")
    harness.drain()
    assert [update.reason or update.kind for update in delivered_updates] == [
        "dispatch_unknown",
        "artifact",
        "finished",
    ]
    task = harness.receiver.send(fake_agent.url, "Do it", id="t")
    assert (task.text, task.stalled, len(fake_agent.tasks)) == ("report", None, 1)


def test_send_from_killed_process_is_recovered_after_lease_expires(harness, fake_agent):
    restart_after_send(harness, fake_agent)
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(fake_agent.url, "Do it", id="t")
    fake_agent.task("t").complete("report")
    assert harness.receiver.wait("t", timeout=31).text == "report"


def test_search_ignores_other_tasks_with_same_text(harness, fake_agent):
    fake_agent.start_task("Do it")
    send_with_lost_response(harness, fake_agent)
    fake_agent.start_task("Do it")
    harness.drain()
    assert harness.receiver.get("t").remote_id == "task-2"


def test_search_without_match_stops_and_outcome_stays_unknown(harness, fake_agent):
    fake_agent.start_task("Do it")
    drop_send_requests(fake_agent)
    with pytest.raises(DispatchUnknown):
        harness.receiver.send(fake_agent.url, "Do it", id="t")
    harness.advance(days=1)
    task = harness.receiver.get("t")
    assert (task.remote_id, task.stalled, task.finished) == (None, "dispatch_unknown", False)
    assert fake_agent.requests.count("SendMessage") == 1
    assert 2 < fake_agent.requests.count("ListTasks") < 30


@pytest.mark.parametrize(
    ("text", "expected_remote_id"), [("Something else", "task-2"), ("Do it", None)]
)
def test_search_with_duplicate_message_id_matches_only_unique_text(
    harness, fake_agent, text, expected_remote_id
):
    harness.receiver.send(
        fake_agent.url, Message(message_id="1", parts=[Part(text=text)]), id="earlier"
    )
    send_with_lost_response(
        harness, fake_agent, Message(message_id="1", parts=[Part(text="Do it")])
    )
    harness.advance(60)
    assert harness.receiver.get("t").remote_id == expected_remote_id


def test_search_finds_task_among_multiple_pages(harness, fake_agent):
    send_with_lost_response(harness, fake_agent)
    for _ in range(250):
        fake_agent.start_task("Do it")
    harness.drain()
    assert harness.receiver.get("t").remote_id == "task-1"


def test_search_filters_by_context_id(harness, fake_agent):
    send_with_lost_response(harness, fake_agent, context_id="context-1")
    for _ in range(250):
        fake_agent.start_task("Do it")
    harness.drain()
    assert (harness.receiver.get("t").remote_id, fake_agent.requests.count("ListTasks")) == (
        "task-1",
        1,
    )


def test_search_resumes_after_outage(harness, fake_agent):
    send_with_lost_response(harness, fake_agent)
    fake_agent.go_down()
    harness.advance(hours=3)
    fake_agent.come_back()
    fake_agent.task("t").complete("report")
    assert harness.receiver.wait("t", timeout=301).text == "report"


def test_unsupported_list_tasks_is_not_retried_until_search_expires(harness):
    agent = harness.agent(pushes=False, lists_tasks=False)
    send_with_lost_response(harness, agent)
    harness.advance(minutes=59)
    assert agent.requests.count("ListTasks") == 1
    assert harness.receiver.get("t").stalled == "dispatch_unknown"


def test_cancel_is_deferred_until_task_is_recovered(harness, fake_agent):
    send_with_lost_response(harness, fake_agent)
    harness.receiver.cancel("t")
    assert harness.receiver.wait("t", timeout=1).state == "canceled"


@pytest.mark.parametrize("fault", ["response", "restart", "kill"])
def test_reply_with_unknown_outcome_is_confirmed_from_history(harness, fake_agent, fault):
    remote = start_task_with_question(harness, fake_agent)
    restart_after_send(harness, fake_agent) if fault == "kill" else fake_agent.lose_response()
    with pytest.raises(DispatchUnknown):
        harness.receiver.reply("t", "Yes")
    if fault == "restart":
        harness.restart()
    harness.advance(31 if fault == "kill" else 0)
    task = harness.receiver.reply("t", "Yes")
    assert (task.state, task.stalled, task.question) == ("input_required", None, None)
    assert remote.received == ["Do it", "Yes"]


def test_dropped_reply_request_keeps_unknown_outcome(harness, fake_agent):
    remote = start_task_with_question(harness, fake_agent)
    drop_send_requests(fake_agent)
    for _ in range(2):
        with pytest.raises(DispatchUnknown):
            harness.receiver.reply("t", "Yes")
        harness.advance(minutes=40)
    assert harness.receiver.get("t").stalled == "dispatch_unknown"
    assert (remote.received, fake_agent.requests.count("SendMessage")) == (["Do it"], 2)


def test_late_push_does_not_permanently_clear_dispatch_unknown_stall(harness):
    agent = harness.agent()
    agent.timestamp = lambda: None
    remote = agent.task(harness.receiver.send(agent.url, "Do it", id="t").id)
    late_push = remote.work(push=False)
    remote.ask("Approve?")
    harness.drain()
    drop_send_requests(agent)
    with pytest.raises(DispatchUnknown):
        harness.receiver.reply("t", "Yes")
    late_push.send()
    harness.advance(60)
    task = harness.receiver.get("t")
    assert (task.state, task.stalled) == ("input_required", "dispatch_unknown")


def test_message_is_found_before_many_later_messages(harness, fake_agent):
    send_with_lost_response(harness, fake_agent)
    for index in range(30):
        fake_agent.tasks[0].say(f"step {index}")
    harness.drain()
    assert harness.receiver.get("t").remote_id == fake_agent.tasks[0].id


def test_unknown_messages_share_one_search_with_backoff(harness, fake_agent):
    for _ in range(2000):
        fake_agent.start_task("Other work")
    drop_send_requests(fake_agent)
    for _ in range(20):
        with pytest.raises(DispatchUnknown):
            harness.receiver.send(fake_agent.url, "Do it")
        harness.advance(0.1)
    harness.advance(38)
    assert 20 <= fake_agent.requests.count("ListTasks") <= 6 * 20


def test_handler_is_not_retried_for_unknown_send_of_next_task():
    def on_update(update):
        if update.task_id == "first":
            attempts.append(update.attempt)
            harness.receiver.send(agent.url, "Continue", id="next")

    attempts = []
    with Harness(on_update) as harness:
        agent = harness.agent()
        harness.receiver.send(agent.url, "Do it", id="first")
        agent.task("first").complete()
        drop_send_requests(agent)
        harness.advance(minutes=10)
        assert harness.receiver.get("next").stalled == "dispatch_unknown"
    assert attempts == [1, 1]


def test_search_does_not_expire_before_a_scan_has_covered_its_message(harness, fake_agent):
    for index in range(5):
        fake_agent.lose_response()
        with pytest.raises(DispatchUnknown):
            harness.receiver.send(fake_agent.url, "Do it", id=str(index))
    fake_agent.latency = lambda name: 0.3
    harness.sleep(7200)  # No worker runs until after `response_timeout`.
    harness.advance(60)
    assert harness.receiver.tasks(stalled=True) == []
