"""Memory estimates that reject a push before its objects are allocated.

15 MB of minimal parts would expand to 900 MB of objects. Costs are CPython object sizes in bytes.
"""

from typing import Any

from ..settings import KIB, MIB

MAX_PARTS = 50_000
"""The maximum number of parts and artifacts in one push."""
MAX_UNCHECKED_BYTES = 2 * MAX_PARTS
"""A body of at most this many bytes cannot exceed a limit."""

_COST_BY_DELIMITER = {b"{": 160, b"[": 72, b",": 36, b":": 24, b'"': 14}
_DELIMITERS = b"".join(_COST_BY_DELIMITER)
_NON_DELIMITERS = bytes(range(256)).translate(None, delete=_DELIMITERS)
_COST_PER_MODEL = 600
_BLOCK_BYTES = 64 * KIB
_CONTAINER_FIELDS = (
    *("result", "task", "status", "message", "artifact"),
    *("statusUpdate", "status_update", "artifactUpdate", "artifact_update"),
)


def get_remaining_bytes(body: bytes) -> int:
    """Return the memory allowed for `body` minus its parsed size. Negative if over the limit."""
    remaining_bytes = max(56 * MIB, 8 * len(body))
    if (cost := _estimate_cost(body)) < remaining_bytes // 8:
        return remaining_bytes - cost
    # Delimiters inside strings allocate nothing, so count again without string contents.
    body_without_escapes, in_string = body.replace(b"\\\\", b"").replace(b'\\"', b""), 0
    for start in range(0, len(body_without_escapes), _BLOCK_BYTES):
        segments = body_without_escapes[start : start + _BLOCK_BYTES].split(b'"')
        remaining_bytes -= _estimate_cost(b'""'.join(segments[in_string::2]))
        in_string ^= (len(segments) - 1) % 2
        if remaining_bytes < 0:
            break
    return remaining_bytes


def is_within_model_limits(document: object, remaining_bytes: int) -> bool:
    """Return True if the models in `document` fit `MAX_PARTS` and `remaining_bytes`."""
    part_count, pending = 0, [document]
    while pending and part_count <= MAX_PARTS and remaining_bytes >= 0:
        container: Any = pending.pop()
        for name, value in container.items() if isinstance(container, dict) else ():
            if name in _CONTAINER_FIELDS:
                pending.append(value)
            elif isinstance(value, list):
                remaining_bytes -= _COST_PER_MODEL * len(value)
                part_count += len(value) if name in ("parts", "artifacts") else 0
                pending += value if name in ("artifacts", "history") else ()
    return part_count <= MAX_PARTS and remaining_bytes >= 0


def _estimate_cost(json_bytes: bytes) -> int:
    delimiters = bytearray()
    for start in range(0, len(json_bytes), _BLOCK_BYTES):
        block = json_bytes[start : start + _BLOCK_BYTES]
        # Without delimiters, as in base64 data, the search is 10 times as fast as translate().
        if any(delimiter in block for delimiter in _DELIMITERS):
            delimiters += block.translate(None, delete=_NON_DELIMITERS)
    return sum(delimiters.count(delimiter) * cost for delimiter, cost in _COST_BY_DELIMITER.items())
