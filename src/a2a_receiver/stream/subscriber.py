"""The job that keeps a `SubscribeToTask` stream open for a running task."""

from functools import partial

from ..context import ReceiverContext
from ..errors import METHOD_NOT_FOUND, AgentError
from ..wire.models import ArtifactUpdate, Event, TaskSnapshot
from ..worker.job import Job
from .mutations import apply_stream_event, postpone_stream, record_stream_end

_REJECTION_RETRY_DELAY = 300


class Subscriber:
    def __init__(self) -> None:
        self._retry_at_by_agent: dict[str, float] = {}

    async def subscribe(self, context: ReceiverContext, job: Job) -> None:
        """Consume the event stream of a running task that receives no pushes."""
        record = job.row.record
        assert record.remote_id is not None and record.stream is not None
        started_at = context.runtime.monotonic()

        # Agents also reject subscriptions to terminal tasks. This task is still running, so the
        # rejection applies to the whole agent.
        if record.stream.was_rejected:
            self._delay_subscriptions(record.agent, context.runtime.monotonic())
        if (delay := self._retry_at_by_agent.get(record.agent, started_at) - started_at) > 0:
            await job.finish(partial(postpone_stream, delay=delay))
            return

        consumer = _EventConsumer(job)
        try:
            client = await context.agents.create_client(job.task, record)
            if client.can_subscribe:
                await client.subscribe_to_task(
                    record.remote_id, consumer.consume_event, job.stop_event
                )
            was_rejected = consumer.last_event is None and not job.stop_event.is_set
        except AgentError as error:
            was_rejected = consumer.last_event is None and not (
                error.is_outage or job.stop_event.is_set
            )
            if error.code == METHOD_NOT_FOUND:
                self._delay_subscriptions(record.agent, context.runtime.monotonic())
        duration = context.runtime.monotonic() - started_at
        await job.finish(partial(record_stream_end, duration=duration, was_rejected=was_rejected))

    def _delay_subscriptions(self, agent: str, now: float) -> None:
        unexpired = {
            url: retry_at for url, retry_at in self._retry_at_by_agent.items() if retry_at > now
        }
        self._retry_at_by_agent = {agent: now + _REJECTION_RETRY_DELAY} | unexpired


class _EventConsumer:
    """Applies one stream's events to its task."""

    def __init__(self, job: Job) -> None:
        self.last_event: Event | None = None
        self._job = job

    async def consume_event(self, event: Event) -> None:
        previous_event, self.last_event = self.last_event, event
        if isinstance(previous_event, TaskSnapshot) and _is_repeated_chunk(previous_event, event):
            return
        # The first event is the response to the request, so it is full and current.
        base_revision = self._job.row.record.machine.revision if previous_event is None else None
        await self._job.commit(
            partial(apply_stream_event, event=event, base_revision=base_revision)
        )


def _is_repeated_chunk(snapshot: TaskSnapshot, event: Event) -> bool:
    """Return True if `event` repeats the last chunk of an artifact in `snapshot`.

    a2a-sdk can send that chunk again directly after a stream's first snapshot.
    """
    if not isinstance(event, ArtifactUpdate) or not (parts := event.artifact.parts):
        return False
    return any(
        artifact.parts[-len(parts) :] == parts
        for artifact in snapshot.artifacts
        if artifact.artifact_id == event.artifact.artifact_id
    )
