import time

import httpx
import pytest
import respx

from ..support.pushes import Key

URL = "https://agent.test"


class Publisher:
    """Mock HTTP routes for an agent's card and JWKS."""

    def __init__(self, router):
        self.router = router
        self.key = Key()
        self.keys = [self.key.jwk()]
        self.scheme = {"type": "http", "scheme": "bearer", "jwks_uri": f"{URL}/keys"}
        self.document = {"name": "Agent", "securitySchemes": {"push": self.scheme}}
        self.card = router.get(f"{URL}/.well-known/agent-card.json")
        self.card.side_effect = lambda request: httpx.Response(200, json=self.document)
        self.jwks = self.serve_keys(f"{URL}/keys")

    def serve_keys(self, url):
        route = self.router.get(url)
        route.side_effect = lambda request: httpx.Response(200, json={"keys": self.keys})
        return route

    def rotate_key(self, kid="key-2", **options):
        self.key = Key(kid, **options)
        self.keys = [self.key.jwk()]

    @property
    def fetch_counts(self):
        return self.card.call_count, self.jwks.call_count


@pytest.fixture
def publisher():
    with respx.mock(assert_all_called=False) as router:
        yield Publisher(router)


@pytest.fixture
def advance_clock(monkeypatch):
    """A function that advances the monotonic clock, which determines key expiry."""
    real_monotonic, offset = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real_monotonic() + offset[0])

    def advance_offset(seconds):
        offset[0] += seconds

    return advance_offset
