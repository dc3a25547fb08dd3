"""Forged pushes from a sender that knows every URL and task ID, and is a client of the agent."""

import json

from a2a_receiver import Accepted
from a2a_receiver.signing import Signer

from .invariants import InvariantViolationError

UNTRUSTED_SIGNER = Signer()


def send_forged_push(schedule):
    random, harness = schedule.random, schedule.harness
    agent = random.choice(schedule.agents.fake_agents)
    targets = [(remote, binding_id) for remote in agent.tasks for binding_id in remote.configs]
    if not targets:
        return
    remote, binding_id = random.choice(targets)
    task_id, headers = remote.id, {}
    forgery = random.choice(
        ["no credentials", "wrong token", "unknown key", "valid kid", "other task"]
    )
    if forgery == "other task" and agent.signer:
        task_id = "other-client-task"
    message = {"messageId": "forged", "parts": [{"text": "forged"}]}
    status = {"state": "TASK_STATE_FAILED", "message": message}
    body = json.dumps({"statusUpdate": {"taskId": task_id, "status": status}}).encode()
    if forgery == "wrong token":
        headers["X-A2A-Notification-Token"] = "wrong-token"
    elif forgery != "no credentials":
        forged_jwt = UNTRUSTED_SIGNER.sign(body, now=harness.now)
        valid_jwt = agent.signer.sign(body, now=harness.now) if agent.signer else forged_jwt
        spliced_jwt = f"{valid_jwt.rpartition('.')[0]}.{forged_jwt.rpartition('.')[2]}"
        token = {"unknown key": forged_jwt, "valid kid": spliced_jwt, "other task": valid_jwt}[
            forgery
        ]
        headers["Authorization"] = f"Bearer {token}"

    with schedule.disable_faults():
        started_at, previous_tasks = harness.now, schedule.call_receiver_sync("tasks")
        outcome = schedule.call_receiver_sync("handle", binding_id, headers, body)
        # If `handle` waited for the JWKS, other jobs may have changed the tasks in that time.
        has_changed = (
            harness.now == started_at and schedule.call_receiver_sync("tasks") != previous_tasks
        )
    if isinstance(outcome, Accepted) or has_changed:
        raise InvariantViolationError(f"a forged push changed a task (forgery: {forgery})")
