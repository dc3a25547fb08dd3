"""Polling of task state with `GetTask`."""
