"""A Google ADK agent with a scripted model, at http://127.0.0.1:PORT

It emits a thought part before its result. It has two additional behaviours: `part` requests a
confirmation with an amount as its payload, and `login` requests a credential.
"""

import asyncio

import uvicorn
from fastapi.openapi.models import APIKey
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent
from google.adk.auth import AuthConfig
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool, ToolContext, request_input
from google.genai.types import Content, Part
from scripted import PORT, list_due_bills, record_payment, run_task


def pay(bill: str, text: str) -> str:
    """Pay a bill."""
    return record_payment(bill, text)


def pay_part(text: str, tool_context: ToolContext) -> str:
    """Pay as much of the rent as is allowed. Like ADK's own sample, it reads only the payload."""
    if confirmation := tool_context.tool_confirmation:
        amount = confirmation.payload["amount"] if confirmation.payload else 0
        return record_payment(f"{amount:g}", text) if amount else "declined"
    tool_context.request_confirmation(hint="How much of the rent?", payload={"amount": 0})
    tool_context.actions.skip_summarization = True
    return "waiting"


def log_in(tool_context: ToolContext) -> str:
    """Log in to the bank."""
    config = AuthConfig(auth_scheme=APIKey.model_validate({"in": "header", "name": "X-Key"}))
    if credential := tool_context.get_auth_response(config):
        return f"logged in with {credential.api_key}"
    tool_context.request_credential(config)
    tool_context.actions.skip_summarization = True
    return "waiting"


def build_function_call(name, **args):
    return Part.from_function_call(name=name, args=args)


async def generate_parts(contents):
    text = contents[0].parts[0].text
    if len(contents) == 1:
        answer = await asyncio.to_thread(run_task, text)
    parts = [part for content in contents for part in content.parts]
    results = [part.function_response for part in parts if part.function_response]
    if bills := list_due_bills(text, len(results)):
        return [build_function_call("pay", bill=bill, text=text) for bill in bills]
    if results:
        latest_results = [part.function_response.response for part in contents[-1].parts]
        return [
            Part(text=" ".join(str(result.get("result", "declined")) for result in latest_results))
        ]
    match text.split()[0]:
        case "ask":
            return [build_function_call(request_input.name, message="Which city?")]
        case "part":
            return [build_function_call("pay_part", text=text)]
        case "login":
            return [build_function_call("log_in")]
    return [Part(text="Let me think", thought=True), Part(text=answer)]


class ScriptedModel(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        yield LlmResponse(
            content=Content(role="model", parts=await generate_parts(llm_request.contents))
        )


agent = LlmAgent(
    name="adk",
    description="A scripted agent",
    model=ScriptedModel(model="scripted"),
    tools=[FunctionTool(pay, require_confirmation=True), pay_part, log_in, request_input],
)
app = to_a2a(agent, host="127.0.0.1", port=PORT)
uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="warning")
