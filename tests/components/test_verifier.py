import asyncio
import base64
import hashlib
import json
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from a2a_receiver import (
    Accepted,
    Agent,
    AsyncVerifier,
    Ignored,
    Invalid,
    Malformed,
    PolicyRejected,
    Settings,
    Unverifiable,
    Verifier,
)

from ..support.pushes import Key, build_bearer_headers, build_status_body, encode_json
from .conftest import URL

BODY = build_status_body()


@pytest.fixture
def verifier(publisher):
    with Verifier(Agent(URL, audience="https://me.test")) as verifier:
        yield verifier


def verify_signed_push(verifier, key, body=BODY, **options):
    return verifier.verify(key.headers(body, **options), body)


def encode_segment(value):
    raw = value if isinstance(value, bytes) else encode_json(value)
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


@pytest.mark.parametrize("alg", ["RS256", "RS512", "PS256", "ES256", "ES384", "ES512", "EdDSA"])
def test_asymmetric_algorithm_is_accepted(verifier, publisher, alg):
    publisher.rotate_key(alg=alg)
    outcome = verify_signed_push(verifier, publisher.key)
    assert isinstance(outcome, Accepted)
    assert (outcome.event.task_id, outcome.event.status.state) == ("task-1", "working")


def test_concurrent_threads_share_one_fetch_after_rotation(verifier, publisher, advance_clock):
    verify_signed_push(verifier, publisher.key)
    advance_clock(0.1)
    publisher.rotate_key()
    serve_jwks = publisher.jwks.side_effect
    publisher.jwks.side_effect = lambda request: time.sleep(0.1) or serve_jwks(request)
    with ThreadPoolExecutor(50) as pool:
        outcomes = list(pool.map(lambda _: verify_signed_push(verifier, publisher.key), range(50)))
    assert {type(outcome) for outcome in outcomes} == {Accepted}
    assert publisher.fetch_counts == (2, 2)


def test_concurrent_coroutines_share_one_fetch_when_first_is_cancelled(publisher):
    async def run_scenario():
        async with AsyncVerifier(URL) as verifier:
            await verify_signed_push(verifier, publisher.key)
            publisher.rotate_key()
            first_task, *other_tasks = [
                asyncio.create_task(verify_signed_push(verifier, publisher.key)) for _ in range(51)
            ]
            await asyncio.sleep(0)
            first_task.cancel()
            return await asyncio.gather(*other_tasks)

    assert {type(outcome) for outcome in asyncio.run(run_scenario())} == {Accepted}
    assert publisher.fetch_counts == (2, 2)


def test_async_verifier_works_in_consecutive_event_loops(publisher):
    verifier = AsyncVerifier(URL)
    assert isinstance(asyncio.run(verify_signed_push(verifier, publisher.key)), Accepted)
    publisher.rotate_key()
    assert isinstance(asyncio.run(verify_signed_push(verifier, publisher.key)), Accepted)


def test_wrong_signature_is_invalid_only_after_uncached_fetch(verifier, publisher, advance_clock):
    forged_key = Key("key-1")
    assert verify_signed_push(verifier, forged_key).reason == "bad_signature"
    assert verify_signed_push(verifier, forged_key).reason == "refresh_throttled"
    advance_clock(1)
    publisher.jwks.side_effect = ConnectionError
    assert verify_signed_push(verifier, forged_key).reason == "jwks_unavailable"


@pytest.mark.parametrize(
    "corrupt_signature",
    [
        lambda r, s: b"",
        lambda r, s: r,
        lambda r, s: s + r,
        lambda r, s: r + s + b"\0",
        lambda r, s: r + b"\0" + s,  # The same r and s, with padding that JWS does not allow.
        lambda r, s: bytes(64),
        lambda r, s: r + bytes(32),
        lambda r, s: b"\xff" * 64,
        lambda r, s: encode_dss_signature(int.from_bytes(r), int.from_bytes(s)),
    ],
)
def test_malformed_es256_signature_is_rejected(verifier, publisher, corrupt_signature):
    publisher.rotate_key(alg="ES256")
    signing_input, _, signature = publisher.key.sign(BODY).rpartition(".")
    raw = base64.urlsafe_b64decode(signature + "==")
    corrupted_signature = encode_segment(corrupt_signature(raw[:32], raw[32:]))
    assert (
        verifier.verify(build_bearer_headers(f"{signing_input}.{corrupted_signature}"), BODY).reason
        == "bad_signature"
    )
    assert (
        verifier.verify(build_bearer_headers(f"{signing_input}.{encode_segment(raw)}"), BODY).reason
        == "accepted"
    )


