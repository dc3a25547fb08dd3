import asyncio

import httpx
import pytest

from a2a_receiver import Agent, AgentError, DispatchUnknown, StaleQuestion
from a2a_receiver.testing import AsyncHarness, Harness

from ..support.pushes import Webhook, build_status_body


@pytest.fixture
def webhook(harness):
    return Webhook(harness)


def ask_question(webhook, text="Approve?"):
    push = webhook.remote.ask(text)
    return push, webhook.harness.receiver.wait("t").question


def test_question_is_delivered_once_and_answered_once(harness, webhook, delivered_updates):
    push, question = ask_question(webhook)
    push.send()
    harness.advance(minutes=10)
    assert [update.question for update in delivered_updates if update.question] == [question]
    assert "waits for your reply" in harness.receiver.explain("t").summary

    for to in (None, None, question.id):
        assert harness.receiver.reply("t", "Yes", to=to).question is None
        harness.restart()
    assert push.send().reason == "duplicate"
    with pytest.raises(TimeoutError, match="act on your reply"):
        harness.receiver.wait("t", timeout=600)
    webhook.remote.complete()
    harness.receiver.reply("t", "Yes", to=question.id)
    assert webhook.remote.received == ["Do it", "Yes"]
    assert len(webhook.updates("question")) == 1


def test_new_question_opens_without_intermediate_working_state(harness, webhook):
    ask_question(webhook, "First?")
    webhook.agent.on_message = lambda remote, text: remote.ask("Second?")
    harness.receiver.reply("t", "Yes")
    assert harness.receiver.wait("t").question.text == "Second?"


def test_reply_to_replaced_question_is_not_sent(harness, webhook):
    _, first_question = ask_question(webhook, "First?")
    ask_question(webhook, "Second?")
    for to in (first_question.id, "nonexistent"):
        with pytest.raises(StaleQuestion):
            harness.receiver.reply("t", "Yes", to=to)
    assert webhook.remote.received == ["Do it"]


def test_new_reply_without_open_question_raises_stale_question(harness, webhook):
    ask_question(webhook)
    harness.receiver.reply("t", "Yes")
    with pytest.raises(StaleQuestion, match="no open question"):
        harness.receiver.reply("t", "And another thing")


def test_question_withdrawn_by_wrong_timestamp_can_be_answered(harness, webhook):
    _, question = ask_question(webhook)
    webhook.post(build_status_body("working", timestamp="2999-01-01T00:00:00Z"))
    assert webhook.task.question is None
    harness.receiver.reply("t", "Yes", to=question.id)
    assert webhook.remote.received == ["Do it", "Yes"]


def test_concurrent_push_with_wrong_timestamp_does_not_drop_reply():
    pending_pushes = []

    def post_pending_push(task):
        if pending_pushes:
            webhook.post(pending_pushes.pop())

    with Harness(agents=[Agent("https://a.test", auth_for=post_pending_push)]) as harness:
        webhook = Webhook(harness, harness.agent("https://a.test"))
        _, question = ask_question(webhook)
        pending_pushes.append(build_status_body("working", timestamp="2999-01-01T00:00:00Z"))
        harness.receiver.reply("t", "Yes", to=question.id)
        assert (pending_pushes, webhook.remote.received) == ([], ["Do it", "Yes"])


def test_question_is_withdrawn_by_poll_but_not_by_push_without_timestamp(harness, webhook):
    webhook.agent.timestamp = lambda: None
    ask_question(webhook)
    assert webhook.remote.work().outcome.reason == "stale"
    assert webhook.task.question
    harness.drain()
    assert (webhook.task.state, webhook.task.question) == ("working", None)


def test_definitely_rejected_reply_leaves_question_open(harness, webhook):
    _, question = ask_question(webhook)
    webhook.agent.go_down()
    with pytest.raises(AgentError):
        harness.receiver.reply("t", "Yes")
    assert webhook.task.question == question
    webhook.agent.come_back()
    harness.receiver.reply("t", "Yes")
    assert webhook.remote.received == ["Do it", "Yes"]


def test_reply_with_lost_response_is_unknown_until_state_changes(harness, webhook):
    ask_question(webhook)
    webhook.agent.lose_response()
    for _ in range(2):
        with pytest.raises(DispatchUnknown):
            harness.receiver.reply("t", "Yes")
    assert webhook.task.stalled == "dispatch_unknown"
    webhook.remote.work()
    assert harness.receiver.reply("t", "Yes").stalled is None
    assert webhook.remote.received == ["Do it", "Yes"]


