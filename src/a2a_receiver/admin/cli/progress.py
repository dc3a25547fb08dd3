"""The progress indicator of the `send` command."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .console import Console

_FRAME_INTERVAL = 0.1
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    """Redraws one status line on a terminal. Otherwise, prints one line per status change."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._text = ""

    def set_status(self, text: str) -> None:
        if text != self._text and not self._is_terminal:
            self._console.print_stderr(self._console.format_line(text))
        self._text = text

    @contextmanager
    def show_spinner(self, text: str) -> Iterator[None]:
        """Animate a spinner with the status `text` during the `with` block, then clear the line."""
        self.set_status(text)
        stop_event = threading.Event()
        thread = threading.Thread(target=self._draw_spinner, args=(stop_event,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def _draw_spinner(self, stop_event: threading.Event) -> None:
        if not self._is_terminal:
            return
        started_at, frames = time.monotonic(), itertools.cycle("|/-\\")
        while not stop_event.is_set():
            max_width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
            text = f"{next(frames)} {time.monotonic() - started_at:.0f} s {self._text}"
            line = self._console.format_line(text, max_width)
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
            stop_event.wait(_FRAME_INTERVAL)
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
