"""Code shared by the agents in this directory. Each runs as `python NAME_agent.py PORT LOG_FILE`.

A script replaces the model. The first word of a task's text selects the behaviour:

    answer     returns "Paris"
    slow N     returns "Paris" after N seconds
    fail       raises
    approve    asks before it pays the rent, and returns "paid" or "declined"
    both       asks about the rent and the gas in one question, and returns a result for each
    twice      asks about the rent, then about the gas, and returns the result for the gas
    ask        asks "Which city?", and returns the answer

The last four are for frameworks that support questions. `run TEXT` is appended to LOG_FILE when a
task starts, and `paid BILL for TEXT` when the tool runs.

This module uses only the standard library, because each agent has a separate environment.
"""

import os
import signal
import sys
import time

PORT, LOG_FILE = int(sys.argv[1]), os.path.abspath(sys.argv[2])
MAX_LIFETIME_SECONDS = 900

signal.alarm(MAX_LIFETIME_SECONDS)  # Terminates an orphaned agent process.


def append_log_line(line):
    with open(LOG_FILE, "a") as file:
        print(line, file=file)


def run_task(text):
    """Log the task's start, raise or sleep as `text` specifies, and return the default result."""
    append_log_line(f"run {text}")
    match text.split():
        case ["fail", *_]:
            raise RuntimeError("The model failed")
        case ["slow", seconds, *_]:
            time.sleep(float(seconds))
    return "Paris"


def record_payment(bill, text):
    """Log the payment of `bill`, the side effect that requires approval."""
    append_log_line(f"paid {bill} for {text}")
    return "paid"


def list_due_bills(text, answered_count):
    """Return the bills that need approval next, after `answered_count` bills were answered."""
    match text.split()[0], answered_count:
        case "approve" | "twice", 0:
            return ["rent"]
        case "twice", 1:
            return ["gas"]
        case "both", 0:
            return ["rent", "gas"]
    return []
