"""The binding tracker, which records the verified state of a task's webhook.

`pushNotifications: true` in a card, a successful send and an echoed config prove nothing, because
agents accept configs that they never use. A binding therefore changes state only on `Evidence`. It
has its own deadline, whose expiry causes a new binding and never a task failure.
"""

from dataclasses import dataclass, field
from enum import StrEnum


class BindingState(StrEnum):
    """The verification state of a webhook binding."""

    PENDING = "pending"
    CONFIRMED = "confirmed"
    DELIVERING = "delivering"
    SUPERSEDED = "superseded"
    UNSUPPORTED = "unsupported"


class Evidence(StrEnum):
    """An observation that triggers a binding state transition."""

    STORED = "read back, or validated"
    PUSHED = "authentic push"
    LOST = "agent lacks the config"
    REPLACED = "a newer one is accepted"
    DECLINED = "agent has no push"


TRANSITIONS = frozendict(
    {
        (BindingState.PENDING, Evidence.STORED): BindingState.CONFIRMED,
        (BindingState.PENDING, Evidence.PUSHED): BindingState.DELIVERING,
        (BindingState.PENDING, Evidence.REPLACED): BindingState.SUPERSEDED,
        (BindingState.PENDING, Evidence.DECLINED): BindingState.UNSUPPORTED,
        (BindingState.CONFIRMED, Evidence.PUSHED): BindingState.DELIVERING,
        (BindingState.CONFIRMED, Evidence.LOST): BindingState.PENDING,
        (BindingState.CONFIRMED, Evidence.REPLACED): BindingState.SUPERSEDED,
        (BindingState.DELIVERING, Evidence.LOST): BindingState.PENDING,
        (BindingState.DELIVERING, Evidence.REPLACED): BindingState.SUPERSEDED,
    }
)

MAX_REBINDS = 3
_LIVE_STATES_BY_PRIORITY = (BindingState.DELIVERING, BindingState.CONFIRMED, BindingState.PENDING)


@dataclass
class BindingTracker:
    """The bindings of one task, oldest first. A serializable dataclass that performs no I/O."""

    states: dict[str, BindingState] = field(default_factory=dict)
    config_id: str | None = None
    """The agent's ID for the push config. It may differ from the requested ID."""
    deadline: float | None = None
    """When to check an unverified binding. None if no further check is scheduled."""

    def __post_init__(self) -> None:
        # Deserialized states are plain strings.
        self.states = {binding_id: BindingState(state) for binding_id, state in self.states.items()}

    @property
    def state(self) -> BindingState:
        """The most advanced state of any live binding, or `unsupported` if there is none."""
        states = self.states.values()
        for state in _LIVE_STATES_BY_PRIORITY if states else ():
            if state in states:
                return state
        return BindingState.UNSUPPORTED

    @property
    def live_binding_ids(self) -> list[str]:
        """The IDs of the bindings that still accept requests."""
        return [binding_id for binding_id in self.states if self.is_live(binding_id)]

    def is_live(self, binding_id: str) -> bool:
        """Return True if the binding `binding_id` still accepts requests."""
        return self.states.get(binding_id) in _LIVE_STATES_BY_PRIORITY

    @property
    def may_rebind(self) -> bool:
        """Whether `state` is `pending` and fewer than `MAX_REBINDS` rebinds have been made."""
        return self.state is BindingState.PENDING and len(self.states) <= MAX_REBINDS

    def expired(self, now: float) -> bool:
        """Return True if `deadline` is set and `now` has reached it."""
        return self.deadline is not None and now >= self.deadline

    def add(self, binding_id: str, *, deadline: float) -> None:
        """Add a binding before its config is sent. Older bindings stay live until `accept`."""
        self.states[binding_id] = BindingState.PENDING
        self.deadline = deadline

    def accept(self, binding_id: str) -> None:
        """Supersede the bindings older than `binding_id`, whose config the agent accepted."""
        self._require_binding(binding_id)
        for older_id in self.states:
            if older_id == binding_id:
                break
            self._apply_evidence(older_id, Evidence.REPLACED)

    def confirm(self, binding_id: str, config_id: str | None = None) -> None:
        """Confirm a binding found in the agent's stored config, or validated with its token."""
        self._apply_evidence(binding_id, Evidence.STORED)
        self.config_id = config_id or self.config_id
        self.accept(binding_id)

    def deliver(self, binding_id: str) -> None:
        """Record an authenticated push to `binding_id`, and clear `deadline` on the first one."""
        if self._apply_evidence(binding_id, Evidence.PUSHED):
            self.accept(binding_id)
            self.deadline = None

    def mark_config_missing(self, *, deadline: float | None = None) -> None:
        """Reset live bindings to `pending` because the agent has no config for any of them.

        `deadline`, if passed, replaces the current deadline.
        """
        for binding_id in self.states:
            self._apply_evidence(binding_id, Evidence.LOST)
        self.deadline = deadline or self.deadline

    def extend_deadline(self, deadline: float) -> None:
        """Postpone the check to `deadline`, because the agent could not be queried."""
        self.deadline = deadline

    def stop_checking(self) -> None:
        """Clear `deadline`, because the agent has the config or no attempts remain."""
        self.deadline = None

    def mark_unsupported(self) -> None:
        """Record that the agent reported no push support, regardless of its card."""
        for binding_id in self.states:
            self._apply_evidence(binding_id, Evidence.DECLINED)
        self.deadline = None

    def _require_binding(self, binding_id: str) -> None:
        if binding_id not in self.states:
            raise KeyError(f"binding {binding_id!r} has not been added")

    def _apply_evidence(self, binding_id: str, evidence: Evidence) -> bool:
        self._require_binding(binding_id)
        next_state = TRANSITIONS.get((self.states[binding_id], evidence))
        if next_state:
            self.states[binding_id] = next_state
        return next_state is not None
