"""The `a2a-receiver` command."""
