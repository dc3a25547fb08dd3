"""Subprocess pools, and this process's resource usage from Linux's /proc."""

import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path


def create_process_pool(process_count=1):
    spawn_context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(process_count, spawn_context, initializer=logging.disable)


def run_in_subprocess(function, *arguments):
    with create_process_pool() as pool:
        return pool.submit(function, *arguments).result()


def _read_status_field(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def get_memory_mb(field="VmRSS"):
    """Return the resident set size in MB, or its peak if `field` is "VmHWM"."""
    return _read_status_field(field) / 1024


def count_threads():
    return _read_status_field("Threads")


def count_sockets():
    socket_count = 0
    for descriptor_path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            socket_count += os.readlink(descriptor_path).startswith("socket:")
    return socket_count
