"""Accepted message formats, argument validation, and detection of duplicate sends."""

import json
from uuid import uuid4

import pytest
import respx

from a2a_receiver import Agent, Message, Part, Receiver, TaskExists
from a2a_receiver.testing import Harness

URL = "https://agent.test"
TASK = {"id": "1", "status": {"state": "input-required"}}


@pytest.fixture
def receiver():
    with Receiver(store=":memory:", background=False) as receiver:
        yield receiver


@pytest.fixture
def get_sent_params():
    """Yield a function that returns the `params` of each message that the agent received."""
    interface = {"url": "/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    with respx.mock(assert_all_called=False) as router:
        router.get(host="agent.test").respond(json={"supportedInterfaces": [interface]})
        rpc_route = router.post(URL).respond(json={"result": TASK})
        yield lambda: [
            json.loads(call.request.content)["params"]
            for call in rpc_route.calls
            if b"SendMessage" in call.request.content
        ]


@pytest.mark.parametrize(
    ("message", "parts"),
    [
        (Part(data={"n": 3}), [{"data": {"n": 3}}]),
        (("One", "Two"), [{"text": "One"}, {"text": "Two"}]),
        (
            ["Read this", Part(raw=b"\xfb\xff", filename="a.pdf"), {"url": "https://a.test/b"}],
            [
                {"text": "Read this"},
                {"raw": "+/8=", "filename": "a.pdf"},
                {"url": "https://a.test/b"},
            ],
        ),
        (Part(data=None), [{"data": None}]),
    ],
)
def test_message_accepts_part_or_sequence_of_parts_and_strings(
    receiver, get_sent_params, message, parts
):
    receiver.reply(receiver.send(URL, message).id, message)
    assert [params["message"]["parts"] for params in get_sent_params()] == [parts, parts]


def test_metadata_and_output_modes_are_sent_to_agent(receiver, get_sent_params):
    options = {"metadata": {"tenant": "é"}, "accepted_output_modes": ["text/plain"]}
    receiver.reply(receiver.send(URL, "Hi", **options).id, "Yes", **options)
    assert [
        (params["metadata"], params["configuration"]["acceptedOutputModes"])
        for params in get_sent_params()
    ] == [({"tenant": "é"}, ["text/plain"])] * 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"message": "half an emoji \ud83d"},
        {"message": ["Hi", Part(data={"n": float("nan")})]},
        {"message": Part(data=["\ud83d"])},
        {"message": Message(parts=[Part(text="Hi")], metadata={"n": float("inf")})},
        {"message": {"parts": [{"text": "Hi"}, {"data": {"\ud83d": 1}}]}},
        {"message": "Hi", "metadata": {"n": float("nan")}},
        {"message": "Hi", "accepted_output_modes": ["\ud83d"]},
    ],
    ids=range(7),
)
def test_non_json_value_is_rejected_before_reservation(receiver, get_sent_params, arguments):
    with pytest.raises(ValueError, match="cannot be sent as JSON"):
        receiver.send(URL, id="t", **arguments)
    assert (get_sent_params(), receiver.tasks()) == ([], [])

    question = receiver.send(URL, "Hi", id="t").question
    with pytest.raises(ValueError, match="cannot be sent as JSON"):
        receiver.reply("t", **arguments)
    assert (len(get_sent_params()), receiver.get("t").question) == (1, question)


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        ({"message": []}, ValueError, "at least one part"),
        ({"message": [5]}, TypeError, "not int"),
        ({"metadata": "a=b"}, TypeError, "metadata must be a dict"),
        ({"accepted_output_modes": [5]}, TypeError, "media types"),
        ({"context_id": 5}, TypeError, "context_id"),
        ({"labels": ["a"]}, TypeError, "dict of strings"),
        ({"labels": {"order": 17}}, TypeError, "must be strings"),
        ({"labels": {"a": "b\0"}}, ValueError, "printable"),
        ({"deadline": "1h"}, TypeError, "a timedelta"),
        ({"deadline": 1_800_000_000}, ValueError, "seconds from now"),
        ({"deadline": float("nan")}, ValueError, "seconds from now"),
    ],
)
def test_invalid_argument_error_names_cause(receiver, get_sent_params, arguments, error, pattern):
    with pytest.raises(error, match=pattern):
        receiver.send(URL, **{"message": "Hi"} | arguments)
    assert (get_sent_params(), receiver.tasks()) == ([], [])


ORIGINAL_ARGUMENTS = {
    "data": {"tenant": "a", "n": 1},
    "labels": {"team": "a"},
    "metadata": {"a": 1},
}


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"data": {"tenant": "b", "n": 1}}, "value for data"),
        ({"data": {"tenant": "a", "n": True}}, "value for data"),
        ({"data": None}, "value for data"),
        ({"labels": {"team": "b"}}, "value for labels"),
        ({"metadata": {"a": 2}}, "value for metadata"),
        ({"context_id": "c"}, "value for context_id"),
    ],
)
def test_same_id_and_text_with_different_arguments_raises_task_exists(
    receiver, get_sent_params, overrides, pattern
):
    task = receiver.send(URL, "Hi", id="t", **ORIGINAL_ARGUMENTS)
    with pytest.raises(TaskExists, match=pattern):
        receiver.send(URL, "Hi", id="t", **ORIGINAL_ARGUMENTS | overrides)
    equivalent_arguments = ORIGINAL_ARGUMENTS | {"data": {"n": 1, "tenant": "a"}, "deadline": 60}
    assert receiver.send(URL, [Part(text="Hi")], id="t", **equivalent_arguments) == task
    assert len(get_sent_params()) == 1


def test_uuid_and_agent_are_accepted_as_arguments():
    config, task_id = Agent(URL, headers={"X-Key": "made-up"}), uuid4()
    with Harness(agents=[config]) as harness:
        agent, receiver = harness.agent(URL), harness.receiver
        task = receiver.send(config, "Do it", id=task_id)
        assert receiver.get(task_id) == receiver.send(URL, "Do it", id=str(task_id)) == task
        assert receiver.tasks(agent=config) == [task]
        assert receiver.cancel(task_id).id == receiver.wait(task_id).id == str(task_id)
        with pytest.raises(ValueError, match=r"Receiver\(agents="):
            receiver.send(Agent(URL, headers={"X-Key": "another"}), "Do it")
        assert len(agent.tasks) == 1
