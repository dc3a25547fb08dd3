"""Reads and mutates tasks. A mutation commits together with its updates and its jobs."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from cachetools import TTLCache

from .. import telemetry
from ..errors import StoreError, UnknownTask
from ..log import logger
from ..runtime.base import Runtime
from ..settings import Settings
from ..task.change import Change
from ..task.diagnosis import JobState, format_harmful_webhook_warning
from ..task.record import Content, TaskRecord, WebhookSupport
from ..task.rows import DeferredPush, StoredBinding, StoredUpdate
from ..task.schedule import JobKind
from ..task.values import Task
from . import documents
from .agents import AgentFacts
from .content_cache import ContentCache, StoredTask
from .database import Database, Mode
from .executor import TransactionExecutor
from .job_store import JobStore
from .jobs import Lease, NewLease
from .retry_queue import WriteRetryQueue
from .stats import StatsRow, StatsTables
from .tasks import (
    TaskFilter,
    TaskRef,
    TaskRow,
    UpdateRow,
    decode_record,
    decode_update,
    encode_record,
)
from .unit_of_work import CommitResult, LockedTask, Tables, TaskDeletedError
from .watcher import Watcher

type Mutation[T] = Callable[[Change], T]
"""A pure function that modifies a task. It may run again after a rollback."""

type CommitListener = Callable[[CommitResult], None]

_AGENT_FACTS_TTL = 5


class MutationResult[T](NamedTuple):
    value: T
    """The return value of the mutation."""
    commit: CommitResult


class TaskDetails(NamedTuple):
    row: TaskRow
    jobs: dict[JobKind, JobState]
    updates: list[UpdateRow]


class Store:
    """The tasks of one namespace."""

    def __init__(
        self, runtime: Runtime, database: Database, namespace: str, settings: Settings
    ) -> None:
        self._transactions = TransactionExecutor(runtime, database, namespace)
        self.now = database.now
        self.jobs = JobStore(self._transactions)
        self.retry_queue = WriteRetryQueue(runtime.monotonic)
        self.watcher = Watcher(runtime, database, self._get_versions)
        self._database = database
        self._settings = settings
        self._listeners: list[CommitListener] = []
        self._content_cache = ContentCache(self._read_content_blocking)
        self._lock = threading.Lock()
        self._agent_facts = TTLCache[tuple[str, str | None], AgentFacts, float](
            4096, _AGENT_FACTS_TTL, runtime.monotonic
        )

    def add_commit_listener(self, listener: CommitListener) -> None:
        """Call `listener` after each mutation that this process commits."""
        self._listeners.append(listener)

    def expire_cached_content(self) -> None:
        self._content_cache.expire()

    async def close(self) -> None:
        self.watcher.close()
        await self._transactions.close()

    # Tasks

    async def find_task(self, task_id: str) -> tuple[int | None, TaskRow | None]:
        """Return the task key if `task_id` is in use, and the row unless the task was pruned."""
        return await self._transactions.run_batch(lambda tables: tables.tasks.find_task(task_id))

    async def get_task_row(self, task: str | TaskRef) -> TaskRow:
        """Return the row for `task`, which is a task ID or a reference.

        If the task does not exist, raise UnknownTask for an ID and TaskDeletedError otherwise.
        """
        if isinstance(task, str):
            return _require_task(task, *await self.find_task(task))
        task_key = task.task_key
        rows = await self._transactions.run_batch(lambda tables: tables.tasks.get_by_key(task_key))
        return _require_row(task, rows)

    async def get_task_details(self, task_id: str, *, with_updates: bool = False) -> TaskDetails:
        """Return a task's row, jobs and optionally updates, from one transaction."""

        def read_details(tables: Tables) -> TaskDetails:
            get_task = tables.tasks.find_task(task_id)
            get_jobs = tables.jobs.list_task_jobs(task_id)
            row = _require_task(task_id, *get_task())
            jobs = get_jobs()
            updates = tables.tasks.list_updates(row.task_key)() if with_updates else []
            return TaskDetails(row, jobs, updates)

        return await self._transactions.run(read_details)

    async def load_task(self, task: str | TaskRef | TaskRow) -> StoredTask:
        """Return a task with all its content. A row is read again if its content is large."""
        row = task if isinstance(task, TaskRow) else await self.get_task_row(task)
        cached_documents = self._content_cache.get_cached_documents(row)
        if len(cached_documents) == len(row.contents):
            return self._content_cache.build_task(row, cached_documents)

        def read_task(tables: Tables) -> StoredTask:
            current_row = _require_row(row.ref, tables.tasks.get_by_key(row.task_key)())
            contents = self._content_cache.get_cached_documents(current_row)
            for name in current_row.contents.keys() - contents.keys():
                json = documents.get_document(tables.tx, row.task_key, current_row.contents[name])
                contents[name] = self._content_cache.cache_document(current_row.record, name, json)
            return self._content_cache.build_task(current_row, contents)

        return await self._transactions.run(read_task)

    def build_lazy_task(self, row: TaskRow) -> Task:
        """Return the task in `row`. It reads large content on first access, which blocks."""
        cached_documents = self._content_cache.get_cached_documents(row)
        return self._content_cache.build_task(row, cached_documents).task

    async def list_tasks(self, task_filter: TaskFilter) -> list[Task]:
        run_batch, before_key = self._transactions.run_batch, None
        if before_id := task_filter.before:
            before_key = await run_batch(lambda tables: tables.tasks.get_task_key(before_id))
            if before_key is None:
                raise UnknownTask(before_id, "is unknown, so it is not a valid `before` cursor")
        rows = await run_batch(lambda tables: tables.tasks.list_tasks(task_filter, before_key))
        return list(map(self.build_lazy_task, rows))

    async def get_stats(self) -> StatsRow:
        return await self._transactions.run(
            lambda tables: StatsTables(tables.tx, tables.namespace).read_all()
        )

    # Updates, bindings and deferred pushes

    async def list_updates(self, ref: TaskRef, first: int, last: int) -> list[UpdateRow]:
        rows = await self._transactions.run_batch(
            lambda tables: tables.tasks.list_updates(ref.task_key, first, last)
        )
        if rows and not rows[0].id.startswith(ref.nonce):
            raise TaskDeletedError
        return rows

    async def load_update(self, ref: TaskRef, row: UpdateRow) -> StoredUpdate:
        """Return the update in `row`, after reading its content if that is large."""

        def read_update(tables: Tables) -> StoredUpdate:
            if tables.tasks.get_update_sequence(ref.task_key, row.id) != row.sequence:
                raise TaskDeletedError
            return decode_update(tables.tasks.load_full_update(ref.task_key, row))

        if documents.is_reference(row.content):
            return await self._transactions.run(read_update)
        return decode_update(row)

    async def get_update_sequence(self, ref: TaskRef, update_id: str) -> int | None:
        return await self._transactions.run(
            lambda tables: tables.tasks.get_update_sequence(ref.task_key, update_id)
        )

    async def find_binding(
        self, binding_id: str
    ) -> tuple[TaskRef, StoredBinding, TaskRecord] | None:
        """Return the task reference, the binding and the task's record."""
        return await self._transactions.run_batch(
            lambda tables: tables.tasks.get_binding(binding_id)
        )

    async def list_deferred_pushes(self, ref: TaskRef) -> list[DeferredPush]:
        return await self._transactions.run(
            lambda tables: tables.tasks.list_deferred_pushes(ref.task_key)
        )

    async def get_agent_facts(
        self, agent: str, webhook: str | None, context_id: str | None
    ) -> AgentFacts:
        """Return what is known about `agent`. Without `context_id`, it may be 5 s old."""
        with self._lock:
            facts = None if context_id else self._agent_facts.get((agent, webhook))
        if facts is None:
            facts = await self._transactions.run_batch(
                lambda tables: tables.agents.get_facts(agent, webhook, context_id)
            )
            if not context_id:
                with self._lock:
                    self._agent_facts[agent, webhook] = facts
        return facts

    # Writes

    async def create_task(
        self,
        record: TaskRecord,
        data: bytes,
        mutation: Mutation[object],
        lease: NewLease | None = None,
    ) -> CommitResult | None:
        """Insert a task durably, or return None if its ID is in use."""
        encoded_record = encode_record(record)  # Each attempt decodes an unmodified copy.

        def insert_task(tables: Tables) -> CommitResult | None:
            if (task_key := tables.tasks.insert_id(record.id)) is None:
                return None
            task = LockedTask(tables, task_key)
            mutation(change := task.begin_change(decode_record(encoded_record), self._settings))
            if data != b"null":
                tables.tasks.put_document(task_key, "data", data)
            if lease and not change.record.finished:
                tables.jobs.insert_leased_job(task_key, change.record, lease)
            return task.save_change(change)

        if (commit := await self._transactions.run(insert_task, Mode.DURABLE)) is None:
            return None
        self._publish_commit(commit)
        return commit

    async def mutate_task[T](
        self,
        task: TaskRef | Lease,
        mutation: Mutation[T],
        mode: Mode = Mode.WRITE,
        *,
        release_delay: float | None = None,
        new_lease: NewLease | None = None,
        deduplication_key: str | None = None,
        returns_row: bool = False,
    ) -> MutationResult[T]:
        """Apply `mutation` in one transaction.

        Args:
            task: With a lease, the mutation commits only if the lease is still held.
            release_delay: Release that lease, and delay its job by this many seconds.
            new_lease: Acquire this lease.
            deduplication_key: A key that `mutation` will add. Prefetching it saves a round trip.
            returns_row: Make the committed row available as `commit.row`.

        Raises:
            TaskDeletedError: The task does not exist.
            LeaseLostError: The lease is no longer held.
        """
        task_key = task.task_key
        released_lease = task if isinstance(task, Lease) and release_delay is not None else None

        def apply_mutation(tables: Tables) -> MutationResult[T]:
            locked_task = LockedTask(tables, task_key)
            change = locked_task.lock_for_change(self._settings, task, deduplication_key)
            value = mutation(change)
            if new_lease:
                tables.jobs.insert_leased_job(task_key, change.record, new_lease)
            commit = locked_task.save_change(change, released_lease, release_delay or 0)
            if returns_row or (
                commit.has_observable_change
                and self.watcher.has_matching_watch(task_key, commit.record)
            ):
                commit.get_rows = tables.tasks.get_by_key(task_key)
            return MutationResult(value, commit)

        result = await self._transactions.run(apply_mutation, mode)
        self._publish_commit(result.commit)
        return result

    async def find_committed_task(self, task_id: str) -> TaskRef | None:
        """Return the reference for `task_id`, after any transaction that inserts it has ended."""

        def read_ref(tables: Tables) -> TaskRef | None:
            if unused_key := tables.tasks.insert_id(task_id):  # It blocks on a concurrent insert.
                tables.tasks.delete_id(unused_key, task_id)
                return None
            return next((row.ref for row in tables.tasks.get_by_id(task_id)()), None)

        return await self._transactions.run(read_ref, Mode.WRITE)

    async def forget_task(self, task_id: str, mutation: Mutation[None]) -> None:
        """Apply `mutation`, which deletes the task. For a pruned task, only free `task_id`."""
        task_key, row = await self.find_task(task_id)
        if row:
            with suppress(TaskDeletedError):
                await self.mutate_task(row.ref, mutation, Mode.DURABLE)
                return
        if task_key:
            await self._transactions.run(
                lambda tables: tables.tasks.delete_id(task_key, task_id), Mode.DURABLE
            )

    def _publish_commit(self, commit: CommitResult) -> None:
        for listener in self._listeners:
            listener(commit)
        if commit.has_observable_change:
            self.watcher.notify_change(commit.task_key, commit)
        record = commit.record
        if commit.has_new_agent_facts:
            with self._lock:
                self._agent_facts.clear()
        if commit.webhook_support is WebhookSupport.HARMFUL:
            fields = {"task_id": record.id, "agent": record.agent, "reason": "webhook_disabled"}
            logger.warning("%s", format_harmful_webhook_warning(record.webhook), extra=fields)
        telemetry.record_updates(record, commit.updates)
        for update in commit.updates:
            if update.reason:
                fields = {"task_id": record.id, "agent": record.agent, "reason": str(update.reason)}
                logger.warning(
                    "task %r: %s: %s", record.id, update.reason, update.detail, extra=fields
                )

    async def _get_versions(self, task_keys: list[int]) -> dict[int, int]:
        return dict(
            await self._transactions.run_batch(lambda tables: tables.tasks.get_versions(task_keys))
        )

    def _read_content_blocking(self, row: TaskRow, name: Content) -> bytes | None:
        def read_content(tables: Tables) -> bytes | None:
            record = tables.tasks.get_record(row.task_key)()
            if record is None or record.nonce != row.record.nonce:
                raise UnknownTask(row.record.id, "has been forgotten or pruned since it was listed")
            has_changed = record.content_versions.get(name) != row.record.content_versions.get(name)
            if name is Content.MESSAGE and has_changed and (question := row.record.open_question):
                # The current message may be a later question. The listed one is in its update.
                return tables.tasks.get_update_content(
                    row.task_key, record.build_update_id(question)
                )
            return tables.tasks.get_content(row.task_key, name)

        if self._database.is_closed:
            raise StoreError(
                f"cannot load the {name} of listed task {row.record.id!r} because the store is "
                "closed; get() the task before closing the receiver"
            )
        return self._transactions.read_blocking(read_content)


def _require_task(task_id: str, task_key: int | None, row: TaskRow | None) -> TaskRow:
    if row is None:
        raise UnknownTask(
            task_id, "is unknown" if task_key is None else "has finished and been pruned"
        )
    return row


def _require_row(ref: TaskRef, rows: list[TaskRow]) -> TaskRow:
    if not rows or rows[0].ref != ref:
        raise TaskDeletedError
    return rows[0]
