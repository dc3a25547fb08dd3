import asyncio
import gc
import weakref

import pytest

from a2a_receiver import Settings, UnknownTask
from a2a_receiver.testing import AsyncHarness, Harness

from ..support.pushes import Webhook


def test_updates_are_delivered_after_push_request_in_order_with_historical_state(
    harness, delivered_updates
):
    webhook = Webhook(harness)
    webhook.remote.work()
    webhook.remote.complete("report")
    assert delivered_updates == []
    harness.drain()
    assert [(update.kind, update.state, update.source) for update in delivered_updates] == [
        ("status", "submitted", "push"),
        ("status", "working", "push"),
        ("artifact", "working", "push"),
        ("finished", "completed", "push"),
    ]
    assert [update.id for update in delivered_updates] == [
        update.id for update in webhook.updates()
    ]


def test_failing_handler_is_retried_with_backoff_and_blocks_only_its_task():
    attempts, delivered, should_fail = [], [], True

    def on_update(update):
        if should_fail and update.task_id == "bad":
            attempts.append((update.id, harness.now))
            assert update.attempt == len(attempts)
            raise LookupError("a bug")
        delivered.append((update.task_id, update.kind))

    with Harness(on_update, settings=Settings(retention=60)) as harness:
        started_at = harness.now
        for task_id in ("bad", "good"):
            Webhook(harness, id=task_id).remote.complete()
        with pytest.raises(LookupError):
            harness.advance(minutes=20)
        assert delivered == [("good", "status"), ("good", "finished")]
        assert len({update_id for update_id, _ in attempts}) == 1
        assert [attempted_at - started_at for _, attempted_at in attempts][:4] == [0, 1, 3, 7]
        assert attempts[-1][1] - attempts[-2][1] == 300
        summary = harness.receiver.explain("bad").summary
        assert f"on_update has failed {len(attempts)} times" in summary
        assert "LookupError 'a bug'" in summary

        should_fail = False
        harness.advance(minutes=7)
        assert delivered[2:] == [("bad", "status"), ("bad", "finished")]
        with pytest.raises(UnknownTask):
            harness.receiver.get("bad")


def test_process_without_handler_leaves_updates_for_process_with_handler(store, delivered_updates):
    with Harness(delivered_updates.append, store=store) as worker, Harness(store=store) as web:
        worker.drain()
        Webhook(web).remote.complete()
        web.advance(days=8)
        assert web.receiver.explain("t").undelivered_updates == 2
        worker.advance(5)
    assert [update.kind for update in delivered_updates] == ["status", "finished"]


def test_large_updates_are_delivered_in_order(harness, delivered_updates):
    webhook = Webhook(harness)
    texts = ["a", "b" * 100_000, "c", *map(str, range(150))]
    for text in texts:
        webhook.remote.chunk(text)
    harness.drain()
    assert [update.text for update in delivered_updates[1:]] == texts


def test_push_returns_503_while_store_is_unavailable(harness):
    webhook = Webhook(harness)
    with harness.store_down():
        outcome = webhook.remote.complete("report").outcome
    assert (outcome.reason, outcome.status, outcome.held) == ("store_unavailable", 503, False)
    assert harness.receiver.wait("t").text == "report"


def test_async_harness_runs_async_handler():
    async def run_scenario():
        async def on_update(update):
            await asyncio.sleep(0)
            if update.kind == "question":
                await harness.receiver.reply(update.task_id, "yes", to=update.id)

        async with AsyncHarness(on_update) as harness:
            agent = harness.agent(signed=True)
            await harness.receiver.send(agent.url, "Do it", id="t")
            remote = agent.task("t")
            remote.ask("Approve?")
            await harness.drain(duplicate=True)
            remote.complete("report", push=False)
            harness.restart()
            await harness.advance(minutes=5)
            return await harness.receiver.get("t"), remote

    task, remote = asyncio.run(run_scenario())
    assert (task.text, remote.received) == ("report", ["Do it", "yes"])


def test_harness_misuse_raises_descriptive_errors(harness):
    webhook = Webhook(harness)
    with pytest.raises(TimeoutError, match="change the state of the RemoteTask"):
        harness.receiver.wait("t")
    with pytest.raises(ValueError, match="signed=True"):
        webhook.agent.rotate_key()
    with pytest.raises(LookupError, match="has not reached"):
        harness.agent().task("t")


def test_fake_agents_can_share_host(harness):
    agents = [
        harness.agent(f"http://localhost:{port_and_path}", signed=True)
        for port_and_path in ("1", "1/a", "2")
    ]
    for agent in agents:
        harness.receiver.send(agent.url, agent.url)
    assert [agent.tasks[0].received for agent in agents] == [[agent.url] for agent in agents]
    assert {task.binding_state for task in harness.receiver.tasks()} == {"delivering"}


def test_closed_harness_is_garbage_collected():
    with Harness() as harness:
        Webhook(harness)
        receiver = weakref.ref(harness.receiver)
    del harness
    gc.collect()
    assert receiver() is None


@pytest.mark.parametrize("limit", [1, 3])
def test_handlers_are_limited_by_max_concurrent_handlers(limit):
    async def on_update(update):
        running_ids.add(update.id)
        concurrency_samples.append(len(running_ids))
        await asyncio.sleep(0)
        running_ids.remove(update.id)

    async def run_tasks():
        settings = Settings(max_concurrent_handlers=limit)
        async with AsyncHarness(on_update, settings=settings) as harness:
            agent = harness.agent()
            for _ in range(8):
                await harness.receiver.send(agent.url, "Do it")
            await harness.drain()

    running_ids, concurrency_samples = set(), []
    asyncio.run(run_tasks())
    assert (len(concurrency_samples), max(concurrency_samples)) == (8, limit)
