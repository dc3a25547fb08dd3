"""Test an update handler against a fake agent, without sockets, threads or real delays."""

from .agent import FakeAgent
from .harness import AsyncHarness, Harness
from .remote import Push, RemoteTask

__all__ = ["AsyncHarness", "FakeAgent", "Harness", "Push", "RemoteTask"]
