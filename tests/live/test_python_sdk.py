"""Tests against a2a-sdk 1.x only: load, key rotation, the SDK client, task owners, polling."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from a2a import helpers
from a2a.client import ClientConfig, create_client
from a2a.types import Role, SendMessageConfiguration, SendMessageRequest

from a2a_receiver import Agent, AgentError, AsyncReceiver, Receiver

from ..sdks.launch import run_sdk_agent
from ..support.web_apps import wait_until
from .conftest import FAST_POLLING


def test_300_concurrent_tasks_complete_and_run_once(serve_receiver, tmp_path, delivered_updates):
    with (
        run_sdk_agent("python-1") as agent,
        serve_receiver(store=tmp_path / "db", on_update=delivered_updates.append) as receiver,
    ):

        def run_task(index):
            receiver.send(agent.url, "work chunks done", id=str(index))
            return receiver.wait(str(index), timeout=120)

        with ThreadPoolExecutor(300) as pool:
            tasks = list(pool.map(run_task, range(300)))
        wait_until(lambda: sum(update.kind == "finished" for update in delivered_updates) == 300)
        assert {(task.state, task.text) for task in tasks} == {("completed", "one two three")}
        assert sorted(run["taskId"] for run in agent.list_runs()) == sorted(
            task.remote_id for task in tasks
        )


def test_concurrent_sends_with_same_id_run_once(receiver, python_agent):
    initial_run_count = len(python_agent.list_runs())
    with ThreadPoolExecutor(20) as pool:
        tasks = list(pool.map(lambda _: receiver.send(python_agent.url, "done", id="t"), range(20)))
    assert (
        len({task.remote_id for task in tasks})
        == len(python_agent.list_runs()) - initial_run_count
        == 1
    )


def test_key_rotation_during_task_causes_no_rejection(serve_receiver, tmp_path):
    with (
        run_sdk_agent("python-1", "--signed") as agent,
        serve_receiver(store=tmp_path / "db") as receiver,
    ):
        receiver.send(agent.url, "done")  # Later messages carry the push config.
        task = receiver.wait(receiver.send(agent.url, "work rotate ask").id, timeout=20)
        assert receiver.updates(task.id)[-1].source == "push"
        receiver.reply(task.id, "chunks done")
        assert receiver.wait(task.id, timeout=20).text == "one two three"
        assert receiver.explain(task.id).last_refusal is None


@pytest.mark.parametrize("streaming", [False, True])
def test_task_sent_by_sdk_client_is_tracked_with_bind_and_attach(receiver, python_agent, streaming):
    binding = receiver.bind(python_agent.url, id="t")

    async def send_text(text, config=None, **ids):
        message = helpers.new_text_message(text, role=Role.ROLE_USER, **ids)
        configuration = SendMessageConfiguration(task_push_notification_config=config)
        async with await create_client(
            python_agent.url, ClientConfig(streaming=streaming)
        ) as client:
            request = SendMessageRequest(message=message, configuration=configuration)
            async for response in client.send_message(request):
                receiver.attach("t", response)

    asyncio.run(send_text("work chunks ask", binding.config))
    task = receiver.wait("t", timeout=20)
    assert (task.question.text, task.binding_state) == ("Question 1?", "delivering")
    asyncio.run(send_text("done", task_id=task.remote_id, context_id=task.context_id))
    assert receiver.wait("t", timeout=20).text == "one two three"
    updates = receiver.updates("t")
    assert "".join(update.text for update in updates if update.artifact) == "one two three"
    assert [update.kind for update in updates if update.message] == ["question", "finished"]


def test_auth_for_authenticates_requests_as_task_owner(serve_receiver, tmp_path):
    def build_owner_auth(task):
        def authorize(request):
            request.headers["Authorization"] = f"Bearer {task.data['user']}"
            return request

        return authorize

    with run_sdk_agent("python-1", "--owners") as agent:
        agents = [Agent(agent.url, auth_for=build_owner_auth)]
        with serve_receiver(
            store=tmp_path / "db", agents=agents, settings=FAST_POLLING
        ) as receiver:
            for user in ("first", "second"):
                receiver.send(agent.url, "work ask", id=user, data={"user": user})
            for user in ("first", "second"):
                task = receiver.wait(user, timeout=20)
                receiver.reply(user, "chunks done")
                assert receiver.wait(user, timeout=20).text == "one two three"
            with pytest.raises(AgentError, match="not found"):
                receiver.follow(agent.url, task.remote_id, data={"user": "first"})
        with Receiver(store=":memory:") as receiver, pytest.raises(AgentError, match="credentials"):
            receiver.send(agent.url, "done")


def test_blocking_receiver_polls_inside_running_event_loop(python_agent):
    async def run_in_event_loop():
        with Receiver(store=":memory:", settings=FAST_POLLING) as receiver:
            return receiver.wait(receiver.send(python_agent.url, "chunks done").id, timeout=20)

    assert asyncio.run(run_in_event_loop()).text == "one two three"


def test_receiver_starts_no_threads_when_background_is_false(python_agent, delivered_updates):
    initial_threads = set(threading.enumerate())
    with Receiver(
        store=":memory:",
        on_update=delivered_updates.append,
        settings=FAST_POLLING,
        background=False,
    ) as receiver:
        receiver.send(python_agent.url, "chunks done")
        wait_until(lambda: receiver.tick(budget=1) > 3600)
        assert delivered_updates[-1].task.text == "one two three"
        assert receiver.wait(receiver.send(python_agent.url, "fail").id, timeout=20).finished
        assert set(threading.enumerate()) <= initial_threads


def test_async_receiver_works_in_consecutive_event_loops(python_agent, tmp_path):
    async def build_basic_auth(task):
        return httpx.BasicAuth("user", "made-up")

    agents = [Agent(python_agent.url, auth_for=build_basic_auth)]
    for background in (True, False):
        receiver = AsyncReceiver(
            store=tmp_path / "db", agents=agents, settings=FAST_POLLING, background=background
        )
        task = asyncio.run(receiver.send(python_agent.url, "chunks done"))
        assert asyncio.run(receiver.wait(task.id, timeout=20)).text == "one two three"
        asyncio.run(receiver.close())
