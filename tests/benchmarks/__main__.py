"""Print the tables of docs/performance.md: `python -m tests.benchmarks [PART[.CASE] ...]`."""

import importlib
import logging
import signal
import sys
import time

PARTS = "ratios tasks scale latency stress growth interfaces sizes admin".split()

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the servers on SIGTERM.
    logging.getLogger("a2a_receiver").addHandler(logging.NullHandler())
    for name in sys.argv[1:] or PARTS:
        part, _, case = name.partition(".")
        module, started_at = importlib.import_module(f"{__package__}.{part}"), time.monotonic()
        module.main(*([[getattr(module, case)]] if case else []))
        print(f"\n{name} took {time.monotonic() - started_at:.0f} s", file=sys.stderr)
