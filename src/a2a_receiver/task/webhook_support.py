"""Evidence of how an agent treats the webhook, which decides how its later tasks are bound."""

import ipaddress
from urllib.parse import urlsplit

from ..wire.models import TaskState, TaskStatus
from .change import Change
from .record import WebhookSupport


def record_webhook_support(change: Change, support: WebhookSupport) -> None:
    if change.record.webhook_support is not support:
        change.record.webhook_support = change.webhook_support = support


def detect_harmful_webhook(change: Change, status: TaskStatus) -> None:
    """Record `HARMFUL` if `status` is a failure that the push config may have caused.

    The Rust SDK accepts a loopback or private URL, and fails the task when it first tries to push.
    Its error does not name the cause, so the evidence is circumstantial. A push from a task
    that is already running overrules it.
    """
    record = change.record
    if status.state is not TaskState.FAILED or status.message is None or record.machine.terminal:
        return
    if record.webhook_sent_at is None or record.last_push_at or record.last_rejection:
        return
    failed_at = status.timestamp.timestamp() if status.timestamp else change.now
    if failed_at >= record.webhook_sent_at:
        suspect_private_webhook(change)


def suspect_private_webhook(change: Change) -> None:
    """Record `HARMFUL` if the webhook has a private address and the agent has never pushed."""
    record = change.record
    if record.webhook_support is not WebhookSupport.DELIVERING and _is_private(record.webhook):
        record_webhook_support(change, WebhookSupport.HARMFUL)


def _is_private(url: str | None) -> bool:
    host = urlsplit(url or "").hostname or ""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return f".{host}".endswith(".localhost")
