"""A TCP proxy on loopback that counts round trips and injects latency, stalls and disconnects."""

import asyncio
import threading
from collections import deque
from urllib.parse import urlsplit

COMMIT_RESPONSE_MARKER = b"COMMIT\0"
"""The bytes in a PostgreSQL response that acknowledge a commit."""


class TcpProxy:
    """A proxy for the server at `url`. Clients connect to `self.url`."""

    def __init__(self, url, delay=0):
        self.delay = delay
        """Seconds of latency added in each direction."""
        self.round_trip_count = 0
        """The number of client writes that open a connection or follow server data."""
        self.connections = 0
        """The number of client connections accepted."""
        self._target = urlsplit(url)
        self._is_paused = False
        self._pending_disconnects = {}
        self._endpoints = set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        create_server = self._loop.create_server(lambda: _Endpoint(self), "127.0.0.1", 0)
        self._server = asyncio.run_coroutine_threadsafe(create_server, self._loop).result()
        user, separator, _ = self._target.netloc.rpartition("@")
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._target._replace(netloc=f"{user}{separator}127.0.0.1:{port}").geturl()
        return self

    def __exit__(self, *_):
        self._call_on_loop(self._server.close)
        self.disconnect_all()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def stop_forwarding(self, *, include_new_connections=True):
        """Stop forwarding data, but keep the connections open."""

        def pause_endpoints():
            self._is_paused = include_new_connections
            for endpoint in self._endpoints:
                endpoint.is_paused = True

        self._call_on_loop(pause_endpoints)

    def resume_forwarding(self):
        """Forward the buffered data and all later data."""

        def resume_endpoints():
            self._is_paused = False
            for endpoint in list(self._endpoints):
                endpoint.is_paused = False
                endpoint.forward_data()

        self._call_on_loop(resume_endpoints)

    def disconnect_all(self):
        """Abort all connections."""
        self._call_on_loop(
            lambda: [endpoint.transport.abort() for endpoint in list(self._endpoints)]
        )

    def disconnect_at_request(self, marker=b"", skip=0):
        """Abort the connection at the next request that contains `marker`, without forwarding."""
        self._pending_disconnects["client"] = marker, skip

    def disconnect_at_response(self, marker=b"", skip=0):
        """Abort the connection at the next response that contains `marker`, without forwarding."""
        self._pending_disconnects["server"] = marker, skip

    @property
    def has_pending_disconnect(self):
        """Whether a scheduled disconnect has not yet matched its marker."""
        return bool(self._pending_disconnects)

    def _should_disconnect(self, side, data):
        if side not in self._pending_disconnects or self._pending_disconnects[side][0] not in data:
            return False
        marker, skip = self._pending_disconnects.pop(side)
        if skip:
            self._pending_disconnects[side] = marker, skip - 1
        return not skip

    def _call_on_loop(self, function):
        async def call_and_drain():
            function()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

        asyncio.run_coroutine_threadsafe(call_and_drain(), self._loop).result()


class _Endpoint(asyncio.Protocol):
    """The proxy's connection to a client, or to the server if `peer` is the client endpoint."""

    def __init__(self, proxy, peer=None):
        self.proxy, self.peer = proxy, peer
        self.side = "server" if peer else "client"
        self.is_paused = proxy._is_paused
        self.was_last_sender = False
        self.delayed_chunks, self.ready_chunks = deque(), deque()

    def connection_made(self, transport):
        self.transport = transport
        self.proxy._endpoints.add(self)
        if self.peer:
            self.peer.peer = self
            self.peer.forward_data()
        else:
            self.proxy.connections += 1
            self.connect_task = asyncio.create_task(self.connect_to_server())

    async def connect_to_server(self):
        target, loop = self.proxy._target, self.proxy._loop
        try:
            await loop.create_connection(
                lambda: _Endpoint(self.proxy, self), target.hostname, target.port
            )
        except OSError:
            self.transport.abort()

    def data_received(self, data):
        if self.side == "client" and not self.was_last_sender:
            self.proxy.round_trip_count += 1
        self.was_last_sender = True
        if self.proxy._should_disconnect(self.side, data):
            self.transport.abort()
        else:
            self.enqueue_chunk(data)

    def connection_lost(self, error):
        self.proxy._endpoints.discard(self)
        self.enqueue_chunk(None)

    def enqueue_chunk(self, data):
        self.delayed_chunks.append(data)
        if self.proxy.delay:
            self.proxy._loop.call_later(self.proxy.delay, self.release_chunk)
        else:
            self.release_chunk()

    def release_chunk(self):
        self.ready_chunks.append(self.delayed_chunks.popleft())
        self.forward_data()

    def forward_data(self):
        has_closed = self not in self.proxy._endpoints
        while self.peer and self.ready_chunks and (has_closed or not self.is_paused):
            if (data := self.ready_chunks.popleft()) is None:
                self.peer.transport.close()
            elif not self.is_paused and not self.peer.transport.is_closing():
                self.peer.was_last_sender = False
                self.peer.transport.write(data)
