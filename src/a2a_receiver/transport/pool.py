"""The default httpx transport: httpcore connections in a custom pool.

httpcore's pool checks every connection twice for each request, which takes ten times the CPU with
88 concurrent requests. This transport never repeats a request that it has written.
"""

import asyncio
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import httpcore
import httpx
from cachetools import LRUCache
from msgspec import Struct

from ..runtime.base import Runtime, run_blocking
from .backends import AsyncBackend, BlockingBackend
from .deadline import Deadline
from .messages import BeforeWrite, Transport
from .route import Route, convert_url

CONTEXT_EXTENSION = "a2a_receiver"
CONNECT_TIMEOUT = 10
KEEPALIVE_EXPIRY = 1
"""Seconds. Below servers' idle timeouts: a write that races a close has an unknown outcome."""
_MAX_IDLE_CONNECTIONS = 100
_MAX_RETIRED_TIME = 10
"""Seconds. More than the 5 s after which Node closes an idle connection."""


class RequestContext(Struct):
    """Per-request options for a default transport, in `request.extensions[CONTEXT_EXTENSION]`."""

    route: Route
    deadline: Deadline
    before_write: BeforeWrite | None
    """To be awaited as late as possible, and before the first byte is written."""


def create_default_transport(runtime: Runtime) -> Transport:
    return AsyncPoolTransport(runtime) if runtime.is_async else PoolTransport()


async def close_transport(transport: Transport) -> None:
    if isinstance(transport, httpx.AsyncBaseTransport):
        await transport.aclose()
    else:
        transport.close()


class _PooledConnection(Struct):
    core: Any
    """A blocking or an async httpcore connection."""
    route: Route
    backend: BlockingBackend | None = None
    expires_at: float = 0
    message_stream: Any = None
    """The network stream, if the connection has carried an A2A message."""

    async def close(self) -> None:
        if self.backend:
            self.core.close()
        else:
            await self.core.aclose()


class _Pool:
    """The idle connections, oldest first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle = deque[_PooledConnection]()
        self._retired = deque[_PooledConnection]()
        """Expired connections that stay open, unused, until the server closes them."""
        self._max_idle = _MAX_IDLE_CONNECTIONS

    async def acquire(self, context: RequestContext) -> _PooledConnection | None:
        """Return an open connection for the route of `context`, if there is one."""
        if (connection := self._pop_newest(context.route)) is None:
            return None
        is_usable = False
        try:
            if context.before_write and not connection.core.has_expired():
                await context.before_write()  # The server may close the connection meanwhile.
            is_usable = not connection.core.has_expired()
        finally:
            if not is_usable:
                await self._retire_connection(connection)
        return connection if is_usable else None

    async def release(self, connection: _PooledConnection, deadline: Deadline) -> None:
        if deadline.abort_event.is_set or not connection.core.is_available():
            await connection.close()
            return
        connection.expires_at = time.monotonic() + KEEPALIVE_EXPIRY
        with self._lock:
            self._idle.append(connection)
        await self._evict_connections()

    async def close(self) -> None:
        """Close the idle connections, and any that are released later."""
        self._max_idle = 0
        await self._evict_connections()

    def _pop_newest(self, route: Route) -> _PooledConnection | None:
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if (connection := self._idle[index]).route == route:
                    del self._idle[index]
                    return connection
        return None

    async def _evict_connections(self) -> None:
        while connection := self._pop_oldest(self._idle, _has_expired):
            await self._retire_connection(connection)
        while connection := self._pop_oldest(self._retired, _may_close):
            await connection.close()

    async def _retire_connection(self, connection: _PooledConnection) -> None:
        if _may_close(connection):
            await connection.close()
        else:
            with self._lock:
                self._retired.append(connection)

    def _pop_oldest(
        self, connections: deque[_PooledConnection], predicate: Callable[[_PooledConnection], bool]
    ) -> _PooledConnection | None:
        """Remove the oldest of `connections` if there are too many or it satisfies `predicate`."""
        with self._lock:
            if connections and (len(connections) > self._max_idle or predicate(connections[0])):
                return connections.popleft()
        return None


def _has_expired(connection: _PooledConnection) -> bool:
    return connection.expires_at < time.monotonic()


def _may_close(connection: _PooledConnection) -> bool:
    """Return False while the server may tie a run to the connection that carried its message.

    Gemini CLI aborts the run if the client closes that connection, but not if it does so itself.
    """
    return (
        connection.message_stream is None
        or connection.expires_at + _MAX_RETIRED_TIME < time.monotonic()
        or connection.message_stream.get_extra_info("is_readable")
    )


class PoolTransport(httpx.BaseTransport):
    def __init__(self) -> None:
        pool = self._pool = _Pool()
        weakref.finalize(self, lambda: run_blocking(pool.close()))  # A `Verifier` may never close.

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return run_blocking(_send_request(self, self._pool, request))

    def close(self) -> None:
        run_blocking(self._pool.close())

    async def create_connection(self, route: Route, origin: httpcore.Origin) -> _PooledConnection:
        backend = BlockingBackend()
        factory = httpcore.ConnectionPool(
            **route.load_options(), keepalive_expiry=KEEPALIVE_EXPIRY, network_backend=backend
        )
        return _PooledConnection(factory.create_connection(origin), route, backend)


class AsyncPoolTransport(httpx.AsyncBaseTransport):
    """Has a pool for each event loop, since a connection belongs to the loop that opened it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = threading.Lock()
        self._pools: dict[asyncio.AbstractEventLoop, tuple[_Pool, AsyncGenerator[_Pool]]] = {}
        self._factories = LRUCache[Route, httpcore.AsyncConnectionPool](1024)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            pool = await anext(pool_generator := _manage_pool())
            with self._lock:
                open_pools = {
                    pool_loop: entry
                    for pool_loop, entry in self._pools.items()
                    if not pool_loop.is_closed()
                }
                self._pools = open_pools | {loop: (pool, pool_generator)}
        return await _send_request(self, self._pools[loop][0], request)

    async def aclose(self) -> None:
        with self._lock:
            _, pool_generator = self._pools.pop(asyncio.get_running_loop(), (None, None))
        if pool_generator:
            await pool_generator.aclose()

    async def create_connection(self, route: Route, origin: httpcore.Origin) -> _PooledConnection:
        with self._lock:
            factory = self._factories.get(route)
        if factory is None:
            options = await self._runtime.run_in_executor(route.load_options)
            factory = httpcore.AsyncConnectionPool(
                **options, keepalive_expiry=KEEPALIVE_EXPIRY, network_backend=AsyncBackend()
            )
            with self._lock:
                self._factories[route] = factory
        return _PooledConnection(factory.create_connection(origin), route)


