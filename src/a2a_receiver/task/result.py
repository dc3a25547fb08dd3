"""Extraction of the text that a person would read from a task's artifacts, status and history."""

import re
from collections.abc import Sequence
from itertools import groupby, pairwise

from ..settings import MIB
from ..wire.models import Artifact, Message, Part

_MAX_HISTORY_MESSAGES = 100
_MAX_HISTORY_BYTES = 1 * MIB
_AUXILIARY_NAME_PATTERN = re.compile(
    r"(thinking|thoughts?|reasoning|tool[-_ ]?(call|result)s?)([-_ ]?\d+)?", re.IGNORECASE
)
_CONTINUATION_PATTERN = re.compile(r" \S|\s+$|[,.;:!?)，。]+(\s|$)")  # noqa: RUF001
"""Matches a start that no whole message has: one space, only whitespace, or punctuation."""
_SENTENCE_PATTERN = re.compile(r"\S+ \S+ .*[.!?]", re.DOTALL)


def get_artifacts_text(artifacts: Sequence[Artifact]) -> str:
    """Return the text of `artifacts`, separated by newlines, without reasoning or repetition."""
    entries = []
    # Some agents list each chunk as a separate artifact with the same ID.
    for _, group in groupby(artifacts, lambda artifact: artifact.artifact_id or id(artifact)):
        chunks = list(group)
        if text := "".join(chunk.text for chunk in chunks):
            entries.append((chunks[0], text))
    answers = [entry for entry in entries if not _is_auxiliary(entry[0])] or entries
    texts = [text for _, text in answers]
    if len(set(texts)) == 1:
        return texts[0]
    # Otherwise equal texts may be separate results, unless one is named as the final answer.
    return "\n".join(
        text
        for index, (artifact, text) in enumerate(answers)
        if not ("final" in (artifact.name, artifact.artifact_id) and text in texts[:index])
    )


def select_result_artifacts(artifacts: Sequence[Artifact]) -> list[Artifact]:
    """Return `artifacts` without reasoning and tool calls, unless they are all named as such."""
    artifacts = [artifact for artifact in artifacts if not artifact.is_thought]
    return [artifact for artifact in artifacts if not _is_auxiliary(artifact)] or artifacts


def is_tool_call(part: Part) -> bool:
    """Return True for the parts in which ADK reports its model's tool calls."""
    return (part.metadata or {}).get("adk_type") in ("function_call", "function_response")


def _is_auxiliary(artifact: Artifact) -> bool:
    return any(map(_AUXILIARY_NAME_PATTERN.fullmatch, (artifact.name or "", artifact.artifact_id)))


def get_history_text(history: Sequence[Message]) -> str:
    """Return the text of the agent's messages after the last user message in `history`."""
    texts = [text for message in get_last_agent_turn(history) if (text := message.text)]
    if not any(
        previous_text.endswith(" ") or _CONTINUATION_PATTERN.prefixmatch(text)
        for previous_text, text in pairwise(texts)
    ):
        return "\n".join(texts)
    # The messages are tokens, possibly after a whole message such as "Let me search."
    return texts[0] + "".join(
        f"\n{text}" if text[0].isupper() and _SENTENCE_PATTERN.fullmatch(previous_text) else text
        for previous_text, text in pairwise(texts)
    )


def truncate_history(history: tuple[Message, ...], *, has_ended: bool) -> tuple[Message, ...]:
    """Return the suffix of `history` that fits the message count and size limits.

    If `has_ended`, the last agent turn is always included, because it may be the result.
    """
    message_count = len(get_last_agent_turn(history)) if has_ended else 0
    remaining_bytes = _MAX_HISTORY_BYTES
    while message_count < min(len(history), _MAX_HISTORY_MESSAGES):
        remaining_bytes -= len(history[-message_count - 1].to_json())
        if remaining_bytes < 0:
            break
        message_count += 1
    return history[len(history) - message_count :]


def get_last_agent_turn(history: Sequence[Message]) -> Sequence[Message]:
    start_index = len(history)
    while start_index and history[start_index - 1].role != "user":
        start_index -= 1
    return history[start_index:]
