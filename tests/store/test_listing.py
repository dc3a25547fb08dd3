"""Task filters, pagination, lazily loaded content and namespace isolation."""

import pickle

import pytest

from a2a_receiver import Receiver, StoreError, UnknownTask
from a2a_receiver.testing import Harness

from ..support.pushes import TOKEN_HEADER, Webhook, build_status_body
from ..support.stub_agent import build_task_responder

SPECIAL_CHARACTERS = "'); DROP TABLE a2a_labels; -- ? %s é"


def test_tasks_are_filtered_and_paginated(store):
    with Harness(store=store) as harness:
        first_agent, second_agent = harness.agent("http://localhost:1"), harness.agent()
        for task_id in "abcdef":
            labels = {"team": "odd" if task_id in "ace" else "even", SPECIAL_CHARACTERS: task_id}
            harness.receiver.send(
                (first_agent if task_id in "abc" else second_agent).url,
                "Do it",
                id=task_id,
                labels=labels,
            )
        first_agent.task("c").fail()
        second_agent.go_down()
        harness.advance(60)

        def list_ids(**filters):
            return "".join(task.id for task in harness.receiver.tasks(**filters))

        assert (list_ids(), list_ids(limit=2), list_ids(limit=0)) == ("fedcba", "fe", "")
        assert list_ids(state="failed") == "c"
        assert list_ids(agent="http://127.0.0.1:1/") == list_ids(agent="http://[::1]:1") == "cba"
        assert list_ids(labels={"team": "odd"}) == "eca"
        assert list_ids(labels={"team": "odd", SPECIAL_CHARACTERS: "c"}) == "c"
        assert list_ids(labels={"team": "even", SPECIAL_CHARACTERS: "c"}) == ""
        assert list_ids(stalled=True) == list_ids(stalled="agent_unreachable") == "fed"
        assert (list_ids(stalled=False), list_ids(stalled="no_progress")) == ("cba", "")
        assert list_ids(labels={"team": "odd"}, state="submitted", agent=first_agent.url) == "a"
        assert list_ids(labels={"team": "odd"}, state="failed") == "c"
        assert list_ids(labels={"team": "odd", SPECIAL_CHARACTERS: "e"}, stalled=True) == "e"
        assert list_ids(before="e", limit=2) == "dc"
        assert list_ids(before="e", labels={"team": "odd"}) == "ca"
        assert harness.receiver.get("a").labels == {"team": "odd", SPECIAL_CHARACTERS: "a"}
        with pytest.raises(UnknownTask, match="not a valid `before` cursor"):
            list_ids(before="z")


def test_listed_task_loads_large_content_on_first_access(store):
    large_text = "x" * 200_000
    with Harness(store=store) as harness:
        for task_id in ("read", "forgotten", "late"):
            Webhook(harness, id=task_id).remote.complete(large_text)
        Webhook(harness, id="small").remote.complete("report")
        harness.drain()
        harness.restart()
        small, late, forgotten, read = harness.receiver.tasks()
        assert pickle.loads(pickle.dumps(read)).text == large_text
        harness.receiver.forget("forgotten")
        with pytest.raises(UnknownTask, match="since it was listed"):
            _ = forgotten.text
        fully_loaded = harness.receiver.get("late")
    assert (small.text, read.text, fully_loaded.text) == ("report", large_text, large_text)
    with pytest.raises(StoreError, match=r"get\(\) the task"):
        _ = late.text


def test_namespaces_with_same_task_ids_are_isolated(store, agent):
    delivered_updates = {"billing": [], "search": [], None: []}
    billing, search, default = (
        Receiver(
            "https://me.test",
            store=store,
            namespace=name,
            on_update=updates.append,
            background=False,
        )
        for name, updates in delivered_updates.items()
    )
    with billing, search, default:
        agent.responders["rpc"] = build_task_responder("completed")
        for index in range(10):
            billing.send(agent.url, "Bill", id=str(index), data="billing", labels={"a": "b"})
            search.send(agent.url, "Search", id=str(index), data="search", labels={"a": "b"})
        assert (default.tick(), default.tasks(), delivered_updates[None]) == (None, [], [])
        with pytest.raises(UnknownTask):
            default.get("0")
        for receiver, name in ((billing, "billing"), (search, "search")):
            receiver.tick()
            assert [update.task.data for update in delivered_updates[name]] == [name] * 10
            assert [task.data for task in receiver.tasks(labels={"a": "b"})] == [name] * 10

        search.forget("0")
        assert billing.get("0").finished
        binding = billing.bind(agent.url)
        push_arguments = binding.id, {TOKEN_HEADER: binding.config["token"]}, build_status_body()
        assert search.handle(*push_arguments).status == 404
        assert billing.handle(*push_arguments).status == 200


@pytest.mark.parametrize("name", ["", "a\0", 5])
def test_invalid_namespace_raises_value_error(name):
    with pytest.raises(ValueError, match="namespace"):
        Receiver(store=":memory:", namespace=name)


def test_listed_task_keeps_its_large_question_after_later_question(store):
    with Harness(store=store) as harness:
        agent, receiver = harness.agent(), harness.receiver
        remote = agent.task(receiver.send(agent.url, "Do it", id="t").id)
        remote.ask("1" * 70_000)
        harness.restart()  # This clears the content cache.
        (listed,) = receiver.tasks()
        remote.ask("2" * 70_000)
        assert listed.question.id != receiver.get("t").question.id
        assert listed.question.text == "1" * 70_000