@pytest.mark.parametrize("fault", ["replaced", "lost"])
def test_permanently_failed_reply_does_not_block_later_updates(fault):
    kinds = []

    def on_update(update):
        kinds.append(update.kind)
        if update.text == "Approve?":
            harness.receiver.reply(update.task_id, "Yes", to=update.id)

    with Harness(on_update) as harness:
        webhook = Webhook(harness)
        webhook.remote.ask("Approve?")
        if fault == "replaced":
            webhook.remote.fail()
            harness.drain()
        else:
            webhook.agent.lose_response()
            with pytest.raises(DispatchUnknown):
                harness.advance(10)
    assert kinds[-1] == {"replaced": "finished", "lost": "stalled"}[fault]


def test_wait_until_finished_ignores_questions(harness, webhook):
    ask_question(webhook)
    with pytest.raises(TimeoutError):
        harness.receiver.wait("t", until="finished", timeout=5)
    with pytest.raises(ValueError, match="finished"):
        harness.receiver.wait("t", until="completed")


def test_reply_response_with_new_task_id_updates_remote_id(harness, webhook):
    ask_question(webhook)
    successor = webhook.agent.start_task()
    response = httpx.Response(200, json={"result": {"task": successor.to_dict()}})
    webhook.agent.intercept = lambda name, respond: response if name == "SendMessage" else respond()
    assert harness.receiver.reply("t", "Yes").remote_id == successor.id
    harness.advance(2)
    assert successor.complete("report").outcome.reason == "accepted"
    assert harness.receiver.wait("t").text == "report"


def test_rejection_after_push_does_not_release_reply_reservation(harness, webhook):
    ask_question(webhook)
    webhook.agent.on_message = lambda remote, text: remote.chunk("acting on it")
    webhook.agent.intercept = lambda name, respond: respond() and httpx.Response(429)
    for _ in range(2):
        with pytest.raises(DispatchUnknown):
            harness.receiver.reply("t", "Yes")
    assert webhook.remote.received == ["Do it", "Yes"]


def test_retried_reply_does_not_answer_next_question(harness, webhook):
    ask_question(webhook, "Pay?")
    webhook.agent.lose_response()
    with pytest.raises(DispatchUnknown):
        harness.receiver.reply("t", "Yes")
    _, question = ask_question(webhook, "Delete everything?")
    with pytest.raises(StaleQuestion, match="pass `to`"):
        harness.receiver.reply("t", "Yes")
    harness.receiver.reply("t", "Yes", to=question)
    assert webhook.remote.received == ["Do it", "Yes", "Yes"]


def test_successful_reply_clears_outage_stall(harness):
    agent = harness.agent(pushes=False)
    agent.on_message = lambda remote, text: text == "Do it" and remote.ask("Sure?")
    harness.receiver.send(agent.url, "Do it", id="t")
    agent.go_down()
    harness.advance(minutes=20)
    agent.come_back()
    assert harness.receiver.reply("t", "Yes").stalled is None
    agent.task("t").complete()
    assert harness.receiver.wait("t", timeout=2).finished


def test_same_text_answers_next_question_if_previous_reply_succeeded(harness, webhook):
    ask_question(webhook)
    webhook.agent.on_message = lambda remote, text: remote.ask("Really?")
    webhook.agent.lose_response()
    for _ in range(2):
        harness.receiver.reply("t", "Yes")
    assert webhook.remote.received == ["Do it", "Yes", "Yes"]


def test_rejected_reply_raises_even_if_concurrent_poll_reopens_question():
    async def poll_repeatedly(harness):
        for _ in range(20):
            await harness.receiver.get("t", refresh=True)

    async def run_scenario(yield_count):
        async with AsyncHarness() as harness:
            agent = harness.agent(pushes=False)
            agent.on_message = lambda remote, text: text == "Do it" and remote.ask("Approve?")
            await harness.receiver.send(agent.url, "Do it", id="t")
            agent.fail_response(-32602)
            poll_tasks = [asyncio.create_task(poll_repeatedly(harness)) for _ in range(3)]
            for _ in range(yield_count):
                await asyncio.sleep(0)
            with pytest.raises(DispatchUnknown):
                await harness.receiver.reply("t", "Yes")
            await asyncio.gather(*poll_tasks)

    for yield_count in range(4):
        asyncio.run(run_scenario(yield_count))
