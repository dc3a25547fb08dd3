"""A Flask service whose tasks wait until a user replies from another process.

gunicorn --pythonpath examples --workers 2 --threads 8 flask_app:app
curl -X POST localhost:8000/orders/17
flask --app examples/flask_app answer 17 Yes
"""

import os

import click
from flask import Flask

from a2a_receiver import Receiver
from a2a_receiver.flask import blueprint

AGENT_URL = os.environ.get("AGENT_URL", "http://127.0.0.1:9999")
PUBLIC_URL = os.environ.get("PUBLIC_URL", "http://127.0.0.1:8000")

receiver = Receiver(f"{PUBLIC_URL}/a2a", store="tasks.db")
app = Flask(__name__)
app.register_blueprint(blueprint(receiver))


@app.post("/orders/<id>")
def create_order(id: str) -> str:
    return receiver.send(AGENT_URL, "Write the annual report", id=id).state


@app.cli.command("answer")
@click.argument("id")
@click.argument("text")
def answer_question(id: str, text: str) -> None:
    """Reply to a task's open question, and print the task's result."""
    with receiver:
        if question := receiver.wait(id, timeout=30).question:
            print(question.text, text)
            receiver.reply(id, text, to=question.id)
        print(receiver.wait(id, timeout=30).text)
