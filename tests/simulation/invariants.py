"""The safety and liveness invariants, checked after a schedule stops injecting faults."""

import itertools
import logging
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager


class InvariantViolationError(Exception):
    pass


@contextmanager
def check_no_internal_errors():
    """Raise if an internal error is logged. The worker and the webhook do not propagate them."""
    errors, loggers = [], [logging.getLogger("a2a_receiver"), logging.getLogger("asyncio")]

    def capture_error(record):
        if record.name == "asyncio" or getattr(record, "reason", None) == "fault":
            trace = traceback.format_exception(*record.exc_info) if record.exc_info else []
            errors.append(f"{record.getMessage()}: {''.join(trace[-3:])}")
        return False

    for logger in loggers:
        logger.addFilter(capture_error)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(capture_error)
    if errors:
        raise InvariantViolationError(errors[0])


def check_safety(schedule, *, is_watch_complete=False):
    """Raise `InvariantViolationError` if a property that must always hold is false."""
    message_counts = Counter(
        text for remote in schedule.agents.list_remote_tasks() for text in remote.received
    )
    for text, count in message_counts.items():
        if count > 1 + schedule.resend_counts[text]:
            raise InvariantViolationError(f"the agent received {text!r} {count} times")
        if text in schedule.forbidden_replies:
            raise InvariantViolationError(f"{text!r} was sent after a cancel or the deadline")
    check_isolation(schedule)
    approvals = [
        text for text in {*message_counts, *schedule.accepted_replies} if text.startswith("yes")
    ]
    for approval in approvals:
        replies = {approval, approval.replace("yes", "no")}
        if not replies & schedule.agents.rejected_messages and replies <= message_counts.keys():
            raise InvariantViolationError(
                f"the agent received two replies to one question: {sorted(replies)}"
            )
        # `reply` can return before a slow or resent reply is rejected, which reopens its question.
        may_have_reopened = replies & schedule.agents.rejected_messages or (
            schedule.agents.has_rejected_unprocessed_message and replies - message_counts.keys()
        )
        if not may_have_reopened and replies <= schedule.accepted_replies:
            raise InvariantViolationError(
                f"reply() succeeded twice for one question: {sorted(replies)}"
            )

    for task_id in schedule.agents_by_task_id:
        task = schedule.call_receiver_sync("get", task_id)
        updates = schedule.call_receiver_sync("updates", task_id)
        remote = _find_remote_task(schedule, task)
        _check_updates(task_id, updates)

        update_ids = [update.id for update in updates]
        delivered_ids = _list_first_deliveries(schedule, task_id, update_ids)
        if delivered_ids != update_ids[: len(delivered_ids)]:
            raise InvariantViolationError(f"the updates of {task_id} were delivered out of order")
        watched_ids = [
            update.id for update in schedule.watched_updates[task_id] if update.id in update_ids
        ]
        expected_ids = update_ids[: len(watched_ids)]
        if is_watch_complete:
            kinds = [update.kind for update in updates]
            expected_ids = (
                update_ids[: kinds.index("finished") + 1] if task.finished else update_ids
            )
        if (
            watched_ids[: len(expected_ids)] != expected_ids
            or watched_ids != update_ids[: len(watched_ids)]
        ):
            raise InvariantViolationError(
                f"watch({task_id!r}) yielded {watched_ids}, but the updates are {update_ids}"
            )
        for update in schedule.delivered_updates[task_id]:
            is_result = update.kind == "finished" and not update.task.partial
            if (
                is_result
                and update.task.remote_id
                and (mismatch := _find_mismatch(update.task, remote))
            ):
                raise InvariantViolationError(
                    f"{task_id} finished with the wrong result and partial=False: {mismatch}"
                )


def check_isolation(schedule):
    """Raise if any task has ever shown the ID or content of a remote task that it did not start."""
    tasks = schedule.call_receiver_sync("tasks")
    updates = [
        update for task in tasks for update in schedule.call_receiver_sync("updates", task.id)
    ]
    updates += itertools.chain(*schedule.delivered_updates.values())
    for task in (*tasks, *(update.task for update in updates)):
        own_remote_ids = [remote.id for remote in _list_own_remote_tasks(schedule, task.id)]
        if task.remote_id not in (None, *own_remote_ids):
            raise InvariantViolationError(f"{task.id} has the remote ID of another task")
    chunks = [(task.id, artifact) for task in tasks for artifact in task.artifacts]
    chunks += [(update.task_id, update.artifact) for update in updates if update.artifact]
    for task_id, artifact in chunks:
        remotes = _list_own_remote_tasks(schedule, task_id)
        own_texts = {*remote.artifacts.get(artifact.artifact_id, ()) for remote in remotes}
        if texts := {part.text for part in artifact.parts} - own_texts - {"forged"}:
            raise InvariantViolationError(f"{task_id} has the content of another task: {texts}")


def _check_updates(task_id, updates):
    if sum(update.kind == "finished" for update in updates) > 1:
        raise InvariantViolationError(f"{task_id} finished twice")
    questions = [update.text for update in updates if update.kind == "question"]
    if len(questions) != len(set(questions)):
        raise InvariantViolationError(f"{task_id} has duplicate question updates: {questions}")
    if any("forged" in update.text or update.reason == "signature_invalid" for update in updates):
        raise InvariantViolationError(f"a forged push changed {task_id}")


def find_divergence(schedule):
    """Describe the first task that has not yet converged with its agent, or return None."""
    for task_id in schedule.agents_by_task_id:
        if divergence := _find_task_divergence(schedule, task_id):
            return f"{task_id} {divergence}"
    return None


