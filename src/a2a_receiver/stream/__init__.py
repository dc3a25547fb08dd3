"""Subscriptions to the event stream of a task that receives no pushes."""
