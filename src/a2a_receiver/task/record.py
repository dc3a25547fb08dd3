"""The stored record of a task, and its construction from a `TaskSpec`.

The record holds the state that mutations need and none of the agent's content, so the cost of
reading and writing it does not grow with the task. Its JSON field names are part of the store
format, as are the default values, which the JSON omits.
"""

import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct, field

from ..binding_tracker import BindingTracker
from ..state_machine import TaskStateMachine
from ..wire.models import TaskState
from .artifacts import Previews
from .questions import Question
from .values import FailureReason, Source, StallReason, Task


class Content(StrEnum):
    """The task fields that can be large and are stored separately from the record."""

    MESSAGE = "message"
    ARTIFACTS = "artifacts"
    HISTORY = "history"
    METADATA = "metadata"
    STANDALONE_MESSAGE = "bare message"
    """A message returned instead of a task, stored until a poll classifies it."""
    OUTGOING = "outgoing"
    """The message of the dispatch and its options, stored until the agent acknowledges it."""

    def get_default(self) -> Any:
        """Return the value that this content has until the agent provides one."""
        if self is Content.METADATA:
            return {}
        return () if self in (Content.ARTIFACTS, Content.HISTORY) else None


class WebhookSupport(StrEnum):
    """What is known about how an agent treats the receiver's webhook URL."""

    ACCEPTED = "accepted"
    """It has accepted a push config."""
    DELIVERING = "delivering"
    """It has sent an authentic push."""
    HARMFUL = "harmful"
    """It accepts the push config, and then fails the task instead of pushing."""
    UNKNOWN = "unknown"


class Dispatch(Struct, omit_defaults=True):
    """A message that is reserved for sending and not yet acknowledged by the agent."""

    deadline: float
    """The time by which a response is expected. After it, the response is delayed or lost."""
    question: str | None = None
    """The key of the question that the message answers. None for the task's first message."""
    reservation_token: str | None = field(default=None, name="claim")
    """Identifies this send attempt. None if the application sends with an external client."""
    message_id: str | None = None
    context_id: str | None = None
    text_digest: str | None = field(default=None, name="words")
    """With `message_id` and `context_id`, identifies the message in a task's history."""
    has_received_push: bool = field(default=False, name="heard")
    """A push arrived after the dispatch, so the agent may have acted even if it then rejects it."""
    is_outcome_unknown: bool = field(default=False, name="is_lost")
    """No sender is waiting for the response any longer."""
    status: int | None = None
    code: int | None = None
    """The HTTP status and JSON-RPC code of the agent's error response."""
    search_at: float | None = None
    """When to next search the agent's tasks for a message with an unknown outcome."""
    resend_at: float | None = None
    """When the worker sends the message again."""
    resend_count: int = 0
    """The number of resend attempts, including those that could not connect."""
    is_idempotent: bool = False
    """The agent ignores a repeated `messageId`, so the worker resends without being asked."""
    has_push_config: bool = False

    @property
    def next_attempt_at(self) -> float | None:
        """When to next resend or search, if the outcome is unknown."""
        return self.search_at if self.resend_at is None else self.resend_at


class Polls(Struct, omit_defaults=True):
    scheduled_at: float | None = field(default=None, name="planned")
    """The due time of the scheduled poll."""
    requested_at: float | None = field(default=None, name="wanted")
    """The due time of a requested poll, which may precede the scheduled one."""
    last_requested_at: float | None = field(default=None, name="last_wanted")
    request_count: int = field(default=0, name="requests")
    """The number of poll requests. A poll satisfies only those made before it started."""
    immediate_poll_at: float = field(default=0, name="hurried_at")
    not_before: float = 0
    """The earliest poll time allowed by the agent's `Retry-After` header."""
    idle_poll_count: int = field(default=0, name="quiet")
    """The number of consecutive idle polls, each of which doubles the poll interval."""
    failure_count: int = field(default=0, name="failures")
    """The number of consecutive failed polls."""
    last_poll_at: float | None = field(default=None, name="last")

    @property
    def due_at(self) -> float | None:
        if self.scheduled_at is None:
            return None
        earliest_at = (
            min(self.scheduled_at, self.requested_at) if self.requested_at else self.scheduled_at
        )
        return max(earliest_at, self.not_before) if self.not_before else earliest_at


class Stream(Struct, omit_defaults=True):
    """The subscription state of a task whose agent supports streaming."""

    is_open: bool = False
    not_before: float = 0
    early_close_count: int = field(default=0, name="early_ends")
    """The number of consecutive streams that were rejected or closed early."""
    was_rejected: bool = field(default=False, name="was_refused")


