"""Tests of `Admin.tasks`, `show`, `stats` and `migrate`."""

import itertools
import sqlite3
import threading
from contextlib import closing

import pytest

from a2a_receiver import StoreError, UnknownTask
from a2a_receiver.admin import Admin
from a2a_receiver.store import listing
from a2a_receiver.testing import Harness

from ..benchmarks.admin import fill_store
from .conftest import FakeApplication


def run_queries(admin):
    return admin.tasks(state="working"), admin.show("t").timeline, admin.stats().by_state


def test_queries_cause_no_write_request_or_thread(tmp_path):
    def dump_database():
        with closing(sqlite3.connect(path)) as connection:
            return list(connection.iterdump())

    application = FakeApplication(path := tmp_path / "tasks.db")
    with application.harness:
        application.start_task("t", "one")
        before = dump_database(), list(application.agent.requests), threading.active_count()
        with Admin(path) as admin:
            assert all(run_queries(admin))
            assert (dump_database(), application.agent.requests, threading.active_count()) == before


def test_read_only_role_can_query_but_not_modify(cluster):
    application = FakeApplication(url := cluster.create_database())
    with application.harness:
        application.start_task("t", "one")
    with Admin(url) as owner, Admin(cluster.create_role(url, "SELECT")) as reader:
        assert run_queries(reader) == run_queries(owner)
        with pytest.raises(StoreError, match="permission denied"):
            reader.abandon("t")


def test_only_migrate_creates_store(admin, tmp_path):
    for operation in (
        admin.stats,
        admin.tasks,
        lambda: admin.show("t"),
        lambda: admin.abandon("t"),
    ):
        with pytest.raises(StoreError, match="a2a-receiver migrate"):
            operation()
    assert not list(tmp_path.iterdir())
    admin.migrate()
    admin.migrate()
    assert admin.tasks() == [] and admin.stats().is_healthy


def test_namespaces_are_isolated(application, store):
    application.failing_text = "one"
    application.start_task("t", "one")
    application.run_worker()
    with Admin(store, "billing") as admin:
        stats = admin.stats()
        assert stats.is_healthy and not (stats.by_state or stats.undelivered.count)
        assert admin.tasks(state="working") == [] and stats.worker_seen_at is None
        with pytest.raises(UnknownTask):
            admin.skip("t")


def test_stats_count_tasks_and_detect_stopped_worker(application, admin):
    application.start_task("done").remote.complete()
    application.start_task("open", "one")
    application.agent.go_down()
    application.run_worker(400)
    stats = admin.stats()
    assert stats.by_state == {"working": 1, "completed": 1}
    assert stats.by_stall == {"agent_unreachable": 1}
    assert stats.by_agent == {application.agent.url: 2}
    assert (stats.at - stats.worker_seen_at).total_seconds() > 100
    assert (stats.overdue.count, stats.overdue.is_exact, stats.is_healthy) == (1, True, False)
    application.advance_past_real_time()
    assert admin.stats().is_healthy


def test_updates_are_not_overdue_without_handler(store, admin):
    with Harness(store=store) as harness:
        harness.sleep(-600)
        agent = harness.agent()
        agent.on_message = lambda task, text: task.complete()
        harness.receiver.send(agent.url, "Do it")
        harness.drain()
    stats = admin.stats()
    assert stats.is_healthy and stats.undelivered.count and not stats.has_handler


def test_large_backlog_count_is_bounded(store, admin):
    fill_store(store, 2500)
    stats = admin.stats()
    assert sum(stats.by_state.values()) == 2500 and len(stats.handlers) == 20
    for backlog in (stats.undelivered, stats.troubled, stats.overdue):
        assert backlog.count > 1000 and not backlog.is_exact


def test_pagination_returns_matching_tasks_for_every_filter(application, admin, monkeypatch):
    monkeypatch.setattr(listing, "_INITIAL_BATCH_SIZE", 1)
    harness, unavailable_agent = application.harness, application.harness.agent()
    for index in range(24):
        agent = unavailable_agent if index % 3 == 0 else application.agent
        harness.receiver.send(
            agent.url, "Do it", id=f"t{index}", labels={"a": f"{index % 2}", "b": f"{index // 8}"}
        )
        agent.task(f"t{index}").move("completed" if index % 5 == 0 else "working")
    harness.drain()
    unavailable_agent.go_down()
    application.run_worker(400)
    all_tasks = admin.tasks()
    assert [task.id for task in all_tasks] == [f"t{index}" for index in reversed(range(24))]
    assert any(task.stalled for task in all_tasks)

    for state, agent, stalled, labels in itertools.product(
        (None, "working", "failed"),
        (None, unavailable_agent.url),
        (None, True, False, "agent_unreachable"),
        ({}, {"a": "1"}, {"a": "0", "b": "1"}),
    ):
        filters = {"state": state, "agent": agent, "stalled": stalled, "labels": labels}
        task_ids = [None]
        while page := admin.tasks(**filters, before=task_ids[-1], limit=4):
            task_ids += [task.id for task in page]
        assert task_ids[1:] == [
            task.id
            for task in all_tasks
            if state in (None, task.state)
            and agent in (None, task.agent)
            and stalled in (None, task.stalled, bool(task.stalled))
            and labels.items() <= task.labels.items()
        ], filters
