from types import SimpleNamespace

import pytest

from a2a_receiver.testing import Harness

from ..support.pushes import TOKEN_HEADER, Webhook, build_status_body


def test_log_records_have_all_fields_and_no_secrets(caplog):
    def on_update(update):
        if update.attempt == 1:
            raise LookupError

    with Harness(on_update) as harness:
        agent = harness.agent("https://agent.test/a")
        webhook = Webhook(harness, SimpleNamespace(url=f"{agent.url}?key=SECRET", task=agent.task))
        webhook.post(build_status_body(), {TOKEN_HEADER: "wrong"})
        harness.receiver.handle(32 * "0", {}, b"")
        with harness.store_down():
            webhook.post(build_status_body())
        agent.go_down()
        with pytest.raises(LookupError):
            harness.advance(minutes=30)

    library_records = [record for record in caplog.records if record.name == "a2a_receiver"]
    assert {f"{record.task_id} {record.agent} {record.reason}" for record in library_records} == {
        "t https://agent.test/a bad_token",
        "None None unknown_binding",
        "t https://agent.test/a store_unavailable",
        "t https://agent.test/a handler_error",
        "t https://agent.test/a agent_unreachable",
    }
    assert "SECRET" not in repr([vars(record) for record in library_records])
