"""Run many schedules: `python -m tests.simulation [count] [first_seed] [processes]`."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor

from .schedule import find_violation

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int, nargs="?", default=20_000)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("processes", type=int, nargs="?")
    arguments = parser.parse_args()
    violation_count = 0
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    with ProcessPoolExecutor(arguments.processes) as pool:
        for violation in filter(None, pool.map(find_violation, seeds, chunksize=25)):
            violation_count += 1
            print(violation, flush=True)
    print(f"{arguments.count} schedules, {violation_count} violations")
    sys.exit(violation_count > 0)
