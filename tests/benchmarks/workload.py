"""Shared benchmark helpers: push generation, temporary stores, timing and table output."""

import inspect
import itertools
import random
import statistics
import tempfile
import time
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from a2a_receiver import AsyncReceiver, Receiver

from ..support.pushes import TOKEN_HEADER, Key, encode_json
from ..support.stub_agent import build_ok_responder, run_stub_agent

WEBHOOK_URL = "http://127.0.0.1/a2a"
"""The `url` of a receiver whose `handle` is called directly."""
MIB = 2**20
RECEIVER_TYPES = {"blocking": Receiver, "async": AsyncReceiver}
TEXT_TOKENS = (
    "reading the quarterly figures for région north and drafting section 4 of a report".split()
)


class Push(NamedTuple):
    binding_id: str
    headers: dict
    body: bytes


class PushSender:
    def __init__(self, server, key):
        self.url, self.server, self.key = server.url, server, key

    def assign_remote_ids(self, bindings):
        """Return a `(binding, remote_id)` pair for each of `bindings`."""
        return [(binding, str(uuid.uuid4())) for binding in bindings]

    def build_status_push(self, binding, remote_id):
        """Return a status push of about 300 bytes."""
        text = " ".join(random.choices(TEXT_TOKENS, k=random.randint(1, 4)))
        message = {
            "messageId": uuid.uuid4().hex[:12],
            "role": "ROLE_AGENT",
            "parts": [{"text": text}],
        }
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        status = {"state": "TASK_STATE_WORKING", "message": message, "timestamp": now}
        return self.build_push(
            binding,
            {"statusUpdate": {"taskId": remote_id, "contextId": remote_id, "status": status}},
        )

    def build_chunk_push(self, binding, remote_id, part=None, append=True):
        part = part or {"text": " ".join(random.choices(TEXT_TOKENS, k=12))}
        artifact = {"artifactId": "report", "parts": [part]}
        return self.build_push(
            binding,
            {"artifactUpdate": {"taskId": remote_id, "artifact": artifact, "append": append}},
        )

    def set_poll_response(self, remote_id, state="working", parts=(), message=None):
        """Make every poll return a snapshot with these values."""
        artifacts = [{"artifactId": "report", "parts": parts}] if parts else []
        status = {"state": state, "message": message}
        task = {"id": remote_id, "status": status, "artifacts": artifacts}
        body = encode_json({"result": task})
        self.server.responders["rpc"] = build_ok_responder(body)

    def build_status_pushes(self, tasks, count):
        return [self.build_status_push(*tasks[index % len(tasks)]) for index in range(count)]

    def build_push(self, binding, document):
        body = encode_json(document)
        headers = {
            "Host": "127.0.0.1",
            "Accept": "*/*",
            "User-Agent": "python-httpx",
            "Content-Type": "application/json",
            "Content-Length": str(len(body)),
            TOKEN_HEADER: binding.config["token"],
        }
        if self.key:
            headers |= self.key.headers(body, jti=uuid.uuid4().hex)
        return Push(binding.id, headers, body)


@contextmanager
def run_push_sender(alg="ES256"):
    """Yield a stub agent whose pushes are signed with `alg`, or unsigned if `alg` is None."""
    key = alg and Key(alg=alg)
    card = {"url": "/", "capabilities": {"pushNotifications": True}}
    if key:
        card["securitySchemes"] = {"push": {"jwks_uri": "/jwks"}}
    with run_stub_agent(
        card=build_ok_responder(card), jwks=build_ok_responder({"keys": [key.jwk()] if key else []})
    ) as server:
        yield PushSender(server, key)


@contextmanager
def temporary_directory():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@contextmanager
def create_store_factories():
    """Yield a function that creates an empty store, for each available backend by name."""
    # Imported here, so that psycopg does not add to the memory of a process that uses SQLite.
    from ..support.postgres import Cluster, find_binaries

    with temporary_directory() as directory:
        paths = (directory / f"{index}.db" for index in itertools.count())
        if binaries := find_binaries():
            with Cluster(binaries) as cluster:
                yield {"SQLite": lambda: next(paths), "PostgreSQL": cluster.create_database}
        else:
            yield {"SQLite": lambda: next(paths)}


async def maybe_await(result):
    """Await `result` if it is awaitable, so that the same code drives both receiver types."""
    return await result if inspect.isawaitable(result) else result


def time_sync_calls(function, items):
    """Call `function` on each of `items`, and return the mean duration in microseconds."""
    started_at = time.perf_counter()
    for item in items:
        function(item)
    return (time.perf_counter() - started_at) / len(items) * 1e6


def time_interleaved(timers, create_batch, round_count=15):
    """Return the mean result of each of `timers`, by name, excluding one warm-up round.

    Each round runs all timers in random order on the same new batch. A median would exclude the
    rounds in which SQLite checkpoints.
    """
    durations = {name: [] for name in timers}
    for _ in range(round_count + 1):
        batch = create_batch()
        for name in random.sample(list(timers), len(timers)):
            durations[name].append(timers[name](batch))
    return {
        name: statistics.mean(round_durations[1:]) for name, round_durations in durations.items()
    }


def assert_accepted(outcome):
    assert outcome.reason == "accepted", outcome


def format_latencies(seconds, unit="ms"):
    values = [value * {"ms": 1000, "s": 1}[unit] for value in seconds]
    return f"median {statistics.median(values):.2f} {unit}, max {max(values):.2f} {unit}"


def print_row(*cells):
    texts = (f"{cell:,.0f}" if isinstance(cell, float) else cell for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_table_header(*headings):
    print()
    print_row(*headings)
    print_row(*["---"] * len(headings))
