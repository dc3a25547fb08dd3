"""Enqueue updates on a job queue, whose workers reply to questions and store the results.

huey_consumer job_queue.queue --workers 4      (in this directory)
python job_queue.py 17
"""

import os
import sqlite3
import sys
from contextlib import closing, suppress

from huey import SqliteHuey

from a2a_receiver import Receiver, StaleQuestion, Update

AGENT_URL = os.environ.get("AGENT_URL", "http://127.0.0.1:9999")

queue = SqliteHuey(filename="queue.db", fsync=True)


@queue.task(retries=5, retry_delay=10)
def process_update(update_json: str) -> None:
    update = Update.from_json(update_json)
    if update.question:
        with suppress(StaleQuestion):  # The question was closed while this job was queued.
            receiver.reply(update.task_id, update.question.answer("Yes"), to=update.id)
    elif update.kind == "finished":
        with closing(sqlite3.connect("reports.db")) as reports, reports:
            reports.execute("CREATE TABLE IF NOT EXISTS reports (update_id PRIMARY KEY, id, text)")
            row = update.id, update.task_id, update.task.text
            reports.execute("INSERT OR IGNORE INTO reports VALUES (?, ?, ?)", row)


def on_update(update: Update) -> None:
    if update.kind in ("question", "finished"):
        process_update(update.to_json())  # Under huey, calling a job function enqueues it.


receiver = Receiver(store="tasks.db", on_update=on_update)

if __name__ == "__main__":
    import job_queue  # huey identifies a job by its module name, which must not be `__main__`.

    with job_queue.receiver:
        task = job_queue.receiver.send(AGENT_URL, "Write the annual report", id=sys.argv[1])
        print(job_queue.receiver.wait(task.id, until="finished", timeout=60).text)
