"""Agent Stack adapter: an approval request and its decision are in the messages' metadata."""

from typing import Any

from ..wire.models import Part, TaskSnapshot
from .base import FrameworkAdapter, Prompt, format_call, get_nested, require_boolean

_APPROVAL_URI = "https://a2a-extensions.agentstack.beeai.dev/interactions/approval/v1"


def _read_request(snapshot: TaskSnapshot) -> tuple[Part, ...]:
    message = snapshot.status.message
    request = get_nested(message and message.metadata, _APPROVAL_URI)
    return (Part(data=request, metadata={_APPROVAL_URI: True}),) if request else ()


def _read_prompts(part: Part) -> list[Prompt]:
    if not get_nested(part.metadata, _APPROVAL_URI):
        return []
    texts = [get_nested(part.data, key) for key in ("title", "description")]
    if tool_name := get_nested(part.data, "name"):
        texts.append(f"Approve {format_call(tool_name, get_nested(part.data, 'input'))}?")
    prompt_text = " ".join(str(text) for text in texts if text)
    return [Prompt(None, prompt_text, require_boolean, "approval")]


def _build_parts(answers: list[tuple[Any, Any]]) -> list[Part]:
    [(_, is_approved)] = answers
    return [Part(data={"decision": "approve" if is_approved else "reject"})]


ADAPTER = FrameworkAdapter(
    _read_prompts,
    _build_parts,
    "decision",
    read_snapshot_prompts=_read_request,
    build_metadata=lambda parts: {_APPROVAL_URI: parts[0].data},
)
