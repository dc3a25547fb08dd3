"""The docs' state diagrams, drawn from the tables: `python -m tests.package.diagrams`."""

import re

from a2a_receiver import binding_tracker, state_machine
from a2a_receiver.state_machine import Phase, Rule

from ..sdks.launch import ROOT

PAGE = ROOT / "docs" / "how-it-works.md"


def build_task_diagram():
    moves = {move: rule for move, rule in state_machine.TRANSITIONS.items() if rule != Rule.NEVER}
    sources = list(dict.fromkeys(source for source, _ in moves))
    always = [
        target
        for target in Phase
        if all(moves.get((source, target)) == Rule.ALWAYS for source in sources)
    ]
    lines = ["state open {", f"    [*] --> {Phase.BINDING_PENDING}"]
    lines += [
        f"    {source} --> {target}" + ("" if rule == Rule.ALWAYS else f": {rule}")
        for (source, target), rule in moves.items()
        if target not in always and source != target
    ]
    lines += [f"    {Phase.ASKING} --> {Phase.ANSWERED}: reply()", "}"]
    return build_diagram(lines + [f"open --> {target}" for target in always])


def build_binding_diagram():
    moves = binding_tracker.TRANSITIONS.items()
    return build_diagram(
        ["[*] --> pending", *(f"{old} --> {new}: {evidence}" for (old, evidence), new in moves)]
    )


def build_diagram(lines):
    return "stateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines)


def render_page():
    diagrams = iter([build_task_diagram(), build_binding_diagram()])
    return re.sub(r"stateDiagram-v2\n[^`]*", lambda _: next(diagrams), PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
