"""Input that exceeds a limit is rejected in bounded memory, and the error names the limit."""

import base64
import gc
import select
import socket
import sys
import tracemalloc
import zlib
from contextlib import contextmanager, suppress
from functools import cache

import pytest

from a2a_receiver import Agent, AgentError, DispatchUnknown, Receiver, Settings

from ..support.pushes import (
    TOKEN_HEADER,
    Key,
    Webhook,
    build_bearer_headers,
    build_status_body,
    encode_json,
)
from ..support.servers import GUNICORN, UVICORN, run_server
from ..support.stub_agent import build_ok_responder

MIB = 2**20


@contextmanager
def assert_peak_memory(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * MIB
    finally:
        tracemalloc.stop()


def post_gibibyte_body(url, token, *, chunked):
    """Stream a 1 GiB body until the server responds. Return the response and the bytes sent."""
    _, _, host, path = url.split("/", 3)
    framing_header = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {1024 * MIB}"
    chunk = b"%x\r\n%s\r\n" % (MIB, b" " * MIB) if chunked else b" " * MIB
    head = (
        f"POST /{path} HTTP/1.1\r\nHost: {host}\r\n"
        f"{TOKEN_HEADER}: {token}\r\n{framing_header}\r\n\r\n"
    )
    with socket.create_connection(host.split(":"), timeout=20) as connection:
        pending, sent_bytes, response = head.encode(), 0, b""
        with suppress(ConnectionError):
            while (
                sent_bytes < 1024 * MIB and not select.select([connection], [connection], [], 20)[0]
            ):
                byte_count = connection.send(pending, socket.MSG_DONTWAIT)
                pending, sent_bytes = pending[byte_count:] or chunk, sent_bytes + byte_count
        while b"16777216" not in response and (received := connection.recv(4096)):
            response += received
        return response.decode(), sent_bytes


@pytest.mark.parametrize("command", [GUNICORN, UVICORN], ids=["flask", "fastapi"])
def test_oversized_body_returns_413_under_memory_limit(command, tmp_path, agent):
    store = tmp_path / "tasks.db"
    with (
        run_server(command, tmp_path, store, agent.url, MEMORY_LIMIT=512 * MIB) as server,
        Receiver(f"{server.url}/a2a", store=store, background=False) as reader,
    ):
        binding, worker_pid = reader.bind(agent.url, id="t"), server.get_worker_pid()
        token = binding.config["token"]
        for chunked in (False, True):
            response, sent_bytes = post_gibibyte_body(binding.url, token, chunked=chunked)
            assert response.startswith("HTTP/1.1 413")
            assert "max_body_bytes is 16777216" in response
            assert sent_bytes < 64 * MIB

        def post_body(body):
            return server.http.post(binding.url, content=body, headers={TOKEN_HEADER: token})

        assert "200 levels" in post_body(b'{"task":' * 10**5).text
        artifact = {"artifactId": "a", "parts": [{"text": "x" * 15 * MIB}]}
        assert post_body(encode_json({"taskId": "task-1", "artifact": artifact})).text == "accepted"
        assert (
            len(next(update.text for update in reader.updates("t") if update.artifact)) == 15 * MIB
        )
        assert server.get_worker_pid() == worker_pid


def test_15_mib_artifact_is_returned_as_result(harness):
    Webhook(harness).remote.complete("x" * 15 * MIB)
    assert len(harness.receiver.wait("t").text) == 15 * MIB


@cache
def build_gzip_bomb_response():
    compressor = zlib.compressobj(wbits=31)
    compressed = b"".join(compressor.compress(b" " * MIB) for _ in range(256)) + compressor.flush()
    return build_ok_responder(compressed, "Content-Encoding: gzip")


def stream_oversized_response(server):
    yield b"HTTP/1.0 200 OK\r\n\r\n"
    for _ in range(1024):
        yield b" " * MIB


@pytest.mark.parametrize(
    "build_response",
    [build_gzip_bomb_response, lambda: stream_oversized_response],
    ids=["compressed", "streamed"],
)
def test_oversized_card_jwks_or_response_is_rejected_in_bounded_memory(
    serve_receiver, agent, build_response
):
    options = {
        "agents": [Agent(agent.url, signed=True)],
        "settings": Settings(max_response_bytes=2 * MIB),
    }
    with serve_receiver(store=":memory:", **options) as receiver:
        binding = receiver.bind(agent.url)
        agent.responders = dict.fromkeys(agent.responders, build_response())
        with assert_peak_memory(megabytes=16):
            with pytest.raises(AgentError, match="limit of 1048576 bytes"):
                receiver.send(f"{agent.url}/another", "Hi")
            with pytest.raises(DispatchUnknown, match="limit of 2097152 bytes"):
                receiver.send(agent.url, "Hi")
            outcome = receiver.handle(binding.id, Key().headers(b""), b"")
            assert "limit of 262144 bytes" in outcome.detail


def build_artifact_body(parts):
    return encode_json({"taskId": "task-1", "artifact": {"artifactId": "a", "parts": parts}})


@pytest.mark.parametrize(
    "build_parts",
    [
        lambda: [{"text": "x"}] * 50_001,
        lambda: [{"text": "x"}] * 1_000_000,
        lambda: [{"data": [{}] * 4_000_000}],
    ],
    ids=["50,001 parts", "1,000,000 parts", "4,000,000 values"],
)
def test_push_with_too_many_parts_is_rejected_before_parts_are_allocated(harness, build_parts):
    webhook, body = Webhook(harness), build_artifact_body(build_parts())
    with assert_peak_memory(megabytes=32):
        outcome = webhook.post(body)
    assert (outcome.status, outcome.reason) == (413, "too_large")
    assert "limit of 50,000 parts" in outcome.detail


def test_poll_accepts_more_parts_than_push_limit(harness):
    webhook = Webhook(harness)
    webhook.remote.artifacts["a"] = ["x"] * 50_001
    webhook.remote.complete(push=False)
    assert webhook.remote.push_snapshot().outcome.reason == "too_large"
    assert harness.receiver.wait("t").text == "x" * 50_001


@pytest.mark.parametrize(
    "build_parts",
    [
        lambda: [{"text": "xy"}] * 50_000,
        lambda: [{"text": '{"a": [1, "\\\\"]},' * 500_000}],
        lambda: [{"data": [{"id": 1234, "name": "abc", "ok": True}] * 100_000}],
    ],
    ids=["50,000 parts", "JSON as text", "records"],
)
def test_push_within_limits_uses_at_most_ten_times_its_size_or_64_mib(harness, build_parts):
    webhook, body = Webhook(harness), build_artifact_body(build_parts())
    with assert_peak_memory(megabytes=max(64, 10 * len(body) / MIB)):
        assert webhook.post(body).status == 200


@pytest.mark.parametrize("id_type", ["kid", "binding"])
def test_100_000_unknown_ids_cause_bounded_fetches_memory_and_log_records(harness, caplog, id_type):
    webhook, body = Webhook(harness, harness.agent(signed=True)), build_status_body()
    payload_and_signature = Key().sign(body).partition(".")[2]

    def post_pushes(start, stop):
        for index in range(start, stop):
            if id_type == "kid":
                header = base64.urlsafe_b64encode(b'{"alg":"ES256","kid":"%09d"}' % index).decode()
                assert (
                    webhook.post(
                        body, build_bearer_headers(f"{header}.{payload_and_signature}")
                    ).status
                    == 503
                )
            else:
                assert harness.receiver.handle(f"{index:032x}", {}, body).status == 404
            if index % 5000 == 0:
                harness.advance(1)
        gc.collect()
        return sys.getallocatedblocks()

    baseline_block_count = post_pushes(0, 10_000)
    assert post_pushes(10_000, 100_000) - baseline_block_count < 5000
    assert webhook.agent.requests.count("jwks") <= 22
    # Over 20 s: the scheduled polls, plus at most one requested poll every 5 s.
    assert webhook.agent.requests.count("GetTask") <= 4 + 5
    assert len(caplog.records) <= 6
    assert "similar warnings suppressed" in caplog.text
