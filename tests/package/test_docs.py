"""The docs' code runs, and their tables and diagrams match the source."""

import dataclasses
import inspect
import re
import typing

import httpx
import pytest

import a2a_receiver
from a2a_receiver import (
    Agent,
    Explanation,
    FailureReason,
    Outcome,
    Receiver,
    Settings,
    StallReason,
    Task,
    Update,
)

from ..sdks.launch import ROOT
from ..support.stub_agent import run_stub_agent
from . import diagrams
from .conftest import find_free_url, run_python, run_python_server

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: page.read_text("utf-8") for name, page in PAGES.items()}

# It allows `await` at the top level, as the pages do, and calls the tests that they define.
RUNNER = """
import ast, asyncio, inspect, pathlib
source = pathlib.Path("page.py").read_text()
code = compile(source, "page.py", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if inspect.iscoroutine(result := eval(code, page := {"__name__": "page"})):
    asyncio.run(result)
[test() for name, test in page.items() if name.startswith("test_")]
"""
# The frameworks' sections define the same names, so each is a program of its own.
PROGRAMS = {name: text for name, text in TEXTS.items() if name != "web-frameworks.md"} | {
    section.split()[0]: section for section in TEXTS["web-frameworks.md"].split("\n## ")[1:]
}
PROLOGUES = {
    "Django": """
from django.conf import settings
settings.configure(ALLOWED_HOSTS=["testserver"])
""",
}
# These call what a page only defines.
EPILOGUES = {
    "Flask": """
for path in ("hooks", "a2a"):
    assert app.test_client().post(f"/{path}/{32 * '0'}").text == "unknown_binding"
""",
    "Django": """
from django.test import Client, RequestFactory
settings.ROOT_URLCONF = tuple(urlpatterns)
assert Client().post(f"/a2a/{32 * '0'}").text == "unknown_binding"
assert hook(RequestFactory().post("/", b"", "text/plain"), "x").text == "unknown_binding"
""",
    "tasks.md": """
with Receiver(store="queued.db", on_update=on_update) as receiver:
    receiver.send("https://worker.example.com", "Sum up the revenue", id="17")
    receiver.wait("17", timeout=30)
assert Update.from_json(queue.dequeue().args[0]).task.text == "Revenue is up 12%."
""",
    "FastAPI": """
import httpx
async with receiver, httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
    for path in ("hooks", "a2a"):
        assert (await http.post(f"http://app.test/{path}/{32 * '0'}")).text == "unknown_binding"
""",
}


def write_program(name, directory, *, agent_url, receiver_url):
    blocks = re.findall(r"```python\n(.*?)```", PROGRAMS[name], re.S)
    code = "\n".join([PROLOGUES.get(name, ""), *blocks, EPILOGUES.get(name, "")])
    code = code.replace("https://worker.example.com", agent_url)
    code = code.replace("https://me.example.com", receiver_url)
    assert "example.com" not in code
    (directory / "page.py").write_text(code)


@pytest.mark.parametrize("name", [name for name, text in PROGRAMS.items() if "```python" in text])
def test_documented_code_runs(name, example_agent, tmp_path):
    with run_stub_agent() as sink:  # It receives the pushes for receivers without a server.
        write_program(name, tmp_path, agent_url=example_agent, receiver_url=sink.url)
        run_python("-c", RUNNER, cwd=tmp_path)


def test_readme_service_finishes_task(example_agent, tmp_path):
    url, port = find_free_url()
    write_program("README.md", tmp_path, agent_url=example_agent, receiver_url=url)
    with run_python_server(url, "-m", "uvicorn", "page:app", "--port", port, cwd=tmp_path):
        httpx.post(f"{url}/orders/17").raise_for_status()
        with Receiver(store=tmp_path / "tasks.db") as reader:
            reader.wait("17", timeout=20)
            httpx.post(f"{url}/orders/17/reply?text=Yes").raise_for_status()
            task = reader.wait("17", until="finished", timeout=20)
    assert (task.text, task.binding_state) == ("Revenue is up 12%.", "delivering")


def test_ci_runs_readme_test_command():
    (command,) = re.findall(r".*bin/pytest.*", TEXTS["README.md"])
    assert command in (ROOT / ".ci/run").read_text()


def test_outcome_table_is_complete():
    rows = set()
    for kind in typing.get_args(Outcome):
        for reason in typing.get_args(typing.get_type_hints(kind)["reason"]):
            required = {field.name: reason for field in dataclasses.fields(kind) if field.init}
            variants = [{"held": True}, {"held": False}] if "held" in required else [{}]
            statuses = [kind(**required | variant).status for variant in variants]
            statuses = (
                [503] if reason == "store_unavailable" else statuses
            )  # It cannot be deferred.
            rows.add((kind.__name__, reason, ", ".join(map(str, statuses))))
    assert (
        set(re.findall(r"^\| `(\w+)` \| `(\w+)` \| ([\d, ]+) \|", TEXTS["outcomes.md"], re.M))
        == rows
    )


@pytest.mark.parametrize(
    ("heading", "reasons"), [("Stalls", StallReason), ("Failures", FailureReason)]
)
def test_stall_and_failure_tables_are_complete(heading, reasons):
    section = TEXTS["outcomes.md"].split(f"## {heading}")[1].split("\n##")[0]
    assert set(re.findall(r"^\| `(\w+)`", section.split("---|\n")[1], re.M)) == set(reasons)


def test_reference_is_complete():
    text = TEXTS["reference.md"]
    fields = [
        field.name
        for kind in (Agent, Task, Update, Explanation)
        for field in dataclasses.fields(kind)
    ]
    assert [name for name in [*a2a_receiver.__all__, *fields] if f"`{name}`" not in text] == []
    for setting in dataclasses.fields(Settings):
        assert f"| `{setting.name}` | {setting.default} |" in text
    for name, method in inspect.getmembers(Receiver(store=":memory:"), inspect.ismethod):
        if not name.startswith("_"):
            parameters = inspect.signature(method).parameters.values()
            untyped = inspect.Signature(
                [item.replace(annotation=item.empty) for item in parameters]
            )
            assert f"`{name}{untyped}`" in text


def test_diagrams_are_current():
    assert diagrams.render_page() == TEXTS["how-it-works.md"]


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[name]):
        target = PAGES[name].parent / (path or name)
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
        slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
        assert not anchor or anchor in slugs
