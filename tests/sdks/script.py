"""The steps and the HTTP server that the Python agents share."""

import asyncio
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

DATA = {"count": 3, "snake_key": "héllo"}
FILE_BYTES = b"\xfb\xff\x00"  # Differs between standard and URL-safe base64.
FILE_NAME = "x.bin"
FILE_MEDIA_TYPE = "application/octet-stream"

_received_messages: list[dict[str, str]] = []
_question_counts: Counter[str] = Counter()


def record_message(message_id: str, task_id: str, text: str) -> None:
    _received_messages.append({"messageId": message_id, "taskId": task_id, "text": text})


class ScriptRun:
    """One run of a script. Subclasses publish the events through their SDK."""

    task_id: str
    error_factories: Mapping[str, Callable[[], Exception]]

    async def publish_status(self, state: str, text: str | None = None) -> None:
        raise NotImplementedError

    async def publish_chunk(self, text: str, *, append: bool, is_last: bool) -> None:
        raise NotImplementedError

    async def publish_data(self) -> None:
        raise NotImplementedError

    async def rotate_key(self) -> None:
        raise NotImplementedError

    async def wait_for_cancellation(self) -> None:
        await asyncio.Event().wait()  # The request handler cancels the executor.

    async def run_script(self, script: str) -> None:
        for step in script.split():
            name, _, argument = step.partition(":")
            match name:
                case "early":
                    pass
                case "sleep":
                    await asyncio.sleep(float(argument))
                case "work":
                    await self.publish_status("working")
                case "pause":
                    await asyncio.sleep(0.3)
                case "chunks":
                    await self.publish_chunk("one ", append=False, is_last=False)
                    await self.publish_chunk("two ", append=True, is_last=False)
                    await self.publish_chunk("three", append=True, is_last=True)
                case "data":
                    await self.publish_data()
                case "rotate":
                    await self.rotate_key()
                case "ask":
                    _question_counts[self.task_id] += 1
                    question = f"Question {_question_counts[self.task_id]}?"
                    await self.publish_status("input-required", question)
                    return
                case "done":
                    await self.publish_status("completed", "Done")
                    return
                case "fail":
                    await self.publish_status("failed", "It broke")
                    return
                case "hang":
                    await self.wait_for_cancellation()
                    return
                case "raise" if argument:
                    raise self.error_factories[argument]()
                case "raise":
                    raise RuntimeError("Script step 'raise' failed the executor")
                case _:
                    raise ValueError(f"Unknown step {step!r}")


def serve_app(build_app: Callable[[str], Starlette], error_names: Iterable[str] = ()) -> None:
    """Serve `build_app(url)` on a free loopback port until stdin closes."""
    # asyncio disables Nagle's algorithm only if `proto` is explicit.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(2048)
    certificate_path = os.environ.get("AGENT_CERTIFICATE")
    origin = "https://localhost" if certificate_path else "http://127.0.0.1"
    url = f"{origin}:{listener.getsockname()[1]}"

    app = build_app(url)
    app.router.routes.insert(0, Route("/received", _list_received_messages))
    app.router.routes.insert(0, Route("/errors", lambda _: JSONResponse(list(error_names))))

    threading.Thread(target=_exit_on_stdin_eof, daemon=True).start()
    print(url, flush=True)
    # A long keep-alive timeout prevents a race between connection reuse and the server's close.
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=600,
        ssl_certfile=certificate_path,
    )
    uvicorn.Server(config).run([listener])


async def _list_received_messages(request: Request) -> JSONResponse:
    return JSONResponse(_received_messages)


def _exit_on_stdin_eof() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(0)  # A graceful shutdown would wait for tasks in the `hang` step.
