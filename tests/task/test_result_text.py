"""`Task.text` and `Task.error_message`, for the places in which agents put their answer."""

import json
import pickle
from datetime import date

import pytest
from pydantic import BaseModel, ValidationError

from a2a_receiver import Message, Question
from a2a_receiver.admin import Admin
from a2a_receiver.task.questions import convert_reply
from a2a_receiver.testing import Harness


def attach_task(harness, state="completed", status_text=None, **fields):
    status = {"state": state, "message": status_text and build_message(status_text)}
    binding = harness.receiver.bind(harness.agent().url)
    return harness.receiver.attach(binding.task_id, {"id": "r", "status": status, **fields})


def build_message(text, role="agent"):
    return {"role": role, "parts": [{"text": text}]}


@pytest.mark.parametrize(
    ("texts", "expected_text"),
    [
        (["Sure", ",", " it", " shipped"], "Sure, it shipped"),
        (["Par", "is", "."], "Paris."),
        (["巴", "黎", "。"], "巴黎。"),
        (["Let me look it up.", "It", " shipped"], "Let me look it up.\nIt shipped"),
        (["Checking the order", "It shipped."], "Checking the order\nIt shipped."),
        (["Hello ", "world ", "again"], "Hello world again"),
        (["Line one", "\n", "Line two"], "Line one\nLine two"),
        (["处理中", "已完成"], "处理中\n已完成"),
        (["Step 1 done", "  indented"], "Step 1 done\n  indented"),
        (["Edited", ".env is updated"], "Edited\n.env is updated"),
    ],
)
def test_tokens_in_history_are_joined_and_whole_messages_get_a_line(harness, texts, expected_text):
    history = [build_message("Hi", "user"), *map(build_message, texts)]
    assert attach_task(harness, history=history).text == expected_text


@pytest.mark.parametrize(
    ("texts_by_name", "expected_text"),
    [
        ({"thinking-0": "Let me look", "response": "Four", "final": "Four"}, "Four"),
        ({"reasoning_1": "Hm", "tool_call_1": "add(2, 2)", "response": "Four"}, "Four"),
        ({"intro": "Result:", "response": "Four", "final": "Four"}, "Result:\nFour"),
        ({"reasoning": "Because"}, "Because"),
        ({"thinking about tax": "An essay", "notes": "Sources"}, "An essay\nSources"),
        ({"a": "ok", "b": "ok", "c": "failed"}, "ok\nok\nfailed"),
    ],
)
@pytest.mark.parametrize("name_field", ["name", "artifactId"])
def test_reasoning_and_repeated_artifacts_are_omitted(
    harness, name_field, texts_by_name, expected_text
):
    artifacts = [
        {name_field: name, "parts": [{"text": text}]} for name, text in texts_by_name.items()
    ]
    assert attach_task(harness, artifacts=artifacts).text == expected_text


@pytest.mark.parametrize(
    ("state", "expected_message"),
    [("failed", "out of credit"), ("rejected", "out of credit"), ("completed", None)],
)
def test_error_message_is_status_text_of_failed_task(harness, state, expected_message):
    task = attach_task(harness, state, "out of credit", artifacts=[{"parts": [{"text": "Step 1"}]}])
    assert (task.text, task.error_message) == ("Step 1", expected_message)


def test_error_message_explains_local_failure(tmp_path):
    with Harness(store=tmp_path / "db") as harness, Admin(tmp_path / "db") as admin:
        task = attach_task(harness, "working")
        assert admin.abandon(task.id).error_message == "An operator abandoned the task."


def test_turn_without_status_message_has_history_as_its_question(harness):
    history = [build_message("Hi", "user"), build_message("It"), build_message(" shipped")]
    task = attach_task(harness, "input-required", history=history)
    assert (task.text, task.question.text, task.question.kind) == (
        "It shipped",
        "It shipped",
        "input",
    )


def test_gemini_cli_approval_is_read_from_history(harness):
    def build_call_message(call_id, status):
        request = {"callId": call_id, "name": "write_file", "args": {"path": call_id}}
        return {"role": "agent", "parts": [{"data": {"request": request, "status": status}}]}

    calls = [("a", "awaiting_approval"), ("a", "success"), ("b", "awaiting_approval")]
    history = [build_call_message(*call) for call in calls]
    task = attach_task(harness, "input-required", history=history)
    assert (task.question.kind, task.question.text) == (
        "approval",
        'Approve write_file({"path": "b"})?',
    )
    assert task.question.answer(False).parts[0].data == {"callId": "b", "outcome": "cancel"}


