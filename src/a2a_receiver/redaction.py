"""Redaction and quoting of untrusted text for logs, outcomes and error messages."""

import re
from collections.abc import Iterable

TOKEN_PREFIX = "a2ar_"
"""The prefix of notification tokens, which allows redacting them by pattern."""

_TOKEN_PATTERN = re.compile(rf"{TOKEN_PREFIX}[\w-]*")
_USER_INFO_PATTERN = re.compile(r"//[^/]*@")
_MAX_QUOTED_LENGTH = 200


def quote_redacted(value: object, secrets: Iterable[str] = ()) -> str:
    """Return `value` as one quoted, truncated line, without notification tokens or `secrets`."""
    text = redact_secrets(str(value), secrets, max_length=2 * _MAX_QUOTED_LENGTH)
    return repr(text if len(text) <= _MAX_QUOTED_LENGTH else text[:_MAX_QUOTED_LENGTH] + "...")


def redact_secrets(text: str, secrets: Iterable[str], *, max_length: int) -> str:
    """Return `text` truncated to `max_length`, without notification tokens or `secrets`."""
    for secret in secrets:
        text = text.replace(secret, "[redacted]")
    return _TOKEN_PATTERN.sub("[redacted]", text[:max_length])


def redact_url(url: str) -> str:
    """Return `url` without its user info, query and fragment, which may contain secrets."""
    return quote_redacted(_USER_INFO_PATTERN.sub("//", re.split("[?#]", url, maxsplit=1)[0]))[1:-1]


def format_error_location(error: Exception) -> str:
    """Return the type and source location of `error`. Its message may contain credentials."""
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    location = (
        f" at {traceback.tb_frame.f_code.co_filename}:{traceback.tb_lineno}" if traceback else ""
    )
    return type(error).__name__ + location
