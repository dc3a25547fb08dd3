"""The store commands. Each calls one `Admin` method and prints its result as text or JSON."""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import groupby

from ...redaction import redact_url
from ...store.schema import FORMAT
from ...task.values import UpdateKind
from ..admin import Admin
from ..results import Backlog, HandlerTrouble, Step
from .console import (
    Console,
    ExitCode,
    build_report_document,
    build_stats_document,
    build_task_document,
    format_relative_time,
)

_MAX_TEXT_WIDTH = 60
_MAX_AGENT_ROWS = 20


def run_tasks(admin: Admin, arguments: Namespace, console: Console) -> ExitCode:
    tasks = admin.tasks(
        state=arguments.state,
        agent=arguments.agent,
        labels=dict(arguments.label),
        stalled=arguments.stalled,
        before=arguments.before,
        limit=arguments.limit + 1,
    )
    page, now = tasks[: arguments.limit], datetime.now(UTC)
    if arguments.json:
        console.print_json(list(map(build_task_document, page)))
    elif page:
        rows = (
            (
                task.id,
                task.state,
                task.stalled or task.failure_reason,
                format_relative_time(task.updated_at, now),
                redact_url(task.agent),
                _format_labels(task.labels),
            )
            for task in page
        )
        console.print_table([("ID", "STATE", "REASON", "UPDATED", "AGENT", "LABELS"), *rows])
    else:
        console.print_stderr("No task matches.")
    if len(tasks) > len(page) and not arguments.json:
        last_id = shlex.quote(page[-1].id)
        console.print_stderr(f"More tasks match. For the next page, add --before {last_id}")
    return ExitCode.OK


def run_show(admin: Admin, arguments: Namespace, console: Console) -> ExitCode:
    report = admin.show(arguments.id)
    if arguments.json:
        console.print_json(build_report_document(report))
        return ExitCode.OK
    task, explanation, now = report.task, report.explanation, report.at
    attributes = {
        "State": task.state,
        "Stalled": task.stalled,
        "Failure": task.failure_reason,
        "Question": task.question and task.question.text,
        "Agent": redact_url(task.agent),
        "Remote ID": task.remote_id,
        "Labels": _format_labels(task.labels),
        "Created": format_relative_time(task.created_at, now),
        "Webhook": task.binding_state,
        "Last push": format_relative_time(explanation.last_push, now),
        "Last poll": format_relative_time(explanation.last_poll, now),
        "Next poll": explanation.next_poll and format_relative_time(explanation.next_poll, now),
        "Last rejection": explanation.last_refusal,
        "Last error": explanation.last_error,
        "Deferred pushes": explanation.held_pushes,
        "Undelivered": explanation.undelivered_updates,
        "Handler": report.handler and _format_handler_failure(report.handler, now),
    }
    console.print_stdout(f"{console.format_line(explanation.summary)}\n")
    console.print_table((name, str(value)) for name, value in attributes.items() if value)
    if report.timeline:
        console.print_stdout()
        _print_timeline(report.timeline, now, console)
    return ExitCode.OK


def run_stats(admin: Admin, arguments: Namespace, console: Console) -> ExitCode:
    stats = admin.stats()
    exit_code = ExitCode.OK if stats.is_healthy else ExitCode.FAILURE
    if arguments.json:
        console.print_json(build_stats_document(stats))
        return exit_code
    now = stats.at
    undelivered = _format_backlog(stats.undelivered, now) if stats.has_handler else "no handler"
    console.print_table(
        [
            ("Health", "healthy" if stats.is_healthy else "unhealthy"),
            ("Tasks", f"{sum(stats.by_state.values()):,}"),
            ("Last heartbeat", format_relative_time(stats.worker_seen_at, now)),
            ("Overdue jobs", _format_backlog(stats.overdue, now)),
            ("Undelivered updates", undelivered),
            ("Failing deliveries", _format_backlog(stats.troubled, now)),
        ]
    )
    agents = list(stats.by_agent.items())
    if other_agents := agents[_MAX_AGENT_ROWS:]:
        agents[_MAX_AGENT_ROWS:] = [
            (f"{len(other_agents):,} others", sum(count for _, count in other_agents))
        ]
    tables: dict[tuple[str, str], Sequence[Sequence[object]]] = {
        ("STATE", "TASKS"): list(stats.by_state.items()),
        ("STALL", "TASKS"): list(stats.by_stall.items()),
        ("AGENT", "TASKS"): agents,
        ("TASK", "HANDLER"): [
            (failure.task_id, _format_handler_failure(failure, now)) for failure in stats.handlers
        ],
    }
    for headings, rows in tables.items():
        if rows:
            console.print_stdout()
            console.print_table([headings, *rows])
    return exit_code


