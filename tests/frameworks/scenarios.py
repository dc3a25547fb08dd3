"""The tasks that are run live on each framework, and replayed from recordings."""

from dataclasses import dataclass, field

from a2a_receiver import Message


@dataclass
class Scenario:
    framework: str
    name: str
    text: str
    """The message text, which selects one of the behaviours listed in `scripted.py`."""
    expected_text: str | None
    """The final text of the task, or None if it must fail."""
    turns: list[tuple[str, object]] = field(default_factory=list)
    """For each question, an expected substring of its text and the answer to send."""
    expected_paid_bills: list[str] = field(default_factory=list)
    """The bills that the agent's tool must have paid."""

    def __str__(self):
        return f"{self.framework}-{self.name}"

    def build_reply(self, question, turn_index):
        """Return the reply for `turn_index`. Text is returned unchanged, like raw user input."""
        answer = self.turns[turn_index][1]
        if callable(answer):
            answer = answer(question)
        return answer if isinstance(answer, str | Message) else question.answer(answer)

    def assert_result(self, task, questions):
        """Assert that the finished `task` and the delivered `questions` match this scenario."""
        assert len(questions) == len(self.turns)
        for question, (expected_substring, _) in zip(questions, self.turns, strict=True):
            assert expected_substring in question.text
        assert task.finished
        if self.expected_text is None:
            assert (task.state, task.failure_reason) == ("failed", None)
        else:
            # Strands adds a newline.
            assert (task.state, task.text.removesuffix("\n")) == ("completed", self.expected_text)


def approve_only_gas(question):
    """Return answers that approve only the gas bill, in the prompt order of `question`."""
    rent_is_first = question.text.index("rent") < question.text.index("gas")
    return [not rent_is_first, rent_is_first]


def build_api_key_answer(question):
    credential = {"authType": "apiKey", "apiKey": "sesame"}
    return {**question.data["args"]["authConfig"], "exchangedAuthCredential": credential}


SCENARIOS = [
    Scenario(
        "adk",
        "part",
        "part",
        "paid",
        [("How much", {"confirmed": True, "payload": {"amount": 40}})],
        ["40"],
    ),
    Scenario("adk", "part-refused", "part", "declined", [("How much", False)]),
    Scenario("adk", "login", "login", "logged in with sesame", [("X-Key", build_api_key_answer)]),
    Scenario("adk", "one-of-two", "both", "declined paid", [("rent", approve_only_gas)], ["gas"]),
    Scenario("agno", "one-of-two", "both", "declined paid", [("rent", approve_only_gas)], ["gas"]),
    Scenario("agno", "result", "ask", "Oslo", [("city", {"external_execution_result": "Oslo"})]),
    Scenario(
        "strands", "one-of-two", "both", "declined paid", [("rent", approve_only_gas)], ["gas"]
    ),
    Scenario("langgraph", "both", "both", "paid", [("rent", True)], ["gas", "rent"]),
    Scenario("langgraph", "batched", "batched", "paid paid", [("rent", True)], ["gas", "rent"]),
    Scenario(
        "langgraph",
        "batched-one",
        "batched",
        "declined paid",
        [("rent", approve_only_gas)],
        ["gas"],
    ),
    Scenario(
        "langgraph",
        "per-call-one",
        "per_call",
        "declined paid",
        [("rent", approve_only_gas)],
        ["gas"],
    ),
    Scenario("langgraph-0.16", "twice", "twice", "paid", [("rent", False), ("gas", True)], ["gas"]),
    *(Scenario(name, "answer", "answer", "Paris") for name in ("agno-3.1", "crewai")),
]
for name in ("adk", "agno", "langgraph", "microsoft", "strands"):
    SCENARIOS += [Scenario(name, "answer", "answer", "Paris"), Scenario(name, "fail", "fail", None)]
for name in ("adk", "agno", "langgraph", "strands"):
    SCENARIOS += [
        Scenario(name, "approved", "approve", "paid", [("rent", True)], ["rent"]),
        Scenario(name, "refused", "approve", "declined", [("rent", False)]),
        Scenario(name, "twice", "twice", "paid", [("rent", False), ("gas", True)], ["gas"]),
    ]
for name in ("adk", "langgraph", "strands"):
    # A LangGraph node may evaluate any text as true, so free text needs `answer`.
    city = (lambda question: question.answer("Oslo")) if name == "langgraph" else "Oslo"
    SCENARIOS += [Scenario(name, "text", "ask", "Oslo", [("Which city?", city)])]
for name in ("langgraph", "strands"):
    SCENARIOS += [
        Scenario(name, "yes", "approve", "paid", [("rent", "Yes")], ["rent"]),
        Scenario(name, "no", "approve", "declined", [("rent", "No")]),
    ]
for name in ("adk_js", "agentstack", "mastra"):
    SCENARIOS += [
        Scenario(name, "answer", "answer", "It is Paris" if name == "agentstack" else "Paris"),
        Scenario(name, "fail", "fail", None),
        Scenario(name, "approved", "approve", "paid", [("rent", True)], ["rent"]),
        Scenario(name, "refused", "approve", "declined", [("rent", False)]),
    ]
SCENARIOS += [
    Scenario("mastra", "confirmed", "suspend", "paid", [("rent", True)], ["rent"]),
    Scenario("mastra", "unconfirmed", "suspend", "declined", [("rent", False)]),
]
SCENARIOS.sort(key=str)