class Cancel(Struct, omit_defaults=True):
    """A requested cancellation that the agent has not yet accepted."""

    due_at: float = field(name="due")
    failure_count: int = field(default=0, name="failures")


class PendingTerminalState(Struct):
    """The source and arrival time of a terminal state that awaits reconciliation."""

    source: Source
    received_at: float = field(name="at")


class Outbox(Struct, omit_defaults=True):
    """The delivery progress of a task's updates, as sequence numbers."""

    written: int = 0
    delivered: int = 0
    blocked_sequence: int | None = field(default=None, name="unsettled")
    """The sequence number of an unreconciled question. It and all later updates are blocked."""
    failure_count: int = field(default=0, name="failures")
    """The number of failed attempts to deliver the first undelivered update."""
    error: str | None = None
    retry_at: float = 0
    redelivery_count: int = field(default=0, name="rewinds")
    """The number of redeliveries. A delivery started before the latest one records no result."""

    @property
    def last_ready_sequence(self) -> int:
        """The sequence number of the last update that may be delivered."""
        return self.written if self.blocked_sequence is None else self.blocked_sequence - 1


class DeferredPushes(Struct, omit_defaults=True):
    """Counters and the retry time for the pushes that await reverification."""

    count: int = 0
    size: int = 0
    written: int = 0
    reverify_at: float | None = field(default=None, name="recheck_at")


