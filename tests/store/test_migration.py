"""Format 1 stores migrate without data loss.

The first release wrote the fixtures. Never regenerate them.
"""

import gzip
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from a2a_receiver import DispatchUnknown, StaleQuestion, TaskExists
from a2a_receiver.testing import Harness

from ..support.pushes import TOKEN_HEADER, Webhook, build_status_body
from ..support.subprocesses import open_concurrently
from .test_store import connect_to_store


def load_fixture(store, fixture_name):
    backend = "postgres" if store.startswith("postgresql") else "sqlite"
    dump = gzip.decompress(
        Path(__file__).with_name(f"{fixture_name}.{backend}.sql.gz").read_bytes()
    )
    with connect_to_store(store) as connection:
        (connection.execute if backend == "postgres" else connection.executescript)(dump.decode())


def test_format_1_store_migrates_with_all_data_and_remains_usable(store, delivered_updates):
    load_fixture(store, "format_1")
    with connect_to_store(store) as connection:
        task_key_query = "SELECT task FROM a2a_tasks WHERE id = 'asking'"
        query = f"SELECT id FROM a2a_bindings WHERE task = ({task_key_query})"
        (binding_id,) = connection.execute(query).fetchone()

    with Harness(delivered_updates.append, store=store) as harness:
        tasks = {task.id: task for task in harness.receiver.tasks()}
        assert list(tasks) == ["unknown", "held", "asking", "finished"]
        assert (tasks["finished"].text, tasks["finished"].data) == (
            "é" * 40_000 + "!",
            {"for": "finished"},
        )
        assert [update.kind for update in harness.receiver.updates("finished")] == [
            "status",
            "artifact",
            "artifact",
            "finished",
        ]
        assert tasks["asking"].question.text == "Approve?"
        assert tasks["unknown"].stalled == "dispatch_unknown"
        assert harness.receiver.explain("held").held_pushes == 1
        with pytest.raises(TaskExists):
            harness.receiver.send(tasks["asking"].agent, "Do it", id="pruned")

        harness.sleep(max(0, tasks["asking"].updated_at.timestamp() - harness.now))
        harness.drain()
        assert [update.question for update in delivered_updates if update.question] == [
            tasks["asking"].question
        ]
        body = build_status_body("completed", tasks["asking"].remote_id)
        assert (
            harness.receiver.handle(binding_id, {TOKEN_HEADER: "made-up-token"}, body).status == 200
        )
        assert Webhook(harness, id="new").task.state == "submitted"


def assert_unfinished_tasks_resume(store):
    delivered_updates = []
    with Harness(delivered_updates.append, store=store) as harness:
        agent = harness.agent("http://127.0.0.1:9")
        working, ended, answered, _ = (agent.start_task() for _ in range(4))
        task = harness.receiver.get("working")
        assert (task.text, len(task.message.text), task.data) == (
            "one ",
            70_000,
            {"for": "working"},
        )
        assert len(harness.receiver.tasks(agent="http://localhost:9")) == 5
        assert [task.id for task in harness.receiver.tasks(state="completed")] == [
            "failing",
            "ended",
        ]
        assert (
            harness.receiver.send(agent.url, "Do it", id="working", data={"for": "working"}) == task
        )
        (question,) = (
            update.id for update in harness.receiver.updates("answered") if update.question
        )
        harness.receiver.reply("answered", "Yes", to=question)
        with pytest.raises(StaleQuestion):
            harness.receiver.reply("answered", "No", to=question)

        working.chunk("one ")
        working.complete("two")
        ended.complete("report")
        answered.complete("approved")
        harness.sleep(max(0, task.updated_at.timestamp() - harness.now))
        harness.advance(minutes=1)
        with pytest.raises(DispatchUnknown):
            harness.receiver.send(agent.url, "Do it", id="sending")
    assert "SendMessage" not in agent.requests
    results = sorted(
        (update.task_id, update.task.text)
        for update in delivered_updates
        if update.kind == "finished"
    )
    assert results == [
        ("answered", "approved"),
        ("ended", "report"),
        ("failing", "report"),
        ("working", "one two"),
    ]
    assert [(update.task_id, update.reason) for update in delivered_updates if update.reason] == [
        ("sending", "dispatch_unknown")
    ]
    assert next(update.attempt for update in delivered_updates if update.task_id == "failing") == 2


OPEN_STORE_SCRIPT = """
import sys
from a2a_receiver import Receiver
receiver = Receiver(store=sys.argv[1], background=False)
print(flush=True)
input()
assert len(receiver.tasks()) == 5
receiver.close()
"""


def test_unfinished_tasks_resume_after_concurrent_migration(store):
    load_fixture(store, "format_1_in_flight")
    assert open_concurrently(OPEN_STORE_SCRIPT, store, 4) == [0] * 4
    assert_unfinished_tasks_resume(store)


KILLED_MIGRATION_SCRIPT = """
import os, signal, sys
from a2a_receiver import Receiver
from a2a_receiver.store.tasks import TaskTables

def insert_and_kill_process(tables, task_key, *arguments):
    insert(tables, task_key, *arguments)
    if tables.get_record(task_key)() and task_key == 3:
        os.kill(os.getpid(), signal.SIGKILL)

insert, TaskTables.insert_record = TaskTables.insert_record, insert_and_kill_process
Receiver(store=sys.argv[1]).start()
"""


def test_killed_migration_rolls_back_and_succeeds_on_retry(store):
    load_fixture(store, "format_1_in_flight")
    assert (
        subprocess.call([sys.executable, "-c", KILLED_MIGRATION_SCRIPT, store]) == -signal.SIGKILL
    )
    with connect_to_store(store) as connection:
        assert connection.execute(
            "SELECT value FROM a2a_meta WHERE name = 'format'"
        ).fetchone() == (1,)
        assert connection.execute("SELECT count(*) FROM a2a_tasks").fetchone() == (5,)
    assert_unfinished_tasks_resume(store)
