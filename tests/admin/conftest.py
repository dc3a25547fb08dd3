import json
from contextlib import suppress
from typing import NamedTuple

import pytest

from a2a_receiver.admin import Admin
from a2a_receiver.admin.cli.main import main
from a2a_receiver.testing import Harness

from ..support.pushes import Webhook


class FakeApplication:
    """An application whose handler raises on `failing_text` and runs `callbacks` by update text."""

    def __init__(self, store, settings=None):
        self.delivered_texts, self.failing_text, self.callbacks = [], None, {}
        self.harness = Harness(self.on_update, store=store, settings=settings)
        # `Admin` uses the real clock, so the harness's timestamps must be in the past.
        self.harness.sleep(-600)
        self.agent = self.harness.agent()

    def on_update(self, update):
        self.callbacks.pop(update.text, lambda: None)()
        if update.text == self.failing_text:
            raise LookupError("no such customer")
        self.delivered_texts.append(update.text)

    def start_task(self, id, *status_texts):
        webhook = Webhook(self.harness, self.agent, id)
        self.run_worker()
        self.delivered_texts.clear()
        for text in status_texts:
            webhook.remote.work(text)
        return webhook

    def run_worker(self, seconds=0):
        with suppress(LookupError):
            self.harness.advance(seconds)

    def advance_past_real_time(self):
        """Advance the harness clock past the real time, and run the due jobs."""
        self.harness.sleep(700)
        self.run_worker()


@pytest.fixture
def application(store):
    application = FakeApplication(store)
    with application.harness:
        yield application


@pytest.fixture
def admin(store):
    with Admin(store) as admin:
        yield admin


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """A function that runs `a2a-receiver` in this process and returns a `CommandResult`."""
    for name in ("STORE", "NAMESPACE", "HEADERS"):
        monkeypatch.delenv(f"A2A_RECEIVER_{name}", raising=False)

    def run_command(*arguments):
        return CommandResult(main(list(map(str, arguments))), *capsys.readouterr())

    return run_command
