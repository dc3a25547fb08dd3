"""A minimal A2A 1.0 agent, for loads under which a real agent would be the bottleneck.

It runs the scripts of tests/sdks, with two differences: the last status message is the
completion timestamp, and a poll of a task whose script is `sleep:inf` never gets a response.
"""

import asyncio
import json
import multiprocessing
import socket
import time
import uuid
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from urllib.parse import urlsplit

import httpx

from ..sdks import script
from ..support.pushes import TOKEN_HEADER, encode_json

JSON_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
STREAM_RESPONSE_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
)


async def read_http_message(reader):
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    length = head.partition(b"content-length:")[2].split()[:1]
    return head, await reader.readexactly(int(length[0]) if length else 0)


class Task(script.ScriptRun):
    def __init__(self, agent, config):
        self.agent, self.config, self.task_id = agent, config, str(uuid.uuid4())
        self.ids = {"taskId": self.task_id, "contextId": self.task_id}
        self.json = {"id": self.task_id, "contextId": self.task_id}
        self.subscribers, self.script_task, self.script = [], None, ""

    def start(self, message):
        self.script = message["parts"][0]["text"]
        self._set_status("submitted")
        self.script_task = asyncio.create_task(self.run_script(self.script))

    async def publish_status(self, state, text=None):
        self._set_status(state, str(time.time()) if state == "completed" else text)
        await self._publish_event({"statusUpdate": self.ids | {"status": self.json["status"]}})
        while state != "working" and self.subscribers:
            self.subscribers.pop().close()

    async def publish_chunk(self, text, *, append, is_last):
        chunk = {"artifactId": "report", "parts": [{"text": text}]}
        (artifact,) = self.json.setdefault("artifacts", [chunk | {"parts": []}])
        artifact["parts"] += chunk["parts"]
        event = {"artifact": chunk, "append": append, "lastChunk": is_last}
        await self._publish_event({"artifactUpdate": self.ids | event})

    def _set_status(self, state, text=None):
        name = f"TASK_STATE_{state.upper().replace('-', '_')}"
        status = self.json["status"] = {"state": name, "timestamp": datetime.now(UTC).isoformat()}
        if text:
            parts = [{"text": text}]
            status["message"] = {
                "messageId": uuid.uuid4().hex,
                "role": "ROLE_AGENT",
                "parts": parts,
            }

    async def _publish_event(self, event):
        for writer in self.subscribers:
            writer.write(
                b"data: %s\n\n" % encode_json({"jsonrpc": "2.0", "id": 1, "result": event})
            )
        if self.config:
            with suppress(OSError, EOFError):  # Like the SDKs, do not retry a push.
                await self.agent.post_push(self.config, encode_json(event))


class Agent:
    def __init__(self, url, capabilities):
        interface = {"url": f"{url}/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        self.card = {"supportedInterfaces": [interface], "capabilities": capabilities}
        self.tasks, self.idle_connections = {}, defaultdict(list)
        self.open_counts, self.counters = Counter(), Counter()

    async def post_push(self, config, body):
        url = urlsplit(config["url"])
        idle_connections = self.idle_connections[url.port]
        while idle_connections and idle_connections[-1][0].at_eof():
            idle_connections.pop()[1].close()
        reader, writer = (
            idle_connections.pop()
            if idle_connections
            else await asyncio.open_connection("127.0.0.1", url.port)
        )
        head = f"POST {url.path} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\n{TOKEN_HEADER}: {config['token']}\r\n\r\n".encode() + body)
        await read_http_message(reader)
        idle_connections.append((reader, writer))

    @contextmanager
    def track_open_count(self, resource_name):
        self.open_counts[resource_name] += 1
        self.counters[f"peak {resource_name}"] = max(
            self.counters[f"peak {resource_name}"], self.open_counts[resource_name]
        )
        try:
            yield
        finally:
            self.open_counts[resource_name] -= 1

    async def handle_connection(self, reader, writer):
        with self.track_open_count("connections"), suppress(OSError, EOFError):
            while True:
                head, body = await read_http_message(reader)
                if body:
                    rpc_request = json.loads(body)
                    result = await self.dispatch_method(
                        rpc_request["method"], rpc_request["params"], reader, writer
                    )
                    response_body = encode_json(
                        {"jsonrpc": "2.0", "id": rpc_request["id"], "result": result}
                    )
                else:
                    response_body = encode_json(
                        self.counters if b" /counts " in head else self.card
                    )
                writer.write(JSON_RESPONSE % (len(response_body), response_body))
        writer.close()

    async def dispatch_method(self, method, params, reader, writer):
        self.counters[method] += 1
        if method == "SendMessage":
            config = params["configuration"].get("taskPushNotificationConfig")
            task = self.tasks.get(params["message"].get("taskId")) or Task(self, config)
            self.tasks[task.task_id] = task
            task.start(params["message"])
            return {"task": task.json}
        task = self.tasks[params.get("taskId") or params["id"]]
        match method:
            case "ListTaskPushNotificationConfigs":
                return {"configs": [task.config] if task.config else []}
            case "CreateTaskPushNotificationConfig":
                task.config = params
            case "CancelTask":
                task.script_task.cancel()
                await task.publish_status("canceled")
            case "GetTask" if task.script == "sleep:inf":
                await reader.readexactly(1)  # Block until the client disconnects.
            case "SubscribeToTask":
                first_event = {"jsonrpc": "2.0", "id": 1, "result": {"task": task.json}}
                writer.write(STREAM_RESPONSE_HEAD + b"data: %s\n\n" % encode_json(first_event))
                if task.script_task.done():
                    raise EOFError
                task.subscribers.append(writer)
                with self.track_open_count("streams"):
                    await reader.readexactly(1)
        return task.json


def serve_agent(listener, agent):
    async def run_server():
        await asyncio.start_server(agent.handle_connection, sock=listener, backlog=4096)
        await asyncio.to_thread(multiprocessing.parent_process().join)  # Exit with the parent.

    asyncio.run(run_server())


def fetch_counters(url):
    """Return the agent's request counts by method, "peak connections" and "peak streams"."""
    return Counter(httpx.get(f"{url}/counts", trust_env=False, timeout=60).json())


@contextmanager
def run_light_agent(*, pushes=True, streams=False):
    """Run the agent in a subprocess, and yield its URL."""
    # asyncio disables Nagle's algorithm only if `proto` is explicit.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        agent = Agent(url, {"pushNotifications": pushes, "streaming": streams})
        spawn_context = multiprocessing.get_context("spawn")
        process = spawn_context.Process(target=serve_agent, args=(listener, agent), daemon=True)
        process.start()
        try:
            fetch_counters(url)
            yield url
        finally:
            process.kill()
            process.join()
