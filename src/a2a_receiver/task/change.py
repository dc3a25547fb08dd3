"""A change to one task: its record and the data committed in the same transaction.

The store creates a `Change`, passes it to a mutation, and then commits it.
"""

from collections.abc import Iterable
from typing import Any, Literal, Protocol

from ..settings import Settings
from ..wire.models import ArtifactUpdate, Event, Message
from .diagnosis import JobState
from .record import Content, TaskRecord, WebhookSupport, to_datetime
from .rows import DeferredPush, StoredBinding, StoredUpdate
from .schedule import JobKind, get_next_poll_time, needs_stream
from .values import FailureReason, Source, StallReason, UpdateKind, format_timestamp

_IMMEDIATE_POLL_INTERVAL = 1


class StoredContent(Protocol):
    """A task's data outside its record, which is loaded only on demand."""

    def get_content(self, name: Content) -> Any: ...

    def list_chunks(self) -> Iterable[ArtifactUpdate]: ...

    def lock_job(self, kind: JobKind) -> JobState | None:
        """Return the task's job of this `kind`, which no worker can claim until the commit."""

    def add_deduplication_key(self, deduplication_key: str) -> bool:
        """Record `deduplication_key`. Return True if the task did not already have it."""


class Change:
    def __init__(
        self, record: TaskRecord, stored: StoredContent, settings: Settings, now: float
    ) -> None:
        self.record = record
        self.stored = stored
        self.settings = settings
        self.now = now
        self.updates: list[StoredUpdate] = []
        self.contents: dict[Content, Any] = {}
        self.new_bindings: list[StoredBinding] = []
        self.deferred_pushes: list[DeferredPush] = []
        self.released_pushes: list[DeferredPush] = []
        self.revoked_job: JobKind | None = None
        """The job whose lease is revoked by this change, regardless of which worker holds it."""
        self.webhook_support: WebhookSupport | None = None
        """New evidence of how the task's agent treats the webhook, to store for later tasks."""
        self.has_new_routing = self.has_new_poll_support = False
        """Whether `record.routing` or `record.is_unpollable` must be stored for later tasks."""
        self.removal: Literal["prune", "forget"] | None = None
        """How to delete the task: "prune" keeps its ID reserved, and "forget" releases it."""
        self._initial_observable_state = _get_observable_state(record)

    # Content and updates

    def get_content(self, name: Content) -> Any:
        if name in self.contents:
            return self.contents[name]
        return (
            self.stored.get_content(name)
            if name in self.record.content_versions
            else name.get_default()
        )

    def set_content(self, name: Content, value: Any, content_version: str | None = None) -> None:
        """Set the content `name` to `value`. `content_version` defaults to a unique value."""
        record = self.record
        if value or name in record.content_versions:
            self.contents[name] = value
            # A store that loses commits repeats versions, so the time is part of the default.
            record.content_versions[name] = content_version or f"{record.version} {self.now}"
            record.updated_at = self.now

    def delete_content(self, name: Content) -> None:
        if self.record.content_versions.pop(name, None):
            self.contents[name] = None

    def append_update(
        self,
        kind: UpdateKind,
        source: Source,
        content: Message | ArtifactUpdate | None = None,
        reason: StallReason | FailureReason | None = None,
        detail: str | None = None,
    ) -> None:
        """Append an update to the task's outbox."""
        record = self.record
        record.outbox.written += 1
        sequence = record.outbox.written
        update_id = record.build_update_id(
            record.machine.question if kind is UpdateKind.QUESTION else sequence
        )
        self.updates.append(
            StoredUpdate(
                sequence, update_id, kind, record.state, source, self.now, reason, detail, content
            )
        )
        record.updated_at = self.now
        if source is not Source.LOCAL:
            record.progress_at = self.now
            self.clear_stalls(StallReason.NO_PROGRESS)

    # Stalls and errors

    def add_stall(self, reason: StallReason, detail: str) -> None:
        """Append a `stalled` update, unless `reason` is already active or the task has finished."""
        if reason not in self.record.stalls and not self.record.finished:
            self.record.stalls.append(reason)
            self.append_update(UpdateKind.STALLED, Source.LOCAL, reason=reason, detail=detail)

    def clear_stalls(self, *reasons: StallReason) -> None:
        if self.record.stalls:
            self.record.stalls = [stall for stall in self.record.stalls if stall not in reasons]

    def clear_provisional_failure(self) -> bool:
        """Clear a `webhook_unverifiable` failure. Return True if the task had one."""
        if self.record.failure is not FailureReason.WEBHOOK_UNVERIFIABLE:
            return False
        self.record.failure = None
        self.clear_stalls(StallReason.WEBHOOK_UNVERIFIABLE)
        return True

    def record_error(self, error: object) -> None:
        self.record.last_error = self.prefix_timestamp(error)

    def prefix_timestamp(self, text: object) -> str:
        return f"at {format_timestamp(to_datetime(self.now))}: {text}"

    # Remote task ID

    def set_remote_id(self, remote_id: str) -> None:
        """Set the remote ID. `remote_id` must come from a response or a push with a valid token."""
        record = self.record
        if record.remote_id == remote_id:
            return
        if record.remote_id is not None and record.bindings.live_binding_ids:
            # Some agents continue under a new task after a reply, and it has no push config.
            record.bindings.mark_config_missing(deadline=self.now)
        record.remote_id = remote_id
        record.config_check_at = self.now + min(1, self.settings.poll_after / 2)
        if record.dispatch and not record.dispatch.question:
            record.dispatch = None
        if record.deferred_pushes.count:
            record.deferred_pushes.reverify_at = self.now
        self.restart_polling()

    def set_remote_id_from_event(self, event: Event) -> None:
        # A standalone message may reference a task that was never created.
        if not isinstance(event, Message):
            self.set_remote_id(event.task_id)

    def set_routing(self, routing: dict[str, str]) -> None:
        if routing and routing != self.record.routing:
            self.record.routing, self.has_new_routing = routing, True

    # Polls

    def set_poll_support(self, *, is_supported: bool) -> None:
        if self.record.is_unpollable == is_supported:
            self.record.is_unpollable, self.has_new_poll_support = not is_supported, True

    def schedule_next_poll(self) -> None:
        self.record.polls.scheduled_at = get_next_poll_time(self.record, self.settings, self.now)

    def restart_polling(self) -> None:
        """Reset the idle poll backoff, because an event was received or is expected."""
        self.record.polls.idle_poll_count = 0
        if not self.record.polls.failure_count:
            self.schedule_next_poll()

    def request_poll(self, due_at: float) -> None:
        """Request a poll no later than `due_at`, even if another poll is in flight."""
        polls = self.record.polls
        polls.request_count += 1
        polls.requested_at, polls.last_requested_at = (
            min(due_at, polls.requested_at or due_at),
            due_at,
        )

    def request_immediate_poll(self) -> None:
        """Request a poll now, at most once per `_IMMEDIATE_POLL_INTERVAL` seconds."""
        polls = self.record.polls
        if self.now >= polls.immediate_poll_at:
            polls.immediate_poll_at = max(
                self.now, polls.immediate_poll_at + _IMMEDIATE_POLL_INTERVAL
            )
        self.request_poll(polls.immediate_poll_at)

    def finalize(self) -> bool:
        """Clear obsolete state. Return True if the change is observable, so waiters must wake."""
        record = self.record
        if (record.stalls or record.dispatch) and not record.unconfirmed_dispatch:
            self.clear_stalls(StallReason.DISPATCH_UNKNOWN)
            if record.dispatch:
                # A delayed push may only have appeared to advance the task. If the question is
                # restored, the reply's outcome must be reported as unknown again.
                record.dispatch.is_outcome_unknown, record.dispatch.resend_at = False, None
        if record.stream and record.stream.is_open and not needs_stream(record):
            record.stream.is_open = False
        if record.prune_at is None and record.finished:
            record.prune_at = self.now + self.settings.retention
            record.stalls = []
        has_observable_change = (
            bool(self.updates or self.contents)
            or _get_observable_state(record) != self._initial_observable_state
        )
        record.version += has_observable_change
        if record.dispatch is None or record.finished:
            self.delete_content(Content.OUTGOING)
        return has_observable_change


def _get_observable_state(record: TaskRecord) -> tuple[object, ...]:
    """Return the values that can change without an update and must still wake a waiter."""
    dispatch = record.dispatch
    return (
        record.outbox.blocked_sequence,
        record.machine.open_question,
        dispatch and dispatch.is_outcome_unknown,
    )
