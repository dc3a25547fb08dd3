"""The `send` command, which runs one task and prompts the user to reply to its questions."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from ...errors import DispatchUnknown, ReceiverError, StaleQuestion
from ...receiver import Receiver
from ...settings import Settings
from ...task.questions import Question
from ...task.values import StallReason, Task, Update, UpdateKind
from ...wire.models import Message, Part, TaskState
from .console import Console, ExitCode, build_task_document
from .credentials import build_agent
from .progress import Progress

_TASK_ID = "send"
_BOOLEAN_INPUTS = {"y": True, "yes": True, "n": False, "no": False}


class _TrackingError(Exception):
    """The task cannot be tracked to a terminal state."""


def run_send(arguments: Namespace, console: Console) -> ExitCode:
    agent = build_agent(arguments, console)
    text = sys.stdin.read() if arguments.text == "-" else arguments.text
    default_timeout = Settings().request_timeout
    settings = Settings(request_timeout=min(default_timeout, arguments.timeout or default_timeout))
    receiver = Receiver(store=":memory:", agents=[agent], settings=settings)
    conversation = _Conversation(receiver, console, arguments.timeout)
    try:
        conversation.run_task(agent.url, text, arguments.context_id)
        task = receiver.get(_TASK_ID)
    except KeyboardInterrupt:
        conversation.cancel_task()
        raise
    finally:
        receiver.close(timeout=0)

    if arguments.json:
        console.print_json(build_task_document(task))
    elif task.finished:
        _print_result(task, console)
    if not task.finished:
        return ExitCode.UNFINISHED
    return ExitCode.OK if task.state is TaskState.COMPLETED else ExitCode.FAILURE


class _Conversation:
    def __init__(self, receiver: Receiver, console: Console, timeout: float | None) -> None:
        self._receiver = receiver
        self._console = console
        self._timeout = timeout
        self._progress = Progress(console)
        self._last_update_id: str | None = None

    def run_task(self, url: str, text: str, context_id: str | None) -> None:
        """Send `text` and track the task until it finishes. Print the reason if tracking stops."""
        try:
            with self._progress.show_spinner("sending"):
                self._receiver.send(url, text, id=_TASK_ID, context_id=context_id)
            while question := self._wait_for_question():
                self._prompt_for_reply(question)
            return
        except DispatchUnknown:
            cause = self._receiver.explain(_TASK_ID).last_error
            reason = f"The agent may or may not have processed the message ({cause})."
        except TimeoutError:
            reason = f"The task has not finished within {self._timeout:g} s."
        except EOFError:
            reason = "No reply was sent, because standard input reached EOF."
        except _TrackingError as error:
            reason = str(error)
        remote_id = self._receiver.get(_TASK_ID).remote_id
        self._console.print_stderr(f"{reason} The remote task ID is {remote_id or 'unknown'}.")

    def cancel_task(self) -> None:
        """Request cancellation, because the store is in memory and the result would be lost."""
        with suppress(ReceiverError):
            if self._receiver.get(_TASK_ID).remote_id:
                self._console.print_stderr("\nRequesting cancellation. Press Ctrl-C again to exit.")
                self._console.print_stderr(f"The task is {self._receiver.cancel(_TASK_ID).state}.")

    def _wait_for_question(self) -> Question | None:
        """Wait for the task's next question and return it, or None once the task has finished."""
        with self._progress.show_spinner("waiting for the agent"):
            for update in self._receiver.watch(
                _TASK_ID, after=self._last_update_id, timeout=self._timeout
            ):
                self._last_update_id, question = update.id, update.task.question
                if question and question.id == update.id:
                    return question
                if update.reason is StallReason.TASK_NOT_FOUND:
                    raise _TrackingError("The agent reports that the task was not found.")
                if update.kind not in (UpdateKind.QUESTION, UpdateKind.FINISHED):
                    self._progress.set_status(_format_status(update))
        return None

    def _prompt_for_reply(self, question: Question) -> None:
        self._console.print_stderr(
            question.text or "The agent requires input, but sent no prompt text."
        )
        while True:
            self._console.print_stderr("> ", end="")
            line = sys.stdin.readline()
            if not (line and sys.stdin.isatty()):
                self._console.print_stderr(line.strip())  # No terminal echoed the input.
            if not line:
                raise EOFError
            if line.strip() and self._send_reply(question, line.strip()):
                return

    def _send_reply(self, question: Question, text: str) -> bool:
        """Send the first interpretation of `text` valid for `question`. Return False if none is."""
        for message in _generate_reply_candidates(question, text):
            try:
                with self._progress.show_spinner("replying"):
                    self._receiver.reply(_TASK_ID, message, to=question)
            except ValueError:
                continue
            except StaleQuestion:
                self._console.print_stderr(
                    "The question is no longer open; the reply was not sent."
                )
            return True
        self._console.print_stderr(
            "The reply is invalid for this question. Enter yes, no, quoted text or JSON."
        )
        return False


def _generate_reply_candidates(question: Question, text: str) -> Iterator[str | Message]:
    yield text
    with suppress(ValueError):
        normalized = text.lower().rstrip(".!")
        yield question.answer(
            _BOOLEAN_INPUTS[normalized] if normalized in _BOOLEAN_INPUTS else json.loads(text)
        )


def _format_status(update: Update) -> str:
    # Chunk text is omitted, because a secret split across two chunks would not be redacted.
    if update.kind in (UpdateKind.ARTIFACT, UpdateKind.MESSAGE):
        return "receiving the result"
    return ": ".join(filter(None, (update.reason or update.state, update.text)))


def _print_result(task: Task, console: Console) -> None:
    containers = task.artifacts or ((task.message,) if task.message else ())
    non_text_parts = [
        part for container in containers for part in container.parts if part.text is None
    ]
    for text in filter(None, (task.text, *map(_format_part, non_text_parts))):
        console.print_stdout(text)
    if task.error_message and task.error_message != task.text:
        console.print_stderr(task.error_message)
    if task.state is not TaskState.COMPLETED:
        console.print_stderr(f"The task finished in the state {task.state}.")


def _format_part(part: Part) -> str:
    if part.raw is not None:
        return (
            f"[{part.filename or 'a file'} of {len(part.raw):,} bytes; use --json for the content]"
        )
    return part.url or json.dumps(part.data, indent=2, ensure_ascii=False)
