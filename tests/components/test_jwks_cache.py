import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from a2a_receiver import Agent, AsyncJwksCache, JwksCache, Unverifiable
from a2a_receiver.transport.deadline import Deadline

from ..support.pushes import Key
from .conftest import URL

EXTENSION = "urn:a2a-receiver:signed-push:v1"


@pytest.fixture
def cache(publisher):
    with JwksCache(Agent(URL)) as cache:
        yield cache


def has_key(cache, kid):
    return not isinstance(cache.get(kid), Unverifiable)


def test_cached_key_is_returned_without_fetch(cache, publisher):
    assert cache.get("key-1").as_dict()["x"] == publisher.keys[0]["x"]
    assert has_key(cache, "key-1")
    assert publisher.fetch_counts == (1, 1)


def test_cache_miss_refetches_card_and_jwks_with_no_cache_header(cache, publisher):
    cache.get("key-1")
    publisher.rotate_key()
    assert has_key(cache, "key-2")
    assert publisher.fetch_counts == (2, 2)
    for route in (publisher.card, publisher.jwks):
        assert route.calls.last.request.headers["Cache-Control"] == "no-cache"


def test_jwks_expires_before_card_and_removed_key_is_evicted(cache, publisher, advance_clock):
    cache.get("key-1")
    publisher.rotate_key()
    advance_clock(31)
    assert has_key(cache, "key-2")
    assert publisher.fetch_counts == (1, 2)
    assert cache.get("key-1").reason == "key_not_found"


def test_cache_bypassing_fetches_are_limited_to_one_per_second(cache, publisher, advance_clock):
    assert cache.get("unknown-kid").reason == "key_not_found"
    fetch_counts = publisher.fetch_counts
    assert cache.get("unknown-kid").reason == "refresh_throttled"
    assert publisher.fetch_counts == fetch_counts
    advance_clock(1)
    assert cache.get("unknown-kid").reason == "key_not_found"


@pytest.mark.parametrize(
    "failure_response",
    [httpx.Response(500), httpx.Response(200, text="<html>"), httpx.Response(200, json={})],
)
def test_stale_keys_are_usable_for_ten_minutes_when_fetches_fail(
    cache, publisher, advance_clock, failure_response
):
    cache.get("key-1")
    publisher.jwks.side_effect = lambda request: failure_response
    advance_clock(590)
    assert has_key(cache, "key-1")
    advance_clock(20)
    assert cache.get("key-1").reason == "jwks_unavailable"


def test_new_jwks_uri_is_discovered_when_previous_uri_fails(cache, publisher, advance_clock):
    cache.get("key-1")
    publisher.jwks.side_effect = lambda request: httpx.Response(404)
    publisher.serve_keys(f"{URL}/moved")
    publisher.scheme["jwks_uri"] = f"{URL}/moved"
    publisher.rotate_key()
    advance_clock(31)
    assert has_key(cache, "key-2")


def test_last_jwks_uri_is_used_when_card_omits_it_or_is_unavailable(
    cache, publisher, advance_clock
):
    cache.get("key-1")
    publisher.document = {"name": "Agent"}
    publisher.rotate_key()
    assert has_key(cache, "key-2")
    publisher.card.side_effect = httpx.ConnectError
    publisher.rotate_key("key-3")
    advance_clock(1)
    assert has_key(cache, "key-3")


@pytest.mark.parametrize(
    "card",
    [
        {"securitySchemes": {"a": {"jwksUri": f"{URL}/keys"}}},
        {"security_schemes": {"a": {"httpAuthSecurityScheme": {"jwks_uri": "/keys"}}}},
        {"capabilities": {"extensions": [5, {"uri": EXTENSION, "params": {"jwksUri": "/keys"}}]}},
    ],
)
def test_jwks_uri_is_read_from_every_supported_card_field(cache, publisher, card):
    publisher.document = {"name": "Agent", **card}
    assert has_key(cache, "key-1")


def test_jwks_uri_defaults_to_well_known_path(cache, publisher):
    publisher.document = {"name": "Agent"}
    publisher.serve_keys(f"{URL}/.well-known/jwks.json")
    assert has_key(cache, "key-1")


def test_configured_jwks_uri_overrides_card_and_receives_no_credentials(publisher):
    external_route = publisher.serve_keys("https://keys.test/jwks")
    agent = Agent(URL, jwks_uri="https://keys.test/jwks", headers={"X-Key": "secret"})
    with JwksCache(agent) as cache:
        assert has_key(cache, "key-1")
    assert "X-Key" not in external_route.calls.last.request.headers
    assert publisher.card.calls.last.request.headers["X-Key"] == "secret"


def test_cross_origin_jwks_uri_requires_extra_origins(cache, publisher):
    external_route = publisher.serve_keys("https://keys.test/jwks")
    publisher.scheme["jwks_uri"] = "https://keys.test/jwks"
    assert "extra_origins" in cache.get("key-1").detail
    assert not external_route.called
    with JwksCache(Agent(URL, extra_origins="https://keys.test")) as cross_origin_cache:
        assert has_key(cross_origin_cache, "key-1")


def test_unusable_keys_are_skipped(cache, publisher):
    off_curve = Key("off-curve").jwk(y=Key().jwk()["y"])
    symmetric_key = {"kty": "oct", "kid": "secret", "k": "c2VjcmV0"}
    publisher.keys[:0] = [
        None,
        5,
        {},
        {"kty": "RSA", "n": 5},
        {"kty": []},
        symmetric_key,
        off_curve,
    ]
    assert has_key(cache, "key-1")
    assert not has_key(cache, "secret")
    assert not has_key(cache, "off-curve")


def test_padded_standard_base64_key_is_normalized(cache, publisher):
    canonical_x = publisher.keys[0]["x"]
    publisher.keys[0]["x"] = canonical_x.replace("-", "+").replace("_", "/") + "="
    assert cache.get("key-1").as_dict()["x"] == canonical_x


def test_pending_fetch_does_not_block_cached_key_lookup(cache, publisher):
    cache.get("key-1")
    fetch_started, release_fetch = threading.Event(), threading.Event()

    def block_response(request):
        fetch_started.set()
        release_fetch.wait(5)
        return httpx.Response(500)

    publisher.jwks.side_effect = block_response
    with ThreadPoolExecutor() as pool:
        pending_lookup = pool.submit(cache.get, "unknown-kid")
        fetch_started.wait(5)
        assert has_key(cache, "key-1")
        assert not pending_lookup.done()
        release_fetch.set()


def test_card_timeout_is_one_second_and_total_fetch_timeout_is_two(publisher, monkeypatch):
    async def block_response(request):
        await asyncio.Event().wait()

    async def run_scenario():
        async with AsyncJwksCache(URL) as cache:
            await cache.get("key-1")
            publisher.card.side_effect = publisher.jwks.side_effect = block_response
            return await cache.get("key-2")

    timeouts, reset = [], Deadline.reset
    monkeypatch.setattr(
        Deadline, "reset", lambda self, timeout: timeouts.append(timeout) or reset(self, timeout)
    )
    assert asyncio.run(run_scenario()).reason == "jwks_unavailable"
    card_timeout, jwks_timeout = [timeout for timeout in timeouts if timeout < math.inf][-2:]
    assert card_timeout <= 1
    assert card_timeout + jwks_timeout <= 2
