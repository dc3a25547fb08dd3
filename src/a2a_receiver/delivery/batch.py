"""Selects the updates that one delivery job passes to the handler.

Agents send events in bursts. A job therefore keeps its lease briefly after its last update, and
takes the next ones directly from this process's commits, which saves two transactions for each.
"""

from collections.abc import AsyncGenerator

from ..context import ReceiverContext
from ..runtime.base import OneShotEvent
from ..store.content_cache import StoredTask
from ..store.tasks import TaskRow
from ..store.watcher import Watch
from ..task.record import TaskRecord
from ..task.rows import StoredUpdate
from ..worker.job import Job

_BATCH_DURATION = 0.1
"""Seconds between commits of delivery progress. Bounds the redeliveries after a crash."""
_IDLE_TIMEOUT = 0.02
"""Seconds that a job waits for the next update, and so delays one from another process."""


async def read_batch(
    context: ReceiverContext, job: Job
) -> AsyncGenerator[tuple[StoredUpdate, StoredTask]]:
    """Yield consecutive undelivered updates, each with the task as last read."""
    store, clock, row = context.store, context.runtime.monotonic, job.row
    sequence = row.record.outbox.delivered + 1
    claimed_rows = {update_row.sequence: update_row for update_row in job.updates}

    def has_ready_update(record: TaskRecord) -> bool:
        return record.outbox.last_ready_sequence >= sequence

    version = store.watcher.get_change_version()
    with store.watcher.watch_task(row, version, has_ready_update) as watch:
        stored_task = await store.load_task(row)
        deadline = clock() + min(job.remaining_seconds, _BATCH_DURATION)
        while True:
            if not has_ready_update(row.record):
                if (next_row := await _wait_for_commit(context, watch, row, sequence)) is None:
                    return
                row, stored_task = next_row, await store.load_task(next_row)
            if sequence in claimed_rows:
                update = await store.load_update(row.ref, claimed_rows[sequence])
            elif (committed_update := _find_update(watch, sequence)) is None:
                return
            else:
                update = committed_update
            yield update, stored_task
            sequence += 1
            if clock() >= deadline or job.stop_event.is_set:
                return


async def _wait_for_commit(
    context: ReceiverContext, watch: Watch, row: TaskRow, sequence: int
) -> TaskRow | None:
    """Return the task's row once this process has made update `sequence` ready, or None."""
    record, worker = row.record, context.worker
    is_in_burst = context.store.now() < record.updated_at + _BATCH_DURATION
    if record.finished or not (is_in_burst and worker.is_running) or worker.is_stopping:
        return None
    watch.change_event = OneShotEvent()
    if not _is_next_row(watch.matching_row, record, sequence):
        await context.runtime.wait(watch.change_event, _IDLE_TIMEOUT)
    return watch.matching_row if _is_next_row(watch.matching_row, record, sequence) else None


def _is_next_row(row: TaskRow | None, record: TaskRecord, sequence: int) -> bool:
    """Return True if update `sequence` is ready in `row`, and no operator has moved the cursor."""
    if row is None or row.record.nonce != record.nonce:
        return False
    outbox = row.record.outbox
    is_cursor_unchanged = (outbox.delivered, outbox.redelivery_count) == (
        record.outbox.delivered,
        record.outbox.redelivery_count,
    )
    return is_cursor_unchanged and outbox.last_ready_sequence >= sequence


def _find_update(watch: Watch, sequence: int) -> StoredUpdate | None:
    return next((update for update in watch.updates if update.sequence == sequence), None)
