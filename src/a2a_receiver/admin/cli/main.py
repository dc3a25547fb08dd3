"""Runs one command, and converts an exception to a one-line message and an exit code."""

import io
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from ...errors import NotApplicable, ReceiverError, UnknownTask
from ...log import logger
from ..admin import Admin
from . import store
from .check import run_check
from .console import Console, ExitCode
from .options import STORE_VARIABLE, parse_arguments
from .send import run_send

_AGENT_COMMANDS = {"check": run_check, "send": run_send}
_STORE_COMMANDS = {
    "tasks": store.run_tasks,
    "show": store.run_show,
    "stats": store.run_stats,
    "skip": store.run_skip,
    "redeliver": store.run_redeliver,
    "resend": store.run_resend,
    "abandon": store.run_abandon,
    "migrate": store.run_migrate,
}
_EXIT_CODES: dict[type[Exception], ExitCode] = {
    UnknownTask: ExitCode.UNKNOWN_TASK,
    NotApplicable: ExitCode.NOT_APPLICABLE,
    ReceiverError: ExitCode.UNAVAILABLE,
    ImportError: ExitCode.UNAVAILABLE,  # The extra for PostgreSQL is missing.
    OSError: ExitCode.UNAVAILABLE,
    ValueError: ExitCode.USAGE,
}
_NULL_HANDLER = logging.NullHandler()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return the exit code."""
    console = Console()
    # Without a handler, `logging` prints warnings to standard error, bypassing redaction.
    logger.addHandler(_NULL_HANDLER)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_code = _run_command(parse_arguments(argv), console)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        # Python flushes both streams at exit, which would raise BrokenPipeError again.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return ExitCode.BROKEN_PIPE
    except tuple(_EXIT_CODES) as error:
        console.print_stderr(f"a2a-receiver: {console.format_line(error)}")
        return next(
            code for error_type, code in _EXIT_CODES.items() if isinstance(error, error_type)
        )
    return exit_code


def _run_command(arguments: Namespace, console: Console) -> ExitCode:
    if arguments.command in _AGENT_COMMANDS:
        return _AGENT_COMMANDS[arguments.command](arguments, console)
    if not arguments.store:
        raise ValueError(f"no store is specified; pass --store or set {STORE_VARIABLE}")
    with Admin(arguments.store, arguments.namespace) as admin:
        return _STORE_COMMANDS[arguments.command](admin, arguments, console)
