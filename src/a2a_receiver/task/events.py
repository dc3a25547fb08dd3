"""Applies the agent's events to a task.

Pushes, poll responses, send responses and stream events are each wrapped in a `ReceivedEvent` and
passed to `apply_event`.

A pushed question or terminal state may omit some or all artifacts. Its update is therefore
delivered only after reconciliation, which fetches the task's snapshot with `GetTask`.
"""

import json

from msgspec import Struct

from ..binding_tracker import BindingState
from ..outcomes import Ignored
from ..state_machine import Phase, Verdict, compute_digest
from ..wire.models import (
    ArtifactUpdate,
    Event,
    Message,
    StatusUpdate,
    TaskSnapshot,
    TaskState,
    TaskStatus,
)
from .artifacts import assemble_fallback_artifacts, diff_artifacts, is_snapshot_outdated
from .change import Change
from .credentials import filter_history, remove_credentials
from .questions import get_status_message, normalize_status
from .record import Content, PendingTerminalState
from .result import truncate_history
from .values import FAILURE_MESSAGES, FailureReason, Source, UpdateKind
from .webhook_support import detect_harmful_webhook

UNKNOWN_REVISION = -1
"""The `ReceivedEvent.base_revision` of a response whose request started at an unknown revision."""

_IGNORED_TERMINAL = Ignored("illegal_transition", "The task is already in a terminal state.")
_IGNORED_DUPLICATE = Ignored("duplicate", "The task already has this event.")
_IGNORED_BY_VERDICT = {
    Verdict.DUPLICATE: _IGNORED_DUPLICATE,
    Verdict.STALE: Ignored("stale", "The task has a newer status."),
    Verdict.UNDECIDED: Ignored("stale", "The status may be stale, so the agent is polled."),
    Verdict.ILLEGAL_TRANSITION: _IGNORED_TERMINAL,
    Verdict.UNKNOWN_STATE: Ignored("unknown_event", "The state name is not recognized."),
}


class ReceivedEvent(Struct):
    event: Event
    source: Source
    base_revision: int | None = None
    """For a response, the state machine's revision when the request started."""


def apply_event(change: Change, received: ReceivedEvent) -> Ignored | None:
    """Apply `received` to the task. Return `Ignored` with the reason if it had no effect."""
    record = change.record
    if record.credential_digests:
        received.event = remove_credentials(received.event, record.credential_digests)
    event = received.event
    if received.source is not Source.PUSH and isinstance(event, StatusUpdate | TaskSnapshot):
        detect_harmful_webhook(change, event.status)
    record.context_id = record.context_id or event.context_id
    if received.source is Source.RESPONSE and not _apply_response(change, event):
        return None
    if isinstance(event, StatusUpdate):
        verdict = record.machine.apply(normalize_status(event.status))
        return _apply_verdict(
            change, verdict, event.status.message, received.source, is_full_snapshot=False
        )
    if isinstance(event, TaskSnapshot):
        if record.machine.terminal:
            return _apply_snapshot_to_terminal_task(change, event, received)
        return _apply_snapshot(change, event, received)
    if record.machine.terminal:
        return _IGNORED_TERMINAL
    if isinstance(event, ArtifactUpdate):
        return _apply_chunk(change, event, received.source)
    return _apply_message(change, event, received.source)


def _apply_response(change: Change, event: Event) -> bool:
    """Apply the effects specific to a send response. Return True to continue applying `event`."""
    record = change.record
    is_first_response, record.has_response = not record.has_response, True
    change.set_remote_id_from_event(event)
    if isinstance(event, Message):
        if record.remote_id is None and event.task_id is None:
            complete_with_message(change, event)
        elif record.remote_id is None or record.machine.phase is Phase.ANSWERED:
            _defer_message(change, event)
        else:
            return True
        return False
    # An initial response does not prove that the webhook works, so keep `binding_pending`.
    return not (
        is_first_response
        and record.machine.state is TaskState.BINDING_PENDING
        and record.bindings.state is not BindingState.UNSUPPORTED
        and isinstance(event, TaskSnapshot)
        and event.status.state in (TaskState.SUBMITTED, TaskState.WORKING)
    )


