"""A handler's unit test, with no socket, thread or sleep: `pytest examples/test_handler.py`."""

from a2a_receiver import Receiver, Update
from a2a_receiver.testing import Harness


class Shop:
    """The application under test."""

    receiver: Receiver

    def __init__(self) -> None:
        self.results: dict[str, str] = {}

    def on_update(self, update: Update) -> None:
        if update.kind == "question":
            self.receiver.reply(update.task_id, "yes", to=update.id)
        elif update.kind == "finished":
            self.results[update.task_id] = update.task.text


def test_order_completes_after_key_rotation_lost_push_and_restart():
    shop = Shop()
    with Harness(on_update=shop.on_update) as harness:
        shop.receiver = harness.receiver
        agent = harness.agent(signed=True)
        harness.receiver.send(agent.url, "Do it", id="order-17")
        remote_task = agent.task("order-17")
        agent.rotate_key()
        remote_task.ask("Approve $40?")
        harness.drain(duplicate=True)
        remote_task.complete("report", push=False)
        harness.restart()
        harness.advance(minutes=5)
    assert shop.results == {"order-17": "report"}
    assert remote_task.received == ["Do it", "yes"]
