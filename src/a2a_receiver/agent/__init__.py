"""The A2A client: agent configuration, card discovery and protocol requests."""
