"""Registration and confirmation of a task's webhook binding with its agent."""
