"""Receive, verify and store A2A push notifications, and reconcile them with the agent."""

from .agent.card_model import AgentCard
from .agent.config import Agent
from .binding_tracker import BindingState, BindingTracker
from .errors import (
    AgentError,
    DispatchUnknown,
    ReceiverError,
    StaleQuestion,
    StoreError,
    TaskExists,
    UnknownTask,
)
from .jwks_cache.cache import AsyncJwksCache, JwksCache
from .outcomes import (
    Accepted,
    Challenge,
    Ignored,
    Invalid,
    Malformed,
    Outcome,
    PolicyRejected,
    Unverifiable,
)
from .receiver import AsyncReceiver, Receiver
from .settings import Settings
from .state_machine import TaskStateMachine, Verdict
from .task.questions import Question
from .task.values import (
    Binding,
    Explanation,
    FailureReason,
    Source,
    StallReason,
    Task,
    Update,
    UpdateKind,
)
from .verifier.verifier import AsyncVerifier, Verifier
from .wire.models import (
    Artifact,
    ArtifactUpdate,
    Event,
    Message,
    Part,
    StatusUpdate,
    TaskSnapshot,
    TaskState,
    TaskStatus,
)

__all__ = [
    "Accepted",
    "Agent",
    "AgentCard",
    "AgentError",
    "Artifact",
    "ArtifactUpdate",
    "AsyncJwksCache",
    "AsyncReceiver",
    "AsyncVerifier",
    "Binding",
    "BindingState",
    "BindingTracker",
    "Challenge",
    "DispatchUnknown",
    "Event",
    "Explanation",
    "FailureReason",
    "Ignored",
    "Invalid",
    "JwksCache",
    "Malformed",
    "Message",
    "Outcome",
    "Part",
    "PolicyRejected",
    "Question",
    "Receiver",
    "ReceiverError",
    "Settings",
    "Source",
    "StaleQuestion",
    "StallReason",
    "StatusUpdate",
    "StoreError",
    "Task",
    "TaskExists",
    "TaskSnapshot",
    "TaskState",
    "TaskStateMachine",
    "TaskStatus",
    "UnknownTask",
    "Unverifiable",
    "Update",
    "UpdateKind",
    "Verdict",
    "Verifier",
]
