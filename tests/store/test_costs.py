"""The store cost of a task: PostgreSQL round trips, SQLite file size and query planning."""

import json
import os
import queue
import sqlite3
import statistics
import uuid

import pytest

from a2a_receiver import Receiver, Settings
from a2a_receiver.runtime.base import Runtime
from a2a_receiver.testing import Harness

from ..support.pushes import TOKEN_HEADER, build_status_body
from ..support.stub_agent import build_task_responder
from ..support.tcp_proxy import TcpProxy


@pytest.fixture
def proxy(cluster):
    with TcpProxy(cluster.create_database()) as proxy:
        yield proxy


def test_push_takes_two_round_trips(proxy, agent):
    with Receiver("https://me.test", store=proxy.url, background=False) as receiver:
        binding = receiver.bind(agent.url, id="t")
        headers = {TOKEN_HEADER: binding.config["token"]}
        receiver.handle(binding.id, headers, build_status_body("submitted"))
        for state in ("working", "completed"):
            proxy.round_trip_count = 0
            assert (
                receiver.handle(binding.id, headers, build_status_body(state)).reason == "accepted"
            )
            assert proxy.round_trip_count == 2


def test_task_lifecycle_takes_at_most_twenty_round_trips(proxy, agent, monkeypatch):
    """The lifecycle is one send, two pushes, one reconciliation and two deliveries."""
    monkeypatch.setattr(Runtime, "scan_interval", 60)  # Exclude periodic scans from the count.
    updates = queue.SimpleQueue()

    def measure_task_round_trips(receiver):
        agent.responders["rpc"] = build_task_responder("submitted")
        initial_count = proxy.round_trip_count
        receiver.send(agent.url, "Do it")
        send_requests = [
            body
            for body in map(json.loads, agent.request_bodies)
            if body["method"] == "message/send"
        ]
        config = send_requests[-1]["params"]["configuration"]["pushNotificationConfig"]
        webhook = config["url"].rpartition("/")[2], {TOKEN_HEADER: config["token"]}
        for state, kind in (("working", "status"), ("completed", "finished")):
            agent.responders["rpc"] = build_task_responder(state)
            receiver.handle(*webhook, build_status_body(state))
            assert updates.get(timeout=5).kind == kind
        return proxy.round_trip_count - initial_count

    with Receiver("https://me.test", store=proxy.url, background=False) as receiver:
        receiver.forget(receiver.send(agent.url, "The agent accepts the webhook").id)
    with Receiver("https://me.test", store=proxy.url, on_update=updates.put) as receiver:
        round_trip_counts = [measure_task_round_trips(receiver) for _ in range(15)]
    # Use the median, because a few counts include a new connection or a poll.
    assert statistics.median(round_trip_counts) <= 20


def test_pruned_task_uses_under_200_bytes_in_sqlite(tmp_path):
    path, task_count = tmp_path / "db", 300
    with Harness(store=path) as harness:
        harness.receiver.tasks()
    empty_size = os.path.getsize(path)
    with Harness(store=path, settings=Settings(retention=60)) as harness:
        agent = harness.agent()
        for index in range(task_count):
            task_id = str(uuid.UUID(int=index * 3**70))
            harness.receiver.send(agent.url, "Do it", id=task_id)
            agent.task(task_id).complete("report " * 200)
        harness.advance(120)
        assert harness.receiver.tasks() == []
    assert os.path.getsize(path) - empty_size < 200 * task_count


def test_sqlite_does_not_replan_task_statements(tmp_path, monkeypatch):
    """By default, SQLite replans a statement whenever a bound parameter could change the plan."""

    def connect_with_authorizer(*arguments, **options):
        connection = real_connect(*arguments, **options)
        # SQLite calls the authorizer only while it prepares a statement.
        connection.set_authorizer(
            lambda *action: authorized_actions.append(action[1:3]) or sqlite3.SQLITE_OK
        )
        return connection

    real_connect, authorized_actions = sqlite3.connect, []
    monkeypatch.setattr(sqlite3, "connect", connect_with_authorizer)
    with Harness(lambda update: None, store=tmp_path / "db") as harness:
        agent = harness.agent(signed=True)
        for task_id in "abc":
            authorized_actions.clear()
            harness.receiver.send(agent.url, "Do it", id=task_id, labels={"team": "red"})
            harness.advance(5)
            agent.task(task_id).ask("Sure?")
            harness.drain()
            harness.receiver.reply(task_id, "Yes")
            agent.task(task_id).complete("Done")
            harness.drain()
            assert harness.receiver.wait(task_id).text == "Done"
        assert [action for action in authorized_actions if str(action[0]).startswith("a2a_")] == []
