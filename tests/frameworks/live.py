"""Tests of the receiver, with default settings, against real agents on ten frameworks.

`.ci/frameworks` runs this file. Its name excludes it from default pytest collection.
"""

import functools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from uuid import uuid4

import pytest

from a2a_receiver import DispatchUnknown, Receiver

from ..sdks import launch as sdks
from ..support.web_apps import WEB_APPS, wait_until
from .launch import run_sdk_agent
from .scenarios import SCENARIOS


@pytest.fixture(scope="module")
def get_agent():
    """Yield a function that returns a framework's agent, starting it on first use."""
    with ExitStack() as stack:
        yield functools.cache(lambda framework: stack.enter_context(run_sdk_agent(framework)))


def make_unique_text(text):
    """Return `text` with a unique suffix, because the agents' logs identify a task by its text."""
    return f"{text} {uuid4().hex}"


@contextmanager
def run_receiver(web_app_name, store, build_reply=None):
    """Yield a receiver with the README's handler, and its delivered updates by kind."""
    delivered_updates = defaultdict(list)

    def handle_update(update, receiver):
        delivered_updates[update.kind].append(update)
        if update.kind == "question":
            answer = build_reply(update.question, len(delivered_updates["question"]) - 1)
            return receiver.reply(update.task_id, answer, to=update.id)
        return None

    async def handle_update_async(update):
        if reply_coroutine := handle_update(update, receiver._receiver):
            await reply_coroutine

    handler = (
        handle_update_async
        if web_app_name == "fastapi"
        else lambda update: handle_update(update, receiver)
    )
    with WEB_APPS[web_app_name](store=store, on_update=handler) as receiver:
        yield receiver, delivered_updates


@pytest.mark.parametrize("web_app_name", WEB_APPS)
@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_live_scenario_has_expected_result(get_agent, scenario, web_app_name, tmp_path):
    agent, text = get_agent(scenario.framework), make_unique_text(scenario.text)
    with run_receiver(web_app_name, tmp_path / "tasks.db", scenario.build_reply) as (
        receiver,
        delivered_updates,
    ):
        receiver.send(agent.url, text, id="order")
        (finished,) = wait_until(lambda: delivered_updates["finished"])

    scenario.assert_result(
        finished.task, [update.question for update in delivered_updates["question"]]
    )
    assert (agent.count_runs(text), agent.list_paid_bills(text)) == (
        1,
        scenario.expected_paid_bills,
    )


@pytest.mark.parametrize("web_app_name", WEB_APPS)
def test_adk_approval_rejects_text_reply(get_agent, web_app_name, tmp_path):
    agent, text = get_agent("adk"), make_unique_text("approve")
    with WEB_APPS[web_app_name](store=tmp_path / "tasks.db") as receiver:
        receiver.send(agent.url, text, id="order")
        question = receiver.wait("order", timeout=30).question
        with pytest.raises(ValueError, match=r"answer\(True\)"):
            receiver.reply("order", "Yes", to=question.id)
        assert agent.list_paid_bills(text) == []

        receiver.reply("order", question.answer(True), to=question.id)
        assert receiver.wait("order", timeout=30).text == "paid"
    assert agent.list_paid_bills(text) == ["rent"]


@pytest.mark.parametrize(("answer", "expected_paid_bills"), [(True, ["rent"]), (False, [])])
def test_polled_langgraph_question_can_be_answered(get_agent, answer, expected_paid_bills):
    agent, text = get_agent("langgraph"), make_unique_text("approve")
    with Receiver(store=":memory:") as sender, Receiver(store=":memory:") as follower:
        remote_id = sender.wait(sender.send(agent.url, text).id, timeout=30).remote_id
        task = follower.wait(follower.follow(agent.url, remote_id).id, timeout=30)
        follower.reply(task.id, task.question.answer(answer), to=task.question.id)
        assert follower.wait(task.id, timeout=30).text == ("paid" if answer else "declined")
    assert agent.list_paid_bills(text) == expected_paid_bills


