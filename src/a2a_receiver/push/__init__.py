"""Processing of push notifications from agents."""
