"""Digests that distinguish a repeated request from a different one, without storing either."""

import json

from ..state_machine import compute_digest
from ..task.record import RequestDigests, TaskRecord, TaskSpec
from ..wire.models import Message


def compute_request_digest(message: Message, options: dict[str, object] | None = None) -> str:
    """Return a digest of `message` and `options`, without the per-attempt `messageId`."""
    document = message.to_dict() | {"messageId": None} | ({"options": options} if options else {})
    return compute_digest(json.dumps(document, sort_keys=True))


def compute_send_digests(message: Message, options: dict[str, object]) -> RequestDigests:
    arguments = {
        "context_id": message.context_id,
        "metadata": options.get("metadata"),
        "accepted_output_modes": options.get("acceptedOutputModes"),
    }
    argument_digests = {
        name: compute_digest(json.dumps(value, sort_keys=True))
        for name, value in arguments.items()
        if value
    }
    return RequestDigests(compute_request_digest(message, options), argument_digests)


def find_difference(
    record: TaskRecord, data: object, spec: TaskSpec, request: RequestDigests
) -> str | None:
    """Return the argument that differs from the request that created `record`, or None."""
    if record.request_digest != request.digest:
        if record.argument_digests is None or request.argument_digests is None:
            return "request"
        differences = record.argument_digests.items() ^ request.argument_digests.items()
        return min(differences)[0] if differences else "message"
    if record.labels != spec.labels:
        return "labels"
    if json.dumps(data, sort_keys=True) != json.dumps(json.loads(spec.data), sort_keys=True):
        return "data"
    return None
