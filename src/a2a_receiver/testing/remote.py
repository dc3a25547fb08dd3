"""A fake agent's task, and the push notifications that it generates."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any

from ..outcomes import Outcome
from ..wire.models import TERMINAL_STATES, Message, TaskState
from .response_stream import FakeResponseStream

type Json = dict[str, Any]

_STOP_STATES = {*TERMINAL_STATES, TaskState.INPUT_REQUIRED, TaskState.AUTH_REQUIRED}
"""The terminal and interrupted states, in which a blocking `SendMessage` returns."""


class Push:
    """One event, with a request for each webhook that was registered when it occurred.

    Omit `send` to drop the push, delay `send` to reorder it, or repeat `send` to duplicate it.
    """

    def __init__(
        self,
        body: bytes,
        headers: dict[str, dict[str, str]],
        post_push: Callable[[str, dict[str, str], bytes], Outcome],
    ) -> None:
        self.body = body
        self.headers = headers
        """The request headers, by binding ID."""
        self.outcome: Outcome | None = None
        """The outcome of the latest request. None if the push is unsent or has no webhook."""
        self._post_push = post_push

    def send(self) -> Outcome | None:
        """Post the event to each webhook, and return `outcome`."""
        for binding_id, headers in self.headers.items():
            self.outcome = self._post_push(binding_id, headers, self.body)
        return self.outcome


class RemoteTask:
    """A task on a fake agent. Each event is stored and streamed, and pushed unless `push=False`."""

    def __init__(
        self,
        id: str,
        context_id: str,
        get_timestamp: Callable[[], datetime | None],
        build_push: Callable[[RemoteTask, bytes], Push],
        *,
        whole_tasks: bool,
    ) -> None:
        self.id = id
        self.context_id = context_id
        self.state = TaskState.SUBMITTED
        self.received: list[str] = []
        """The text of each message received for this task, in order."""
        self.artifacts: dict[str, list[str]] = {}
        """The chunks of each artifact, by artifact ID."""
        self.configs: dict[str, Json] = {}
        """The registered push configs, by config ID."""
        self.stop_count = 0
        """The number of transitions to a terminal or interrupted state."""
        self._history: list[Json] = []
        self._subscribers: list[FakeResponseStream] = []
        self._pending_responses: list[FakeResponseStream] = []
        self._status: Json = {"state": "TASK_STATE_SUBMITTED"}
        self._message_sequence = 0
        self._get_timestamp = get_timestamp
        self._build_push = build_push
        self._whole_tasks = whole_tasks

    @property
    def has_ended(self) -> bool:
        return self.state in TERMINAL_STATES

    @property
    def open_streams(self) -> int:
        """The number of open subscriptions to this task."""
        return sum(stream.is_open for stream in self._subscribers)

    def work(self, text: str | None = None, *, push: bool = True) -> Push:
        """Set the state to `working`, with `text` as the status message."""
        return self.move("working", text, push=push)

    def ask(self, text: str, *, push: bool = True) -> Push:
        """Set the state to `input_required`, with `text` as a new question."""
        return self.move("input_required", text, push=push)

    def complete(self, result: str | None = None, *, push: bool = True) -> Push:
        """Append `result`, if any, to the default artifact, and set the state to `completed`."""
        if result is not None:
            self.chunk(result, push=push)
        return self.move("completed", push=push)

    def fail(self, text: str | None = None, *, push: bool = True) -> Push:
        """Set the state to `failed`, with `text` as the status message."""
        return self.move("failed", text, push=push)

    def move(self, state: TaskState | str, text: str | None = None, *, push: bool = True) -> Push:
        """Set the state to `state`, with `text` as the status message."""
        self.state, self._message_sequence = TaskState(state), self._message_sequence + 1
        self._status = {"state": f"TASK_STATE_{self.state.name}"}
        if timestamp := self._get_timestamp():
            self._status["timestamp"] = timestamp.isoformat().replace("+00:00", "Z")
        if text is not None:
            self._status["message"] = self._build_message(text)
        notification = self._publish_event("statusUpdate", {"status": self._status}, push)
        if self.state in _STOP_STATES:
            self.stop_count += 1
            while self._pending_responses:
                self._pending_responses.pop().write_response({"task": self.to_dict()})
        for stream in self._subscribers if self.has_ended else ():
            stream.close()
        return notification

    def chunk(self, text: str, *, artifact: str = "result", push: bool = True) -> Push:
        """Append `text` to the artifact whose ID is `artifact`, creating it if necessary."""
        chunks = self.artifacts.setdefault(artifact, [])
        chunks.append(text)
        content = {"artifactId": artifact, "parts": [{"text": text}]}
        return self._publish_event(
            "artifactUpdate", {"artifact": content, "append": len(chunks) > 1}, push
        )

    def say(self, text: str) -> None:
        """Append `text` to the history without an event, as some agents do with their result."""
        self._message_sequence += 1
        self._history.append(self._build_message(text))

    def cut_connections(self, *, after_bytes: int = 0) -> None:
        """Abort each open stream and pending response after `after_bytes` more bytes are read."""
        for stream in (*self._subscribers, *self._pending_responses):
            stream.abort_connection(after_bytes)

    def push_snapshot(self, *, push: bool = True) -> Push:
        """Push a full snapshot of the task."""
        return self._create_push({"task": self.to_dict()}, push)

    def to_dict(self) -> Json:
        """Return the snapshot that `GetTask` returns."""
        artifacts = [
            {"artifactId": artifact_id, "parts": [{"text": text} for text in chunks]}
            for artifact_id, chunks in self.artifacts.items()
        ]
        ids = {"id": self.id, "contextId": self.context_id}
        return ids | {"status": self._status, "artifacts": artifacts, "history": [*self._history]}

    # Called by the fake agent

    def record_message(self, message: Json) -> None:
        """Append `message` to `received` and to the history."""
        self.received.append(Message.model_validate(message).text)
        self._history.append(message | {"taskId": self.id, "contextId": self.context_id})

    def add_subscriber(self, stream: FakeResponseStream) -> None:
        """Write a snapshot to `stream`, followed by each later event."""
        self._subscribers = [subscriber for subscriber in self._subscribers if subscriber.is_open]
        self._subscribers.append(stream)
        stream.write_event({"task": self.to_dict()})

    def add_pending_response(self, stream: FakeResponseStream) -> None:
        """Write a snapshot to `stream` at the next terminal or interrupted state."""
        self._pending_responses.append(stream)

    def _build_message(self, text: str) -> Json:
        message_id = f"{self.id}-message-{self._message_sequence}"
        return {"messageId": message_id, "role": "ROLE_AGENT", "parts": [{"text": text}]}

    def _publish_event(self, kind: str, event: Json, push: bool) -> Push:
        document = {kind: {"taskId": self.id, "contextId": self.context_id} | event}
        for stream in self._subscribers:
            stream.write_event(document)
        if self._whole_tasks:
            return self.push_snapshot(push=push)
        return self._create_push(document, push)

    def _create_push(self, document: Json, push: bool) -> Push:
        notification = self._build_push(self, json.dumps(document).encode())
        if push:
            notification.send()
        return notification
