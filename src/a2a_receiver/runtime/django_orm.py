"""Closing the Django database connections that application callbacks open.

Django keeps one connection per thread, and closes it only at the end of a request. A handler runs
outside any request, on a short-lived thread. This module is separate from the Django adapter
because a management command or a job queue worker uses the ORM and may never load the URLconf.
"""

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

lazy from asgiref.sync import ThreadSensitiveContext, sync_to_async
lazy from django.conf import settings
lazy from django.db import connections


def call_closing_connections(function: Callable[[Any], Any], argument: object) -> Any:
    """Return `function(argument)`, and close the connections that it opened on this thread."""
    if not _is_django_orm_loaded():
        return function(argument)
    caller_aliases = _get_open_aliases()
    try:
        return function(argument)
    finally:
        _close_connections_except(caller_aliases)


def aclosing_connections() -> AbstractAsyncContextManager[None]:
    """Return a context manager that closes the connections opened by async code within it.

    Django runs the queries of async code on another thread.
    """
    return _use_dedicated_thread() if _is_django_orm_loaded() else nullcontext()


@asynccontextmanager
async def _use_dedicated_thread() -> AsyncIterator[None]:
    # Use a dedicated thread, as a request does. Otherwise all handlers would share one thread.
    async with ThreadSensitiveContext():
        caller_aliases = await sync_to_async(_get_open_aliases)()
        try:
            yield
        finally:
            await sync_to_async(_close_connections_except)(caller_aliases)


def _is_django_orm_loaded() -> bool:
    return "django.db" in sys.modules and settings.configured


def _get_open_aliases() -> set[str]:
    initialized_connections = connections.all(initialized_only=True)
    return {
        connection.alias
        for connection in initialized_connections
        if connection.connection is not None
    }


def _close_connections_except(caller_aliases: set[str]) -> None:
    """Close the connections that are unusable or not in `caller_aliases`.

    A connection that was already open belongs to the caller, which may be in a transaction or
    reading a cursor.
    """
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block:
            continue
        if connection.alias not in caller_aliases or (
            connection.errors_occurred and not connection.is_usable()
        ):
            connection.close()
