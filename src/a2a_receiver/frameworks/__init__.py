"""One adapter for each agent framework's question and result formats."""
