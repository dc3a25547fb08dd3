"""Delivery of a task's updates to the application."""
