"""Tests of the public API. import-linter checks the internal layers."""

import importlib
import inspect
import subprocess
import sys

import pytest

import a2a_receiver

OPTIONAL_MODULES = "a2a asgiref django fastapi flask google opentelemetry psycopg".split()
EXPORTS = {
    "a2a_receiver": """
        Receiver AsyncReceiver Agent AgentCard Settings Task Update Question Binding Explanation
        JwksCache AsyncJwksCache Verifier AsyncVerifier BindingTracker TaskStateMachine Verdict
        TaskState BindingState UpdateKind Source StallReason FailureReason
        Event Message Part Artifact TaskStatus TaskSnapshot StatusUpdate ArtifactUpdate
        Outcome Accepted Ignored Challenge Unverifiable Invalid PolicyRejected Malformed
        ReceiverError AgentError DispatchUnknown TaskExists StaleQuestion UnknownTask StoreError
    """,
    "a2a_receiver.auth": "ClientCredentials",
    "a2a_receiver.django": "urls respond with_lifespan",
    "a2a_receiver.admin": "Admin Backlog HandlerTrouble NotApplicable Stats Step TaskReport",
    "a2a_receiver.fastapi": "router respond",
    "a2a_receiver.flask": "blueprint respond",
    "a2a_receiver.signing": "Signer",
    "a2a_receiver.testing": "Harness AsyncHarness FakeAgent RemoteTask Push",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_match_expected_names_and_have_docstrings(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(EXPORTS[name].split())
    for exported in filter(callable, (getattr(module, export) for export in module.__all__)):
        # The `__doc__` of a dataclass without a docstring defaults to its signature.
        assert exported.__doc__ and not exported.__doc__.startswith(f"{exported.__name__}(")
        for method_name, method in inspect.getmembers(exported, inspect.isfunction):
            if not method_name.startswith("_") and method.__module__.startswith("a2a_receiver"):
                assert method.__doc__, f"{exported.__name__}.{method_name}"


def test_receivers_have_identical_method_parameters():
    def get_method_parameters(receiver_type):
        members = inspect.getmembers(receiver_type, inspect.isfunction)
        return {
            name: inspect.signature(method).parameters for name, method in members if name[0] != "_"
        }

    assert get_method_parameters(a2a_receiver.Receiver) == get_method_parameters(
        a2a_receiver.AsyncReceiver
    )


@pytest.mark.parametrize(
    ("statement", "extra"),
    [
        ("import a2a_receiver.django", "django"),
        ("import a2a_receiver.fastapi", "fastapi"),
        ("import a2a_receiver.flask", "flask"),
        ("a2a_receiver.Receiver(store='postgresql://')", "postgres"),
    ],
)
def test_package_imports_without_extras_and_error_names_missing_extra(statement, extra):
    block_imports = f"sys.modules.update(dict.fromkeys({OPTIONAL_MODULES}))"
    imports = "import a2a_receiver.signing, a2a_receiver.testing"
    script = f"import sys; {block_imports}; {imports}; {statement}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    last_error = result.stderr.rpartition("ImportError: ")[2].splitlines()[0]
    assert last_error.endswith(f"needs the extra a2a-receiver[{extra}]")


def test_async_constructors_import_no_modules():
    script = (
        "import asyncio, sys, a2a_receiver; before = set(sys.modules);"
        "a2a_receiver.AsyncReceiver(store=':memory:'); a2a_receiver.AsyncVerifier('https://a.test');"
        "print(*set(sys.modules) - before)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
