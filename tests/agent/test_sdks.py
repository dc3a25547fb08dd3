"""Subscriptions, task listing and history, against the real SDKs."""

import time
from uuid import uuid4

import pytest

from a2a_receiver import AgentError
from a2a_receiver.runtime.base import OneShotEvent

from ..sdks.launch import run_sdk_agent
from .conftest import blocking_only

SDK_COMMANDS_1_X = [
    "python-1 --tenant acme",
    "python-1 --binding rest",
    "js-1",
    "js-1 --binding rest --tenant acme",
]


@pytest.fixture(scope="module", params=SDK_COMMANDS_1_X)
def sdk_agent(request):
    with run_sdk_agent(*request.param.split()) as agent:
        yield agent


def test_subscription_streams_to_terminal_state_and_resubscription_fails(driver, sdk_agent):
    client = driver.create_client(sdk_agent.url)
    task = driver.send_message(client, "work sleep:0.3 chunks done")
    driver.run(client.subscribe_to_task(task.id, driver.record_event, OneShotEvent()))
    assert driver.events[-1].status.state == "completed"
    assert driver.events[-2].artifact.text == "three"
    with pytest.raises(AgentError) as error:
        driver.run(client.subscribe_to_task(task.id, driver.record_event, OneShotEvent()))
    assert error.value.code == -32004


@blocking_only
def test_list_tasks_returns_task_containing_message(driver, sdk_agent, monkeypatch):
    monkeypatch.setattr("a2a_receiver.agent.client._TASKS_PER_PAGE", 2)
    client, message_id = driver.create_client(sdk_agent.url), str(uuid4())
    expected_task = driver.send_message(client, "work done", message_id=message_id)
    for _ in range(4):
        driver.send_message(client, "work done")

    def find_task_ids(context_id=None, updated_after=None):
        request = client.list_tasks(
            context_id=context_id, updated_after=updated_after or time.time()
        )
        tasks = driver.run(request).tasks
        return [task.id for task in tasks if task.history[0].message_id == message_id]

    assert find_task_ids() == find_task_ids(expected_task.context_id) == [expected_task.id]
    assert find_task_ids("another") == find_task_ids(updated_after=time.time() + 3600) == []


@blocking_only
def test_get_task_requests_history_from_js_sdk_0_3(driver):
    with run_sdk_agent("js-0.3") as sdk_agent:
        client = driver.create_client(sdk_agent.url)
        task = driver.run(client.get_task(driver.send_message(client, "work done").id))
    assert task.history[0].text == "work done"
    assert not (client.can_list_tasks or client.can_subscribe)
