"""The operator API: inspect a store and recover its tasks."""

from ..errors import NotApplicable
from .admin import Admin
from .results import Backlog, HandlerTrouble, Stats, Step, TaskReport

__all__ = ["Admin", "Backlog", "HandlerTrouble", "NotApplicable", "Stats", "Step", "TaskReport"]
