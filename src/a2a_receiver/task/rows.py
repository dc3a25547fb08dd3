"""Row types stored alongside a task record: updates, bindings and deferred pushes."""

import hashlib
import hmac
from typing import NamedTuple

from msgspec import Struct

from ..wire.models import ArtifactUpdate, Message, TaskState
from .record import to_datetime
from .values import FailureReason, Source, StallReason, Task, Update, UpdateKind


class StoredUpdate(Struct):
    sequence: int
    id: str
    kind: UpdateKind
    state: TaskState
    source: Source
    created_at: float
    reason: str | None
    detail: str | None
    content: Message | ArtifactUpdate | None

    def to_update(self, task: Task, attempt: int = 1) -> Update:
        chunk = self.content if isinstance(self.content, ArtifactUpdate) else None
        reason_type = StallReason if self.kind is UpdateKind.STALLED else FailureReason
        return Update(
            id=self.id,
            kind=self.kind,
            task=task,
            state=self.state,
            source=self.source,
            at=to_datetime(self.created_at),
            message=self.content if isinstance(self.content, Message) else None,
            artifact=chunk.artifact if chunk else None,
            append=chunk is not None and chunk.append,
            last_chunk=chunk is not None and chunk.last_chunk,
            reason=reason_type(self.reason) if self.reason else None,
            detail=self.detail,
            attempt=attempt,
        )


class StoredBinding(NamedTuple):
    """The immutable data against which a push is verified."""

    id: str
    agent: str
    url: str
    token_hash: bytes
    jwks_uri: str | None
    """The agent's JWKS URL when the binding was created. None if the agent does not sign."""

    def has_token(self, value: str) -> bool:
        return hmac.compare_digest(hash_token(value), self.token_hash)


def hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


class TaskIdentity(NamedTuple):
    """The immutable task attributes that the spans and log records of a push include."""

    id: str
    agent: str
    trace: dict[str, str] | None


class DeferredPush(NamedTuple):
    sequence_number: int
    binding_id: str
    arrived_at: float
    reason: str
    has_token: bool
    jwt: str
    body: bytes