def _find_task_divergence(schedule, task_id):
    task = schedule.call_receiver_sync("get", task_id)
    updates = schedule.call_receiver_sync("updates", task_id)
    remote = _find_remote_task(schedule, task)
    options = schedule.agents_by_task_id[task_id].options
    update_ids = [update.id for update in updates]
    if _list_first_deliveries(schedule, task_id, update_ids) != update_ids:
        return "has undelivered updates"
    has_reported_unknown = any(update.reason == "dispatch_unknown" for update in updates)
    if task.remote_id is None:
        stored_remotes = list(
            filter(schedule.agents.is_stored, _list_own_remote_tasks(schedule, task_id))
        )
        if task.state == "canceled":
            was_processed = _list_own_remote_tasks(schedule, task_id)
            return "was reported as never sent" if was_processed else None
        if task.failure_reason == "dispatch_unknown" and task.cancel_requested:
            return None
        if stored_remotes and options["lists_tasks"]:
            return "was not recovered, although its agent supports ListTasks"
        if options["idempotent"] and not task.cancel_requested:
            return "was not resent, although its agent is idempotent"
        if not has_reported_unknown or task.state == "failed":
            return "has an unknown dispatch outcome that was not reported as dispatch_unknown"
        return None

    if mismatch := _find_mismatch(task, remote) or (task.partial and "is partial"):
        return mismatch
    has_finished_update = any(update.kind == "finished" for update in updates)
    if not task.finished == remote.has_ended == has_finished_update:
        return "has no finished update"
    deadline = task.created_at.timestamp() + schedule.deadlines.get(task_id, 1e9)
    was_canceled = (task_id, task.created_at) in schedule.canceled_tasks
    if (schedule.harness.now > deadline or was_canceled) and not remote.has_ended:
        return "should have been canceled"
    if remote.open_streams and (task.question or task.binding_state == "delivering"):
        return "has an unnecessary open stream"
    # Pushes are dropped and duplicated, but streams and polls deliver each chunk exactly once.
    expects_exact_previews = options["has_unique_chunks"] and not options["pushes"]
    if expects_exact_previews and (previews := _collect_previews(updates)) != remote.artifacts:
        return f"previewed {previews}, not {remote.artifacts}"
    if remote.state == "input_required":
        return _find_question_divergence(schedule, task, updates, remote)
    return None


def _find_question_divergence(schedule, task, updates, remote):
    question = remote.to_dict()["status"]["message"]["parts"][0]["text"]
    question_texts = [update.text for update in updates if update.kind == "question"]
    is_outcome_unknown = "dispatch_unknown" in schedule.get_task_record(task.id).stalls
    if remote in schedule.agents.tasks_awaiting_reply:
        if question not in question_texts:
            return f"has no question update for {question!r}"
        if task.id in schedule.unanswered_task_ids:
            return None if task.question else f"does not have {question!r} as its open question"
        # A rejected reply leaves the question open, and a retry does not send another.
        has_reported_unknown = any(update.reason == "dispatch_unknown" for update in updates)
        if not (is_outcome_unknown or (task.question and has_reported_unknown)):
            return f"has no reply to {question!r} and did not report dispatch_unknown"
        return None
    replies = {f"yes to {question_texts[-1]}", f"no to {question_texts[-1]}"}
    was_reply_received = (
        replies & set(remote.received) and not replies & schedule.agents.rejected_messages
    )
    if was_reply_received and (is_outcome_unknown or task.question):
        return f"has not detected that the agent received the reply to {question_texts[-1]!r}"
    return None


def _find_mismatch(task, remote):
    artifacts = {
        artifact.artifact_id: [part.text for part in artifact.parts] for artifact in task.artifacts
    }
    if (task.state, artifacts) != (remote.state, remote.artifacts):
        return f"is {task.state} {artifacts}, not {remote.state} {remote.artifacts}"
    # A standalone message that immediately precedes the terminal state is a valid result.
    is_standalone_result = task.text.startswith("extra") and not artifacts
    if (
        remote.has_ended
        and task.text != (text := _get_expected_text(remote))
        and not is_standalone_result
    ):
        return f"has the text {task.text!r}, not {text!r}"
    return None


def _get_expected_text(remote):
    snapshot = remote.to_dict()
    if remote.artifacts:
        return "\n".join(dict.fromkeys(map("".join, remote.artifacts.values())))
    last_message = snapshot["status"].get("message") or snapshot["history"][-1]
    return last_message["parts"][0]["text"] if last_message["role"] == "ROLE_AGENT" else ""


def _collect_previews(updates):
    previews = defaultdict(list)
    for update in updates:
        if update.kind == "artifact":
            previews[update.artifact.artifact_id] += [part.text for part in update.artifact.parts]
    return dict(previews)


def _list_first_deliveries(schedule, task_id, update_ids):
    """Return the delivered members of `update_ids`, in order of first delivery.

    This excludes the updates of an earlier task with the same `task_id` whose send was rejected.
    """
    delivered_ids = (
        update.id for update in schedule.delivered_updates[task_id] if update.id in update_ids
    )
    return list(dict.fromkeys(delivered_ids))


def _list_own_remote_tasks(schedule, task_id):
    """Return the remote tasks that `task_id` started. After a resend there may be several."""
    remote_tasks = schedule.agents_by_task_id[task_id].tasks
    return [
        remote
        for remote in remote_tasks
        if remote.received[0] == task_id and remote not in schedule.agents.other_client_tasks
    ]


def _find_remote_task(schedule, task):
    remote_tasks = _list_own_remote_tasks(schedule, task.id)
    return next((remote for remote in remote_tasks if remote.id == task.remote_id), None)