def test_second_polled_langgraph_question_can_be_rejected(get_agent):
    agent, text = get_agent("langgraph"), make_unique_text("twice")
    with Receiver(store=":memory:") as sender, Receiver(store=":memory:") as follower:
        task = sender.wait(sender.send(agent.url, text).id, timeout=30)
        sender.reply(task.id, task.question.answer(True))
        assert "gas" in sender.wait(task.id, timeout=30).question.text
        task = follower.wait(follower.follow(agent.url, task.remote_id).id, timeout=30)
        follower.reply(task.id, task.question.answer(False))
        assert follower.wait(task.id, timeout=30).text == "declined"
    assert agent.list_paid_bills(text) == ["rent"]


def test_agno_question_id_is_stable_across_polls(get_agent):
    agent, text = get_agent("agno"), make_unique_text("approve")
    with Receiver(store=":memory:") as receiver:
        task = receiver.wait(receiver.send(agent.url, text).id, timeout=30)
        assert receiver.get(task.id, refresh=True).question.id == task.question.id
        receiver.reply(task.id, task.question.answer(True), to=task.question.id)
        assert receiver.wait(task.id, timeout=30).text == "paid"


@pytest.mark.parametrize("web_app_name", WEB_APPS)
def test_failed_crewai_task_is_not_resent(get_agent, web_app_name, tmp_path):
    agent, text = get_agent("crewai"), make_unique_text("fail")
    with WEB_APPS[web_app_name](store=tmp_path / "tasks.db") as receiver:
        with pytest.raises(DispatchUnknown, match="The model failed"):
            receiver.send(agent.url, text, id="order")
        with suppress(DispatchUnknown):
            receiver.send(agent.url, text, id="order")
    assert agent.count_runs(text) == 1


@pytest.mark.parametrize(
    ("text", "answer", "expected_text", "expected_paid_bills"),
    [
        ("answer", None, "It is Paris", []),
        ("fail", None, "The model failed", []),
        ("approve", True, "paid", ["rent"]),
        ("approve", False, "", []),
    ],
)
def test_gemini_cli_turn_ends_with_question_that_has_result(
    get_agent, text, answer, expected_text, expected_paid_bills
):
    agent, text = get_agent("gemini_cli"), make_unique_text(text)
    with Receiver(store=":memory:") as receiver:
        task = receiver.wait(receiver.send(agent.url, text).id, timeout=30)
        if answer is not None:
            assert (task.question.kind, "rent" in task.question.text) == ("approval", True)
            receiver.reply(task.id, task.question.answer(answer))
            task = receiver.wait(task.id, timeout=30)
    assert task.question.kind == "input"
    assert expected_text in task.text
    assert (agent.count_runs(text), agent.list_paid_bills(text)) == (1, expected_paid_bills)


@pytest.mark.parametrize("web_app_name", WEB_APPS)
def test_gemini_cli_runs_outlast_their_idle_connections(get_agent, web_app_name):
    url = get_agent("gemini_cli").url
    with WEB_APPS[web_app_name](store=":memory:") as receiver, ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: run_task(receiver, url, "slow 12"), range(4))
        assert list(results) == [("input_required", "It is Paris")] * 4


def run_task(receiver, url, text):
    task = receiver.wait(receiver.send(url, text).id, timeout=120)
    return task.state, task.text


def test_45_second_task_completes_and_runs_once(get_agent, tmp_path):
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        runs = []
        for name, serve_receiver in WEB_APPS.items():
            receiver = stack.enter_context(serve_receiver(store=tmp_path / f"{name}.db"))
            for agent in (get_agent("langgraph"), get_agent("crewai")):
                text = make_unique_text("slow 45")
                runs.append((agent, text, pool.submit(run_task, receiver, agent.url, text)))

        for agent, text, future in runs:
            assert future.result() == ("completed", "Paris")
            assert agent.count_runs(text) == 1


def test_ten_concurrent_fasta2a_tasks_complete_and_run_once(tmp_path):
    # fasta2a runs one task at a time, so the last task waits 35 s.
    text = "pause " * 13 + "chunks done"
    with ExitStack() as stack, ThreadPoolExecutor(20) as pool:
        runs = []
        for name, serve_receiver in WEB_APPS.items():
            agent = stack.enter_context(sdks.run_sdk_agent("fasta2a"))
            receiver = stack.enter_context(serve_receiver(store=tmp_path / f"{name}.db"))
            futures = [pool.submit(run_task, receiver, agent.url, text) for _ in range(10)]
            runs.append((agent, futures))

        for agent, futures in runs:
            assert [future.result() for future in futures] == [("completed", "one two three")] * 10
            assert len(agent.list_runs()) == 10
