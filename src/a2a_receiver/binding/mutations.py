"""Mutations that create, confirm and replace a task's webhook bindings."""

import secrets
from typing import Any, NamedTuple

from ..binding_tracker import BindingState
from ..errors import PUSH_NOT_SUPPORTED, AgentError
from ..redaction import TOKEN_PREFIX
from ..task.change import Change
from ..task.record import TaskRecord, WebhookSupport
from ..task.rows import StoredBinding, hash_token
from ..task.values import Source, UpdateKind
from ..task.webhook_support import record_webhook_support


class NewBinding(NamedTuple):
    stored: StoredBinding
    push_config: dict[str, Any]
    """The push config for the agent. Only this field contains the plaintext token."""

    def __repr__(self) -> str:  # Error reporters print local variables.
        return f"NewBinding({self.stored.id})"


def create_binding(record: TaskRecord, jwks_uri: str | None) -> NewBinding:
    binding_id, token = secrets.token_hex(16), TOKEN_PREFIX + secrets.token_urlsafe(32)
    url = record.build_webhook_url(binding_id)
    config: dict[str, Any] = {"id": binding_id, "url": url, "token": token}
    if jwks_uri is None:
        # SDKs support either `token` or `authentication`. An agent that signs pushes needs the
        # `Authorization` header for its JWT.
        config["authentication"] = {"scheme": "Bearer", "credentials": token}
    return NewBinding(
        StoredBinding(binding_id, record.agent, url, hash_token(token), jwks_uri), config
    )


def add_binding(change: Change, binding: StoredBinding) -> None:
    """Store `binding`. This must be committed before the binding is sent to the agent."""
    change.new_bindings.append(binding)
    change.record.bindings.add(binding.id, deadline=change.now + change.settings.binding_timeout)
    change.record.config_check_at = change.now + 1


def confirm_binding(change: Change, binding_id: str, config_id: str | None = None) -> None:
    """Record that the agent has stored the push config of `binding_id`."""
    change.record.bindings.confirm(binding_id, config_id)
    change.record.config_check_at = None
    acknowledge_task(change)


def acknowledge_task(change: Change) -> None:
    """Advance the task to `submitted` without a status event, because its webhook works."""
    if change.record.machine.acknowledge():
        change.append_update(UpdateKind.STATUS, Source.LOCAL)


def apply_push_configs(
    change: Change, configs: dict[str, str] | None, fallback_binding: StoredBinding
) -> bool:
    """Apply `configs`, the agent's push config IDs by URL, or None if it returned no list.

    If the binding deadline has expired without a confirmation, add `fallback_binding`. Return True
    if it was added.
    """
    record, bindings = change.record, change.record.bindings
    registered_ids = [
        binding_id
        for binding_id in bindings.live_binding_ids
        if configs and record.build_webhook_url(binding_id) in configs
    ]
    if configs and registered_ids:
        confirm_binding(
            change, registered_ids[-1], configs[record.build_webhook_url(registered_ids[-1])]
        )
    elif configs is not None and bindings.expired(change.now):
        bindings.mark_config_missing()

    if not bindings.expired(change.now):
        # Some agents store the config only after a validation callback, so check again.
        is_pending = bindings.state is BindingState.PENDING and configs is not None
        age = change.now - record.sent_at
        record.config_check_at = change.now + age + 1 if is_pending else None
        return False
    if bindings.may_rebind and not record.machine.terminal:
        add_binding(change, fallback_binding)
        record.webhook_sent_at = record.webhook_sent_at or change.now
        return True
    bindings.stop_checking()
    return False


def request_binding_check(change: Change) -> None:
    """Check now, and rebind if necessary, because the agent may never have got the push config."""
    if change.record.bindings.state is BindingState.PENDING:
        change.record.bindings.mark_config_missing(deadline=change.now)


def postpone_binding_check(change: Change) -> None:
    """Extend an expired binding deadline, because the agent was unreachable."""
    record = change.record
    record.config_check_at = None
    if record.bindings.expired(change.now):
        record.bindings.extend_deadline(change.now + change.settings.binding_timeout)


def record_registration(change: Change, binding_id: str, error: AgentError | None) -> None:
    """Record the result of registering `binding_id`. After an `error`, the task is polled."""
    record = change.record
    if error is None:
        record.bindings.accept(binding_id)
        if record.webhook_support is WebhookSupport.UNKNOWN:
            record_webhook_support(change, WebhookSupport.ACCEPTED)
        change.request_poll(change.now)  # The events before the registration were not pushed.
        return
    change.record_error(f"the webhook could not be registered: {error}")
    is_first_binding = len(record.bindings.states) == 1
    if error.code == PUSH_NOT_SUPPORTED or (is_first_binding and not error.is_outage):
        record.webhook_sent_at = None
        record.bindings.mark_unsupported()
        change.request_poll(change.now)
