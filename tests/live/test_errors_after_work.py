"""A message runs only once, even if the agent raises an SDK error after processing it."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from a2a_receiver import AgentError, DispatchUnknown, StaleQuestion

from ..sdks.launch import mark_compiled, run_sdk_agent
from ..support.web_apps import serve_with_flask, wait_until
from .conftest import FAST_POLLING

AGENTS = [
    "python-1",
    "python-1 --binding rest",
    "python-0.3",
    "python-0.3 --binding rest",
    "js-1",
    "js-1 --binding rest",
    "js-0.3",
    *mark_compiled("go", "go --binding rest", "java", "rust", "rust --binding rest"),
]


@pytest.fixture(scope="module", params=AGENTS)
def agent(request):
    with run_sdk_agent(*request.param.split()) as sdk_agent:
        # a2a-java 0.3 may never respond if its executor raises before the first event.
        response_timeout = 2 if request.param == "java" else FAST_POLLING.response_timeout
        sdk_agent.settings = replace(FAST_POLLING, response_timeout=response_timeout)
        yield sdk_agent


def count_runs(agent, scripts):
    counts = Counter(run["text"] for run in agent.list_runs())
    return {script: counts[script] for script in scripts}


def test_repeated_sends_run_once(agent):
    # "early" raises before the task's first event, and "work" after it.
    scripts = [
        f"{script_prefix} raise:{error_name}"
        for error_name in agent.list_error_names()
        for script_prefix in ("early", "work")
    ]
    assert len(scripts) >= 20

    def send_three_times(script):
        for _ in range(3):
            with suppress(DispatchUnknown):
                receiver.send(agent.url, script, id=script)

    with (
        serve_with_flask(store=":memory:", settings=agent.settings) as receiver,
        ThreadPoolExecutor(8) as executor,
    ):
        list(executor.map(send_three_times, scripts))
    assert count_runs(agent, scripts) == dict.fromkeys(scripts, 1)


def test_repeated_replies_and_handler_retries_run_once(agent):
    scripts = [
        f"{script_prefix} raise:{error_name}"
        for error_name in agent.list_error_names()
        for script_prefix in ("sleep:0", "work sleep:0")
    ]
    attempt_counts = Counter()

    def on_update(update):
        if update.kind != "question":
            return
        for _ in range(2):
            with suppress(DispatchUnknown, StaleQuestion):
                receiver.reply(update.task_id, update.task_id, to=update.id)
        attempt_counts[update.task_id] += 1
        if attempt_counts[update.task_id] == 1:
            raise RuntimeError("force redelivery of the update")

    with serve_with_flask(
        store=":memory:", on_update=on_update, settings=agent.settings
    ) as receiver:
        for script in scripts:
            receiver.send(agent.url, "ask", id=script)
        wait_until(lambda: all(attempt_counts[script] >= 2 for script in scripts))
    assert count_runs(agent, scripts) == dict.fromkeys(scripts, 1)


@pytest.mark.parametrize("sdk", ["python-1", *mark_compiled("go", "rust")])
def test_agent_that_rejects_webhook_runs_tasks_once(sdk):
    with (
        run_sdk_agent(sdk, "--refuse-webhooks") as agent,
        serve_with_flask(store=":memory:") as receiver,
    ):
        for run_count in (1, 2):
            task = receiver.wait(receiver.send(agent.url, "pause chunks done").id, timeout=20)
            assert (task.text, task.binding_state) == ("one two three", "unsupported")
            assert len(agent.list_runs()) == run_count


@pytest.mark.compiled_agent
@pytest.mark.parametrize("binding", ["jsonrpc", "rest"])
def test_go_authentication_error_frees_task_id(binding):
    with (
        run_sdk_agent("go", "--unauthenticated", "--binding", binding) as agent,
        serve_with_flask(store=":memory:") as receiver,
    ):
        with pytest.raises(AgentError, match="check the credentials"):
            receiver.send(agent.url, "done", id="t")
        assert (receiver.tasks(), agent.list_runs()) == ([], [])


@pytest.mark.compiled_agent
def test_loopback_webhook_fails_at_most_one_task_on_rust_sdk(caplog):
    with (
        run_sdk_agent("rust", "--validate-urls") as agent,
        serve_with_flask(store=":memory:") as receiver,
    ):
        tasks = [
            receiver.wait(receiver.send(agent.url, "pause work chunks done").id, timeout=20)
            for _ in range(3)
        ]
    assert [task.state for task in tasks] == ["failed", "completed", "completed"]
    assert "The Rust SDK does that for a loopback or private URL" in caplog.text
