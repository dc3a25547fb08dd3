import dataclasses
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from a2a_receiver import Message, TaskStateMachine, TaskStatus, Verdict

OPEN_STATES = ["submitted", "working", "input_required", "auth_required"]
TERMINAL_STATES = ["completed", "failed", "canceled", "rejected"]


def build_status(state, second=None, message_id=None):
    return TaskStatus(
        state=state,
        timestamp=None if second is None else datetime(2027, 1, 1, 0, 0, second, tzinfo=UTC),
        message=message_id and Message(message_id=message_id),
    )


def build_machine(*statuses):
    machine = TaskStateMachine()
    for status in statuses:
        machine.apply(status)
    return machine


@pytest.mark.parametrize("first_state", OPEN_STATES)
@pytest.mark.parametrize("second_state", OPEN_STATES + TERMINAL_STATES)
def test_newer_state_replaces_any_open_state(first_state, second_state):
    assert (
        build_machine(build_status(first_state, 1), build_status(second_state, 2)).state
        == second_state
    )


@pytest.mark.parametrize("terminal_state", TERMINAL_STATES)
def test_terminal_state_is_accepted_regardless_of_timestamp_and_is_final(terminal_state):
    machine = build_machine(build_status("working", 9))
    assert machine.apply(build_status(terminal_state, 1)) == "finished"
    assert machine.apply(build_status(terminal_state, 2)) == "duplicate"
    assert (
        machine.apply(build_status("working", 30), since=machine.revision) == "illegal_transition"
    )
    assert machine.state == terminal_state


@pytest.mark.parametrize("name", ["TASK_STATE_UNSPECIFIED", "unknown", "done", "binding_pending"])
def test_unknown_state_does_not_modify_machine(name):
    machine = build_machine(build_status("working", 1))
    assert machine.apply(build_status(name, 2)) == "unknown_state"
    assert machine == build_machine(build_status("working", 1))


@pytest.mark.parametrize(
    ("current_status", "status", "expected_verdict"),
    [
        (build_status("working", 2), build_status("input_required", 1), "stale"),
        (build_status("working", 1), build_status("input_required", 1), "question"),
        (build_status("submitted"), build_status("working"), "status"),
        (build_status("working", 1), build_status("submitted", 1), "undecided"),
        (build_status("working", 1), build_status("submitted"), "undecided"),
        (build_status("input_required", 1), build_status("working", 1), "undecided"),
        (
            build_status("input_required", None, "a"),
            build_status("input_required", None, "b"),
            "undecided",
        ),
        (
            build_status("input_required", 1, "a"),
            build_status("input_required", 2, "b"),
            "question",
        ),
        (
            build_status("input_required", 1, "a"),
            build_status("input_required", 2, "a"),
            "duplicate",
        ),
        (build_status("input_required", 1), build_status("input_required", 1), "duplicate"),
        (build_status("input_required", 1, "a"), build_status("input_required", 1), "duplicate"),
        (build_status("input_required", None, "a"), build_status("input_required"), "duplicate"),
        (build_status("input_required", 1, "a"), build_status("input_required", 2), "question"),
    ],
)
def test_push_verdict_depends_on_timestamp_and_transition_rule(
    current_status, status, expected_verdict
):
    assert build_machine(current_status).apply(status) == expected_verdict


def test_poll_response_is_accepted_unless_concurrent_push_was_applied():
    machine = build_machine(build_status("input_required", 5))
    assert machine.apply(build_status("working", 1), since=machine.revision) == "status"
    base_revision = machine.revision
    machine.apply(build_status("working", None, "later"))
    assert machine.apply(build_status("working", 1), since=base_revision) == "stale"


def test_answered_question_is_not_reopened():
    question = build_status("input_required", None, "a")
    machine = build_machine(question)
    machine.answer(machine.open_question)
    assert machine.apply(build_status("working")) == "status"
    assert machine.apply(question) == "duplicate"
    assert machine.apply(question, since=machine.revision) == "restored"
    assert machine.open_question is None
    assert machine.apply(build_status("input_required", None, "b")) == "question"


def test_question_without_id_or_timestamp_is_new_after_intermediate_state():
    machine = build_machine(build_status("input_required"))
    machine.answer(machine.open_question)
    assert machine.apply(build_status("input_required")) == "duplicate"
    machine.apply(build_status("working"))
    assert machine.apply(build_status("input_required")) == "question"


def test_duplicate_message_is_detected_without_timestamps():
    machine = build_machine(build_status("working", None, "a"), build_status("working", None, "b"))
    assert machine.apply(build_status("working", None, "a")) == "duplicate"


def test_machine_size_is_bounded_after_many_statuses():
    machine = TaskStateMachine()
    for index in range(300):
        machine.apply(
            build_status("input_required", None, f"question {index}"), since=machine.revision
        )
        machine.apply(build_status("working", None, f"progress {index}"), since=machine.revision)
    assert len(machine.questions) + len(machine.recent) < 120


STATUSES = st.builds(
    build_status,
    st.sampled_from(OPEN_STATES + TERMINAL_STATES),
    st.none() | st.integers(0, 3),
    st.none() | st.sampled_from("ab"),
)


@given(st.lists(STATUSES))
def test_first_terminal_state_is_final_and_rejected_statuses_have_no_effect(statuses):
    machine, verdicts = TaskStateMachine(), []
    for status in statuses:
        before = repr(machine)
        verdicts.append(machine.apply(status))
        is_accepted = verdicts[-1] in ("status", "question", "finished", "restored")
        assert is_accepted == (repr(machine) != before)
    terminal_states = [status.state for status in statuses if status.state in TERMINAL_STATES]
    assert verdicts.count("finished") == len(terminal_states[:1])
    assert not terminal_states or machine.state == terminal_states[0]


def test_json_round_trip_preserves_verdicts():
    machine, completed = TaskStateMachine(), TaskStatus(state="completed")
    machine.apply(completed)
    restored = TaskStateMachine(**json.loads(json.dumps(dataclasses.asdict(machine))))
    assert restored.apply(completed) is machine.apply(completed) is Verdict.DUPLICATE
