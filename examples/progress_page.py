"""A page that streams a task's progress, and resumes after a reload or a dropped connection.

uvicorn --app-dir examples progress_page:app --timeout-graceful-shutdown 1
Then open http://localhost:8000. Without that flag, shutdown waits for the open streams to end.
"""

import json
import os
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import (
    HTMLResponse,
    JSONResponse,
    RedirectResponse,
    Response,
    StreamingResponse,
)

from a2a_receiver import AsyncReceiver, StaleQuestion, UnknownTask, Update
from a2a_receiver.fastapi import router

AGENT_URL = os.environ.get("AGENT_URL", "http://127.0.0.1:9999")
PUBLIC_URL = os.environ.get("PUBLIC_URL", "http://127.0.0.1:8000")
STREAM_TIMEOUT = 25
"""Seconds. Each response ends before a proxy's idle timeout, so no keep-alive is required."""

HOME_PAGE = """<!doctype html><title>Reports</title>
<form method="post" action="/tasks"><button>Write the annual report</button></form>"""

PROGRESS_PAGE = """<!doctype html><title>Progress</title>
<style>body { font: 16px system-ui; margin: 2em } li, p { white-space: pre-wrap }</style>
<h1 id="state">connecting</h1><ol id="log"></ol>
<form id="question" hidden>
  <input name="text" aria-label="Answer" required> <button>Reply</button>
</form>
<p id="result"></p>
<script>
const [state, log, question, result] =
  ["state", "log", "question", "result"].map((id) => document.getElementById(id));
// A reload receives every update. On a reconnect, the browser sends Last-Event-ID automatically.
const events = new EventSource(`${location.pathname}/events`);
events.onmessage = (event) => {
  const update = JSON.parse(event.data);
  // Use textContent, never innerHTML: the agent's text is untrusted.
  state.textContent = update.state;
  log.appendChild(document.createElement("li")).textContent =
    `${update.kind}: ${update.text || update.state}`;
  question.hidden = !update.open_question;
  question.dataset.to = update.open_question;
  if (update.kind === "finished") {
    result.textContent = update.result;
    events.close();
  }
};
events.onerror = () => {
  if (events.readyState === EventSource.CLOSED) state.textContent = "not available";
};
question.onsubmit = async (event) => {
  event.preventDefault();
  const response = await fetch(`${location.pathname}/reply`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ to: question.dataset.to, text: question.elements.text.value }),
  });
  result.textContent = response.ok ? "" : `The reply failed: ${response.statusText}`;
};
</script>"""

receiver = AsyncReceiver(f"{PUBLIC_URL}/a2a", store="tasks.db")
app = FastAPI()
app.include_router(router(receiver), prefix="/a2a")


@app.get("/")
async def get_home_page() -> Response:
    return HTMLResponse(HOME_PAGE)


@app.post("/tasks")
async def create_task() -> Response:
    # The ID alone grants access to the task. With user accounts, authorize each route.
    task = await receiver.send(AGENT_URL, "Write the annual report", id=uuid.uuid4().hex)
    return RedirectResponse(f"/tasks/{task.id}", 303)


@app.get("/tasks/{id}")
async def get_progress_page(id: str) -> Response:
    return HTMLResponse(PROGRESS_PAGE)


@app.get("/tasks/{id}/events")
async def stream_events(id: str, last_event_id: Annotated[str | None, Header()] = None) -> Response:
    updates = receiver.watch(id, after=last_event_id, timeout=STREAM_TIMEOUT)
    try:
        # Read one update before sending the headers, so that an error can set the status code.
        first_update = await anext(updates)
    except StopAsyncIteration:
        # The client has already received `finished`. Status 204 stops it from reconnecting.
        return Response(status_code=204)
    except TimeoutError:
        return Response(media_type="text/event-stream")
    except ValueError as error:
        return JSONResponse(str(error), 400)

    async def generate_events() -> AsyncIterator[str]:
        yield format_event(first_update)
        with suppress(TimeoutError):
            async for update in updates:
                yield format_event(update)

    no_buffering_headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(
        generate_events(), headers=no_buffering_headers, media_type="text/event-stream"
    )


def format_event(update: Update) -> str:
    # `to_json` would expose the full task, including the application's `data`.
    payload = {
        "kind": update.kind,
        "state": update.state,
        "text": update.text,
        "open_question": update.task.question and update.task.question.id,
        "result": update.task.text if update.kind == "finished" else None,
    }
    # The JSON is a single line, so a line break in the agent's text cannot inject an event.
    return f"retry: 500\nid: {update.id}\ndata: {json.dumps(payload)}\n\n"


@app.post("/tasks/{id}/reply")
async def send_reply(id: str, to: Annotated[str, Body()], text: Annotated[str, Body()]) -> None:
    await receiver.reply(id, text, to=to)


@app.exception_handler(UnknownTask)
@app.exception_handler(StaleQuestion)
async def handle_task_error(_: Request, error: Exception) -> Response:
    return JSONResponse(str(error), 404 if isinstance(error, UnknownTask) else 409)
