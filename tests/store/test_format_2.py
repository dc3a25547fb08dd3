"""A store that version 0.2.0 wrote opens with all its data. Never regenerate the fixtures."""

import json

import pytest

from a2a_receiver import DispatchUnknown, StaleQuestion, TaskExists
from a2a_receiver.admin import Admin, NotApplicable
from a2a_receiver.store.tasks import decode_record, encode_record
from a2a_receiver.testing import Harness

from .test_migration import load_fixture
from .test_store import connect_to_store

AGENT_URL = "http://127.0.0.1:9"


def test_every_stored_field_is_decoded(store):
    """The task "every-field" sets each field. msgspec would drop a renamed one without an error."""
    load_fixture(store, "format_2")
    with connect_to_store(store) as database:
        records = [row[0] for row in database.execute("SELECT record FROM a2a_records")]
    assert len(records) == 11
    for stored in records:
        assert json.loads(encode_record(decode_record(stored))) == json.loads(stored)


def test_content_and_ids_are_preserved(store):
    load_fixture(store, "format_2")
    with Harness(store=store) as harness:
        receiver = harness.receiver
        finished = receiver.get("finished")
        assert (finished.text, finished.data) == ("é" * 40_000 + "!", {"for": "finished"})
        assert len(receiver.get("working").message.text) == 70_000
        assert receiver.get("asking").question.text == "Approve?"
        assert receiver.explain("held").held_pushes == 1
        assert len(receiver.tasks(labels={"team": "billing"}, agent=AGENT_URL)) == 7
        assert [task.id for task in receiver.tasks(agent="http://[2001:db8::1]:8443")] == ["held"]
        with pytest.raises(TaskExists, match="pruned"):
            receiver.send(AGENT_URL, "Do it", id="pruned")


def test_unfinished_tasks_resume(store):
    load_fixture(store, "format_2")
    updates = []
    with Harness(updates.append, store=store) as harness:
        receiver, agent = harness.receiver, harness.agent(AGENT_URL)
        receiver.forget("every-field")
        harness.sleep(receiver.get("sending").updated_at.timestamp() - harness.now)
        working, ended, answered, asking, canceling = (agent.start_task() for _ in range(5))
        arguments = {"data": {"for": "working"}, "labels": {"team": "billing"}}
        assert receiver.send(AGENT_URL, "Do it", id="working", **arguments).remote_id == working.id
        (question,) = (update.id for update in receiver.updates("answered") if update.question)
        receiver.reply("answered", "Yes", to=question)
        with pytest.raises(StaleQuestion):
            receiver.reply("answered", "No", to=question)
        receiver.reply("asking", "Yes")

        for remote in (working, ended, answered, asking):
            remote.complete("report")
        harness.advance(minutes=2)
        for task_id, port in ("unknown", 10), ("sending", 12):
            with pytest.raises(DispatchUnknown):
                receiver.send(f"http://127.0.0.1:{port}", "Do it", id=task_id)

    assert (agent.requests.count("SendMessage"), canceling.state) == (1, "canceled")
    results = {update.task_id: update.task.text for update in updates if update.kind == "finished"}
    completed = ("working", "ended", "answered", "asking", "failing")
    assert results == dict.fromkeys(completed, "report") | {"canceling": ""}


def test_migration_derives_values_of_current_format(store):
    load_fixture(store, "format_2")
    with Harness(store=store) as harness:
        receiver, agent = harness.receiver, harness.agent(AGENT_URL, first_contact=True)
        assert receiver.get("canceling").cancel_requested
        assert not receiver.get("working").cancel_requested
        with pytest.raises(NotApplicable, match="no stored message"):
            receiver.resend_message("unknown")
        receiver.send(AGENT_URL, "Do it")
        assert agent.requests == [
            "card",
            "SendMessage",
        ]  # It had pushed, so no registration follows.
        with Admin(store) as admin:
            assert sum(admin.stats().by_state.values()) == len(receiver.tasks()) == 12
