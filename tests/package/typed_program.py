"""An application for strict mypy to check. An unused `type: ignore` is also an error."""

from typing import assert_never, assert_type

import httpx

from a2a_receiver import (
    Accepted,
    Agent,
    AsyncReceiver,
    Challenge,
    Event,
    Ignored,
    Invalid,
    Malformed,
    Outcome,
    PolicyRejected,
    Receiver,
    Task,
    Unverifiable,
    Update,
)
from a2a_receiver.signing import Signer
from a2a_receiver.testing import Harness


def on_update(update: Update) -> None:
    if update.kind == "finished" and update.task.state == "completed":
        assert_type(update.task.text, str)


def use_blocking_receiver(url: str) -> None:
    agent = Agent(url, auth_for=lambda task: httpx.BasicAuth(task.id, ""))
    with Receiver(store="tasks.db", agents=[agent], on_update=on_update) as receiver:
        assert_type(receiver.send(url, "Hi", id="1"), Task)
        assert_type(receiver.handle("1", {"a": "b"}, b""), Outcome)
        receiver.send(url, "Hi", id=1)  # type: ignore[arg-type]
    with Harness(on_update) as harness:
        harness.advance(minutes=5)
        assert_type(harness.receiver.tasks(state="failed"), list[Task])


async def use_async_receiver(url: str) -> None:
    async with AsyncReceiver(store="tasks.db") as receiver, httpx.AsyncClient(auth=Signer()):
        assert_type(await receiver.wait("1", until="finished"), Task)


def match_exhaustively(outcome: Outcome) -> None:
    match outcome:
        case Accepted(event=event):
            assert_type(event, Event)
        case Ignored() | Challenge() | Unverifiable() | Invalid() | PolicyRejected() | Malformed():
            assert_type(outcome.status, int)
        case _:
            assert_never(outcome)


def match_non_exhaustively(outcome: Outcome) -> None:
    match outcome:
        case Accepted() | Ignored() | Challenge() | Invalid() | PolicyRejected() | Malformed():
            pass
        case _:
            assert_never(outcome)  # type: ignore[arg-type]
