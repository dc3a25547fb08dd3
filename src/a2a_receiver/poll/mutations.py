"""Mutations that apply the response or the failure of a poll.

No timeout finishes a task. A persistent failure adds a `stalled` update, and polling continues.
"""

from typing import NamedTuple

from ..errors import METHOD_NOT_FOUND, TASK_NOT_FOUND, AgentError
from ..task.change import Change
from ..task.dispatch import clear_agent_outage, reconcile_reply
from ..task.events import ReceivedEvent, apply_event, complete_with_message, reconcile_from_chunks
from ..task.record import Content, TaskRecord
from ..task.schedule import has_event_channel
from ..task.values import FailureReason, Source, StallReason, UpdateKind
from ..wire.models import TaskSnapshot, TaskState

_POLL_FAILURE_THRESHOLD = 4
"""Consecutive poll failures after which the task is reported as stalled."""
_NO_PROGRESS_TIMEOUT = 3600


class PollStart(NamedTuple):
    """A task's counters at the start of a poll, used to detect a concurrent update."""

    revision: int
    request_count: int

    @classmethod
    def from_record(cls, record: TaskRecord) -> PollStart:
        return cls(record.machine.revision, record.polls.request_count)


class PollResponse(NamedTuple):
    snapshot: TaskSnapshot
    routing: dict[str, str]


def apply_poll_response(change: Change, start: PollStart, response: PollResponse) -> None:
    record, snapshot = change.record, response.snapshot
    if snapshot.task_id != record.remote_id:
        return
    change.set_routing(response.routing)
    change.set_poll_support(is_supported=True)
    is_snapshot_stale = record.machine.terminal and not snapshot.has_ended
    if is_snapshot_stale and start.revision == record.machine.revision:
        error_text = "the agent reported a terminal state, but GetTask returns a non-terminal state"
        record_poll_failure(change, start, AgentError(error_text, status=200))
        return

    _record_poll(change, start)
    is_past_initial_period = change.now - record.sent_at >= 2 * change.settings.poll_after
    if (
        record.is_awaiting_reply
        or record.stalls
        or (is_past_initial_period and has_event_channel(record))
    ):
        record.polls.idle_poll_count += 1
    record.unverifiable_since = None
    clear_agent_outage(change)
    is_revision_current = start == PollStart.from_record(record)
    apply_event(change, ReceivedEvent(snapshot, Source.POLL, start.revision))
    reconcile_reply(change, snapshot, is_revision_current=is_revision_current)
    if change.clear_provisional_failure():
        change.append_update(UpdateKind.STATUS, Source.POLL)
    if not record.is_reconciled or record.has_standalone_message:
        change.request_immediate_poll()

    idle_seconds = change.now - (record.progress_at or record.created_at)
    is_idle_expected = record.machine.open_question or StallReason.DISPATCH_UNKNOWN in record.stalls
    if idle_seconds >= _NO_PROGRESS_TIMEOUT and not is_idle_expected:
        detail = f"Polls succeed, but the task has been {record.state} for over an hour."
        change.add_stall(StallReason.NO_PROGRESS, detail)
    change.schedule_next_poll()


def record_poll_failure(change: Change, start: PollStart, error: AgentError) -> None:
    record = change.record
    _record_poll(change, start)
    record.polls.failure_count += 1
    record_refresh_failure(change, error)

    if not record.is_reconciled and _should_reconcile_from_chunks(change, error):
        reconcile_from_chunks(change)
    if record.polls.failure_count >= _POLL_FAILURE_THRESHOLD:
        if error.code == TASK_NOT_FOUND:
            detail = f"The task does not exist on the agent, or this caller has no access: {error}"
            change.add_stall(StallReason.TASK_NOT_FOUND, detail)
        else:
            change.add_stall(StallReason.AGENT_UNREACHABLE, f"The agent cannot be polled: {error}")

    unverifiable_since = record.unverifiable_since
    has_verification_timed_out = (
        unverifiable_since is not None
        and change.now >= unverifiable_since + change.settings.give_up_after
    )
    if has_verification_timed_out and not record.failure and not record.machine.terminal:
        record.failure = FailureReason.WEBHOOK_UNVERIFIABLE
        change.clear_stalls(StallReason.WEBHOOK_UNVERIFIABLE)
        change.add_stall(
            StallReason.WEBHOOK_UNVERIFIABLE,
            "The agent's pushes cannot be verified and it cannot be polled. The task is reported "
            f"as failed until the agent responds again: {error}",
        )
    change.schedule_next_poll()


def record_refresh_failure(change: Change, error: AgentError) -> None:
    """Record the `error` of an explicit refresh, without incrementing `failure_count`."""
    record, polls = change.record, change.record.polls
    change.record_error(error)
    if error.code == METHOD_NOT_FOUND:
        change.set_poll_support(is_supported=False)
    polls.not_before = max(polls.not_before, change.now + error.retry_after)
    if record.has_standalone_message and not error.is_outage and not record.machine.fingerprint:
        # The agent never returned the task that the message references, so the standalone message
        # is the full response.
        record.has_standalone_message, record.remote_id, record.last_error = False, None, None
        complete_with_message(change, change.get_content(Content.STANDALONE_MESSAGE))


def record_aborted_poll(change: Change) -> None:
    """Requeue the poll behind other due tasks. An abort does not count as the agent's failure."""
    change.record.polls.not_before = max(change.record.polls.not_before, change.now)


def _record_poll(change: Change, start: PollStart) -> None:
    polls = change.record.polls
    polls.last_poll_at = change.now
    polls.requested_at = (
        None if start.request_count == polls.request_count else polls.last_requested_at
    )


def _should_reconcile_from_chunks(change: Change, error: AgentError) -> bool:
    """Return True to stop waiting for a snapshot and reconcile from the received chunks."""
    record = change.record
    # A 401 or 404 without an A2A code may be an expired token, or a gateway during a deployment.
    # Until the send's response has supplied the routing, a poll can reach the wrong instance.
    may_be_misrouted = error.code == TASK_NOT_FOUND and not record.has_response
    if error.code is not None and error.status != 404 and not (error.is_outage or may_be_misrouted):
        return True  # The agent itself rejected the GetTask request.
    if error.is_outage and record.pending_terminal_state and record.state is TaskState.COMPLETED:
        # The snapshot contains the task's result, so retry for up to `give_up_after` seconds.
        return (
            change.now >= record.pending_terminal_state.received_at + change.settings.give_up_after
        )
    return record.polls.failure_count >= _POLL_FAILURE_THRESHOLD
