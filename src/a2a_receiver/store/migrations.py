"""Migrates a store from an earlier format, including its unfinished tasks and jobs.

Each migration first renames the table of task records, which every change uses. That waits for the
open transactions of older processes. One that is still running then gets errors, responds to pushes
with 503, and cannot corrupt the store.
"""

import json
from collections.abc import Callable
from typing import Any

from ..agent.urls import get_agent_key
from ..binding_tracker import BindingState
from ..task.record import Content, PendingTerminalState, TaskRecord, WebhookSupport
from ..task.schedule import JobKind
from ..task.values import Source, StallReason
from .agents import AgentTable
from .database import Transaction
from .jobs import JobTable, get_queue
from .tasks import TaskTables, decode_record, encode_record

_BATCH_SIZE = 1000


def migrate_from_format_1(tx: Transaction, create_tables: Callable[[Transaction], None]) -> None:
    tx.execute("ALTER TABLE a2a_tasks RENAME TO a2a_old_tasks")
    tx.execute("DROP TABLE a2a_jobs")  # Jobs are derived from the records.
    create_tables(tx)
    _copy_ids(tx)
    tx.execute("INSERT INTO a2a_documents SELECT task, 'data', data FROM a2a_data")
    tx.execute("INSERT INTO a2a_documents SELECT task, 'artifacts', artifacts FROM a2a_artifacts")
    tx.execute(
        "INSERT INTO a2a_namespaces SELECT '', TRUE, NULL FROM a2a_meta WHERE name = 'has_handler'"
    )
    tx.execute("DELETE FROM a2a_meta WHERE name = 'has_handler'")

    tasks, jobs, task_key = TaskTables(tx, ""), JobTable(tx, ""), 0
    sql = (
        "SELECT task, record, message FROM a2a_old_tasks"
        " WHERE task > ? AND record IS NOT NULL ORDER BY task LIMIT ?"
    )
    while rows := tx.query(sql, task_key, _BATCH_SIZE)():
        for task_key, record_json, message in rows:
            record = _convert_record(tx, task_key, record_json, has_message=message is not None)
            jobs.reschedule_jobs(task_key, record)
            tasks.insert_record(task_key, record, message)
    for table in ("old_tasks", "data", "artifacts"):
        tx.execute(f"DROP TABLE a2a_{table}")


def migrate_from_format_2(tx: Transaction, create_tables: Callable[[Transaction], None]) -> None:
    tx.execute("ALTER TABLE a2a_records RENAME TO a2a_task_records")
    create_tables(tx)


def upgrade_records(tx: Transaction) -> None:
    """Derive the values that earlier formats lack, or compute differently, from each record."""
    delivering_webhooks, task_key = set(), 0
    sql = (
        "SELECT task, namespace, agent, stalled, record FROM a2a_task_records"
        " WHERE task > ? ORDER BY task LIMIT ?"
    )
    while rows := tx.query(sql, task_key, _BATCH_SIZE)():
        for task_key, namespace, agent_key, stalled, record_json in rows:
            record = decode_record(record_json)
            if record.bindings.state is BindingState.DELIVERING:
                delivering_webhooks.add((namespace, record.agent, record.webhook))
            if record.cancel or StallReason.DEADLINE_EXCEEDED in record.stalls:
                _mark_cancel_requested(tx, namespace, task_key, record)
            if (agent_key, stalled) != (get_agent_key(record.agent), record.stalled):
                _update_index_columns(tx, namespace, task_key, record)
    for namespace, agent, webhook in delivering_webhooks:
        AgentTable(tx, namespace).put_webhook_support(agent, webhook, WebhookSupport.DELIVERING)
    TaskTables(tx, "").rebuild_counts()


def _mark_cancel_requested(
    tx: Transaction, namespace: str, task_key: int, record: TaskRecord
) -> None:
    record.cancel_requested = True
    if (dispatch := record.unconfirmed_dispatch) and dispatch.question is None:
        dispatch.search_at = tx.now  # The task finishes when its search ends.
    JobTable(tx, namespace).reschedule_jobs(task_key, record)
    sql = "UPDATE a2a_task_records SET record = ? WHERE task = ?"
    tx.execute(sql, encode_record(record), task_key)


def _update_index_columns(
    tx: Transaction, namespace: str, task_key: int, record: TaskRecord
) -> None:
    """Store the agent key, which now brackets an IPv6 address, and the highest-ranked stall."""
    assignment = "SET agent = ?, stalled = ? WHERE task = ?"
    values = get_agent_key(record.agent), record.stalled and str(record.stalled), task_key
    tx.execute(f"UPDATE a2a_task_records {assignment}", *values)
    for label in record.labels.items():
        sql = f"UPDATE a2a_labels {assignment} AND namespace = ? AND name = ? AND value = ?"
        tx.execute(sql, *values, namespace, *label)
    for kind in map(JobKind, record.job_due_times):
        sql = "UPDATE a2a_jobs SET queue = ? WHERE task = ? AND kind = ?"
        tx.execute(sql, str(get_queue(kind, record.agent)), task_key, str(kind))


def _copy_ids(tx: Transaction) -> None:
    """Copy the IDs with their task keys, which other tables use. New keys start above them."""
    insert = "INSERT INTO a2a_ids (task, namespace, id)"
    select = "SELECT task, '', id FROM a2a_old_tasks"
    if tx.has_table("sqlite_sequence"):
        tx.execute(f"{insert} {select}")
    else:
        tx.execute(f"{insert} OVERRIDING SYSTEM VALUE {select}")
        tx.execute(
            "SELECT setval(pg_get_serial_sequence('a2a_ids', 'task'), max(task)) FROM a2a_ids"
        )


def _convert_record(
    tx: Transaction, task_key: int, record_json: bytes, *, has_message: bool
) -> TaskRecord:
    old_fields: dict[str, Any] = json.loads(record_json)
    record = decode_record(record_json)
    record.sent_at = record.created_at
    if has_message:
        record.content_versions[Content.MESSAGE] = "old"
    if old_fields.get("artifacts_version"):
        record.content_versions[Content.ARTIFACTS] = "old"
    answered_ids = [
        question_id for question_id, is_answered in record.machine.questions.items() if is_answered
    ]
    if answered_ids and record.last_reply_digest:
        record.reply_digests[answered_ids[-1]] = record.last_reply_digest
    if record.dispatch:
        record.dispatch.is_outcome_unknown = "dispatch_unknown" in record.stalls
    if record.machine.terminal and record.outbox.blocked_sequence is not None:
        # Format 1 wrote the `finished` update immediately and blocked its delivery. Later formats
        # write it during reconciliation.
        sql = "DELETE FROM a2a_updates WHERE task = ? AND sequence = ?"
        tx.execute(sql, task_key, record.outbox.written)
        record.outbox.written, record.outbox.blocked_sequence = record.outbox.written - 1, None
        record.pending_terminal_state = PendingTerminalState(Source.PUSH, record.updated_at)
    return record