@pytest.mark.parametrize(
    ("status", "expected_state"), [("executing", "working"), ("custom", "input_required")]
)
def test_gemini_cli_tool_progress_is_not_a_question(harness, status, expected_state):
    part = {"data": {"request": {"callId": "a"}, "status": status}}
    task = attach_task(harness, "working")
    event = {"id": "r", "status": {"state": "input-required", "message": {"parts": [part]}}}
    assert harness.receiver.attach(task.id, event).state == expected_state


@pytest.mark.parametrize(("schema", "value"), [({"type": "boolean"}, False), (None, "Paris")])
def test_mastra_answer_that_is_not_an_object_is_sent_as_json_text(schema, value):
    call = {"toolName": "pay", "suspendPayload": {"message": "Pay 40 EUR?"}}
    data = {"suspendPayload": call, "resumeSchema": schema and json.dumps(schema)}
    question = Question("q", Message(role="agent", parts=[{"data": data}]))
    assert question.text == "Pay 40 EUR? pay() needs input."
    assert json.loads(convert_reply(question, question.answer(value)).text) == value


def test_echo_of_reply_causes_no_update(harness):
    task = attach_task(harness, "working")
    for role in ("user", "agent"):
        harness.receiver.attach(
            task.id, build_message(role, role) | {"taskId": "r", "messageId": role}
        )
    updates = harness.receiver.updates(task.id)
    assert [update.text for update in updates if update.kind == "message"] == ["agent"]


@pytest.mark.parametrize("streams", [False, True])
def test_task_that_resumes_from_auth_required_is_noticed_promptly(harness, streams):
    agent = harness.agent(pushes=False, streams=streams)
    harness.receiver.send(agent.url, "Do it", id="t")
    agent.task("t").move("auth_required", "Sign in")
    assert harness.receiver.wait("t").question.kind == "auth"
    harness.advance(1)
    assert agent.task("t").open_streams == streams
    agent.task("t").complete("report")
    harness.advance(1)
    assert harness.receiver.get("t").text == "report"


def test_placeholder_status_is_not_the_result(harness):
    history = [build_message("Hi", "user"), build_message("Four")]
    assert (
        attach_task(harness, "completed", "Task completed successfully", history=history).text
        == "Four"
    )


class Quote(BaseModel):
    amount: int
    due: date


QUOTE = {"amount": 40, "due": "2027-03-01"}
TOOL_CALL_PART = {"data": {"name": "quote"}, "metadata": {"adk_type": "function_call"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"artifacts": [{"parts": [{"text": "Here it is"}, {"data": QUOTE}]}]},
        {
            "artifacts": [
                {"parts": [TOOL_CALL_PART]},
                {"parts": [{"data": QUOTE | {"amount": 40.0}}]},
            ]
        },
        {
            "artifacts": [
                {"name": "tool_call_1", "parts": [{"data": {}}]},
                {"parts": [{"data": QUOTE}]},
            ]
        },
        {"artifacts": [{"parts": [{"text": json.dumps(QUOTE)}]}]},
        {"status_text": f"```json\n{json.dumps(QUOTE)}\n```"},
        {"history": [{"role": "agent", "parts": [{"data": QUOTE}]}]},
    ],
)
def test_result_is_parsed_from_data_or_text(harness, fields):
    assert attach_task(harness, **fields).parse_result(Quote) == Quote(**QUOTE)


def test_several_data_parts_are_parsed_as_list(harness):
    task = attach_task(harness, artifacts=[{"parts": [{"data": QUOTE}, {"data": QUOTE}]}])
    assert task.parse_result(list[Quote]) == [Quote(**QUOTE)] * 2
    with pytest.raises(ValidationError):
        task.parse_result(Quote)


def test_failed_task_has_no_result_to_parse(harness):
    task = attach_task(harness, "failed", "out of credit", artifacts=[{"parts": [{"data": QUOTE}]}])
    with pytest.raises(ValueError, match="it is failed: out of credit"):
        task.parse_result(Quote)


def test_files_are_parts_with_raw_or_url(harness):
    parts = [{"text": "Report"}, {"raw": "", "filename": "empty"}, {"url": "https://files.test/a"}]
    files = attach_task(harness, artifacts=[{"parts": parts}]).files
    assert [file.filename or file.url for file in files] == ["empty", "https://files.test/a"]


def test_question_round_trips_through_json_and_pickle(harness):
    question = attach_task(harness, "auth-required", "Sign in").question
    assert json.loads(question.to_json())["kind"] == "auth"
    assert (
        Question.from_json(question.to_json()) == pickle.loads(pickle.dumps(question)) == question
    )
