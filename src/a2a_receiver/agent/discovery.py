"""Agent card discovery from the configured agent URL."""

import math
import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from ..errors import AgentError
from ..redaction import redact_url
from ..settings import MIB
from .card import Card, read_card
from .http import AgentHttp
from .urls import CARD_PATHS, get_origin, is_card_url

MAX_CARD_BYTES = 1 * MIB
_CARD_ABSENT_STATUSES = (200, 404, 405)


class CardResponse(NamedTuple):
    card: Card
    etag: str | None = None
    max_age: float = math.inf
    """The seconds for which `Cache-Control` allows the card to be used."""


async def find_card(
    http: AgentHttp, previous: CardResponse | None, *, bypass_cache: bool
) -> CardResponse:
    """Fetch the card, first from its `previous` URL, or raise AgentError listing each failure."""
    agent_url, last_url = http.agent.url, previous and previous.card.url
    if (configured_card := http.agent.card) is not None:
        base_url = agent_url.partition("?")[0]
        card = read_card(dict(configured_card), base_url + CARD_PATHS[0], f"{base_url}/")
        return CardResponse(card)
    path_urls, root_urls = _list_candidate_urls(agent_url)
    errors = []
    platform_urls = _list_platform_urls(agent_url)
    for url in sorted(path_urls + root_urls + platform_urls, key=lambda url: url != last_url):
        try:
            revalidated = previous if url == last_url and not bypass_cache else None
            card_response = await _fetch_card(http, url, revalidated, bypass_cache=bypass_cache)
            card = card_response.card
            is_guess = url in platform_urls or (url == agent_url and not is_card_url(agent_url))
            if is_guess and not card.interfaces:
                raise ValueError("the document declares no interface")
            if url in root_urls and not any(
                _is_same_endpoint(interface.url, agent_url) for interface in card.interfaces
            ):
                # On a host with several agents, a mistyped URL must not select another agent.
                errors.append(_build_card_error(url, "the card of another agent"))
                continue
            return card_response
        except ValueError as error:
            errors.append(_build_card_error(url, f"not a card: {error}"))
        except AgentError as error:
            errors.append(error)
            if error.status is None or error.status == 429 or error.status >= 500:
                break

    cause = next((error for error in errors if error.status not in _CARD_ABSENT_STATUSES), None)
    hint = "" if cause else "; check the agent's URL"
    raise AgentError(
        f"no agent card: {'; '.join(map(str, errors))}{hint}",
        status=(cause or errors[0]).status,
        retry_after=errors[-1].retry_after,
    )


async def _fetch_card(
    http: AgentHttp, url: str, previous: CardResponse | None, *, bypass_cache: bool
) -> CardResponse:
    # Without a version, servers that also support 0.3 return a card for 0.3, or an error.
    headers = {"A2A-Version": "1.0"}
    if previous and previous.etag:
        headers["If-None-Match"] = previous.etag
    response, final_url = await http.fetch_response(
        url, MAX_CARD_BYTES, headers, bypass_cache=bypass_cache
    )
    max_age = _parse_max_age(response.headers.get("Cache-Control", ""))
    if previous and response.status == 304:
        has_directives = "Cache-Control" in response.headers
        return previous._replace(max_age=max_age) if has_directives else previous
    card = read_card(http.parse_response("GET", response), url, final_url)
    etag = response.headers.get("ETag", "")
    return CardResponse(card, etag if etag.isascii() else None, max_age)


def _parse_max_age(cache_control: str) -> float:
    if re.search(r"(?i)\bno-(cache|store)\b", cache_control):
        return 0
    match = re.search(r"(?i)\bmax-age=\"?([0-9]{1,12})", cache_control)
    return int(match[1]) if match else math.inf


def _list_platform_urls(agent_url: str) -> list[str]:
    """Return the URLs at which hosted platforms and frameworks serve the card of `agent_url`."""
    base_url, separator, query = agent_url.partition("?")
    if is_card_url(agent_url) or base_url == get_origin(agent_url):
        return []
    a2a_url = base_url if base_url.endswith("/a2a") else f"{base_url}/a2a"
    # Vertex AI Agent Engine, and then Microsoft Foundry
    urls = [f"{a2a_url}/v1/card", f"{a2a_url}/card", f"{base_url}/agentCard/v1.0"]
    if match := re.fullmatch(r"(.*)/a2a/([^/]+)", base_url):  # Mastra and VoltAgent
        urls.insert(0, f"{match[1]}/.well-known/{match[2]}/agent-card.json")
    return [url + separator + query for url in urls]


def _list_candidate_urls(agent_url: str) -> tuple[list[str], list[str]]:
    """Return the candidate card URLs at or below `agent_url`, and those at its origin's root."""
    base_url, separator, query = agent_url.partition("?")
    well_known_urls = [base_url + path + separator + query for path in CARD_PATHS]
    root_urls = [f"{get_origin(agent_url)}{path}{separator}{query}" for path in CARD_PATHS]
    path_urls = (
        [agent_url, *well_known_urls] if is_card_url(agent_url) else [*well_known_urls, agent_url]
    )
    return path_urls, [url for url in root_urls if url not in path_urls]


def _is_same_endpoint(endpoint_url: str, agent_url: str) -> bool:
    endpoint_parts, agent_parts = urlsplit(endpoint_url), urlsplit(agent_url)
    is_same_path = unquote(endpoint_parts.path).rstrip("/") == unquote(agent_parts.path)
    includes_query = set(parse_qsl(agent_parts.query)) <= set(parse_qsl(endpoint_parts.query))
    return is_same_path and includes_query


def _build_card_error(url: str, description: str) -> AgentError:
    return AgentError(f"{redact_url(url)} is {description}", status=200)
