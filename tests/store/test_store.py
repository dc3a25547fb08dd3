"""Contract tests that both the SQLite and the PostgreSQL store must pass."""

import sqlite3
import time
from contextlib import closing, contextmanager

import psycopg
import pytest

from a2a_receiver import Receiver, Settings, StoreError, TaskExists, UnknownTask
from a2a_receiver.testing import Harness

from ..support.pushes import TOKEN_HEADER, Webhook, build_status_body
from ..support.subprocesses import open_concurrently

SPECIAL_CHARACTERS = "'); DROP TABLE a2a_tasks; -- ? %s \\ é \N{GRINNING FACE}"


@contextmanager
def connect_to_store(store):
    is_postgres = store.startswith("postgresql")
    with closing(psycopg.connect(store) if is_postgres else sqlite3.connect(store)) as connection:
        yield connection
        connection.commit()


def test_task_and_updates_persist_across_receivers(store):
    data = {"text": SPECIAL_CHARACTERS + "\0", "big": 2**70, "list": [None, 1.5]}
    with Harness(store=store) as harness:
        agent = harness.agent(signed=True)
        harness.receiver.send(agent.url, "Do it", id=SPECIAL_CHARACTERS, data=data)
        remote = agent.task(SPECIAL_CHARACTERS)
        remote.chunk(SPECIAL_CHARACTERS + "\0")
        remote.ask(SPECIAL_CHARACTERS + "\0")
        task, updates = (
            harness.receiver.wait(SPECIAL_CHARACTERS),
            harness.receiver.updates(SPECIAL_CHARACTERS),
        )
    with Receiver(store=store, background=False) as receiver:
        assert (receiver.get(SPECIAL_CHARACTERS), receiver.updates(SPECIAL_CHARACTERS)) == (
            task,
            updates,
        )
    assert (task.data, task.text, task.question.text) == (
        data,
        SPECIAL_CHARACTERS + "\0",
        SPECIAL_CHARACTERS + "\0",
    )


def test_large_content_and_extreme_numbers_round_trip(store):
    large_text = "".join(map(str, range(150_000)))
    with Harness(store=store) as harness:
        webhook = Webhook(harness, harness.agent(whole_tasks=True))
        for prefix in ("first", "second"):
            webhook.remote.work(prefix + large_text)
            webhook.remote.chunk(prefix + large_text)
            assert webhook.task.message.text == prefix + large_text
        assert webhook.task.text == f"first{large_text}second{large_text}"
        assert [len(update.text) > len(large_text) for update in webhook.updates()] == [False] + [
            True
        ] * 4

        numbers = {"artifactId": "numbers", "parts": [{"data": [float("inf"), 2**70]}]}
        webhook.post(webhook.remote.to_dict() | {"artifacts": [numbers]})
        for artifact in (webhook.task.artifacts[0], webhook.updates()[-1].artifact):
            assert artifact.parts[0].data == [float("inf"), 2**70]


def test_deferred_push_is_applied_once_and_replay_is_duplicate(store):
    with Harness(store=store) as harness:
        webhook = Webhook(harness, harness.agent(signed=True))
        webhook.agent.go_down()
        webhook.agent.rotate_key()
        push = webhook.remote.chunk("held")
        webhook.agent.come_back()
        webhook.agent.go_down("rpc")
        harness.advance(3)
        assert push.send().reason == "duplicate"
        assert [update.text for update in webhook.updates("artifact")] == ["held"]


def test_all_replayed_pushes_are_duplicates_across_restarts(store):
    with Harness(store=store) as harness:
        webhook = Webhook(harness, harness.agent(signed=True))
        pushes = []
        for index in range(20):
            pushes.append(webhook.remote.chunk(str(index)))
            if index % 3 == 0:
                harness.restart()
            assert {push.send().reason for push in pushes} == {"duplicate"}
        assert len(webhook.updates("artifact")) == 20


def test_interleaved_pushes_to_two_receivers_are_stored_in_order(store, agent):
    options = {"url": "https://me.test", "store": store, "background": False}
    with Receiver(**options) as first, Receiver(**options) as second:
        binding = first.bind(agent.url, id="t")
        for index, receiver in enumerate([first, first, second, first, second, second, first]):
            body = build_status_body(
                message={"messageId": str(index), "parts": [{"text": str(index)}]}
            )
            receiver.handle(binding.id, {TOKEN_HEADER: binding.config["token"]}, body)
        assert "".join(update.text for update in second.updates("t")) == "0123456"


def test_prune_retains_only_task_id_and_forget_deletes_all_rows(store):
    def count_rows():
        tables = "ids task_records labels documents updates pieces bindings held seen jobs".split()
        with connect_to_store(store) as connection:
            return sum(
                connection.execute(f"SELECT count(*) FROM a2a_{name}").fetchone()[0]
                for name in tables
            )

    with Harness(store=store, settings=Settings(retention=60)) as harness:
        agent = harness.agent(signed=True)
        for task_id in ("done", "open"):
            harness.receiver.send(agent.url, "Do it", id=task_id, data=1, labels={"a": "b"})
        agent.task("done").complete("report" * 100_000)
        harness.advance(62)
        assert [task.id for task in harness.receiver.tasks()] == ["open"]
        with pytest.raises(TaskExists):
            harness.receiver.send(agent.url, "Do it", id="done")
        harness.receiver.forget("open")
        assert count_rows() == 1
        harness.receiver.forget("done")
        assert count_rows() == 0
        with pytest.raises(UnknownTask, match="is unknown"):
            harness.receiver.get("done")


def test_newer_format_raises_store_error(store):
    with Receiver(store=store, background=False), connect_to_store(store) as connection:
        connection.execute("UPDATE a2a_meta SET value = 4 WHERE name = 'format'")
    with pytest.raises(StoreError, match=r"format 4.*upgrade a2a-receiver"):
        Receiver(store=store).start()


def test_concurrent_processes_create_store_without_error(store):
    script = "import sys; from a2a_receiver import Receiver; r = Receiver(store=sys.argv[1]); "
    script += "print(flush=True); input(); r.start(); r.close()"
    assert open_concurrently(script, store, 5) == [0] * 5


@pytest.mark.parametrize(
    "content", [None, b"not a database" * 100], ids=["missing directory", "non-database file"]
)
def test_unusable_path_is_named_in_error_and_not_modified(tmp_path, content):
    path = tmp_path / ("notes.txt" if content else "missing/tasks.db")
    if content:
        path.write_bytes(content)
    with pytest.raises(StoreError, match=path.name):
        Receiver(store=f"sqlite:///{path}").start()
    assert not content or path.read_bytes() == content


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_host_with_clock_skew_neither_steals_leases_nor_misses_jobs(
    cluster, agent, monkeypatch, skew
):
    store, calls, real_time = cluster.create_database(), [], time.time

    def run_skewed_receiver(update):
        if update.task_id != "t":
            return
        calls.append("this host")
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: real_time() + skew)
            with Receiver(store=store, on_update=calls.append, background=False) as skewed_receiver:
                assert skewed_receiver.tick() < 3
                assert (
                    abs(skewed_receiver.send(agent.url, "Hi").created_at.timestamp() - real_time())
                    < 5
                )

    with Receiver(store=store, on_update=run_skewed_receiver, background=False) as receiver:
        receiver.get(receiver.send(agent.url, "Hi", id="t").id, refresh=True)
        receiver.tick()
        assert receiver.explain("t").undelivered_updates == 0
    assert calls == ["this host"]
