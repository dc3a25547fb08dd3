"""The PostgreSQL backend, for applications that run on multiple machines."""

try:
    from .database import Postgres
except ImportError as error:
    raise ImportError("a PostgreSQL store needs the extra a2a-receiver[postgres]") from error

__all__ = ["Postgres"]
