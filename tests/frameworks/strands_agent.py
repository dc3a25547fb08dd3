"""A Strands agent with a scripted model, at http://127.0.0.1:PORT

The model emits its text in two chunks, and Strands adds each to the task's history.
"""

import asyncio
import json
from uuid import uuid4

from scripted import PORT, list_due_bills, record_payment, run_task
from strands import Agent, ToolContext, tool
from strands.models import Model
from strands.multiagent.a2a import A2AServer


@tool(context=True)
def pay(bill: str, text: str, tool_context: ToolContext) -> str:
    """Pay a bill. It accepts what Strands' own confirmations accept."""
    reply = tool_context.interrupt("approval", reason=f"Pay the {bill}?")
    approved = reply is True or str(reply).lower() in ("yes", "y")
    return record_payment(bill, text) if approved else "declined"


@tool(context=True)
def ask(tool_context: ToolContext) -> str:
    """Ask for a city."""
    return tool_context.interrupt("city", reason="Which city?")


def emit_content_block(start, *deltas):
    yield {"contentBlockStart": {"start": start}}
    yield from ({"contentBlockDelta": {"delta": delta}} for delta in deltas)
    yield {"contentBlockStop": {}}


def emit_tool_calls(name, inputs):
    for tool_input in inputs:
        start = {"toolUse": {"name": name, "toolUseId": uuid4().hex}}
        yield from emit_content_block(start, {"toolUse": {"input": json.dumps(tool_input)}})
    yield {"messageStop": {"stopReason": "tool_use"}}


def emit_text(text):
    yield from emit_content_block({}, {"text": text[:3]}, {"text": text[3:]})
    yield {"messageStop": {"stopReason": "end_turn"}}


async def generate_events(messages):
    text = messages[0]["content"][0]["text"]
    if len(messages) == 1:
        answer = await asyncio.to_thread(run_task, text)
    results = [
        block for message in messages for block in message["content"] if "toolResult" in block
    ]
    if bills := list_due_bills(text, len(results)):
        return emit_tool_calls("pay", [{"bill": bill, "text": text} for bill in bills])
    if results:
        latest_results = [
            block["toolResult"]["content"][0]["text"] for block in messages[-1]["content"]
        ]
        return emit_text(" ".join(latest_results))
    return emit_tool_calls("ask", [{}]) if text.startswith("ask") else emit_text(answer)


class ScriptedModel(Model):
    async def stream(self, messages, *args, **kwargs):
        yield {"messageStart": {"role": "assistant"}}
        for event in await generate_events(messages):
            yield event

    def get_config(self):
        return {}

    def raise_not_implemented(self, *args, **kwargs):
        raise NotImplementedError

    update_config = structured_output = raise_not_implemented


def build_agent(context_id):
    return Agent(
        ScriptedModel(),
        name="strands",
        description="A scripted agent",
        tools=[pay, ask],
        callback_handler=None,
    )


A2AServer(agent_factory=build_agent, host="127.0.0.1", port=PORT).serve(log_level="warning")
