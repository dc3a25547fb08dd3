"""Builds the `Explanation` of a task's state from its record and jobs."""

from collections.abc import Mapping
from typing import NamedTuple

from ..binding_tracker import BindingState
from ..state_machine import Phase
from .record import TaskRecord, to_datetime
from .schedule import JobKind
from .values import Explanation, FailureReason, StallReason

SLOW_HANDLER_THRESHOLD = 60
"""Seconds after which a running handler is reported as slow."""
OVERDUE_THRESHOLD = 60
"""Seconds after which an unclaimed due job suggests that no worker is running."""


class JobState(NamedTuple):
    """The stored state of one of a task's jobs."""

    due_at: float
    """The due time, or the lease expiry time if the job is running."""
    started_at: float | None
    attempt_count: int

    def is_running(self, now: float) -> bool:
        return self.started_at is not None and self.due_at > now


def build_explanation(
    record: TaskRecord, jobs: Mapping[JobKind, JobState], now: float
) -> Explanation:
    poll_due_at = record.polls.due_at if record.needs_polling else None
    clauses = [f"Task {record.id!r} {_describe_state(record, now)}"]
    if record.cancel and not record.machine.terminal:
        clauses.append("cancellation was requested, and the agent has not yet accepted it")
    if delivery_failure := _describe_delivery_failure(record, jobs.get(JobKind.DELIVER), now):
        clauses.append(delivery_failure)
    elif poll_due_at and now > poll_due_at + OVERDUE_THRESHOLD:
        clauses.append("its poll is overdue, so check that a worker runs or tick() is called")
    return Explanation(
        summary="; ".join(clauses) + ".",
        last_push=to_datetime(record.last_push_at) if record.last_push_at else None,
        last_refusal=record.last_rejection,
        last_poll=to_datetime(record.polls.last_poll_at) if record.polls.last_poll_at else None,
        last_error=record.last_error,
        next_poll=to_datetime(poll_due_at) if poll_due_at else None,
        held_pushes=record.deferred_pushes.count,
        undelivered_updates=record.outbox.written - record.outbox.delivered,
    )


def _describe_delivery_failure(record: TaskRecord, job: JobState | None, now: float) -> str | None:
    outbox = record.outbox
    if (
        job
        and job.started_at
        and job.is_running(now)
        and now > job.started_at + SLOW_HANDLER_THRESHOLD
    ):
        return (
            f"on_update has been running for {now - job.started_at:.0f} s on one of its updates, "
            f"in attempt {outbox.failure_count + job.attempt_count}"
        )
    if outbox.failure_count:
        return (
            f"on_update has failed {outbox.failure_count} times on one of its updates, "
            f"last with {outbox.error}"
        )
    return None


def _describe_state(record: TaskRecord, now: float) -> str:
    state = record.state
    if record.failure is FailureReason.SIGNATURE_INVALID:
        return "was marked failed because a push had a valid token and an invalid signature"
    if record.failure is FailureReason.ABANDONED:
        return "was abandoned by an operator"
    if record.failure is FailureReason.DISPATCH_UNKNOWN:
        return "was canceled, and the agent may or may not have acted on its message"
    if record.failure:
        return "is marked failed while its pushes cannot be verified and its polls fail"
    if record.finished:
        partial_suffix = ", with a result assembled from chunks" if record.partial else ""
        return f"has finished as {state}{partial_suffix}"
    if not record.is_reconciled:
        failure_suffix = f", which has failed {record.polls.failure_count} times" * bool(
            record.polls.failure_count
        )
        return f"is {state}, and waits for one poll to fetch its artifacts{failure_suffix}"
    if dispatch := record.unconfirmed_dispatch:
        if dispatch.resend_at is not None:
            return "has a message that the agent has not acknowledged, which the worker will resend"
        if dispatch.is_outcome_unknown:
            return (
                "has a message that the agent may or may not have acted on, "
                "which only resend_message sends again"
            )
        if now < dispatch.deadline:
            return "waits for the agent to acknowledge a message"
        return "waits for the response to a message, which some agents send only on completion"
    if StallReason.TASK_NOT_FOUND in record.stalls:
        return "is unknown to the agent, which no longer stores it or returns it only to its owner"
    if record.polls.failure_count:
        failure_count = record.polls.failure_count
        return f"was last reported as {state}, and the last {failure_count} polls have failed"
    if record.machine.open_question:
        return "waits for your reply to its question"
    if record.machine.phase is Phase.ANSWERED:
        return "waits for the agent to act on your reply"
    idle_suffix = (
        " with no progress for over an hour" if StallReason.NO_PROGRESS in record.stalls else ""
    )
    return f"is {state}{idle_suffix}, and {_describe_event_channel(record)}"


def _describe_event_channel(record: TaskRecord) -> str:
    if record.deferred_pushes.count or StallReason.WEBHOOK_UNVERIFIABLE in record.stalls:
        return "is polled because its pushes cannot be verified"
    if record.bindings.state is BindingState.DELIVERING:
        return "its pushes are arriving"
    if record.stream and record.stream.is_open:
        return "its events are received through a stream"
    if record.bindings.state is BindingState.UNSUPPORTED:
        return "is polled because the receiver has no URL or the agent does not push"
    return f"is polled because {format_no_push_hint(record)}"


def format_no_push_hint(record: TaskRecord) -> str:
    # An unauthenticated sender can cause a rejection, so it does not prove that the agent can reach
    # the webhook.
    predicate = "been accepted (see last_refusal)" if record.last_rejection else "arrived"
    return (
        f"no push has {predicate}; if the agent does push, check that it can reach "
        f"{record.build_webhook_url('<id>')}, "
        "and that the route's prefix matches the receiver's URL"
    )


def format_harmful_webhook_warning(webhook: str | None) -> str:
    return (
        f"the agent failed a task and has never pushed to {webhook}. The Rust SDK does that for a "
        "loopback or private URL, so this agent's tasks are now followed by stream or polling; "
        "to use pushes again, change the receiver's URL"
    )