def test_replaced_key_signature_is_unverifiable_for_ten_minutes(verifier, publisher, advance_clock):
    old_key = publisher.key
    verify_signed_push(verifier, old_key)
    publisher.rotate_key("key-1")
    assert isinstance(verify_signed_push(verifier, publisher.key), Accepted)
    advance_clock(1)
    assert verify_signed_push(verifier, old_key).reason == "key_not_found"
    advance_clock(600)
    assert isinstance(verify_signed_push(verifier, old_key), Invalid)


def test_duplicate_or_missing_kid_is_verified_against_all_candidates(verifier, publisher):
    duplicate_kid_key, key_without_kid = Key("key-1"), Key(None)
    publisher.keys += [duplicate_kid_key.jwk(), key_without_kid.jwk()]
    assert isinstance(verify_signed_push(verifier, duplicate_kid_key), Accepted)
    assert isinstance(verify_signed_push(verifier, key_without_kid), Accepted)
    assert isinstance(
        verify_signed_push(verifier, key_without_kid, header={"kid": "unlisted"}), Accepted
    )
    assert isinstance(verify_signed_push(verifier, Key(None)), Unverifiable)


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"use": "enc"}, "key_not_for_signing"),
        ({"key_ops": ["encrypt"]}, "key_not_for_signing"),
        ({"alg": "ES384"}, "key_not_for_signing"),
        ({"d": "AAAA"}, "weak_key"),
        ({"use": "sig", "key_ops": ["verify"], "alg": "ES256", "x5c": 5}, "accepted"),
    ],
)
def test_jwk_members_determine_whether_key_can_verify(verifier, publisher, members, reason):
    publisher.keys = [publisher.key.jwk(**members)]
    assert verify_signed_push(verifier, publisher.key).reason == reason


def test_short_rsa_key_is_rejected_as_weak(verifier, publisher):
    publisher.rotate_key(alg="RS256", bits=1024)
    with warnings.catch_warnings(action="ignore"):
        headers = publisher.key.headers(BODY)
    assert verifier.verify(headers, BODY).reason == "weak_key"


@pytest.mark.parametrize("alg", ["none", "HS256"])
def test_none_and_symmetric_algorithms_are_rejected_without_fetch(verifier, publisher, alg):
    key = None if alg == "none" else jwt.Key.load("s" * 32, alg)
    token = jwt.encode({"iat": time.time()}, key, alg)
    outcome = verifier.verify(build_bearer_headers(token), BODY)
    assert (type(outcome), outcome.reason) == (PolicyRejected, "algorithm_not_allowed")
    assert publisher.fetch_counts == (0, 0)


def test_agent_config_restricts_algorithms(publisher):
    with Verifier(Agent(URL, algorithms="RS256")) as verifier:
        assert verify_signed_push(verifier, publisher.key).reason == "algorithm_not_allowed"


def test_card_restricts_algorithms_and_is_refetched_before_rejection(
    verifier, publisher, advance_clock
):
    publisher.scheme["signingAlgorithms"] = ["RS256"]
    for _ in range(2):
        assert verify_signed_push(verifier, publisher.key).reason == "algorithm_not_allowed"
    publisher.scheme["signingAlgorithms"].append("ES256")
    advance_clock(1)
    assert isinstance(verify_signed_push(verifier, publisher.key), Accepted)


def test_keys_referenced_by_jwt_header_are_not_used(verifier, publisher):
    forged_key = Key("forged")
    forged_jwks_route = publisher.router.get("https://forger.test/keys").respond(
        json={"keys": [forged_key.jwk()]}
    )
    header = {
        "jwk": forged_key.jwk(),
        "jku": "https://forger.test/keys",
        "x5u": "https://forger.test/keys",
    }
    assert verify_signed_push(verifier, forged_key, header=header).reason == "key_not_found"
    assert not forged_jwks_route.called


def test_long_jwt_header_with_unknown_members_is_accepted(verifier, publisher):
    assert (
        verify_signed_push(verifier, publisher.key, header={"x5c": ["A" * 3000], "ours": 1}).status
        == 200
    )


@pytest.mark.parametrize(
    ("offsets", "reason"),
    [
        ({"iat": -290}, "accepted"),
        ({"iat": 50, "nbf": 50, "exp": -50}, "accepted"),
        ({"iat": -370}, "expired"),
        ({"exp": -70}, "expired"),
        ({"iat": 70}, "not_yet_valid"),
        ({"nbf": 70}, "not_yet_valid"),
    ],
)
def test_time_claims_are_verified_with_clock_skew(verifier, publisher, offsets, reason):
    claims = {name: time.time() + offset for name, offset in offsets.items()}
    assert verify_signed_push(verifier, publisher.key, **claims).reason == reason


