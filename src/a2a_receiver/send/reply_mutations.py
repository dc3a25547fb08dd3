"""Rules and mutations that give each question at most one reply."""

from ..errors import DispatchUnknown, StaleQuestion
from ..task.change import Change
from ..task.credentials import compute_credential_digests
from ..task.dispatch import is_reply_rejected
from ..task.questions import normalize_status
from ..task.record import TaskRecord
from ..wire.models import Event, Message, TaskSnapshot, TaskState
from .digests import compute_request_digest

_MAX_REPLY_DIGESTS = 16


def needs_refresh_before_reply(record: TaskRecord, to: str | None) -> bool:
    """Return True if the task must be polled before a reply to question `to` is validated."""
    return may_be_withdrawn(record, to or "") or is_reply_rejected(record.unconfirmed_dispatch)


def may_be_withdrawn(record: TaskRecord, to: str) -> bool:
    """Return True if only an event timestamp, which can be wrong, withdrew question `to`."""
    machine, question = record.machine, _get_question_key(record, to)
    return machine.questions.get(question) is False and question != machine.question


def resolve_question(record: TaskRecord, to: str | None, reply_digest: str) -> str:
    """Return the key of question `to`, or of the question that the reply implies if `to` is None.

    Raise `StaleQuestion` if `to` is None and the question is missing or ambiguous.
    """
    machine = record.machine
    if to is not None:
        return _get_question_key(record, to)
    if machine.open_question:
        if (
            record.dispatch
            and record.dispatch.question
            and reply_digest == record.last_reply_digest
        ):
            # This may be a retry of the previous reply, which must not answer the new question.
            raise StaleQuestion(record.id, "has asked a new question since this reply; pass `to`")
        return machine.open_question
    answered_keys = [key for key, is_answered in machine.questions.items() if is_answered]
    if answered_keys and reply_digest == record.last_reply_digest:
        return answered_keys[-1]
    raise StaleQuestion(record.id, f"is {record.state}, and has no open question")


def should_send_reply(
    record: TaskRecord, question: str, reply_digest: str, now: float, *, is_retry: bool
) -> bool:
    """Return True if the reply may be sent, or False if it was already sent.

    `is_retry` is true if the caller is a retried handler. Raise `DispatchUnknown` if the agent
    rejected this reply, or any reply to `question` when `is_retry` is true. Raise `StaleQuestion`
    if `question` has a different answer or is no longer open, or the task is being canceled.
    """
    rejected_digests = record.rejected_reply_digests.get(question, [])
    if reply_digest in rejected_digests or (is_retry and rejected_digests):
        raise DispatchUnknown(
            record.id,
            f"has a reply that the agent rejected, possibly after acting on it "
            f"({record.last_error}). Neither the same reply nor a handler's retry is sent, "
            "until you call resend_message",
        )
    if record.machine.questions.get(question):
        if record.reply_digests.get(question, reply_digest) != reply_digest:
            raise StaleQuestion(record.id, "already has a different answer to that question")
        return False
    if question != record.machine.open_question:
        raise StaleQuestion(record.id, f"is {record.state}, and that question is no longer open")
    if not record.may_send(now):
        cause = "is being canceled" if record.cancel_requested else "is past its deadline"
        raise StaleQuestion(record.id, f"{cause}, so no reply is sent")
    return True


def record_reply(change: Change, question: str, reply_digest: str) -> None:
    """Mark `question` as answered by the reply that is about to be sent."""
    _record_answer(change, question, reply_digest)
    change.record.last_reply_digest = reply_digest


def record_external_reply(change: Change, response: Event) -> None:
    """Mark the open question as answered if `response` follows an external client's reply.

    Such a response can still contain the old question, which must not be reported again. Only its
    history distinguishes it from any other snapshot of the task.
    """
    record, question = change.record, change.record.machine.open_question
    if not (question and isinstance(response, TaskSnapshot)):
        return
    if record.state is TaskState.AUTH_REQUIRED:
        user_messages = [message for message in response.history if message.role == "user"]
        for message in user_messages[max(record.user_message_count, 1) :]:
            record.credential_digests += compute_credential_digests(message)
    if not response.history:
        change.request_poll(change.now + 1)  # After a reply, the state will change soon.
    elif _contains_answer(record, response):
        answer = next(message for message in reversed(response.history) if message.role == "user")
        reply_digest = compute_request_digest(Message(role="user", parts=answer.parts))
        _record_answer(change, question, reply_digest if answer.parts else None)
        record.sent_at = change.now
        change.restart_polling()


def _record_answer(change: Change, question: str, reply_digest: str | None) -> None:
    record = change.record
    record.machine.answer(question)
    record.progress_at = change.now
    if reply_digest:
        record.reply_digests[question] = reply_digest
    if len(record.reply_digests) > _MAX_REPLY_DIGESTS:
        del record.reply_digests[next(iter(record.reply_digests))]
    if record.stream:
        record.stream.not_before, record.stream.early_close_count = 0, 0


def _contains_answer(record: TaskRecord, response: TaskSnapshot) -> bool:
    """Return True if `response` has the open question, and a later user message in its history."""
    if not record.machine.is_current_status(normalize_status(response.status)):
        return False
    question_message = response.status.message
    message_ids = [message.message_id for message in response.history]
    roles = [message.role for message in response.history]
    if (
        question_message
        and question_message.message_id
        and question_message.message_id in message_ids
    ):
        return "user" in roles[message_ids.index(question_message.message_id) :]
    is_user_message_count_known = (
        record.user_message_count > 0 and record.is_reconciled and not record.partial
    )
    return is_user_message_count_known and roles.count("user") > record.user_message_count


def _get_question_key(record: TaskRecord, question_id: str) -> str:
    return question_id.removeprefix(record.build_update_id(""))
