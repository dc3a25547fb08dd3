"""Chunks over 64 KiB use a different encoder from small chunks, and must round-trip unchanged."""

import json
import math

import pytest

from ..support.pushes import Webhook

LONG_TEXT = 'é "😀" \\ \x00 \u2028 null\n' * 10_000


def push_and_read_artifact(harness, parts, **fields):
    webhook = Webhook(harness)
    artifact = {"artifactId": "a", "parts": parts, **fields}
    body = json.dumps({"artifactUpdate": {"taskId": webhook.remote.id, "artifact": artifact}})
    outcome = webhook.post(body.encode())
    return outcome.event.artifact, webhook.updates("artifact")[0].artifact


@pytest.mark.parametrize(
    "other_part", [{"text": ""}, {"raw": "AP8=", "filename": "f"}, {"url": "a:b"}, {"data": None}]
)
def test_long_text_and_other_parts_round_trip(harness, other_part):
    pushed, stored = push_and_read_artifact(harness, [{"text": LONG_TEXT}, other_part])
    assert stored.to_dict() == pushed.to_dict()
    assert stored.parts[0].text == LONG_TEXT


def test_non_finite_numbers_are_preserved_in_chunk_with_long_text(harness):
    _, stored = push_and_read_artifact(
        harness, [{"text": LONG_TEXT}, {"data": [math.inf]}], metadata={"n": -math.inf}
    )
    assert (stored.parts[1].data, stored.metadata) == ([math.inf], {"n": -math.inf})
