"""The command-line argument parser."""

import math
import os
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from ...task.values import StallReason
from ...wire.models import TaskState
from .credentials import HEADERS_VARIABLE

STORE_VARIABLE = "A2A_RECEIVER_STORE"
NAMESPACE_VARIABLE = "A2A_RECEIVER_NAMESPACE"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # An unexpected argument may be a secret, so the message omits its value.
        message = re.sub(
            r"(invalid choice|unrecognized arguments): .*?(?= \(choose|$)",
            r"\1",
            message,
            flags=re.S,
        )
        raise ValueError(f"{message}; see `{self.prog} --help`")


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    """Return the parsed `argv`, or raise `ValueError` if it is invalid."""
    parser = _Parser(
        prog="a2a-receiver",
        description="Test an A2A agent, or administer the tasks in a receiver's store.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("a2a-receiver"))
    _add_json_option(parser)
    _add_store_options(parser)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add_command(name: str, description: str, *, uses_store: bool = True) -> ArgumentParser:
        subparser = subparsers.add_parser(
            name, help=description, description=description, allow_abbrev=False
        )
        _add_json_option(subparser)
        (_add_store_options if uses_store else _add_agent_options)(subparser)
        return subparser

    def add_task_command(name: str, description: str) -> ArgumentParser:
        subparser = add_command(name, description)
        subparser.add_argument("id", metavar="ID", help="the task ID")
        return subparser

    check_parser = add_command(
        "check", "Test the connection to an agent without sending a task.", uses_store=False
    )
    check_parser.add_argument(
        "--timeout",
        type=_parse_seconds,
        default=10,
        metavar="SECONDS",
        help="the timeout of each request (default: 10)",
    )
    send_parser = add_command(
        "send", "Send a task, prompt for replies, and print its result.", uses_store=False
    )
    send_parser.add_argument(
        "text", metavar="TEXT", help="the message, or - to read standard input"
    )
    send_parser.add_argument("--context-id", metavar="ID", help="continue an existing context")
    send_parser.add_argument(
        "--timeout",
        type=_parse_seconds,
        metavar="SECONDS",
        help="the timeout for each question or result",
    )
    add_command("stats", "Print task, handler and worker statistics.")
    _add_filter_options(add_command("tasks", "List tasks, newest first."))
    add_task_command("show", "Print a task's diagnosis and timeline.")
    skip_parser = add_task_command("skip", "Skip the update on which the handler fails or hangs.")
    skip_parser.add_argument(
        "--through", metavar="UPDATE", help="skip up to and including this update"
    )
    redeliver_parser = add_task_command(
        "redeliver", "Deliver a task's updates to the handler again."
    )
    redeliver_parser.add_argument("--start", metavar="UPDATE", help="the first update to redeliver")
    add_task_command("resend", "Resend a message with an unknown outcome. It may then run twice.")
    add_task_command("abandon", "Mark a task as failed, and prevent reuse of its ID.")
    add_command("migrate", "Create or upgrade the store's tables.")

    defaults = Namespace(
        json=False,
        store=os.environ.get(STORE_VARIABLE),
        namespace=os.environ.get(NAMESPACE_VARIABLE) or None,
    )
    return parser.parse_args(argv, defaults)


# These options are accepted before or after the command. They default to SUPPRESS, because a
# subparser's default would overwrite a value passed before the command.
def _add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", default=SUPPRESS, help="print JSON")


def _add_store_options(parser: ArgumentParser) -> None:
    help_text = f"a SQLite file or a postgresql:// URL (default: ${STORE_VARIABLE})"
    parser.add_argument("--store", default=SUPPRESS, help=help_text)
    help_text = f"the receiver's namespace (default: ${NAMESPACE_VARIABLE})"
    parser.add_argument("--namespace", default=SUPPRESS, help=help_text)


def _add_agent_options(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the agent's base URL or card URL")
    help_text = f'"Name: value", or @FILE with one per line; merged with ${HEADERS_VARIABLE}'
    parser.add_argument("-H", "--header", action="append", default=[], help=help_text)
    parser.add_argument(
        "--extension", action="append", default=[], metavar="URI", help="an extension to request"
    )
    parser.add_argument(
        "--cacert", metavar="FILE", help="the CA certificate to trust, in PEM format"
    )
    parser.add_argument(
        "--cert", metavar="FILE", help="a client certificate and its key, in PEM format"
    )


def _add_filter_options(parser: ArgumentParser) -> None:
    states, stall_reasons = list(map(str, TaskState)), list(map(str, StallReason))
    parser.add_argument("--state", choices=states, metavar="STATE", help=", ".join(states))
    parser.add_argument("--agent", metavar="URL")
    parser.add_argument(
        "--label", type=_parse_label, action="append", default=[], metavar="NAME=VALUE"
    )
    help_text = f"stalled for any reason, or for one of {', '.join(stall_reasons)}"
    parser.add_argument(
        "--stalled", nargs="?", const=True, choices=stall_reasons, metavar="REASON", help=help_text
    )
    parser.add_argument(
        "--before", metavar="ID", help="the ID of the last task of the previous page"
    )
    parser.add_argument(
        "--limit", type=_parse_count, default=50, metavar="N", help="the page size (default: 50)"
    )


def _parse_label(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise ArgumentTypeError("must have the format NAME=VALUE")
    return name, value


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,11}", text):
        raise ArgumentTypeError("must be a positive integer")
    return int(text)


def _parse_seconds(text: str) -> float:
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and 0 < float(text) < math.inf):
        raise ArgumentTypeError("must be a positive number of seconds")
    return float(text)
