"""The harness's httpx transport, which passes requests to fake agents and opens no socket."""

import httpx

from ..runtime.base import Runtime
from ..transport.pool import CONTEXT_EXTENSION, RequestContext
from .environment import FakeEnvironment


class FakeTransport(httpx.AsyncBaseTransport):
    """Supports both runtimes, because it suspends only through `runtime.wait`."""

    def __init__(self, environment: FakeEnvironment, runtime: Runtime) -> None:
        self._environment = environment
        self._runtime = runtime

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        context: RequestContext = request.extensions[CONTEXT_EXTENSION]
        if context.before_write:
            await context.before_write()
        response = None
        request.extensions["response_streams"] = []
        try:
            return (response := self._environment.route_request(self._runtime.wait, request))
        finally:
            for stream in request.extensions["response_streams"]:
                # `FakeAgent.intercept` raised or replaced the response, so nothing reads it.
                if response is None or stream is not response.stream:
                    stream.close()