def run_skip(admin: Admin, arguments: Namespace, console: Console) -> ExitCode:
    steps = admin.skip(arguments.id, through=arguments.through)
    return _print_affected_steps("Skipped", steps, arguments, console)


def run_redeliver(admin: Admin, arguments: Namespace, console: Console) -> ExitCode:
    steps = admin.redeliver(arguments.id, start=arguments.start)
    return _print_affected_steps("Requeued", steps, arguments, console)


def run_resend(admin: Admin, arguments: Namespace, console: Console) -> ExitCode:
    task = admin.resend_message(arguments.id)
    if arguments.json:
        console.print_json(build_task_document(task))
    elif task.stalled == "dispatch_unknown":
        console.print_stdout(f"A worker will resend the message of {task.id!r}.")
    else:
        summary = admin.show(task.id).explanation.summary
        console.print_stdout(f"There is no message to resend. {summary}")
    return ExitCode.OK


def run_abandon(admin: Admin, arguments: Namespace, console: Console) -> ExitCode:
    task = admin.abandon(arguments.id)
    if arguments.json:
        console.print_json(build_task_document(task))
    else:
        console.print_stdout(
            f"Abandoned {task.id!r}. The agent was not notified and may still run it."
        )
    return ExitCode.OK


def run_migrate(admin: Admin, arguments: Namespace, console: Console) -> ExitCode:
    admin.migrate()
    if arguments.json:
        console.print_json({"format": FORMAT})
    else:
        console.print_stdout(f"The store is ready, in format {FORMAT}.")
    return ExitCode.OK


def _print_affected_steps(
    verb: str, steps: Sequence[Step], arguments: Namespace, console: Console
) -> ExitCode:
    if arguments.json:
        console.print_json(steps)
    else:
        console.print_stdout(f"{verb} {_format_count(len(steps), 'update')} of {arguments.id!r}:\n")
        _print_timeline(steps, datetime.now(UTC), console, with_delivery=False)
    return ExitCode.OK


def _print_timeline(
    steps: Sequence[Step], now: datetime, console: Console, *, with_delivery: bool = True
) -> None:
    """Print `steps` as a table. Consecutive artifact chunks are collapsed into one row."""
    rows = [["UPDATE", "TIME", "KIND", "STATE", "SOURCE", "DELIVERED", "TEXT"]]
    groups = groupby(
        steps, lambda step: (step.kind is UpdateKind.ARTIFACT or step.id, step.is_delivered)
    )
    for _, group in groups:
        step, *collapsed_steps = group
        kind = f"{step.kind} (+{len(collapsed_steps):,})" if collapsed_steps else step.kind
        delivered = "yes" if step.is_delivered else "no"
        text = console.format_line(step.text, _MAX_TEXT_WIDTH)
        relative_time = format_relative_time(step.at, now)
        rows.append([step.id, relative_time, kind, step.state, step.source, delivered, text])
    console.print_table(row if with_delivery else row[:-2] + row[-1:] for row in rows)


def _format_handler_failure(failure: HandlerTrouble, now: datetime) -> str:
    details = [_format_count(failure.attempts, "attempt")]
    if failure.hanging_since:
        details.append(f"hanging since {format_relative_time(failure.hanging_since, now)}")
    elif not failure.error:
        details.append("a process stopped during an attempt")
    if failure.retry_at:
        details.append(f"next due {format_relative_time(failure.retry_at, now)}")
    if failure.error:
        details.append(f"last raised {failure.error}")
    return ", ".join(details)


def _format_backlog(backlog: Backlog, now: datetime) -> str:
    if not backlog.count:
        return "none"
    bound = "" if backlog.is_exact else "at least "
    age = format_relative_time(backlog.oldest, now)
    return f"{bound}{backlog.count:,}, the oldest from {bound}{age}"


def _format_labels(labels: dict[str, str]) -> str | None:
    return ", ".join(f"{name}={value}" for name, value in labels.items()) or None


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
