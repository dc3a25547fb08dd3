import io
import json
import os
import pty
import re
import signal
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import trustme

from ..agent.test_tls_and_proxies import create_tls_context
from ..package.conftest import example_agent  # noqa: F401
from ..support.stub_agent import (
    build_ok_responder,
    build_status_responder,
    build_task_responder,
    run_stub_agent,
)
from .test_store_commands import CONTROL_SEQUENCES, is_output_printable


def build_message_response(state, *parts):
    message = {"messageId": "m", "role": "agent", "parts": list(parts)}
    return build_ok_responder(
        {"result": {"id": "task-1", "status": {"state": state, "message": message}}}
    )


def respond_in_sequence(*responses):
    """Return a responder that selects from `responses` by the number of messages received."""
    return lambda server: responses[len(list_sent_messages(server)) - 1](server)


def list_sent_messages(server):
    requests = map(json.loads, server.request_bodies)
    return [
        request["params"]["message"] for request in requests if request["method"] == "message/send"
    ]


@contextmanager
def run_in_terminal(*arguments):
    """Run the CLI on a pseudoterminal. Yield the process and functions to read and write it."""
    master_fd, slave_fd = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
    argv = [sys.executable, "-m", "a2a_receiver", *arguments]

    def read_until(text):
        output = b""
        with suppress(OSError):
            while text.encode() not in output:
                output += os.read(master_fd, 4096)
        assert text in output.decode()
        return output.decode()

    with subprocess.Popen(argv, env=os.environ | {"TERM": "xterm"}, **streams) as process:
        os.close(slave_fd)
        try:
            yield process, read_until, lambda text: os.write(master_fd, text.encode())
        finally:
            process.kill()
            os.close(master_fd)


def test_check_and_interactive_send_succeed(run_cli, example_agent):  # noqa: F811
    result = run_cli("check", example_agent)
    assert result.exit_code == 0
    for expected_text in ("Report writer", "JSONRPC 1.0", "yes, signed", "(ES256)", "Ready."):
        assert expected_text in result.stdout

    arguments = "send", example_agent, "Write the report"
    with run_in_terminal(*arguments) as (process, read_until, write_input):
        output = read_until("Include Q4?\r\n> ")
        assert re.search(r"\r\x1b\[K. \d+ s working", output)
        write_input("yes\n")
        read_until("Revenue is up 12%.")
        assert process.wait() == 0


def test_sigint_requests_cancellation(agent):
    agent.responders["rpc"] = lambda server: build_task_responder(
        "canceled" if b"tasks/cancel" in b"".join(server.request_bodies) else "working"
    )(server)
    with run_in_terminal("send", agent.url, "Do it") as (process, read_until, _):
        read_until("s working")
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in read_until("The task is canceled.")
        assert process.wait() == 130


def test_approval_prompt_repeats_until_input_is_valid(run_cli, agent, monkeypatch):
    approval = {"id": "call-1", "name": "adk_request_confirmation", "args": {}}
    question_response = build_message_response(
        "input-required", {"data": approval, "metadata": {"adk_type": "function_call"}}
    )
    agent.responders["rpc"] = respond_in_sequence(
        question_response, build_message_response("completed", {"text": "Paid."})
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("\nperhaps\nYes\n"))
    result = run_cli("send", agent.url, "Pay")
    assert (result.exit_code, result.stdout) == (0, "Paid.\n")
    assert "Enter yes, no, quoted text or JSON" in result.stderr
    assert list_sent_messages(agent)[1]["parts"][0]["data"]["response"] == {"confirmed": True}


@pytest.mark.parametrize(
    ("response", "exit_code", "expected_text"),
    [
        (build_message_response("completed", {"data": {"total": 7}}), 0, '"total": 7'),
        (build_message_response("failed", {"text": "Out of stock"}), 1, "Out of stock"),
        (build_status_responder(401), 4, "HTTP 401"),
        (build_status_responder(500), 6, "may or may not have processed"),
        (
            build_task_responder("working"),
            6,
            "not finished within 1 s. The remote task ID is task-1",
        ),
        (
            build_message_response("input-required", {"text": "Which?"}),
            6,
            "standard input reached EOF",
        ),
    ],
)
def test_send_exit_code_matches_outcome(
    run_cli, agent, monkeypatch, response, exit_code, expected_text
):
    monkeypatch.setattr("sys.stdin", io.StringIO("Do it"))
    agent.responders["rpc"] = response
    result = run_cli("send", agent.url, "-", "--timeout", 1)
    assert result.exit_code == exit_code and expected_text in result.stdout + result.stderr
    assert [message["parts"][0]["text"] for message in list_sent_messages(agent)] == ["Do it"]