def _defer_message(change: Change, message: Message) -> None:
    """Store a standalone `message` and poll to classify it as a result, question or message."""
    record = change.record
    if record.remote_id is None and message.task_id:
        change.set_remote_id(message.task_id)
    record.has_standalone_message = True
    change.set_content(Content.STANDALONE_MESSAGE, message)
    record.machine.increment_revision()
    change.request_poll(change.now)


def _apply_chunk(change: Change, chunk: ArtifactUpdate, source: Source) -> Ignored | None:
    preview = change.record.previews.filter_chunk(
        chunk, source, lambda: change.get_content(Content.ARTIFACTS)
    )
    if preview is None:
        return _IGNORED_DUPLICATE
    change.append_update(UpdateKind.ARTIFACT, source, preview)
    return None


def _apply_message(change: Change, message: Message, source: Source) -> Ignored | None:
    if message.role == "user":  # The .NET SDK publishes each reply as an event.
        return _IGNORED_DUPLICATE
    # The key includes the text, because Agno streams a result as many messages with one ID.
    deduplication_key = f"message {message.message_id} {message.text}"
    if message.message_id and not change.stored.add_deduplication_key(deduplication_key):
        return _IGNORED_DUPLICATE
    change.append_update(UpdateKind.MESSAGE, source, message)
    return None


def _apply_snapshot(
    change: Change, snapshot: TaskSnapshot, received: ReceivedEvent
) -> Ignored | None:
    record, machine = change.record, change.record.machine
    status = normalize_status(snapshot.status)
    user_message_count = sum(message.role == "user" for message in snapshot.history)
    record.user_message_count = max(record.user_message_count, user_message_count)
    is_revision_current = received.base_revision == machine.revision
    message = get_status_message(snapshot)

    if record.has_standalone_message and is_revision_current:
        is_awaiting_input = machine.phase is Phase.ANSWERED and machine.is_current_status(status)
        standalone_message: Message = change.get_content(Content.STANDALONE_MESSAGE)
        record.has_standalone_message = False
        if is_awaiting_input:
            machine.open_followup_question(standalone_message)
            return _apply_verdict(
                change, Verdict.QUESTION, standalone_message, Source.RESPONSE, is_full_snapshot=True
            )
        if snapshot.has_ended and message is None:
            message = standalone_message
        else:
            _apply_message(change, standalone_message, Source.RESPONSE)

    verdict = machine.apply(status, since=received.base_revision)
    # The snapshot's content is used only if its status is the task's current status.
    is_status_current = (
        is_revision_current or machine.is_current_status(status) or status.state is None
    )
    # Some agents truncate pushed snapshots, so only a requested snapshot is known to be full.
    is_full_snapshot = is_status_current and received.base_revision is not None
    is_authoritative = is_revision_current or (is_full_snapshot and machine.terminal)
    has_new_artifacts = is_status_current and _store_artifacts(
        change, snapshot, received.source, is_authoritative
    )
    if is_status_current:
        _store_history_and_metadata(change, snapshot)
    if is_full_snapshot and machine.terminal:
        _use_chunks_if_no_artifacts(change, snapshot)

    ignored = _apply_verdict(
        change, verdict, message, received.source, is_full_snapshot=is_full_snapshot
    )
    if is_full_snapshot and not record.is_reconciled and message is not snapshot.status.message:
        # The snapshot supplies the data that the pushed question lacked.
        change.set_content(Content.MESSAGE, message)
    if is_full_snapshot and not machine.terminal:
        _finish_reconciliation(change)
    elif received.base_revision is not None and machine.phase not in (Phase.ASKING, Phase.TERMINAL):
        # The question that blocked the outbox is no longer open.
        _finish_reconciliation(change, partial=record.partial)
    return None if has_new_artifacts else ignored


