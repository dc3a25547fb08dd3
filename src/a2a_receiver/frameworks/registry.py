"""The framework adapters, in the order in which they are tried."""

from . import adk, agent_stack, agno, gemini_cli, langgraph, mastra, strands

ADAPTERS = tuple(
    module.ADAPTER for module in (adk, agno, strands, langgraph, agent_stack, gemini_cli, mastra)
)
