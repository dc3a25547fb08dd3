import pytest

from a2a_receiver import Artifact, Message, Part
from a2a_receiver.task.result import (
    get_artifacts_text,
    get_history_text,
    truncate_history,
)

THOUGHT_PART = Part(text="Let me think", metadata={"adk_thought": True})


def build_message(role, text, message_id=None):
    return Message(role=role, message_id=message_id, parts=[Part(text=text)])


def test_artifacts_text_joins_chunks_separates_artifacts_and_omits_thoughts():
    artifacts = [
        Artifact(artifact_id="a", parts=[THOUGHT_PART, Part(text="Par")]),
        Artifact(artifact_id="a", parts=[Part(text="is")]),
        Artifact(artifact_id="b", parts=[Part(data={"n": 1})]),
        Artifact(parts=[Part(text="Oslo")]),
        Artifact(parts=[Part(text="Rome")]),
    ]
    assert get_artifacts_text(artifacts) == "Paris\nOslo\nRome"


@pytest.mark.parametrize(
    ("history", "expected_text"),
    [
        (
            [
                build_message("agent", "Which?"),
                build_message("user", "That"),
                build_message("agent", "42"),
            ],
            "42",
        ),
        ([build_message("agent", "42"), build_message("user", "Thanks")], ""),
        (
            [
                build_message("agent", "One"),
                Message(role="agent", parts=[THOUGHT_PART]),
                build_message("agent", "Two"),
            ],
            "One\nTwo",
        ),
    ],
)
def test_history_text_is_last_agent_turn(history, expected_text):
    assert get_history_text(history) == expected_text


def test_history_is_truncated_except_last_turn_of_terminal_task():
    history = (
        build_message("user", "Go"),
        *(build_message("agent", str(index)) for index in range(150)),
    )
    assert truncate_history(history, has_ended=False) == history[-100:]
    assert truncate_history(history, has_ended=True) == history[1:]

    large_history = tuple(build_message("user", letter * 400_000) for letter in "abc")
    assert truncate_history(large_history, has_ended=True) == large_history[1:]
