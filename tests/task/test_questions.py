"""Question formats not covered by the recordings that `tests/frameworks` replays."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from a2a_receiver import Message, Part, Question
from a2a_receiver.task.questions import convert_reply, get_status_message
from a2a_receiver.wire.models import TaskSnapshot

INTERRUPT_A, INTERRUPT_B = "a" * 32, "b" * 32


def build_question(parts=(), artifact=None):
    """Return the question of a task that has `artifact` and a status message with `parts`."""
    status = {"state": "input-required", "message": {"parts": parts} if parts else None}
    task = {"id": "t", "status": status, "artifacts": [artifact] if artifact else []}
    return Question("q", get_status_message(TaskSnapshot.model_validate(task)))


def build_adk_part(name, args, adk_type="function_call"):
    metadata = {"adk_type": adk_type, "adk_is_long_running": True}
    return {"data": {"id": "call", "name": name, "args": args}, "metadata": metadata}


def build_adk_question(name, **args):
    return build_question([build_adk_part(name, args)])


def build_adk_confirmation(**details):
    tool = {"name": "pay", "args": {"bill": "rent"}}
    return build_adk_question(
        "adk_request_confirmation", originalFunctionCall=tool, toolConfirmation=details
    )


def build_strands_question(*names):
    interrupts = [{"interruptId": name, "name": name, "reason": "Pay?"} for name in names]
    return build_question([{"text": "Input is needed: Pay?"}, {"data": {"interrupts": interrupts}}])


def build_agno_question(**tool):
    requirement = {"id": "r", "tool_execution": {"tool_name": "pay", **tool}}
    return build_question([{"text": "Run is paused"}, {"data": {"requirements": [requirement]}}])


def build_langgraph_question(*interrupts):
    return build_question(
        artifact={"name": "Interrupt", "parts": [{"data": data} for data in interrupts]}
    )


def build_interrupt_question(value, **extra_fields):
    return build_langgraph_question({"id": INTERRUPT_A, "value": value, **extra_fields})


def convert_text_reply(question, text):
    return convert_reply(question, Message(parts=[Part(text=text)]))


def get_reply_data(reply):
    (part,) = reply.parts
    return part.data


PAY_CALL = {"name": "pay", "args": {"bill": "rent"}}
BATCH_QUESTION = build_interrupt_question(
    {"action_requests": [PAY_CALL, {"name": "wire", "description": "Careful!"}]}
)
APPROVALS = {
    "adk": build_adk_confirmation(),
    "adk with a payload": build_adk_confirmation(payload={"amount": 0}),
    "adk with a schema": build_adk_question(
        "adk_request_input", response_schema={"type": "boolean"}
    ),
    "agno": build_agno_question(requires_confirmation=True),
    "strands steering": build_strands_question("steering_input_pay"),
    "langgraph with a schema": build_interrupt_question(
        "Pay?", response_schema={"type": "boolean"}
    ),
    "langchain batched": BATCH_QUESTION,
    "langchain per call": build_interrupt_question(
        {"type": "tool_approval", "tool_call_id": "1", **PAY_CALL}
    ),
}


@pytest.mark.parametrize("name", APPROVALS)
@pytest.mark.parametrize("text", ["Yes", "no"])
def test_approval_rejects_text_reply(name, text):
    with pytest.raises(ValueError, match=r"call reply\(id, question\.answer\("):
        convert_text_reply(APPROVALS[name], text)


@pytest.mark.parametrize("name", [name for name in APPROVALS if name != "adk with a schema"])
@pytest.mark.parametrize("value", [0, 1, None, {"approved": False}, {"confirmed": "no"}, [False]])
def test_approval_rejects_ambiguous_value(name, value):
    with pytest.raises(ValueError):
        APPROVALS[name].answer(value)


@pytest.mark.parametrize(
    "question",
    [build_adk_confirmation(), build_strands_question("a"), build_interrupt_question("Pay?")],
)
def test_data_reply_in_other_format_is_rejected(question):
    with pytest.raises(ValueError, match="not in the agent's answer format"):
        convert_reply(question, Message(parts=[Part(data={"confirmed": True})]))
    answer = question.answer(True)
    assert convert_reply(question, answer) == answer


def test_confirmation_with_payload_rejects_true():
    with pytest.raises(ValueError, match='"payload"'):
        APPROVALS["adk with a payload"].answer(True)


@pytest.mark.parametrize(
    ("question", "expected_text"),
    [
        (
            build_adk_confirmation(hint="Please approve or reject the tool call pay() by"),
            'Approve pay({"bill": "rent"})?',
        ),
        (
            build_adk_confirmation(hint="It is overdue."),
            'It is overdue. Approve pay({"bill": "rent"})?',
        ),
        (
            build_adk_question("adk_request_input", message="Which?", payload=[1]),
            'Which? {"payload": [1]}',
        ),
        (
            build_adk_question("ask_manager", days=3),
            'What is the result of ask_manager({"days": 3})?',
        ),
        (build_strands_question("a"), "Input is needed: Pay?"),
        (build_interrupt_question({"question": "Pay?", "sum": 40}), 'Pay? {"sum": 40}'),
        (BATCH_QUESTION, 'Approve pay({"bill": "rent"})?\nCareful! Approve wire()?'),
        (
            build_question([{"text": "Sure."}, build_adk_part("wire", {})]),
            "Sure.\nWhat is the result of wire()?",
        ),
        (build_question([{"data": {"city": "Tromsø"}}]), '{"city": "Tromsø"}'),
        (build_question(artifact={"parts": [{"data": {"prompt": "Which?"}}]}), "Which?"),
        (build_question(), ""),
    ],
)
def test_question_text_includes_every_prompt(question, expected_text):
    assert question.text == expected_text


def test_credential_request_includes_auth_uri_and_omits_secrets():
    oauth = {"authUri": "https://bank.test/login", "clientSecret": "hush"}
    question = build_adk_question(
        "adk_request_credential", authConfig={"exchangedAuthCredential": {"oauth2": oauth}}
    )
    assert question.text == "Authorization is needed: https://bank.test/login"
    with pytest.raises(ValueError, match="authConfig") as exc_info:
        convert_text_reply(question, "hunter2")
    assert "hunter2" not in str(exc_info.value)


def test_long_running_tool_with_interim_response_has_one_answer():
    question = build_question(
        [build_adk_part("wire", {}), build_adk_part("wire", {}, "function_response")]
    )
    assert get_reply_data(question.answer({"ok": 1})) == {
        "id": "call",
        "name": "wire",
        "response": {"ok": 1},
    }


@pytest.mark.parametrize(
    ("prompt_text", "text", "expected_value"),
    [
        ("Pay?", "No.", False),
        ("Pay? There is no way back.", "n", False),
        ("Pay? (y/N)", "n", "n"),
        ("Pay? Say 'yes' or 'no'.", "no", "no"),
        ("Pay? (now/later)", "later", "later"),
        ("Approve or reject?", "reject", "reject"),
    ],
)
def test_langgraph_reply_no_is_sent_as_false_unless_prompt_offers_it(
    prompt_text, text, expected_value
):
    assert get_reply_data(convert_text_reply(build_interrupt_question(prompt_text), text)) == {
        "resume": {INTERRUPT_A: expected_value}
    }
    assert get_reply_data(build_interrupt_question(prompt_text).answer(text)) == {
        "resume": {INTERRUPT_A: text}
    }


@pytest.mark.parametrize("artifacts", [[], [{"name": "Interrupt", "parts": []}]])
def test_langgraph_reply_no_is_sent_as_false_when_interrupts_are_omitted(artifacts):
    task = {"id": "thread:run", "contextId": "thread", "status": {"state": "input-required"}}
    snapshot = TaskSnapshot.model_validate(task | {"artifacts": artifacts})
    question = Question("q", get_status_message(snapshot))
    assert (
        get_reply_data(question.answer(False))
        == get_reply_data(convert_text_reply(question, "No"))
        == {"resume": False}
    )


@pytest.mark.parametrize(
    "text", ["No, thanks", "Nope!", "Denied.", "reject", "Please don't", "Nein", "Pay", "sure"]
)
def test_langgraph_other_text_is_sent_only_through_answer(text):
    with pytest.raises(ValueError, match=r"any text as True.*question\.answer\(False\)"):
        convert_text_reply(build_interrupt_question("Pay?"), text)
    assert get_reply_data(build_interrupt_question("Pay?").answer(text)) == {
        "resume": {INTERRUPT_A: text}
    }


@pytest.mark.parametrize(
    "prompt_text", ["Delete it? No, really?", "Delete it? Yes, no backup exists."]
)
def test_langgraph_prose_with_commas_offers_no_options(prompt_text):
    question = build_interrupt_question(prompt_text)
    assert get_reply_data(convert_text_reply(question, "no")) == {"resume": {INTERRUPT_A: False}}
    with pytest.raises(ValueError, match="any text as True"):
        convert_text_reply(question, "really")


def test_langgraph_false_is_not_wrapped_in_map_without_valid_interrupt_id():
    assert get_reply_data(
        build_langgraph_question({"id": None, "value": "Pay?"}).answer(False)
    ) == {"resume": False}


def test_langgraph_rejection_of_polled_question_is_sent_as_false():
    task = {"id": "thread:run", "contextId": "thread", "status": {"state": "input-required"}}
    question = Question("q", get_status_message(TaskSnapshot.model_validate(task)))
    assert (question.text, question.data) == ("", None)
    assert (
        get_reply_data(question.answer(False))
        == get_reply_data(convert_text_reply(question, "no"))
        == {"resume": False}
    )
    assert build_question().answer(False).text == "no"


def test_question_with_multiple_prompts_requires_one_answer_per_prompt():
    question = build_langgraph_question(
        {"id": INTERRUPT_A, "value": "City?"}, {"id": INTERRUPT_B, "value": "Pay?"}
    )
    assert [data["value"] for data in question.data] == ["City?", "Pay?"]
    assert get_reply_data(question.answer(["Oslo", False])) == {
        "resume": {INTERRUPT_A: "Oslo", INTERRUPT_B: False}
    }
    with pytest.raises(ValueError, match="has 2 prompts"):
        convert_text_reply(question, "Oslo")
    with pytest.raises(ValueError, match="list of 2 answers, not of 1"):
        question.answer([True])


def test_langchain_decisions_are_sent_unchanged():
    decisions = [{"type": "reject", "message": "Too dear"}, {"type": "approve"}]
    for value in ([decisions[0], True], {"decisions": decisions}):
        assert get_reply_data(BATCH_QUESTION.answer(value)) == {
            "resume": {INTERRUPT_A: {"decisions": decisions}}
        }


def test_answer_is_converted_to_schema_type():
    string_question = build_interrupt_question("Pay?", response_schema={"type": "string"})
    assert (
        get_reply_data(string_question.answer(False))
        == get_reply_data(convert_text_reply(string_question, "no"))
        == {"resume": {INTERRUPT_A: "no"}}
    )
    object_question = build_interrupt_question("Where?", response_schema={"type": "object"})
    assert get_reply_data(object_question.answer({"city": "Oslo"})) == {
        "resume": {INTERRUPT_A: {"city": "Oslo"}}
    }
    with pytest.raises(ValueError, match="must be a JSON object"):
        object_question.answer(True)


def test_text_question_is_answered_with_text():
    interrupt_like_part = {"data": {"id": INTERRUPT_A, "value": 40}}
    question = build_question(
        [{"text": "Pay?"}, interrupt_like_part], {"name": "invoice", "parts": [interrupt_like_part]}
    )
    assert (question.text, question.data) == ("Pay?", interrupt_like_part["data"])
    assert [question.answer(value).text for value in (True, False, "Later")] == [
        "yes",
        "no",
        "Later",
    ]
    assert convert_text_reply(question, "No").text == "No"
    assert get_reply_data(question.answer({"sum": 3})) == {"sum": 3}


FIELD_NAMES = st.sampled_from(
    "id name args value type interrupts interruptId reason action_requests tool_call_id "
    "tool_approval response_schema toolConfirmation originalFunctionCall hint authConfig "
    "tool_execution tool_name".split()
)
JSON_VALUES = st.recursive(
    st.none() | st.integers(0, 1) | FIELD_NAMES,
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(FIELD_NAMES, children, max_size=3)
    ),
    max_leaves=6,
)


@given(JSON_VALUES)
def test_question_with_arbitrary_data_has_text_and_accepts_false(data):
    names = ("adk_request_confirmation", "adk_request_input", "wire")
    for question in [
        *(build_question([build_adk_part(name, data)]) for name in names),
        build_question([{"data": {"interrupts": data}}]),
        build_question([{"data": {"requirements": data}}]),
        build_agno_question(requires_confirmation=True, tool_args=data, confirmed=data),
        build_interrupt_question(data),
        build_interrupt_question({"action_requests": [data]}),
    ]:
        assert question.text
        assert question.answer(False).parts