async def _manage_pool() -> AsyncGenerator[_Pool]:
    """Yield a pool that is closed when the event loop shuts down its async generators."""
    pool = _Pool()
    try:
        yield pool
    finally:
        await pool.close()


async def _send_request(
    transport: PoolTransport | AsyncPoolTransport, pool: _Pool, request: httpx.Request
) -> httpx.Response:
    context: RequestContext = request.extensions[CONTEXT_EXTENSION]
    core_request = httpcore.Request(
        request.method,
        convert_url(request.url),
        headers=request.headers.raw,
        content=_RequestStream(request.content, context.before_write),
        extensions={"timeout": {"connect": CONNECT_TIMEOUT}},
    )
    create_connection = partial(transport.create_connection, context.route, core_request.url.origin)
    connection = await pool.acquire(context) or await create_connection()
    while True:
        with suppress(httpcore.ConnectionNotAvailable):  # It is raised before any write.
            response = await _send_on_connection(connection, core_request, context.deadline)
            if context.before_write:
                connection.message_stream = response.extensions.get("network_stream")
            stream = _ResponseStream(response, connection, pool, context.deadline)
            return httpx.Response(response.status, headers=response.headers, stream=stream)
        connection = await create_connection()


async def _send_on_connection(
    connection: _PooledConnection, request: httpcore.Request, deadline: Deadline
) -> Any:
    try:
        if connection.backend is None:
            return await connection.core.handle_async_request(request)
        connection.backend.deadline = deadline
        return connection.core.handle_request(request)
    except BaseException:
        await connection.close()
        raise


class _RequestStream(Struct):
    """Awaits `before_write` when httpcore reads the body, at which point it has connected."""

    _body: bytes
    _before_write: BeforeWrite | None

    def __iter__(self) -> Iterator[bytes]:
        yield run_blocking(self._get_body())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield await self._get_body()

    async def _get_body(self) -> bytes:
        if self._before_write:
            started_at = time.monotonic()
            await self._before_write()
            if time.monotonic() - started_at > KEEPALIVE_EXPIRY:
                raise httpcore.ConnectionNotAvailable
        return self._body


class _ResponseStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(
        self,
        response: httpcore.Response,
        connection: _PooledConnection,
        pool: _Pool,
        deadline: Deadline,
    ) -> None:
        self._response = response
        self._release_connection = partial(pool.release, connection, deadline)

    def __iter__(self) -> Iterator[bytes]:
        return self._response.iter_stream()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.aiter_stream()

    def close(self) -> None:
        self._response.close()
        run_blocking(self._release_connection())

    async def aclose(self) -> None:
        await self._response.aclose()
        await self._release_connection()