def _apply_snapshot_to_terminal_task(
    change: Change, snapshot: TaskSnapshot, received: ReceivedEvent
) -> Ignored:
    """Apply `snapshot` to a terminal task whose result may be unreconciled or partial."""
    record, status = change.record, snapshot.status
    needs_result = record.pending_terminal_state is not None or record.partial
    if needs_result and received.base_revision is not None and status.state and snapshot.has_ended:
        stored_artifacts = change.get_content(Content.ARTIFACTS)
        if record.finished:
            # The application received a fallback result, so emit the differences from it.
            chunks = list(diff_artifacts(stored_artifacts, snapshot.artifacts))
        else:
            chunks = record.previews.diff_snapshot(stored_artifacts, snapshot.artifacts)
            if status.message or status.state is not record.state:
                change.set_content(Content.MESSAGE, status.message)
            record.machine.correct_terminal_state(status.state)
        for chunk in chunks:
            change.append_update(UpdateKind.ARTIFACT, received.source, chunk)
        if snapshot.artifacts:
            change.set_content(Content.ARTIFACTS, snapshot.artifacts)
        _store_history_and_metadata(change, snapshot)
        _use_chunks_if_no_artifacts(change, snapshot)
        _finish_reconciliation(change, partial=record.partial)
    return _IGNORED_BY_VERDICT[record.machine.apply(status)]


def _store_artifacts(
    change: Change, snapshot: TaskSnapshot, source: Source, is_authoritative: bool
) -> bool:
    """Store the artifacts of `snapshot` if it has any and they changed. Return True if stored.

    Unless `is_authoritative`, artifacts that are a prefix of the stored ones are ignored.
    """
    if not snapshot.artifacts:
        return False
    stored_artifacts = change.get_content(Content.ARTIFACTS)
    if snapshot.artifacts == stored_artifacts or (
        not is_authoritative and is_snapshot_outdated(snapshot.artifacts, stored_artifacts)
    ):
        return False
    change.set_content(Content.ARTIFACTS, snapshot.artifacts)
    change.record.machine.increment_revision()
    for chunk in change.record.previews.diff_snapshot(stored_artifacts, snapshot.artifacts):
        change.append_update(UpdateKind.ARTIFACT, source, chunk)
    return True


def _store_history_and_metadata(change: Change, snapshot: TaskSnapshot) -> None:
    """Store the history and metadata of `snapshot`, if present and changed."""
    content_versions = change.record.content_versions
    if history := snapshot.history:
        has_ended = snapshot.has_ended
        content_version = compute_digest(
            f"{len(history)} {has_ended} {history[-1].to_json().decode()}"
        )
        if content_version != content_versions.get(Content.HISTORY):
            # Another client's credential has no digest here, but may have a recognizable format.
            history = filter_history(truncate_history(history, has_ended=has_ended), digests=())
            change.set_content(Content.HISTORY, history, content_version)
    if snapshot.metadata:
        content_version = compute_digest(json.dumps(snapshot.metadata, sort_keys=True))
        if content_version != content_versions.get(Content.METADATA):
            change.set_content(Content.METADATA, snapshot.metadata, content_version)


def _apply_verdict(
    change: Change,
    verdict: Verdict,
    message: Message | None,
    source: Source,
    *,
    is_full_snapshot: bool,
) -> Ignored | None:
    """Apply `verdict`. `is_full_snapshot` is True if the status included all artifacts."""
    if verdict in _IGNORED_BY_VERDICT:
        is_unsolicited = source in (Source.PUSH, Source.STREAM)
        if verdict is Verdict.UNDECIDED or (verdict is Verdict.UNKNOWN_STATE and is_unsolicited):
            change.request_immediate_poll()
        return _IGNORED_BY_VERDICT[verdict]

    change.set_content(Content.MESSAGE, message)
    change.clear_provisional_failure()
    if verdict is Verdict.STATUS:
        change.append_update(UpdateKind.STATUS, source, message)
    elif verdict is Verdict.QUESTION:
        _open_question(change, message, source, is_full_snapshot=is_full_snapshot)
    elif verdict is Verdict.FINISHED:
        _apply_terminal_state(change, source, is_full_snapshot=is_full_snapshot)
    return None


