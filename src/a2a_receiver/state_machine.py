"""The task state machine, which decides whether to accept each status from the agent.

Statuses arrive in pushes, polls and responses. They can be lost, duplicated or reordered, and their
timestamps can be equal or missing. Three rules order them:

* Any non-terminal state may follow any other, because intermediate statuses may have been lost. A
  terminal state overrides all of them and is final.
* The response to a request is authoritative, unless another event was applied while the request was
  in flight.
* Any other status must satisfy its rule in `TRANSITIONS`. If accepting a stale status would be
  harmful and the timestamps are inconclusive, the verdict is `undecided` and the caller should poll
  the agent.
"""

import hashlib
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from .wire.models import TERMINAL_STATES, Message, TaskState, TaskStatus


class Phase(StrEnum):
    """Groups of states that share the same transition rules."""

    BINDING_PENDING = "binding_pending"
    SUBMITTED = "submitted"
    WORKING = "working"
    ASKING = "asking"
    ANSWERED = "answered"
    TERMINAL = "terminal"


class Rule(StrEnum):
    """The condition on a status timestamp under which a transition is allowed."""

    ALWAYS = "always"
    UNLESS_OLDER = "unless older"
    IF_NEWER = "if newer"
    NEVER = "never"


class Verdict(StrEnum):
    """The result of applying a status. Only the first four values modify the state machine."""

    STATUS = "status"
    QUESTION = "question"
    FINISHED = "finished"
    RESTORED = "restored"
    """The task returned to a previously emitted question, so no update is needed."""
    DUPLICATE = "duplicate"
    STALE = "stale"
    UNDECIDED = "undecided"
    ILLEGAL_TRANSITION = "illegal_transition"
    UNKNOWN_STATE = "unknown_state"


PHASES = {
    TaskState.BINDING_PENDING: Phase.BINDING_PENDING,
    TaskState.SUBMITTED: Phase.SUBMITTED,
    TaskState.WORKING: Phase.WORKING,
    TaskState.INPUT_REQUIRED: Phase.ASKING,
    TaskState.AUTH_REQUIRED: Phase.ASKING,
} | dict.fromkeys(TERMINAL_STATES, Phase.TERMINAL)

ALWAYS, UNLESS_OLDER, IF_NEWER, NEVER = Rule
# fmt: off
_RECEIVED_PHASES =                (Phase.SUBMITTED, Phase.WORKING, Phase.ASKING, Phase.TERMINAL)
_RULES = {
    Phase.BINDING_PENDING: (ALWAYS,          ALWAYS,        ALWAYS,       ALWAYS),
    Phase.SUBMITTED:       (UNLESS_OLDER,    UNLESS_OLDER,  UNLESS_OLDER, ALWAYS),
    Phase.WORKING:         (IF_NEWER,        UNLESS_OLDER,  UNLESS_OLDER, ALWAYS),
    Phase.ASKING:          (IF_NEWER,        IF_NEWER,      IF_NEWER,     ALWAYS),
    Phase.ANSWERED:        (IF_NEWER,        UNLESS_OLDER,  UNLESS_OLDER, ALWAYS),
    Phase.TERMINAL:        (NEVER,           NEVER,         NEVER,        NEVER),
}
# fmt: on
TRANSITIONS = frozendict(
    {
        (current_phase, received_phase): rule
        for current_phase, row in _RULES.items()
        for received_phase, rule in zip(_RECEIVED_PHASES, row, strict=True)
    }
)

# Bounded, so that `apply` takes constant time. Older duplicates are detected by timestamp.
_MAX_QUESTIONS = 100
_MAX_RECENT_MESSAGES = 8


