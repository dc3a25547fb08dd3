"""At-most-once dispatch of messages to an agent, and task cancellation."""
