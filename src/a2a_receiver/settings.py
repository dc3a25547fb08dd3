"""The durations and limits that an application can configure."""

import math
from dataclasses import dataclass, fields

KIB = 1024
MIB = 1024 * KIB


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """Durations, in seconds, and limits. The defaults are suitable for production."""

    jwks_ttl: float = 30
    """The TTL of an agent's cached JWKS."""
    card_ttl: float = 900
    """The TTL of an agent's cached card."""
    binding_timeout: float = 120
    """The time after which an unconfirmed webhook is checked and registered again."""
    poll_after: float = 30
    """The maximum poll interval of a running task. The interval increases with the task's age."""
    give_up_after: float = 900
    """The timeout for fetching a completed task's result, and for pushes to become verifiable."""
    request_timeout: float = 30
    """The total timeout of a request to an agent, and of the wait for a response in `send`."""
    response_timeout: float = 3600
    """The response timeout for an agent that responds to a message only after processing it."""
    max_connections: int = 100
    """The maximum number of connections per agent and process. Further requests are queued."""
    max_concurrent_handlers: int = 64
    """The maximum number of concurrent `on_update` calls per process."""
    poll_rate: float = 100
    """The maximum number of scheduled polls per second, per agent and process."""
    lease: float = 30
    """The lease duration, after which another process can claim a terminated process's jobs."""
    retention: float = 7 * 24 * 3600
    """The retention period of a finished task."""
    max_body_bytes: int = 16 * MIB
    """The maximum size of a push request body."""
    max_response_bytes: int = 128 * MIB
    """The maximum size of an agent's response body, after decompression."""
    push_rate: float = 10_000
    """The sustained number of pushes per second, per binding and process, after `push_burst`."""
    push_burst: int = 50_000
    """The maximum number of pushes that one binding accepts in a burst."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not (is_number and 0 < value < math.inf):
                raise ValueError(
                    f"Settings.{field.name} must be a positive number (durations are seconds), "
                    f"not {value!r}"
                )
            if field.type is int:
                if value != int(value):
                    raise ValueError(f"Settings.{field.name} must be an integer, not {value!r}")
                object.__setattr__(self, field.name, int(value))