@pytest.mark.parametrize("format_options", [[], ["--json"]])
def test_output_redacts_secrets_and_escapes_control_characters(
    run_cli, agent, monkeypatch, tmp_path, format_options
):
    echoed_text = (
        f"s3cret-token s3cret-file s3cret-cookie s3cret/query s3cret%2Fquery {CONTROL_SEQUENCES}"
    )
    monkeypatch.setenv("A2A_RECEIVER_HEADERS", "Cookie: a=1; session=s3cret-cookie")
    (file := tmp_path / "headers").write_text("X-Key: s3cret-file\n")
    options = ["-H", "Authorization: Bearer s3cret-token", "-H", f"@{file}", *format_options]
    url = f"{agent.url}?key=s3cret%2Fquery"
    agent.responders["card"] = build_ok_responder(
        {"name": echoed_text, "url": "/?key=s3cret%2Fquery"}
    )
    for response in (
        build_message_response(
            "completed", {"text": echoed_text}, {"data": {echoed_text: echoed_text}}
        ),
        build_message_response("input-required", {"text": echoed_text}),
        build_status_responder(401, echoed_text.encode()),
    ):
        agent.responders["rpc"] = response
        monkeypatch.setattr("sys.stdin", io.StringIO())
        for result in (run_cli("check", url, *options), run_cli("send", url, "Do it", *options)):
            output = result.stdout + result.stderr
            assert "[redacted]" in output and "s3cret" not in output
            assert is_output_printable(result)


def test_headers_are_sent_and_invalid_header_is_not_printed(run_cli, agent, monkeypatch):
    received_headers = []
    monkeypatch.setattr(
        agent.RequestHandlerClass,
        "do_POST",
        lambda handler: (received_headers.append(handler.headers), handler.answer("rpc")),
    )
    monkeypatch.setenv("A2A_RECEIVER_HEADERS", "X-Key: old\nX-Tenant: north")
    run_cli("check", agent.url, "-H", "x-key: new")
    assert received_headers[0].get_all("X-Key") == ["new"]
    assert received_headers[0]["X-Tenant"] == "north"
    for header in ("Bearer s3cret", "X-Key: s3cret\x00", "@missing"):
        result = run_cli("check", agent.url, "-H", header)
        assert result.exit_code == 2 and "s3cret" not in result.stderr


CARD_WITH_JWKS = {"url": "/", "securitySchemes": {"push": {"jwksUri": "/jwks"}}}
CARD_WITH_REQUIRED_EXTENSION = {
    "url": "/",
    "capabilities": {"extensions": [{"uri": "urn:pay", "required": True}]},
}


@pytest.mark.parametrize(
    ("responses", "exit_code", "expected_text"),
    [
        (
            {"rpc": build_ok_responder({"error": {"code": -32001, "message": "No such task"}})},
            0,
            "by push and",
        ),
        ({"card": build_status_responder(404)}, 4, "no agent card"),
        ({"rpc": build_status_responder(403)}, 1, "credentials are missing or were rejected"),
        ({"rpc": build_status_responder(502)}, 1, "endpoint is unavailable"),
        ({"card": build_ok_responder(CARD_WITH_JWKS)}, 1, "no usable key"),
        ({"card": build_ok_responder(CARD_WITH_REQUIRED_EXTENSION)}, 1, "--extension urn:pay"),
    ],
)
def test_check_reports_problems_without_sending_task(
    run_cli, agent, responses, exit_code, expected_text
):
    agent.responders |= responses
    result = run_cli("check", agent.url)
    assert result.exit_code == exit_code and expected_text in result.stdout + result.stderr
    assert list_sent_messages(agent) == []


def test_send_supports_private_ca_and_client_certificate(run_cli, tmp_path):
    authority, cacert, cert = trustme.CA(), tmp_path / "ca.pem", tmp_path / "client.pem"
    authority.cert_pem.write_to_path(cacert)
    authority.issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path(cert)
    with run_stub_agent(
        tls=create_tls_context(authority, ssl.Purpose.CLIENT_AUTH, "127.0.0.1")
    ) as agent:
        agent.responders["rpc"] = build_message_response(
            "completed", {"kind": "text", "text": "Done"}
        )
        send_arguments = "send", agent.url, "Hi", "--cacert", str(cacert)
        assert run_cli(*send_arguments).exit_code == 4
        result = run_cli(*send_arguments, "--cert", str(cert))
        assert (result.exit_code, result.stdout) == (0, "Done\n")
        assert "cannot be loaded" in run_cli(*send_arguments, "--cert", str(cacert)).stderr
