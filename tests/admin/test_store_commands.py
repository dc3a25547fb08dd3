import os
import subprocess
import sys

import pytest

from a2a_receiver import Task

CONTROL_SEQUENCES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\x08\x7f\u202eevil\u2066\u2028"


@pytest.fixture
def store(tmp_path, run_cli, monkeypatch):
    monkeypatch.setenv("A2A_RECEIVER_STORE", path := str(tmp_path / "tasks.db"))
    return path


def is_output_printable(result):
    return (result.stdout + result.stderr).replace("\n", "").isprintable()


def test_commands_diagnose_and_recover_failing_handler(application, run_cli):
    application.failing_text = "two"
    application.start_task("order-17", "one", "two", "three")
    application.run_worker(4)
    stats_result, show_result = run_cli("stats"), run_cli("show", "order-17")
    assert (stats_result.exit_code, show_result.exit_code) == (1, 0)
    assert "Undelivered updates  2, the oldest from 10 min ago" in stats_result.stdout
    for result in (stats_result, show_result):
        assert "3 attempts" in result.stdout and "LookupError 'no such customer'" in result.stdout
    assert run_cli("stats", "--json").json["handlers"][0]["task_id"] == "order-17"

    assert run_cli("skip", "order-17").stdout.startswith("Skipped 1 update of 'order-17'")
    assert run_cli("skip", "order-17").exit_code == 5
    application.advance_past_real_time()
    assert run_cli("stats").exit_code == 0
    assert [step["text"] for step in run_cli("--json", "redeliver", "order-17").json] == [
        *("", "one", "two", "three")
    ]
    assert Task.from_json(run_cli("abandon", "order-17", "--json").stdout).state == "failed"


def test_tasks_are_filtered_paged_and_aligned(application, run_cli):
    for id in ("a", "注文 b", "c"):
        application.harness.receiver.send(
            application.agent.url, "Do it", id=id, labels={"shop": id[-1]}
        )
    page = run_cli("tasks", "--limit", 2)
    assert page.stdout.splitlines() == [
        "ID      STATE      REASON  UPDATED     AGENT                 LABELS",
        "c       submitted  -       10 min ago  https://agent-1.test  shop=c",
        "注文 b  submitted  -       10 min ago  https://agent-1.test  shop=b",
    ]
    assert page.stderr.endswith("--before '注文 b'\n")
    for filter_options in (("--before", "注文 b"), ("--label", "shop=a")):
        assert [task["id"] for task in run_cli("tasks", *filter_options, "--json").json] == ["a"]
    assert run_cli("tasks", "--stalled") == (0, "", "No task matches.\n")
    assert run_cli("--namespace", "other", "tasks", "--json").json == []


def test_control_characters_in_agent_text_are_escaped(application, run_cli):
    application.failing_text = CONTROL_SEQUENCES
    webhook = application.start_task("t", CONTROL_SEQUENCES)
    webhook.remote.ask(CONTROL_SEQUENCES)
    application.run_worker()
    assert r"\x1b[2J" in run_cli("show", "t").stdout
    assert run_cli("show", "t", "--json").json["timeline"][1]["text"] == CONTROL_SEQUENCES
    for arguments in (
        ["show", "t"],
        ["show", "t", "--json"],
        ["show", CONTROL_SEQUENCES],
        ["skip", "t"],
    ):
        assert is_output_printable(run_cli(*arguments))


def test_agent_url_query_is_never_printed(application, run_cli):
    application.harness.receiver.send(f"{application.agent.url}?key=s3cret-key", "Do it", id="t")
    for arguments in (["tasks"], ["stats"], ["show", "t"], ["abandon", "t"]):
        for format_options in ([], ["--json"]):
            stdout = run_cli(*arguments, *format_options).stdout
            assert stdout and "s3cret" not in stdout


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_error"),
    [
        (["show", "nothing"], 3, "task 'nothing' is unknown"),
        (["stats", "--store", "missing.db"], 4, "there is no store at"),
        (["stats", "--store", ""], 2, "no store is specified; pass --store"),
        (["stats", "--store", "mysql://me:s3cret@db/x"], 2, "store must be"),
        (["tasks", "--state", "asleep"], 2, "choose from"),
        (["tasks", "--limit", "0"], 2, "positive"),
        (["tasks", "--label", "shop"], 2, "NAME=VALUE"),
        (["stats", "postgresql://me:s3cret@db/x"], 2, "unrecognized arguments"),
        (["-H", "Key:s3cret", "check"], 2, "invalid choice"),
        ([], 2, "--help"),
    ],
)
def test_error_prints_one_line_and_sets_exit_code(
    store, run_cli, arguments, exit_code, expected_error
):
    assert run_cli("migrate").exit_code == 0
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (exit_code, "", 1)
    assert expected_error in result.stderr and "s3cret" not in result.stderr


def test_broken_pipe_exits_141_without_error_message(store):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    arguments = [sys.executable, "-m", "a2a_receiver", "migrate"]
    result = subprocess.run(arguments, stdout=write_fd, stderr=subprocess.PIPE)
    os.close(write_fd)
    assert (result.returncode, result.stderr) == (141, b"")
