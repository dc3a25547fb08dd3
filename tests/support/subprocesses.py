"""Opening one store from several processes simultaneously."""

import subprocess
import sys


def open_concurrently(script, store, process_count):
    """Run `script` in `process_count` processes, and return their exit codes.

    `script` must print a line when it is ready, and then read a line before it opens `store`.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", script, store]
    processes = [subprocess.Popen(command, **pipes) for _ in range(process_count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    return [process.communicate() and process.returncode for process in processes]
