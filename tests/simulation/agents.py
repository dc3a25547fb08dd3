"""The fake agents of a schedule, with randomly injected agent and network faults."""

import itertools
import math
from datetime import UTC, datetime
from functools import partial

import httpx

REJECTION_CODES = [-32602, -32004, -32005]
PRE_EXECUTION_CODES = [-32700, -32600, -32601, -32003, -32008, -32009, -31401, -31403]
OTHER_CODES = [-32603, -32001, -32002, -32006, -32007, -32050, *REJECTION_CODES]
AMBIGUOUS_STATUSES = [400, 402, 403, 404, 408, 409, 413, 422, 424, 499, 500, 502, 503, 504]


class SimulatedAgents:
    def __init__(self, schedule):
        self.schedule, self.harness, self.random = schedule, schedule.harness, schedule.random
        self.sample_bool = schedule.sample_bool
        self.should_inject_fault = schedule.should_inject_fault
        self.sequence_numbers = itertools.count(1)
        self.delayed_pushes = []
        self.tasks_awaiting_reply = set()
        """The remote tasks whose question has received no reply."""
        self.other_client_tasks = set()
        """The remote tasks created by other clients."""
        self.rejected_messages = set()
        """The messages that were processed and then rejected with one of `REJECTION_CODES`."""
        self.has_rejected_unprocessed_message = False
        self.fake_agents = [self.create_agent() for _ in range(self.random.randint(1, 2))]

    def create_agent(self):
        options = {
            "signed": self.sample_bool(0.4),
            "pushes": self.sample_bool(0.65),
            "streams": self.sample_bool(0.55),
            "answers_when_done": self.sample_bool(0.2),
            "lists_tasks": self.sample_bool(0.75),
            "whole_tasks": self.sample_bool(0.3),
            "idempotent": self.sample_bool(0.2),
            "webhook_error": self.random.choice([None] * 20 + [-32003, -32602, -32603]),
            "first_contact": self.sample_bool(0.5),
        }
        validate_after = self.random.choice([None] * 8 + [5, 60, 150, math.inf])
        agent = self.harness.agent(**options, validate_after=validate_after)
        agent.options = options | {
            "returns_result_in_history": self.sample_bool(0.2),
            "rejects_get_task": self.sample_bool(0.15),
            "has_unique_chunks": self.sample_bool(0.6),
        }
        agent.sends_token = not agent.signer or self.sample_bool(0.7)
        agent.timestamp = self.random.choice(
            [
                agent.timestamp,
                lambda: None,
                lambda: datetime.fromtimestamp(self.harness.now // 60 * 60, UTC),
                lambda: datetime.fromtimestamp(
                    self.harness.now + self.random.uniform(-90, 90), UTC
                ),
            ]
        )
        agent.on_message, agent.latency = self.on_message, self.sample_latency
        agent.intercept = partial(self.intercept_request, agent)
        return agent

    def list_remote_tasks(self):
        return [
            remote
            for agent in self.fake_agents
            for remote in agent.tasks
            if remote not in self.other_client_tasks
        ]

    def is_stored(self, remote):
        """Return False for a task whose executor failed before the agent stored it."""
        return any(agent._tasks.get(remote.id) is remote for agent in self.fake_agents)

    def get_agent_options(self, remote):
        return next(agent.options for agent in self.fake_agents if remote in agent.tasks)

    # Requests

    def on_message(self, remote, text):
        self.last_message = remote, text
        self.tasks_awaiting_reply.discard(remote)
        if self.sample_bool(0.3):
            # After a reply, the snapshot repeats the previous question.
            self.schedule_push(remote.push_snapshot(push=False))
        while self.sample_bool(0.4):
            self.advance_task(remote)
        if not self.schedule.is_injecting_faults:
            self.unblock_pending_response(remote)

    def sample_latency(self, name):
        return (
            self.random.choice([0.01, 0.01, 0.3, 1.5, 8, 40])
            if self.should_inject_fault(0.15)
            else 0
        )

    def intercept_request(self, agent, name, respond):
        if name == "ListTasks" and self.should_inject_fault(0.3):
            self.start_other_client_task()
        if self.should_inject_fault(0.03):
            raise httpx.ReadTimeout("the request was lost")
        if self.should_inject_fault(0.02):
            return httpx.Response(429, headers={"Retry-After": self.random.choice("05")})
        if name == "SendMessage" and self.should_inject_fault(0.04):
            code = self.random.choice(PRE_EXECUTION_CODES + OTHER_CODES)
            self.has_rejected_unprocessed_message |= code in REJECTION_CODES
            return _build_error_response(code)
        if (
            name == "SendMessage"
            and not agent.options["idempotent"]
            and self.should_inject_fault(0.03)
        ):
            code = self.random.choice(PRE_EXECUTION_CODES)
            agent.fail_response(code, stores_task=False)
            return respond()
        if (
            name == "GetTask"
            and agent.options["rejects_get_task"]
            and self.should_inject_fault(0.4)
        ):
            return self.random.choice([httpx.Response(401), _build_error_response(-32001)])
        if name == "SubscribeToTask" and self.should_inject_fault(0.08):
            return _build_error_response(self.random.choice([-32601, -32004]))
        if self.should_inject_fault(0.01):
            self.schedule.simulate_crash()
            raise httpx.WriteError("the receiver crashed while sending")

        self.last_message = None
        response, processed_message = respond(), self.last_message
        # These pushes arrive before the response.
        while self.should_inject_fault(0.15) and name not in ("card", "jwks"):
            self.advance_random_task()
        if self.should_inject_fault(0.02):
            self.schedule.start_store_outage()
        if self.should_inject_fault(0.02):
            self.schedule.simulate_crash()
        if name == "SubscribeToTask" and self.should_inject_fault(0.3):
            self.cut_connections()
        if self.should_inject_fault(0.08 if processed_message else 0.04):
            raise httpx.ReadTimeout("the response was lost")
        if self.should_inject_fault(0.03):
            return self.random.choice([httpx.Response(502), _build_error_response(-32603)])
        if processed_message and self.should_inject_fault(0.1):
            return self.build_post_execution_error(processed_message[1])
        # If `GetTask` fails for its task, a standalone message is correctly taken as the result.
        if (
            processed_message
            and not agent.options["rejects_get_task"]
            and self.should_inject_fault(0.05)
        ):
            return self.build_standalone_message_response(processed_message[0])
        return response

    def build_post_execution_error(self, text):
        if self.sample_bool(0.3):
            return httpx.Response(self.random.choice(AMBIGUOUS_STATUSES))
        code = self.random.choice(OTHER_CODES + PRE_EXECUTION_CODES)
        if code in REJECTION_CODES:
            self.rejected_messages.add(text)
        return _build_error_response(code, self.random.choice([200, 200, 400, 404, 415, 500]))

    def build_standalone_message_response(self, remote):
        text = f"extra {next(self.sequence_numbers)}"
        message = {"messageId": text, "taskId": remote.id, "parts": [{"text": text}]}
        return httpx.Response(200, json={"result": {"message": message | {"role": "ROLE_AGENT"}}})

    # Task execution

    def advance_random_task(self):
        if remote_tasks := self.list_remote_tasks():
            self.advance_task(self.random.choice(remote_tasks))

    def advance_task(self, remote):
        if remote.has_ended or (
            remote in self.tasks_awaiting_reply and not self.should_inject_fault(0.15)
        ):
            return
        options = self.get_agent_options(remote)
        step = self.random.choices(["work", "chunk", "ask", "end"], [3, 5, 3, 1])[0]
        if remote.state == "input_required" and step == "chunk":
            step = "work"
        if step == "chunk" and options["returns_result_in_history"]:
            step = "work"
        self.tasks_awaiting_reply.discard(remote)
        if step == "work":
            push = remote.work(self.random.choice([None, "Busy"]), push=False)
        elif step == "chunk":
            # Not ASCII, so that a stream can be aborted inside a multibyte character.
            text = (
                f"é{next(self.sequence_numbers)}"
                if options["has_unique_chunks"]
                else self.random.choice("aab")
            )
            push = remote.chunk(text, artifact=self.random.choice("xxy"), push=False)
        elif step == "ask":
            self.tasks_awaiting_reply.add(remote)
            push = remote.ask(f"question {next(self.sequence_numbers)}", push=False)
        elif self.sample_bool(0.3):
            push = remote.fail(self.random.choice([None, "Failure."]), push=False)
        else:
            if options["returns_result_in_history"]:
                remote.say(f"result {next(self.sequence_numbers)}")
            push = remote.complete(push=False)
        self.schedule_push(push)

    def unblock_pending_response(self, remote):
        """With `answers_when_done`, advance `remote` to a terminal or interrupted state."""
        is_blocking = self.get_agent_options(remote)["answers_when_done"]
        while is_blocking and not (remote.has_ended or remote in self.tasks_awaiting_reply):
            self.advance_task(remote)

    def start_other_client_task(self):
        task_id, agent = self.random.choice(list(self.schedule.agents_by_task_id.items()))
        remote = agent.start_task(task_id)  # The message has the same text as the receiver's.
        self.other_client_tasks.add(remote)
        remote.chunk("forged")

    # Pushes

    def schedule_push(self, push):
        delivery_mode = self.random.choices(
            ["immediate", "dropped", "delayed", "duplicated"], [6, 2, 2, 1]
        )[0]
        if delivery_mode in ("immediate", "duplicated") or not self.schedule.is_injecting_faults:
            self.schedule.deliver_push(push)
        if delivery_mode in ("delayed", "duplicated"):
            self.delayed_pushes.append(push)

    def send_delayed_push(self):
        if self.delayed_pushes:
            self.schedule.deliver_push(
                self.delayed_pushes.pop(self.random.randrange(len(self.delayed_pushes)))
            )

    # Faults

    def cut_connections(self):
        for remote in self.list_remote_tasks():
            if self.sample_bool(0.7):
                remote.cut_connections(
                    after_bytes=self.random.randrange(self.random.choice([1, 900]))
                )

    def rotate_random_key(self):
        if (agent := self.random.choice(self.fake_agents)).signer:
            agent.rotate_key(keep_previous=self.sample_bool(0.5))

    def disable_random_endpoints(self):
        endpoints = self.random.sample(["card", "jwks", "rpc"], self.random.randint(1, 3))
        self.random.choice(self.fake_agents).go_down(*endpoints)

    def restore_random_agent(self):
        self.random.choice(self.fake_agents).come_back()


def _build_error_response(code, status=200):
    return httpx.Response(status, json={"error": {"code": code, "message": "Injected error"}})
