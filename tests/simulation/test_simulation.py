"""Seeded schedules satisfy the invariants, and detect deliberately injected bugs."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from a2a_receiver import AgentError, state_machine
from a2a_receiver.send import cancel, search
from a2a_receiver.task import record, rows, values
from a2a_receiver.task.artifacts import Previews

from ..sdks.launch import ROOT
from .schedule import Schedule, find_violation


@pytest.mark.parametrize("first_seed", range(0, 200, 20))
def test_seeded_schedules_satisfy_invariants(first_seed):
    for seed in range(first_seed, first_seed + 20):
        Schedule(seed).run()


def test_schedules_satisfy_invariants_on_every_store(store):
    for seed in range(200, 210):
        schedule = Schedule(seed, store)
        for task in schedule.call_receiver_sync("tasks"):
            schedule.call_receiver_sync("forget", task.id)
        schedule.run()


def classify_all_errors_as_rejections(monkeypatch):
    monkeypatch.setattr(
        AgentError, "refused", property(lambda _: True, lambda *_: None), raising=False
    )


def allow_transitions_from_terminal_states(monkeypatch):
    transitions = dict.fromkeys(state_machine.TRANSITIONS, state_machine.Rule.ALWAYS)
    monkeypatch.setattr(state_machine, "TRANSITIONS", transitions)


def accept_any_token(monkeypatch):
    monkeypatch.setattr(rows.StoredBinding, "has_token", lambda binding, token: True)


def disable_history_matching(monkeypatch):
    monkeypatch.setattr(search, "is_in_history", lambda dispatch, snapshot: False)


def match_messages_by_text(monkeypatch):
    def has_matching_text(dispatch, snapshot):
        return any(
            state_machine.compute_digest(message.text) == dispatch.text_digest
            for message in snapshot.history
        )

    monkeypatch.setattr(search, "is_in_history", has_matching_text)


def ignore_history_text(monkeypatch):
    monkeypatch.setattr(values, "get_history_text", lambda history: "")


def drop_cancel_requests(monkeypatch):
    monkeypatch.setattr(cancel, "request_cancel", lambda change, delay=0: None)


def use_one_nonce_for_all_tasks(monkeypatch):
    monkeypatch.setattr(record, "secrets", SimpleNamespace(token_hex=lambda size: "0"))


def send_after_cancel(monkeypatch):
    monkeypatch.setattr(record.TaskRecord, "may_send", lambda task_record, now: True)


def disable_chunk_deduplication(monkeypatch):
    monkeypatch.setattr(Previews, "filter_chunk", lambda self, chunk, source, stored: chunk)


@pytest.mark.parametrize(
    ("inject_bug", "expected_pattern"),
    [
        (classify_all_errors_as_rejections, "the agent received .* 2 times"),
        (allow_transitions_from_terminal_states, "finished twice|wrong result| is .*, not "),
        (accept_any_token, "a forged push changed"),
        (disable_history_matching, "was not recovered"),
        (match_messages_by_text, "the remote ID of another task"),
        (ignore_history_text, "has the text '', not 'result"),
        (drop_cancel_requests, "should have been canceled"),
        (use_one_nonce_for_all_tasks, "of another task"),
        (send_after_cancel, "was sent after a cancel"),
        (disable_chunk_deduplication, "previewed"),
    ],
)
def test_injected_bug_causes_violation(monkeypatch, inject_bug, expected_pattern):
    inject_bug(monkeypatch)
    assert any(re.search(expected_pattern, find_violation(seed) or "") for seed in range(200))


def test_command_runs_schedules_in_subprocesses():
    output = subprocess.check_output([sys.executable, "-m", __package__, "2"], cwd=ROOT, text=True)
    assert output == "2 schedules, 0 violations\n"
