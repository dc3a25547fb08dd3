"""After a failover or a restore, the database issues task keys again."""

import pytest

from a2a_receiver import UnknownTask
from a2a_receiver.testing import Harness

from .test_store import connect_to_store

TABLES = "ids task_records labels counts documents pieces updates bindings held seen jobs".split()
TASK_COUNT = 40


def lose_all_tasks(store):
    """Reset `store` as the promotion of a replica does that had received none of the tasks."""
    with connect_to_store(store) as database:
        if store.startswith("postgresql"):
            database.execute(f"TRUNCATE a2a_{', a2a_'.join(TABLES)} RESTART IDENTITY")
            return
        for table in (*(f"a2a_{name}" for name in TABLES), "sqlite_sequence"):
            database.execute(f"DELETE FROM {table}")


@pytest.mark.parametrize("pushes", [False, True])
def test_pending_responses_and_pushes_do_not_reach_tasks_with_same_keys(store, pushes):
    with Harness(store=store) as harness:
        receiver = harness.receiver
        old_agent = harness.agent(answers_when_done=True, pushes=pushes)
        new_agent = harness.agent(answers_when_done=True, pushes=False)
        for index in range(TASK_COUNT):
            receiver.send(old_agent.url, "Do it", id=f"old-{index}")
        lose_all_tasks(store)
        for index in range(TASK_COUNT):
            receiver.send(new_agent.url, "Do it", id=f"new-{index}")
        for remote in old_agent.tasks:
            remote.complete("another task's result")
        harness.drain()
        for index, remote in enumerate(new_agent.tasks):
            remote.complete(f"result {index}")
        texts = [receiver.wait(f"new-{index}", timeout=60).text for index in range(TASK_COUNT)]
        assert texts == [f"result {index}" for index in range(TASK_COUNT)]


def test_readers_of_lost_task_do_not_get_content_of_task_with_same_key(store):
    with Harness(store=store) as harness:
        receiver, agent = harness.receiver, harness.agent()

        def run_task(task_id):
            receiver.send(agent.url, "Do it", id=task_id)
            agent.task(task_id).complete(task_id * 30_000)

        run_task("old")
        updates = receiver.watch("old")
        next(updates)
        harness.advance(minutes=1)
        (listed_task,) = receiver.tasks()
        lose_all_tasks(store)
        run_task("new")
        harness.drain()
        with pytest.raises(UnknownTask):
            _ = listed_task.text
        with pytest.raises(UnknownTask):
            list(updates)
