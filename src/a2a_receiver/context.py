"""The objects that the features of one receiver share in one process."""

from dataclasses import dataclass, field

from .agent.registry import AgentRegistry
from .binding_cache import BindingCache
from .log import RateLimitedLog
from .runtime.base import Runtime
from .settings import Settings
from .store.store import Store
from .validation import SendArguments
from .worker.worker import Worker


@dataclass(frozen=True)
class ReceiverContext:
    runtime: Runtime
    settings: Settings
    store: Store
    agents: AgentRegistry
    bindings: BindingCache
    worker: Worker
    log: RateLimitedLog
    url: str | None
    """The base URL of the webhooks, or None if the receiver has no webhook."""
    pending_sends: dict[object, SendArguments] = field(default_factory=dict)
    """The running `send` calls, so that `cancel` can stop one whose task is not yet stored."""
