"""An Agno agent with a scripted model, at http://127.0.0.1:PORT/a2a/agents/scripted

The model emits reasoning content, then its result in two chunks. `ask` calls a client-side tool.
"""

import asyncio
import json
import os

import uvicorn
from agno.agent import Agent
from agno.db.in_memory import InMemoryDb
from agno.models.base import Model
from agno.models.response import ModelResponse
from agno.os import AgentOS
from agno.tools import tool
from scripted import PORT, list_due_bills, record_payment, run_task


@tool(requires_confirmation=True)
def pay(bill: str, text: str) -> str:
    """Pay a bill."""
    return record_payment(bill, text)


@tool(external_execution=True)
def city() -> str:
    """Say which city."""


def build_tool_call(call_id, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def generate_response(messages):
    text = next(message.content for message in messages if message.role == "user")
    results = {message.tool_call_id: message for message in messages if message.role == "tool"}
    answer = "" if results else run_task(text)
    tool_calls = [
        build_tool_call(bill, "pay", bill=bill, text=text)
        for bill in list_due_bills(text, len(results))
    ]
    if text.startswith("ask") and not results:
        tool_calls = [build_tool_call("city", "city")]
    if tool_calls:
        return ModelResponse(role="assistant", tool_calls=tool_calls)
    call_ids = ["gas"] if text.startswith("twice") else sorted(results, reverse=True)
    result_texts = (
        "declined" if results[call_id].tool_call_error else results[call_id].content
        for call_id in call_ids
    )
    return ModelResponse(role="assistant", content=answer or " ".join(result_texts))


class ScriptedModel(Model):
    async def ainvoke(self, messages, **kwargs):
        return await asyncio.to_thread(generate_response, messages)

    async def ainvoke_stream(self, messages, **kwargs):
        response = await self.ainvoke(messages)
        if response.tool_calls:
            yield response
            return
        yield ModelResponse(role="assistant", reasoning_content="Let me think.")
        for chunk in (response.content[:3], response.content[3:]):
            yield ModelResponse(role="assistant", content=chunk)

    def raise_not_implemented(self, *args, **kwargs):
        raise NotImplementedError

    invoke = invoke_stream = raise_not_implemented
    _parse_provider_response = _parse_provider_response_delta = raise_not_implemented


os.environ["AGNO_TELEMETRY"] = "false"  # Overrides the `telemetry` argument.
model, tools = ScriptedModel(id="scripted"), [pay, city]
agent = Agent(
    id="scripted", name="agno", model=model, tools=tools, db=InMemoryDb(), telemetry=False
)
app = AgentOS(agents=[agent], a2a_interface=True, telemetry=False).get_app()
uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="warning")