def _open_question(
    change: Change, message: Message | None, source: Source, *, is_full_snapshot: bool
) -> None:
    """Append a question update. Unless `is_full_snapshot`, block it until reconciliation."""
    outbox = change.record.outbox
    change.append_update(UpdateKind.QUESTION, source, message)
    if not is_full_snapshot:
        outbox.blocked_sequence = outbox.blocked_sequence or outbox.written
        _start_reconciliation(change)
    change.restart_polling()


def _apply_terminal_state(change: Change, source: Source, *, is_full_snapshot: bool) -> None:
    """Record the terminal state. Unless `is_full_snapshot`, finish only after reconciliation."""
    record = change.record
    # An unreconciled question is now obsolete and must not block later updates.
    record.outbox.blocked_sequence = None
    record.pending_terminal_state = PendingTerminalState(source, change.now)
    record.updated_at = change.now
    if is_full_snapshot:
        _finish_reconciliation(change, partial=record.partial)
    else:
        _start_reconciliation(change)
        change.restart_polling()


def _finish_reconciliation(change: Change, *, partial: bool = False) -> None:
    """Unblock the outbox, and append the `finished` update if a terminal state is pending."""
    record = change.record
    record.outbox.blocked_sequence, record.partial = None, partial
    if record.pending_terminal_state:
        source, record.pending_terminal_state = record.pending_terminal_state.source, None
        change.append_update(UpdateKind.FINISHED, source, change.get_content(Content.MESSAGE))


def reconcile_from_chunks(change: Change) -> None:
    """Finish reconciliation with a partial result built from chunks, without a snapshot."""
    _store_fallback_artifacts(change)
    _finish_reconciliation(change, partial=True)


def _use_chunks_if_no_artifacts(change: Change, last_snapshot: TaskSnapshot) -> None:
    """Build a partial result from chunks if `last_snapshot` has no artifacts.

    Some agents send chunks but do not store artifacts.
    """
    record = change.record
    record.partial = False
    if not last_snapshot.artifacts and record.previews.has_chunks:
        _store_fallback_artifacts(change)
        record.partial = True


def complete_with_message(change: Change, message: Message) -> None:
    """Complete the task with `message`, which the agent returned without creating a task."""
    if change.record.machine.apply(TaskStatus(state=TaskState.COMPLETED)) is Verdict.FINISHED:
        change.set_content(Content.MESSAGE, message)
        _apply_terminal_state(change, Source.RESPONSE, is_full_snapshot=True)


def fail_task(change: Change, reason: FailureReason, detail: str | None = None) -> None:
    """Finish the task as failed with a local `reason`, unless it has already finished."""
    record = change.record
    if record.finished:
        return
    record.machine.apply(TaskStatus(state=TaskState.FAILED))
    record.failure, record.pending_terminal_state = reason, None
    change.set_content(Content.MESSAGE, None)
    _finish_reconciliation(change)
    detail = detail or FAILURE_MESSAGES[reason]
    change.append_update(UpdateKind.FINISHED, Source.LOCAL, reason=reason, detail=detail)


def cancel_unsent_task(change: Change) -> None:
    """Finish the task as canceled, given that the agent has not processed its message."""
    record = change.record
    record.machine.apply(TaskStatus(state=TaskState.CANCELED))
    record.cancel_requested, record.dispatch, record.cancel = True, None, None
    record.bindings.mark_unsupported()
    detail = "The task was canceled before the agent processed its message."
    change.append_update(UpdateKind.FINISHED, Source.LOCAL, detail=detail)


def _start_reconciliation(change: Change) -> None:
    change.record.polls.failure_count = 0
    change.request_poll(change.now)


def _store_fallback_artifacts(change: Change) -> None:
    artifacts = assemble_fallback_artifacts(
        change.get_content(Content.ARTIFACTS), change.stored.list_chunks()
    )
    change.set_content(Content.ARTIFACTS, artifacts)
    change.record.machine.increment_revision()
