"""Removes credentials from an agent's events, so that they are never stored.

The reply to an `auth` question is a credential, and agents echo every reply in the task's history.
"""

import json
from collections.abc import Collection

from ..frameworks.registry import ADAPTERS
from ..state_machine import compute_digest
from ..wire.models import Artifact, ArtifactUpdate, Event, Message, Part, StatusUpdate, TaskSnapshot


def compute_credential_digests(message: Message) -> list[str]:
    """Return the digests of the ID and the parts of `message`, since agents may change either."""
    return [compute_digest(message.message_id or ""), *map(_compute_part_digest, message.parts)]


def remove_credentials(event: Event, digests: Collection[str]) -> Event:
    """Return `event` without the content of the replies that `digests` identify."""
    if isinstance(event, Message):
        return _filter_message(event, digests)
    if isinstance(event, ArtifactUpdate):
        return event.model_copy(update={"artifact": _filter_artifact(event.artifact)})
    message = event.status.message and _filter_message(event.status.message, digests)
    event = event.model_copy(
        update={"status": event.status.model_copy(update={"message": message})}
    )
    return event if isinstance(event, StatusUpdate) else _filter_snapshot(event, digests)


def filter_history(history: tuple[Message, ...], digests: Collection[str]) -> tuple[Message, ...]:
    return tuple(_filter_message(message, digests) for message in history)


def _filter_snapshot(snapshot: TaskSnapshot, digests: Collection[str]) -> TaskSnapshot:
    history = filter_history(snapshot.history, digests)
    artifacts = tuple(map(_filter_artifact, snapshot.artifacts))
    return snapshot.model_copy(update={"history": history, "artifacts": artifacts})


def _filter_message(message: Message, digests: Collection[str]) -> Message:
    # An agent's own text may equal a reply such as "done", so only other roles are compared.
    is_echo = (
        digests
        and message.role != "agent"
        and (
            (message.message_id and compute_digest(message.message_id) in digests)
            or any(_compute_part_digest(part) in digests for part in message.parts)
        )
    )
    if is_echo:
        return message.model_copy(update={"parts": (), "metadata": None})
    parts = _filter_parts(message.parts)
    return message if parts == message.parts else message.model_copy(update={"parts": parts})


def _filter_artifact(artifact: Artifact) -> Artifact:
    return artifact.model_copy(update={"parts": _filter_parts(artifact.parts)})


def _filter_parts(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    return tuple(
        part for part in parts if not any(adapter.is_credential(part) for adapter in ADAPTERS)
    )


def _compute_part_digest(part: Part) -> str:
    return compute_digest(json.dumps([part.text, part.data, part.url], sort_keys=True))
