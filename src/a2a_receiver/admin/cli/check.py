"""The `check` command, which reports an agent's connection parameters and tests them."""

import uuid
from argparse import Namespace
from dataclasses import dataclass

from ...agent.client import AgentClient
from ...agent.config import get_allowed_origins
from ...agent.endpoint import Endpoint
from ...agent.remote import RemoteAgent
from ...agent.responses import is_credential_error
from ...errors import AgentError
from ...jwks_cache.cache import MAX_JWKS_BYTES
from ...jwks_cache.key_set import read_jwks
from ...redaction import redact_url
from ...runtime.base import run_blocking
from ...runtime.blocking import BlockingRuntime
from ...settings import Settings
from .console import Console, ExitCode
from .credentials import build_agent


@dataclass(frozen=True)
class CheckResult:
    name: str | None
    card: str
    endpoint: str
    dialect: str
    push: bool
    stream: bool
    jwks_uri: str | None
    keys: list[str]
    skills: list[str]
    security_schemes: list[str]
    problems: list[str]


def run_check(arguments: Namespace, console: Console) -> ExitCode:
    settings = Settings(request_timeout=arguments.timeout)
    agent = RemoteAgent.create_standalone(
        BlockingRuntime(), build_agent(arguments, console), settings
    )
    try:
        result = run_blocking(_check_agent(agent))
    finally:
        run_blocking(agent.close())
    if arguments.json:
        console.print_json(result)
    else:
        _print_result(result, console)
    return ExitCode.FAILURE if result.problems else ExitCode.OK


async def _check_agent(agent: RemoteAgent) -> CheckResult:
    timeout = agent.settings.request_timeout
    card = await agent.get_card(timeout)
    interface = card.select_interface(get_allowed_origins(agent.config))
    http = agent.create_http(timeout)
    client = AgentClient(http, Endpoint(http, card, agent.settings), agent.connection_limiter)
    problems = [f"the agent requires --extension {uri}" for uri in client.get_missing_extensions()]
    # Requesting a nonexistent task tests that the endpoint exists and accepts the credentials.
    try:
        await client.endpoint.negotiate_version()
        await client.get_task(str(uuid.uuid4()))
    except AgentError as error:
        if is_credential_error(error.status, error.code):
            problems.append(f"the credentials are missing or were rejected (see --header): {error}")
        elif error.code is None or (error.status or 0) >= 500:
            problems.append(f"the endpoint is unavailable, or is not an A2A endpoint: {error}")

    jwks_uri, keys = None, []
    try:
        if jwks_uri := agent.get_jwks_uri():
            keys = await _list_usable_keys(agent, jwks_uri)
    except (AgentError, ValueError) as error:
        problems.append(f"push signatures cannot be verified: {error}")
    return CheckResult(
        name=card.name,
        card=redact_url(card.url),
        endpoint=redact_url(interface.url),
        dialect=interface.protocol,
        push=card.supports_push,
        stream=client.can_subscribe or interface.is_streaming_only,
        jwks_uri=jwks_uri and redact_url(jwks_uri),
        keys=keys,
        skills=[skill.name or skill.id or "unnamed" for skill in card.to_model().skills],
        security_schemes=list(card.security_schemes),
        problems=problems,
    )


async def _list_usable_keys(agent: RemoteAgent, url: str) -> list[str]:
    timeout = agent.settings.request_timeout
    keys = read_jwks(await agent.fetch_json(url, MAX_JWKS_BYTES, timeout, bypass_cache=True))
    usable_keys = [
        key for key in keys if key.algorithms and not key.rejection_reason and key.imported
    ]
    if not usable_keys:
        raise ValueError("the JWKS has no usable key")
    return [f"{key.kid or 'no kid'} ({', '.join(sorted(key.algorithms))})" for key in usable_keys]


def _print_result(result: CheckResult, console: Console) -> None:
    authentication = "signed" if result.jwks_uri else "with a token and no signature"
    rows = [
        ("Agent", result.name),
        ("Card", result.card),
        ("Endpoint", result.endpoint),
        ("Protocol", result.dialect),
        ("Push", f"yes, {authentication}" if result.push else "no"),
        ("Stream", "yes" if result.stream else "no"),
        ("Skills", ", ".join(result.skills) or None),
        ("Security", ", ".join(result.security_schemes) or None),
        ("Keys", result.jwks_uri),
        *(("", key) for key in result.keys),
        *(("Problem", problem) for problem in result.problems),
    ]
    console.print_table(rows)
    if not result.problems:
        channel = "push" if result.push else "stream" if result.stream else None
        console.print_stdout(
            f"\nReady. Tasks are tracked by {f'{channel} and ' if channel else ''}polling."
        )
