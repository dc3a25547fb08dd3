"""A scripted graph on LangGraph's in-memory server.

Its URL is http://127.0.0.1:PORT/a2a/fe096781-5601-53d2-b2f6-0d3403f7e9ca

It has two additional behaviours, `batched` and `per_call`, in which LangChain's
HumanInTheLoopMiddleware requests approval of both bills in the mode of that name.

The server imports this file a second time, to find `graph`.
"""

import os
import signal
import sys
import tempfile

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from scripted import PORT, record_payment, run_task


def build_state_update(text):
    return {"messages": [AIMessage(text)]}


def route_task(state: MessagesState):
    """Select the next nodes. Interrupts are in other nodes, because a resumed node is rerun."""
    text = state["messages"][0].text
    answer = run_task(text)
    match behaviour := text.split()[0]:
        case "approve":
            return Command(goto="rent")
        case "both":
            return Command(goto=["rent", "gas"])
        case "twice" | "ask" | "batched" | "per_call":
            return Command(goto=behaviour)
    return build_state_update(answer)


def confirm_payment(bill, state):
    """Pay `bill` for any truthy resume value, including "no", as many graphs do."""
    approved = interrupt(f"Pay the {bill}?")
    return build_state_update(
        record_payment(bill, state["messages"][0].text) if approved else "declined"
    )


def confirm_both_payments(state: MessagesState):
    rent_approved = interrupt("Pay the rent?")
    gas_update = confirm_payment("gas", state)
    if rent_approved:
        record_payment("rent", state["messages"][0].text)
    return gas_update


def request_city(state: MessagesState):
    return build_state_update(interrupt({"question": "Which city?"}))


def pay(bill: str, text: str) -> str:
    """Pay a bill."""
    return record_payment(bill, text)


class ScriptedModel(BaseChatModel):
    _llm_type = "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        if results := [result for result in messages if result.type == "tool"]:
            results.sort(key=lambda result: result.tool_call_id, reverse=True)
            result_texts = (
                "paid" if result.status == "success" else "declined" for result in results
            )
            message = AIMessage(" ".join(result_texts))
        else:
            tool_calls = [
                {"id": bill, "name": "pay", "args": {"bill": bill, "text": messages[0].text}}
                for bill in ("rent", "gas")
            ]
            message = AIMessage("", tool_calls=tool_calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


builder = StateGraph(MessagesState)
builder.add_node("model", route_task)
builder.add_node("twice", confirm_both_payments)
builder.add_node("ask", request_city)
builder.add_node("rent", lambda state: confirm_payment("rent", state))
builder.add_node("gas", lambda state: confirm_payment("gas", state))
for mode in ("batched", "per_call"):
    middleware = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    builder.add_node(mode, create_agent(ScriptedModel(), [pay], middleware=[middleware]))
graph = builder.add_edge(START, "model").compile()

if __name__ == "__main__":
    for name in list(os.environ):  # Without API keys, the server sends no usage reports.
        if name.startswith(("LANGCHAIN_", "LANGGRAPH_", "LANGSMITH_", "OTEL_")):
            del os.environ[name]
    os.environ.update(
        LANGGRAPH_NO_VERSION_CHECK="true", LANGGRAPH_CLI_NO_ANALYTICS="1", LANGSMITH_TRACING="false"
    )
    from langgraph_api.cli import run_server

    graphs = {"agent": f"{os.path.abspath(__file__)}:graph"}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Exit cleanly to remove the directory.
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        run_server(
            "127.0.0.1",
            PORT,
            graphs=graphs,
            n_jobs_per_worker=10,
            open_browser=False,
            disable_persistence=True,
        )
