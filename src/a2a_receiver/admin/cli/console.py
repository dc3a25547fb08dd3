"""The command's output: redaction, escaping, formatting, JSON documents and exit codes.

All output passes through `Console`, which redacts secrets and escapes control characters.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import fields
from datetime import datetime
from enum import IntEnum
from typing import Any

from pydantic_core import to_jsonable_python

from ...redaction import redact_secrets, redact_url
from ...task.values import Task
from ..results import Stats, TaskReport

_MIN_SECRET_LENGTH = 4
_UNPRINTABLE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_ALLOWED_CONTROL_CHARACTERS = "\n\t\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"
"""Not escaped. The joiners occur in Persian text and in emoji sequences."""
_FIELD_NAME = re.compile(r"[a-z_]{1,20}")
_TIME_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


class Console:
    """Prints results to standard output, and all other text to standard error."""

    def __init__(self) -> None:
        self._secrets: list[str] = []

    def add_secrets(self, secrets: Iterable[str]) -> None:
        """Redact `secrets` from all subsequent output."""
        new_secrets = {secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH}
        self._secrets = sorted({*self._secrets, *new_secrets}, key=len, reverse=True)

    def sanitize_text(self, value: object) -> str:
        """Return `value` as text, with secrets redacted and control characters escaped."""
        text = self._redact_text(str(value)).replace("\r\n", "\n")
        return re.sub(r"[^ -~]", lambda match: _escape_character(match[0]), text)

    def format_line(self, value: object, max_width: int | None = None) -> str:
        """Return `value` sanitized, as one line of at most `max_width` columns."""
        text = " ".join(self.sanitize_text(value).split())
        if max_width is None or len(text) <= max_width >= _get_display_width(text):
            return text
        text = text[:max_width]
        while text and _get_display_width(text) > max_width - 3:
            text = text[:-1]
        return f"{text}..."

    def print_stdout(self, text: object = "") -> None:
        print(self.sanitize_text(text), flush=True)

    def print_stderr(self, text: object, end: str = "\n") -> None:
        print(self.sanitize_text(text), end=end, file=sys.stderr, flush=True)

    def print_table(self, rows: Iterable[Sequence[object]]) -> None:
        """Print `rows` in aligned columns. Integers are right-aligned."""
        value_rows = list(rows)
        cells = [[self._format_cell(value) for value in row] for row in value_rows]
        widths = [max(map(_get_display_width, column)) for column in zip(*cells, strict=True)]
        for values, row in zip(value_rows, cells, strict=True):
            padded_cells = []
            for value, text, width in zip(values, row, widths, strict=True):
                padding = " " * (width - _get_display_width(text))
                padded_cells.append(padding + text if type(value) is int else text + padding)
            print("  ".join(padded_cells).rstrip())

    def print_json(self, value: object) -> None:
        """Print `value` as one JSON document, in ASCII so that control characters are escaped."""
        document = self._redact_json(to_jsonable_python(value, inf_nan_mode="null"))
        print(json.dumps(document, indent=2))

    def _format_cell(self, value: object) -> str:
        if type(value) is int:
            return f"{value:,}"
        return self.format_line("-" if value is None else value)

    def _redact_text(self, text: str) -> str:
        return redact_secrets(text, self._secrets, max_length=sys.maxsize)

    def _redact_key(self, key: str) -> str:
        # Field names are exempt, or a URL query such as ?mode=text would redact the key "text".
        return key if _FIELD_NAME.fullmatch(key) else self._redact_text(key)

    def _redact_json(self, value: object) -> object:
        if isinstance(value, dict):
            return {self._redact_key(key): self._redact_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._redact_json, value))
        return self._redact_text(value) if isinstance(value, str) else value


def format_relative_time(timestamp: datetime | None, now: datetime) -> str:
    """Return `timestamp` relative to `now`, such as "3 min ago" or "in 20 s"."""
    if timestamp is None:
        return "never"
    seconds = (now - timestamp).total_seconds()
    for unit_seconds, unit in _TIME_UNITS:
        if count := int(abs(seconds) / unit_seconds):
            return f"{count} {unit} ago" if seconds > 0 else f"in {count} {unit}"
    return "just now"


def _escape_character(character: str) -> str:
    if (
        character in _ALLOWED_CONTROL_CHARACTERS
        or unicodedata.category(character) not in _UNPRINTABLE_CATEGORIES
    ):
        return character
    return ascii(character)[1:-1]


def _get_display_width(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if unicodedata.category(character) not in ("Mn", "Me", "Cf")
    )


def build_task_document(task: Task) -> dict[str, Any]:
    """Return the JSON of `task`, with `text` added and the query removed from the agent URL."""
    document: dict[str, Any] = json.loads(task.to_json())
    return document | {"agent": redact_url(task.agent), "text": task.text}


def build_report_document(report: TaskReport) -> dict[str, Any]:
    return _get_field_values(report) | {"task": build_task_document(report.task)}


def build_stats_document(stats: Stats) -> dict[str, Any]:
    return {"is_healthy": stats.is_healthy} | _get_field_values(stats)


def _get_field_values(result: Stats | TaskReport) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in fields(result)}


class ExitCode(IntEnum):
    OK = 0
    FAILURE = 1
    """The store is unhealthy, the agent check failed, or the task ended without completing."""
    USAGE = 2
    UNKNOWN_TASK = 3
    UNAVAILABLE = 4
    """The store or the agent is unavailable."""
    NOT_APPLICABLE = 5
    UNFINISHED = 6
    """`send` exited before the task finished, so the task may still be running."""
    INTERRUPTED = 130
    BROKEN_PIPE = 141
