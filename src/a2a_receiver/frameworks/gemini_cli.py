"""Gemini CLI adapter: the history reports each tool call's status, and the reply its outcome."""

from typing import Any

from ..wire.models import Part, TaskSnapshot
from .base import FrameworkAdapter, Prompt, format_call, get_nested, require_boolean

_PROGRESS_STATUSES = ("validating", "scheduled", "executing", "success", "error", "cancelled")


def _get_call_id(part: Part) -> str | None:
    call_id = get_nested(part.data, "request", "callId")
    return call_id if isinstance(call_id, str) else None


def _read_pending_calls(snapshot: TaskSnapshot) -> tuple[Part, ...]:
    """Return the calls that await approval and are not in the status message already."""
    parts = (part for message in snapshot.history for part in message.parts)
    latest_parts = {call_id: part for part in parts if (call_id := _get_call_id(part))}
    for part in snapshot.status.message.parts if snapshot.status.message else ():
        latest_parts.pop(_get_call_id(part) or "", None)
    return tuple(filter(_read_prompts, latest_parts.values()))


def _read_prompts(part: Part) -> list[Prompt]:
    if not (_get_call_id(part) and get_nested(part.data, "status") == "awaiting_approval"):
        return []
    request = part.data["request"]
    prompt_text = f"Approve {format_call(request.get('name'), request.get('args'))}?"
    return [Prompt(request["callId"], prompt_text, require_boolean, "approval")]


def _is_progress(part: Part) -> bool:
    """Return True for a call that is past its approval, which keeps the state unchanged."""
    return bool(_get_call_id(part)) and part.data.get("status") in _PROGRESS_STATUSES


def _build_parts(answers: list[tuple[Any, Any]]) -> list[Part]:
    return [
        Part(data={"callId": call_id, "outcome": "proceed_once" if is_approved else "cancel"})
        for call_id, is_approved in answers
    ]


ADAPTER = FrameworkAdapter(
    _read_prompts,
    _build_parts,
    "outcome",
    read_snapshot_prompts=_read_pending_calls,
    is_progress=_is_progress,
)
