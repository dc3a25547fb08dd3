"""The library's logger, and rate-limited warnings that unauthenticated senders cannot flood."""

import logging
import math
from collections.abc import Callable, Mapping

from .redaction import redact_url


def _normalize_fields(record: logging.LogRecord) -> bool:
    """Default the missing fields of `record` to None for formatters, and redact the agent URL."""
    fields = vars(record)
    for name in ("task_id", "agent", "reason"):
        fields.setdefault(name, None)
    if isinstance(agent := fields["agent"], str):
        fields["agent"] = redact_url(agent)
    return True


logger = logging.getLogger("a2a_receiver")
logger.addFilter(_normalize_fields)

_SUPPRESSION_PERIOD = 10


class RateLimitedLog:
    """Logs one warning per reason every `_SUPPRESSION_PERIOD` seconds, and counts the others."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._suppression_by_reason: dict[str, tuple[float, int]] = {}

    def count_if_suppressed(self, reason: str) -> bool:
        """If warnings for `reason` are suppressed, increment their count and return True.

        The caller can then skip formatting the message.
        """
        suppressed_until, suppressed_count = self._suppression_by_reason.get(reason, (-math.inf, 0))
        if is_suppressed := self._clock() < suppressed_until:
            self._suppression_by_reason[reason] = suppressed_until, suppressed_count + 1
        return is_suppressed

    def warn(
        self, reason: str, message: str, *, exc_info: bool = False, fields: Mapping[str, str] = {}
    ) -> None:
        if self.count_if_suppressed(reason):
            return
        _, suppressed_count = self._suppression_by_reason.get(reason, (0, 0))
        self._suppression_by_reason[reason] = self._clock() + _SUPPRESSION_PERIOD, 0
        suffix = f" ({suppressed_count} similar warnings suppressed)" if suppressed_count else ""
        logger.warning(
            "%s%s", message, suffix, exc_info=exc_info, extra={"reason": reason, **fields}
        )
