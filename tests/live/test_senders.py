"""Run the same scenarios against each real SDK, under FastAPI and Flask."""

import pytest

from a2a_receiver import Receiver

from ..sdks.launch import mark_compiled, run_sdk_agent
from ..support.web_apps import wait_until

AGENTS = [
    "python-1",
    "python-1 --binding rest --tenant acme",
    "python-1 --tenant acme --signed",
    "python-1 --no-sender",
    "python-0.3",
    "python-0.3 --binding rest",
    "js-1 --tenant acme",
    "js-1 --binding rest",
    "js-0.3",
    "fasta2a",
    *mark_compiled("go", "go --binding rest", "go --no-sender", "java"),
    *mark_compiled("rust", "rust --binding rest", "rust --no-sender"),
]


@pytest.fixture(scope="module", params=AGENTS)
def agent(request):
    with run_sdk_agent(*request.param.split()) as sdk_agent:
        sdk_agent.name = request.param
        sdk_agent.is_0_3 = "0.3" in request.param or request.param == "java"
        # a2a-java 0.3 does not push the events that follow its response to a non-blocking send.
        sdk_agent.sends_pushes = (
            request.param not in ("fasta2a", "java") and "--no-sender" not in request.param
        )
        yield sdk_agent


@pytest.fixture
def wait_for_finish(receiver, agent, delivered_updates):
    """A function that waits for a task to finish and checks its result and single delivery."""

    def wait_for_finish(task):
        task = receiver.wait(task.id, until="finished", timeout=20)
        text = "".join(artifact.text for artifact in task.artifacts)
        assert {"state": task.state, "text": text} == agent.get_task(task.remote_id)
        assert (task.failure_reason, task.partial) == (None, False)
        wait_until(lambda: delivered_updates and delivered_updates[-1].kind == "finished")
        assert [update.kind for update in delivered_updates].count("finished") == 1
        return task

    return wait_for_finish


def test_artifact_chunks_files_and_data_are_received(
    receiver, agent, wait_for_finish, delivered_updates
):
    task = wait_for_finish(receiver.send(agent.url, "work pause chunks data done"))
    assert (task.state, task.text) == ("completed", "one two three")
    assert (
        "".join(update.text for update in delivered_updates if update.artifact) == "one two three"
    )
    data_part, file_part = task.artifacts[-1].parts
    assert (data_part.data, file_part.raw) == ({"count": 3, "snake_key": "héllo"}, b"\xfb\xff\0")
    assert (task.binding_state == "delivering") == agent.sends_pushes
    assert [run["taskId"] for run in agent.list_runs()].count(task.remote_id) == 1


def test_repeated_replies_to_two_questions_are_sent_once(
    receiver, agent, wait_for_finish, delivered_updates
):
    task = receiver.send(agent.url, "work ask")
    for reply_text in ("ask", "chunks done"):
        question = receiver.wait(task.id, timeout=20).question
        receiver.reply(task.id, reply_text, to=question.id)
        receiver.reply(task.id, reply_text, to=question.id)
    task = wait_for_finish(task)
    assert task.text == "one two three"
    assert [run["text"] for run in agent.list_runs()][-3:] == ["work ask", "ask", "chunks done"]
    # On fasta2a a reply starts a new task, whose questions are numbered from 1 again.
    expected_texts = ["Question 1?", f"Question {1 if agent.name == 'fasta2a' else 2}?"]
    assert [
        update.text for update in delivered_updates if update.kind == "question"
    ] == expected_texts


def test_failed_task_is_reported_as_failed(receiver, agent, wait_for_finish):
    assert wait_for_finish(receiver.send(agent.url, "work fail")).state == "failed"


@pytest.mark.parametrize("script", ["work hang", "work ask"])
def test_cancel_finishes_task_as_canceled(receiver, agent, wait_for_finish, script):
    task = receiver.send(agent.url, script)
    expected_state = "working" if "hang" in script else "input_required"
    wait_until(lambda: receiver.get(task.id).state == expected_state)
    receiver.cancel(task.id)
    assert wait_for_finish(task).state == "canceled"


def test_executor_exception_is_reported_as_agent_state(receiver, agent, wait_for_finish):
    task = receiver.send(agent.url, "work pause raise")
    if not agent.is_0_3:
        assert wait_for_finish(task).state == "failed"
        return
    # These SDKs leave the task in the working state permanently, and the receiver reports that.
    with pytest.raises(TimeoutError, match="is working"):
        receiver.wait(task.id, timeout=1)
    assert agent.get_task(task.remote_id)["state"] == "working"


def test_standalone_message_completes_task(receiver, agent):
    task = receiver.wait(receiver.send(agent.url, "hello").id, timeout=20)
    assert (task.state, task.text) == ("completed", "Hello")


def test_follow_tracks_running_and_finished_tasks(receiver, agent, wait_for_finish):
    original_task = receiver.send(agent.url, "work hang")
    wait_until(lambda: agent.get_task(original_task.remote_id)["state"] == "working")
    receiver.forget(original_task.id)
    task = receiver.follow(agent.url, original_task.remote_id)
    assert task.state == "working"
    # These agents have no webhooks, or cannot list them.
    if agent.name not in ("fasta2a", "rust --no-sender", "python-0.3 --binding rest"):
        wait_until(lambda: receiver.get(task.id).binding_state in ("confirmed", "delivering"))
    receiver.cancel(task.id)
    assert wait_for_finish(task).state == "canceled"
    assert receiver.follow(agent.url, original_task.remote_id).finished


def test_js_sdk_accepts_version_as_its_card_spells_it(monkeypatch):
    monkeypatch.setenv("AGENT_PROTOCOL_VERSION", "1.0.0")
    with run_sdk_agent("js-1") as agent, Receiver(store=":memory:") as receiver:
        task = receiver.wait(receiver.send(agent.url, "chunks done").id, timeout=20)
        assert (task.text, len(agent.list_runs())) == ("one two three", 1)
