"""A per-process cache of recently used bindings, each with its verifier and rate limiters."""

import hmac
import math
import re
import threading

from cachetools import FIFOCache, LRUCache

from .agent.registry import AgentRegistry
from .agent.urls import get_url_aliases
from .errors import AgentError
from .outcomes import BaseOutcome, PolicyRejected, Unverifiable, VerificationResult
from .runtime.primitives import TokenBucket
from .settings import Settings
from .store.store import Store
from .store.tasks import TaskRef
from .store.unit_of_work import CommitResult
from .task.record import TaskRecord
from .task.rows import StoredBinding, TaskIdentity
from .verifier.request import read_body
from .verifier.verifier import AsyncVerifier

BINDING_ID = "[0-9a-f]{32}"
_match_binding_id = re.compile(BINDING_ID).fullmatch
_MAX_CACHED_BINDINGS = 10_000
_REJECTION_RECORD_INTERVAL = 5

_MISSING_TOKEN = PolicyRejected(
    "missing_credentials",
    "The request has no notification token. Check that no proxy drops X-A2A-Notification-Token.",
)
_JWT_WITHOUT_TOKEN = PolicyRejected(
    "missing_credentials",
    "The request has a JWT but no notification token. "
    "If this agent signs its pushes, configure it as Agent(url, signed=True).",
)


class CachedBinding:
    __slots__ = (
        "_rejection_recorded_at",
        "_token_bucket",
        "_verified_token",
        "audiences",
        "binding",
        "task_identity",
        "task_ref",
        "verifier",
    )

    def __init__(
        self,
        task_ref: TaskRef,
        binding: StoredBinding,
        task_identity: TaskIdentity,
        settings: Settings,
    ) -> None:
        self.task_ref = task_ref
        self.binding = binding
        self.task_identity = task_identity
        self.audiences = {binding.url, *get_url_aliases(binding.url.rpartition("/")[0])}
        self.verifier: AsyncVerifier | None = None
        self._token_bucket = TokenBucket(settings.push_rate, settings.push_burst)
        self._rejection_recorded_at = -math.inf
        self._verified_token = ""

    def has_token(self, value: str) -> bool:
        """Return True if `value` is the binding's token. A match is cached to avoid rehashing."""
        if self._verified_token and value.isascii():
            return hmac.compare_digest(value, self._verified_token)
        is_match = self.binding.has_token(value)
        if is_match and value.isascii():
            self._verified_token = value
        return is_match

    def consume_rate_token(self, now: float) -> bool:
        """Consume one token from the `push_rate` bucket. Return False if the bucket is empty."""
        if self._token_bucket.count_tokens(now) < 1:
            return False
        self._token_bucket.consume_tokens(1)
        return True

    def should_record_rejection(self, now: float) -> bool:
        """Return True at most once per `_REJECTION_RECORD_INTERVAL` seconds.

        This limits the store writes caused by unauthenticated or rate-limited requests.
        """
        if now < self._rejection_recorded_at + _REJECTION_RECORD_INTERVAL:
            return False
        self._rejection_recorded_at = now
        return True


class BindingCache:
    """Caches bindings by ID. Whether a binding is live is checked when its push is stored."""

    def __init__(self, store: Store, agents: AgentRegistry, settings: Settings) -> None:
        self._store = store
        self._agents = agents
        self._settings = settings
        self._lock = threading.Lock()
        self._bindings = FIFOCache[str, CachedBinding](_MAX_CACHED_BINDINGS)
        self._verifiers = LRUCache[str, AsyncVerifier](4096)
        store.add_commit_listener(self._on_commit)

    def get_task_identity(self, binding_id: str) -> TaskIdentity | None:
        """Return the task identity for `binding_id`, or None if the binding is not cached."""
        with self._lock:
            cached_binding = self._bindings.get(binding_id)
        return cached_binding.task_identity if cached_binding else None

    async def find_binding(self, binding_id: str) -> CachedBinding | None:
        with self._lock:
            if cached_binding := self._bindings.get(binding_id):
                return cached_binding
        if not _match_binding_id(binding_id):
            return None
        binding_row = await self._store.find_binding(binding_id)
        return binding_row and self._add_binding(*binding_row)

    def _on_commit(self, commit: CommitResult) -> None:
        for binding in commit.new_bindings:  # Avoids a store query on the first push.
            self._add_binding(commit.ref, binding, commit.record)

    def _add_binding(
        self, task_ref: TaskRef, binding: StoredBinding, record: TaskRecord
    ) -> CachedBinding:
        task_identity = TaskIdentity(record.id, record.agent, record.trace)
        cached_binding = CachedBinding(task_ref, binding, task_identity, self._settings)
        with self._lock:
            return self._bindings.setdefault(binding.id, cached_binding)

    async def verify_push(
        self,
        cached_binding: CachedBinding,
        jwt: str | None,
        body: bytes,
        has_token: bool,
        age: float = 0,
    ) -> VerificationResult:
        """Verify a push by signature if the binding has a `jwks_uri`, otherwise by token."""
        if cached_binding.binding.jwks_uri is None:
            if not has_token:
                return VerificationResult(_JWT_WITHOUT_TOKEN if jwt else _MISSING_TOKEN)
            event = read_body(body)
            return VerificationResult(
                event, task_id=None if isinstance(event, BaseOutcome) else event.task_id
            )
        try:
            verifier = cached_binding.verifier or await self._get_verifier(cached_binding.binding)
            cached_binding.verifier = verifier
        except AgentError as error:
            return VerificationResult(
                Unverifiable("jwks_unavailable", f"The agent's keys are unavailable: {error}.")
            )
        return await verifier.verify_jwt(
            jwt, body, audiences=cached_binding.audiences, has_token=has_token, age=age
        )

    async def _get_verifier(self, binding: StoredBinding) -> AsyncVerifier:
        """Return the verifier for `binding.agent`. All tasks of an agent share its key cache."""
        agents = self._agents
        agent = agents.get_cached_agent(binding.agent) or await agents.resolve_agent(binding.agent)
        agent.last_jwks_uri = agent.last_jwks_uri or binding.jwks_uri
        with self._lock:
            verifier = self._verifiers.get(binding.agent)
            if verifier is None or verifier.keys.agent is not agent:
                verifier = self._verifiers[binding.agent] = AsyncVerifier(agent)
            return verifier
