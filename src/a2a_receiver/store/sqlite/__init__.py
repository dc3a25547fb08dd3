"""The SQLite backend: a file shared by the processes of one machine, or an in-memory database."""

from .database import Sqlite

__all__ = ["Sqlite"]
