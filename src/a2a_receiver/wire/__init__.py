"""The A2A wire models and their JSON parsing."""
