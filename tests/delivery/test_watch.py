import asyncio
import threading

import pytest

from a2a_receiver import AsyncReceiver, Receiver, UnknownTask
from a2a_receiver.store.sqlite import Sqlite

from ..support.pushes import TOKEN_HEADER, Webhook, build_status_body
from ..support.stub_agent import build_task_responder


def test_watch_yields_stored_then_live_updates_until_finished(harness):
    webhook = Webhook(harness)
    for index in range(250):
        webhook.remote.chunk(str(index))
    updates = harness.receiver.watch("t")
    stored_updates = [next(updates) for _ in range(251)]
    webhook.remote.complete(push=False)
    assert [update.id for update in (*stored_updates, *updates)] == [
        update.id for update in webhook.updates()
    ]
    assert webhook.updates()[-1].kind == "finished"


def test_watch_resumes_after_any_update(harness):
    webhook = Webhook(harness)
    webhook.remote.ask("Approve?")
    webhook.remote.complete("report")
    update_ids = [update.id for update in harness.receiver.watch("t")]
    for next_index, update_id in enumerate(update_ids, 1):
        assert [update.id for update in harness.receiver.watch("t", after=update_id)] == update_ids[
            next_index:
        ]
    with pytest.raises(ValueError, match="not the id of an update"):
        next(harness.receiver.watch("t", after="nonexistent"))


def test_watch_yields_question_only_after_its_artifacts_are_fetched(harness):
    webhook = Webhook(harness)
    webhook.remote.chunk("draft", push=False)
    webhook.remote.ask("Good?")
    question = next(update for update in harness.receiver.watch("t") if update.question)
    assert question.task.artifacts[0].text == "draft"


def test_watch_raises_descriptive_errors_for_timeout_and_missing_task(harness):
    Webhook(harness)
    with pytest.raises(TimeoutError, match="timed out after 5 s: Task 't' is submitted"):
        list(harness.receiver.watch("t", timeout=5))
    updates = harness.receiver.watch("t")
    next(updates)
    harness.receiver.forget("t")
    with pytest.raises(UnknownTask, match="forgotten"):
        next(updates)
    with pytest.raises(UnknownTask, match="is unknown"):
        next(harness.receiver.watch("t"))


@pytest.mark.parametrize("style", ["blocking", "async"])
def test_watch_yields_updates_stored_by_another_receiver(store, agent, style):
    def record_update(update):
        kinds.append(update.kind)
        update_semaphore.release()

    def watch_blocking():
        with Receiver(store=store) as receiver:
            for update in receiver.watch("t", timeout=20):
                record_update(update)

    async def watch_async():
        async with AsyncReceiver(store=store) as receiver:
            async for update in receiver.watch("t", timeout=20):
                record_update(update)

    kinds, update_semaphore = [], threading.Semaphore(0)
    watch_task = watch_blocking if style == "blocking" else lambda: asyncio.run(watch_async())
    with Receiver("https://me.test", store=store, background=False) as web:
        binding, watcher = web.bind(agent.url, id="t"), threading.Thread(target=watch_task)
        watcher.start()
        for state in ("submitted", "working", "completed"):
            agent.responders["rpc"] = build_task_responder(state)
            web.handle(
                binding.id, {TOKEN_HEADER: binding.config["token"]}, build_status_body(state)
            )
            assert update_semaphore.acquire(timeout=10)
        watcher.join()
    assert kinds == ["status", "status", "finished"]


def test_wait_detects_terminal_state_committed_directly_after_its_read(agent, monkeypatch):
    def run_then_complete_task(database, operation, mode, deadline):
        result = original_run(database, operation, mode, deadline)
        if threading.current_thread() is threading.main_thread() and terminal_events:
            receiver.attach("t", terminal_events.pop())
        return result

    original_run, terminal_events = Sqlite.run, [{"id": "task-1", "status": {"state": "completed"}}]
    # Disable the periodic scan, which would hide a lost wake-up.
    monkeypatch.setattr(Sqlite, "listen", lambda *_: 3600)
    with Receiver(store=":memory:") as receiver:
        receiver.send(agent.url, "Hi", id="t")
        agent.responders["rpc"] = build_task_responder("completed")
        monkeypatch.setattr(Sqlite, "run", run_then_complete_task)
        assert receiver.wait("t").finished  # A lost wake-up hangs until the test's timeout.