@pytest.mark.parametrize(
    ("claims", "reason"),
    [
        ({"iat": None}, "missing_claim"),
        ({"iat": "now"}, "missing_claim"),
        ({"exp": True}, "missing_claim"),
        ({"iat": 10**400}, "not_yet_valid"),
        ({"request_body_sha256": None, "taskId": "task-1", "jti": "1"}, "missing_claim"),
        ({"request_body_sha256": "0" * 64}, "body_mismatch"),
        ({"request_body_sha256": hashlib.sha256(BODY).hexdigest().upper()}, "accepted"),
        ({"iss": f"{URL}/", "aud": ["other", "https://me.test"], "taskId": "task-1"}, "accepted"),
        ({"iss": "https://other.test"}, "wrong_issuer"),
        ({"aud": {"a": 1}}, "wrong_audience"),
        ({"taskId": "task-2"}, "wrong_task"),
    ],
)
def test_claims_determine_outcome_reason(verifier, publisher, claims, reason):
    assert verify_signed_push(verifier, publisher.key, **claims).reason == reason


def test_hash_of_compact_json_is_accepted(verifier, publisher):
    document = {"id": "task-1", "status": {"state": "working"}, "metadata": {"é": 1.5}}
    compact_json = json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()
    headers = publisher.key.headers(compact_json)
    assert isinstance(verifier.verify(headers, encode_json(document)), Accepted)
    assert verifier.verify(headers, b"{").reason == "body_mismatch"


def test_task_id_argument_must_match_event(verifier, publisher):
    headers = publisher.key.headers(BODY)
    assert isinstance(verifier.verify(headers, BODY, task_id="task-1"), Accepted)
    assert verifier.verify(headers, BODY, task_id="task-2").reason == "wrong_task"


def test_event_without_task_id_is_rejected_when_task_id_is_expected(verifier, publisher):
    body = encode_json({"message": {"parts": [{"text": "Hi"}]}})
    assert (
        verifier.verify(publisher.key.headers(body), body, task_id="task-1").reason == "wrong_task"
    )


@pytest.mark.parametrize(
    "token",
    [
        "a.b.c",
        "é.é.é",
        f"{encode_segment(['alg'])}.{encode_segment({})}.AA",
        f"{encode_segment({'alg': 5})}.{encode_segment({})}.AA",
        f"{encode_segment({'alg': 'ES256', 'kid': 5})}.{encode_segment({})}.AA",
        f"{encode_segment({'alg': 'ES256', 'crit': ['what']})}.{encode_segment({})}.AA",
        f"{encode_segment({'alg': 'ES256'})}.{encode_segment([])}.AA",
        f"{encode_segment(b'[' * 5000)}.{encode_segment({})}.AA",
    ],
    ids=range(8),
)
def test_malformed_jwt_is_rejected(verifier, token):
    outcome = verifier.verify(build_bearer_headers(token), BODY)
    assert (type(outcome), outcome.reason) == (Malformed, "invalid_jwt")


def test_size_limit_details_include_limit(publisher):
    with Verifier(URL, settings=Settings(max_body_bytes=10)) as verifier:
        assert "max_body_bytes is 10" in verify_signed_push(verifier, publisher.key).detail
        assert "16384" in verifier.verify(build_bearer_headers("a.b." + "c" * 16384), b"").detail


def test_missing_jwt_invalid_json_and_unknown_event_are_not_accepted(verifier, publisher):
    assert verifier.verify({}, BODY).reason == "missing_credentials"
    assert verify_signed_push(verifier, publisher.key, b"{").reason == "invalid_json"
    assert isinstance(verify_signed_push(verifier, publisher.key, b'{"laterKind": {}}'), Ignored)


@pytest.mark.parametrize("body", [BODY.decode(), bytearray(BODY), memoryview(BODY)], ids=type)
def test_raw_headers_and_alternative_body_types_are_accepted(verifier, publisher, body):
    raw_headers = [(b"AUTHORIZATION", b"bearer  " + publisher.key.sign(BODY).encode())]
    assert isinstance(verifier.verify(raw_headers, body), Accepted)


@pytest.mark.parametrize("declared_algorithm", ["EdDSA", "Ed25519", "RS256"])
def test_key_with_alg_incompatible_with_key_type_is_rejected(publisher, declared_algorithm):
    key, body = Key("mismatched"), build_status_body()
    publisher.keys = [key.jwk(alg=declared_algorithm)]
    with Verifier(URL) as verifier:
        assert verifier.verify(key.headers(body), body).reason == "key_not_for_signing"
