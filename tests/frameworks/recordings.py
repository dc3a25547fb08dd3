"""Records the scenarios against the real agents, and replays the recordings as a stub agent.

`.ci/frameworks --record` regenerates the recordings. A framework's file has one line for its card
and one for each sent message: the message, its response, and the `GetTask` response after the agent
became idle. Subscriptions are rejected, so only the live tests cover them.
"""

import json
import sys
import time
from pathlib import Path

import httpx

from a2a_receiver.testing import Harness

from .launch import AGENT_PATHS, run_sdk_agent
from .scenarios import SCENARIOS

RECORDINGS_DIRECTORY = Path(__file__).with_name("recorded")
HOST = "https://agents.test"
BASE_URL = f"{HOST}/recorded"
SEND_METHODS = {"SendMessage", "SendStreamingMessage", "message/send", "message/stream"}
GET_METHODS = {"GetTask", "tasks/get"}


def run_scenario(scenario, handle_request):
    """Run `scenario` in the harness, with `handle_request` as the agent."""
    questions, finished_tasks = [], []

    def on_update(update):
        if update.kind == "question":
            questions.append(update.question)
        elif update.kind == "finished":
            finished_tasks.append(update.task)

    url = BASE_URL + AGENT_PATHS[scenario.framework]
    with Harness(on_update) as harness:
        harness._environment.agents[HOST] = handle_request
        harness.receiver.send(url, scenario.text, id="order")
        for turn_index in range(len(scenario.turns)):
            # The question must stay open across the polls that precede a delayed reply.
            harness.advance(minutes=10)
            question = harness.receiver.get("order").question
            harness.receiver.reply(
                "order", scenario.build_reply(question, turn_index), to=question.id
            )
        harness.advance(minutes=10)
    (task,) = finished_tasks
    scenario.assert_result(task, questions)


def build_response(body, request_id):
    """Return a response with `body`, which is a JSON document or the text of an event stream."""
    if isinstance(body, str):
        return httpx.Response(200, text=body, headers={"content-type": "text/event-stream"})
    return httpx.Response(200, json={**body, "id": request_id})


def build_unsupported_response(rpc_request):
    error = {"code": -32004, "message": "This operation is not supported"}
    return build_response({"jsonrpc": "2.0", "error": error}, rpc_request["id"])


class Player:
    """Replays the recorded responses, and asserts that each sent message matches its recording."""

    def __init__(self, scenario):
        lines = (RECORDINGS_DIRECTORY / f"{scenario.framework}.jsonl").read_text().splitlines()
        self._card, *turns = map(json.loads, lines)
        self.remaining_turns = [turn for turn in turns if turn["scenario"] == scenario.name]
        self._id_replacements = {}

    def __call__(self, request):
        if request.method == "GET":
            return httpx.Response(200, json=self._card)
        rpc_request = json.loads(request.content)
        if rpc_request["method"] in SEND_METHODS:
            self._turn = self.remaining_turns.pop(0)
            sent_message, recorded_message = rpc_request["params"]["message"], self._turn["message"]
            assert (rpc_request["method"], sent_message["parts"]) == (
                self._turn["method"],
                recorded_message["parts"],
            )
            self._id_replacements |= {
                recorded_message[key]: sent_message[key]
                for key in ("messageId", "contextId")
                if key in recorded_message
            }
            return self._replay_response("response", rpc_request)
        return (
            self._replay_response("task", rpc_request)
            if rpc_request["method"] in GET_METHODS
            else build_unsupported_response(rpc_request)
        )

    def _replay_response(self, turn_key, rpc_request):
        text = json.dumps(self._turn[turn_key])
        for recorded_id, actual_id in self._id_replacements.items():
            text = text.replace(recorded_id, actual_id)
        return build_response(json.loads(text), rpc_request["id"])


class Recorder:
    """Forwards requests to a running agent, and records the data that a `Player` replays."""

    def __init__(self, client):
        self._client = client
        self.card, self.turns, self.scenario = None, [], None

    def __call__(self, request):
        if request.method == "GET":
            try:
                self.card = self._forward_request(request)
            except httpx.HTTPStatusError:
                return httpx.Response(404)
            return httpx.Response(200, json=self.card)
        rpc_request = json.loads(request.content)
        if rpc_request["method"] in SEND_METHODS:
            turn = {"scenario": self.scenario.name, "method": rpc_request["method"]}
            turn |= {
                "message": rpc_request["params"]["message"],
                "response": self._forward_request(request),
            }
            self.turns.append(turn)
            time.sleep(2)  # Wait in real time for the agent to become idle.
            return build_response(turn["response"], rpc_request["id"])
        if rpc_request["method"] in GET_METHODS:
            self.turns[-1]["task"] = self._forward_request(request)
            return build_response(self.turns[-1]["task"], rpc_request["id"])
        return build_unsupported_response(rpc_request)

    def _forward_request(self, request):
        headers = {name: value for name, value in request.headers.items() if name != "host"}
        path = str(request.url).removeprefix(BASE_URL).removeprefix(HOST) or "/"
        response = self._client.request(
            request.method, path, headers=headers, content=request.content
        )
        text = response.raise_for_status().text.replace(str(self._client.base_url), BASE_URL)
        return text if "event-stream" in response.headers["content-type"] else json.loads(text)


def record_framework(framework):
    with run_sdk_agent(framework) as agent:
        origin = agent.url.removesuffix(AGENT_PATHS[framework])
        with httpx.Client(base_url=origin, timeout=60, trust_env=False) as client:
            recorder = Recorder(client)
            for scenario in SCENARIOS:
                if scenario.framework == framework:
                    recorder.scenario = scenario
                    agent.log_path.write_text("")
                    run_scenario(scenario, recorder)
                    assert agent.list_paid_bills(scenario.text) == scenario.expected_paid_bills, (
                        scenario
                    )
    lines = (
        json.dumps(document, separators=(",", ":")) for document in [recorder.card, *recorder.turns]
    )
    (RECORDINGS_DIRECTORY / f"{framework}.jsonl").write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    for framework in sys.argv[1:] or sorted({scenario.framework for scenario in SCENARIOS}):
        record_framework(framework)