@dataclass
class TaskStateMachine:
    """The state of one task, updated by `apply`. A serializable dataclass that performs no I/O."""

    state: TaskState = TaskState.BINDING_PENDING
    revision: int = 0
    """The change count. Read it before a request, and pass it to `apply` as `since`."""
    timestamp: float | None = None
    fingerprint: str = ""
    """Identifies the last accepted status, to detect duplicates of it."""
    question: str | None = None
    """The key of the current question, whether or not it has been answered."""
    questions: dict[str, bool] = field(default_factory=dict)
    """Whether each emitted question was answered, by question key, oldest first."""
    asked_at: dict[str, float | None] = field(default_factory=dict)
    """The timestamps of the latest questions."""
    reworded: dict[str, str] = field(default_factory=dict)
    """Maps the key of a question that the agent still reports to that of its follow-up."""
    recent: list[str] = field(default_factory=list)
    """The fingerprints of the latest progress messages."""

    def __post_init__(self) -> None:
        self.state = TaskState(self.state)  # A deserialized state is a plain string.

    @property
    def phase(self) -> Phase:
        if self.question and self.questions[self.question]:
            return Phase.ANSWERED
        return PHASES[self.state]

    @property
    def terminal(self) -> bool:
        return self.state in TERMINAL_STATES

    @property
    def open_question(self) -> str | None:
        """The key of the question that awaits an answer."""
        return self.question if self.question and self.phase is Phase.ASKING else None

    def apply(self, status: TaskStatus, *, since: int | None = None) -> Verdict:
        """Apply `status` and return the verdict.

        For a response, `since` is the value of `revision` when the request started. For a push it
        is None.
        """
        if status.state is None:
            return Verdict.UNKNOWN_STATE
        received_phase = PHASES[status.state]
        rule = TRANSITIONS[self.phase, received_phase]
        if rule is NEVER:
            return Verdict.DUPLICATE if status.state is self.state else Verdict.ILLEGAL_TRANSITION

        timestamp, question, fingerprint = self._identify_status(status)
        if fingerprint == self.fingerprint:
            return Verdict.DUPLICATE
        if rule is not ALWAYS and since != self.revision:
            if fingerprint in self.recent or (question and self.questions.get(question)):
                return Verdict.DUPLICATE
            if rejection := self._check_order(
                timestamp, rule, has_concurrent_update=since is not None
            ):
                return rejection

        self.state, self.timestamp, self.fingerprint = status.state, timestamp, fingerprint
        self.question = question
        self.revision += 1
        if question in self.questions:
            return Verdict.RESTORED
        if question:
            self._record_question(question)
            return Verdict.QUESTION
        if status.message and status.message.message_id:
            self.recent = [*self.recent, fingerprint][-_MAX_RECENT_MESSAGES:]
        return Verdict.FINISHED if received_phase is Phase.TERMINAL else Verdict.STATUS

    def is_current_status(self, status: TaskStatus) -> bool:
        """Return True if `status` is the last accepted status."""
        return self._identify_status(status)[2] == self.fingerprint

    def answer(self, question: str, *, answered: bool = True) -> None:
        """Mark `question` as answered. Pass `answered=False` to undo that after a rejection."""
        if question in self.questions:
            self.questions[question] = answered

    def open_followup_question(self, message: Message) -> None:
        """Open a question for `message`, which the agent returned while still awaiting input."""
        question = compute_digest(f"again {message.message_id} {self.revision}")
        replaced_keys = [
            original for original, followup in self.reworded.items() if followup == self.question
        ]
        self.reworded = dict.fromkeys([*replaced_keys[:1], self.question or ""], question)
        self.question, self.fingerprint = question, f"{self.state} {question}"
        self.revision += 1
        self._record_question(question)

    def acknowledge(self) -> bool:
        """Change `binding_pending` to `submitted`. Return True if the state changed."""
        was_pending = self.state is TaskState.BINDING_PENDING
        if was_pending:
            self.state = TaskState.SUBMITTED
        return was_pending

    def correct_terminal_state(self, state: TaskState) -> None:
        """Replace a pushed terminal state with the terminal `state` that a poll returned."""
        if self.terminal and state in TERMINAL_STATES:
            self.state = state

    def increment_revision(self) -> None:
        """Record an event other than a status, so that an in-flight request cannot revert it."""
        self.revision += 1

    def _record_question(self, question: str) -> None:
        self.questions[question], self.asked_at[question] = False, self.timestamp
        _evict_oldest(self.questions, _MAX_QUESTIONS)
        _evict_oldest(self.asked_at, _MAX_RECENT_MESSAGES)

    def _check_order(
        self, timestamp: float | None, rule: Rule, *, has_concurrent_update: bool
    ) -> Verdict | None:
        """Return the verdict that rejects `timestamp` under `rule`, or None to accept it."""
        if timestamp is not None and self.timestamp not in (None, timestamp):
            return Verdict.STALE if timestamp < (self.timestamp or 0) else None
        if has_concurrent_update:
            return Verdict.STALE
        return Verdict.UNDECIDED if rule is IF_NEWER else None

    def _identify_status(self, status: TaskStatus) -> tuple[float | None, str | None, str]:
        """Return the timestamp, question key (or None) and fingerprint of `status`."""
        timestamp = status.timestamp.timestamp() if status.timestamp else None
        message = status.message
        if status.state is None or PHASES[status.state] is not Phase.ASKING:
            content = message and f"{message.message_id} {message.text}"
            return timestamp, None, compute_digest(f"{status.state} {timestamp} {content}")
        if message and message.message_id:
            question = compute_digest(f"message {message.message_id}")
        elif timestamp is not None:
            question = self._find_question_by_timestamp(timestamp) or compute_digest(
                f"time {timestamp}"
            )
        else:
            # Without an ID or a timestamp, a question is new only if its text differs or another
            # state preceded it.
            text_digest = compute_digest(message.text) if message else ""
            question = f"{text_digest}r{self.revision}"
            if self.question and self.question.startswith(text_digest):
                question = self.question
        question = self.reworded.get(question, question)
        return timestamp, question, f"{status.state} {question}"

    def _find_question_by_timestamp(self, timestamp: float) -> str | None:
        """Return the key of the question that a status with `timestamp` and no message ID repeats.

        a2a-sdk 0.3 moves an answered question to the history and keeps its timestamp. LangGraph
        reports a slightly earlier timestamp in a poll than in the response that first contained the
        question.
        """
        latest_first = [
            (key, asked_at)
            for key, asked_at in reversed(self.asked_at.items())
            if asked_at is not None
        ]
        equal_keys = [key for key, asked_at in latest_first if asked_at == timestamp]
        later_keys = [key for key, asked_at in latest_first[:1] if asked_at > timestamp]
        return next(iter(equal_keys + later_keys), None)


def _evict_oldest(entries: dict[str, Any], max_size: int) -> None:
    if len(entries) > max_size:
        del entries[next(iter(entries))]


def compute_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