class TaskRecord(Struct, omit_defaults=True):
    id: str
    nonce: str
    """Distinguishes this task's update IDs from those of a deleted task with the same ID."""
    agent: str
    request_digest: str = field(name="request")
    """A digest of the request, to distinguish a repeated `send` from an ID conflict."""
    created_at: float
    updated_at: float
    sent_at: float = 0
    """When the last message or reply was sent. The task's age is measured from this time."""
    labels: dict[str, str] = field(default_factory=dict)
    deadline: float | None = None
    argument_digests: dict[str, str] | None = None
    """A digest of each optional argument in `request_digest`, to name the one that differs."""
    trace: dict[str, str] | None = None
    """The caller's trace context, as W3C headers."""
    webhook: str | None = None
    webhook_support: WebhookSupport = WebhookSupport.UNKNOWN
    """What was last read or written for the agent, which avoids a write for every task."""
    webhook_sent_at: float | None = None
    """When the agent was first sent the push config."""
    routing: dict[str, str] = field(default_factory=dict)
    """The session header and load balancer cookies that select the agent's instance."""
    is_unpollable: bool = False
    """The agent has no `GetTask`, so a message must wait for its result."""
    remote_id: str | None = None
    context_id: str | None = None
    machine: TaskStateMachine = field(default_factory=TaskStateMachine)
    bindings: BindingTracker = field(default_factory=BindingTracker)
    config_check_at: float | None = field(default=None, name="read_back_at")
    """When to check that the agent has stored the push config."""
    polls: Polls = field(default_factory=Polls)
    stream: Stream | None = None
    outbox: Outbox = field(default_factory=Outbox)
    deferred_pushes: DeferredPushes = field(default_factory=DeferredPushes, name="held")
    previews: Previews = field(default_factory=Previews)
    dispatch: Dispatch | None = None
    cancel: Cancel | None = None
    cancel_requested: bool = False
    """Set by `cancel` or the deadline. No further message is sent."""

    has_response: bool = field(default=False, name="responded")
    """Whether the response to the first message has been received."""
    has_standalone_message: bool = field(default=False, name="has_bare_message")
    user_message_count: int = field(default=0, name="user_turns")
    """The number of user messages in the agent's history. An increase indicates a reply."""
    last_reply_digest: str | None = field(default=None, name="last_reply")
    """A digest of the last reply, to detect a repeated reply that specifies no question."""
    reply_digests: dict[str, str] = field(default_factory=dict, name="replies")
    """For each recent question, the digest of its reply."""
    rejected_reply_digests: dict[str, list[str]] = field(default_factory=dict, name="turned_down")
    """For each question, the digests of the replies that the agent rejected."""
    credential_digests: list[str] = field(default_factory=list)
    """Digests that identify the replies to `auth` questions when the agent echoes them."""

    pending_terminal_state: PendingTerminalState | None = field(default=None, name="pushed_end")
    partial: bool = False
    stalls: list[StallReason] = field(default_factory=list)
    failure: FailureReason | None = None
    progress_at: float | None = None
    unverifiable_since: float | None = None
    prune_at: float | None = None
    last_push_at: float | None = field(default=None, name="last_push")
    last_rejection: str | None = field(default=None, name="last_refusal")
    last_error: str | None = None

    version: int = 0
    """Incremented by each change that is observable by a waiter."""
    content_versions: dict[Content, str] = field(default_factory=dict, name="contents")
    """The version of each stored content, which changes when the content does."""
    job_due_times: dict[str, float] = field(default_factory=dict, name="jobs")
    """The stored due time of each job, cached to avoid redundant writes."""
    deduplication_digests: list[bytes] = field(default_factory=list, name="seen")
    """Digests of the latest pushes and messages. Older ones are stored in a separate table."""

    @property
    def state(self) -> TaskState:
        return TaskState.FAILED if self.failure else self.machine.state

    @property
    def stalled(self) -> StallReason | None:
        if StallReason.DISPATCH_UNKNOWN in self.stalls:  # It needs a decision, so it outranks.
            return StallReason.DISPATCH_UNKNOWN
        return self.stalls[-1] if self.stalls else None

    @property
    def is_reconciled(self) -> bool:
        """Whether no question or terminal state awaits the agent's snapshot."""
        return self.outbox.blocked_sequence is None and self.pending_terminal_state is None

    @property
    def finished(self) -> bool:
        return self.machine.terminal and self.pending_terminal_state is None

    @property
    def open_question(self) -> str | None:
        return None if self.failure else self.machine.open_question

    @property
    def is_awaiting_reply(self) -> bool:
        """Whether only a reply can advance the task. A sign-in can end `auth_required` too."""
        return bool(self.machine.open_question) and self.machine.state is TaskState.INPUT_REQUIRED

    @property
    def needs_polling(self) -> bool:
        is_result_retryable = self.partial and self.polls.failure_count > 0
        return self.remote_id is not None and (is_result_retryable or not self.finished)

    @property
    def unconfirmed_dispatch(self) -> Dispatch | None:
        """The dispatch, unless the task's state shows that the agent received it."""
        if self.dispatch is None or self.machine.terminal:
            return None
        if self.dispatch.question is None:
            return self.dispatch
        return self.dispatch if self.dispatch.question == self.machine.question else None

    def may_send(self, now: float) -> bool:
        """Return False if a cancel request or the deadline forbids further messages."""
        return not self.cancel_requested and (self.deadline is None or now < self.deadline)

    def build_webhook_url(self, binding_id: str) -> str:
        return f"{self.webhook}/{binding_id}"

    def build_update_id(self, suffix: object) -> str:
        return f"{self.nonce}-{suffix}"

    def to_task(
        self, data: Any, load_content: Callable[[Content], Any] = Content.get_default
    ) -> Task:
        """Return the public `Task`. `load_content` is called on first access to each content."""
        question_id = self.open_question and self.build_update_id(self.open_question)
        state = self.state
        return Task(
            id=self.id,
            remote_id=self.remote_id,
            context_id=self.context_id,
            agent=self.agent,
            state=state,
            finished=self.finished,
            question=(lambda: Question(question_id, load_content(Content.MESSAGE), state))
            if question_id
            else None,
            message=partial(load_content, Content.MESSAGE),
            artifacts=partial(load_content, Content.ARTIFACTS),
            history=partial(load_content, Content.HISTORY),
            metadata=partial(load_content, Content.METADATA),
            partial=self.partial,
            binding_state=self.bindings.state,
            stalled=self.stalled,
            failure_reason=self.failure,
            cancel_requested=self.cancel_requested,
            data=data,
            labels=dict(self.labels),
            created_at=to_datetime(self.created_at),
            updated_at=to_datetime(self.updated_at),
        )


def to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


class TaskSpec(NamedTuple):
    """The caller's arguments for a new task, excluding the message."""

    id: str
    agent: str
    data: bytes
    labels: dict[str, str]
    deadline: float | datetime | None = None
    trace: dict[str, str] | None = None


class RequestDigests(NamedTuple):
    """Identifies the request that creates a task."""

    digest: str
    argument_digests: dict[str, str] | None = None


def build_task_record(
    spec: TaskSpec,
    request: RequestDigests,
    now: float,
    *,
    webhook: str | None,
    supports_streaming: bool,
    remote_id: str | None = None,
) -> TaskRecord:
    """Return the initial record of the task that `spec` describes."""
    if isinstance(spec.deadline, datetime):
        deadline: float | None = spec.deadline.timestamp()
    else:
        deadline = None if spec.deadline is None else now + spec.deadline
    return TaskRecord(
        id=spec.id,
        nonce=secrets.token_hex(8),
        agent=spec.agent,
        request_digest=request.digest,
        argument_digests=request.argument_digests,
        created_at=now,
        updated_at=now,
        sent_at=now,
        labels=spec.labels,
        deadline=deadline,
        trace=spec.trace,
        webhook=webhook,
        remote_id=remote_id,
        stream=Stream() if supports_streaming else None,
    )
