import hashlib

import httpx
import jwt
import pytest

from a2a_receiver import Accepted, Verifier
from a2a_receiver.signing import Signer

from ..support.pushes import build_bearer_headers, build_status_body
from .conftest import URL


def list_kids(signer):
    return [key["kid"] for key in signer.jwks()["keys"]]


@pytest.mark.parametrize("algorithm", ["ES256", "RS256", "EdDSA"])
def test_signed_request_is_verified_by_pyjwt(algorithm):
    signer = Signer(algorithm=algorithm, issuer=URL)
    mock_transport = httpx.MockTransport(lambda request: httpx.Response(200))
    with httpx.Client(auth=signer, transport=mock_transport) as client:
        request = client.post("https://me.test/hook", json={"é": 1}).request
    token = request.headers["Authorization"].removeprefix("Bearer ")
    key = jwt.PyJWKSet.from_dict(signer.jwks())[jwt.get_unverified_header(token)["kid"]]
    claims = jwt.decode(token, key, [algorithm], issuer=URL, options={"require": ["iat", "jti"]})
    assert claims["request_body_sha256"] == hashlib.sha256(request.content).hexdigest()


def test_verifier_discovers_jwks_through_card_extension(publisher):
    signer, body = Signer(algorithm="Ed25519"), build_status_body()
    publisher.document = {
        "name": "A",
        "capabilities": {"extensions": [signer.card_extension("/keys")]},
    }
    publisher.keys = signer.jwks()["keys"]
    with Verifier(URL) as verifier:
        assert isinstance(verifier.verify(build_bearer_headers(signer.sign(body)), body), Accepted)


def test_key_file_with_ed25519_alg_signs_as_eddsa(tmp_path):
    key_file = tmp_path / "keys.json"
    initial_jwks = Signer(key_file, algorithm="Ed25519").jwks()
    key_file.write_text(key_file.read_text().replace('"EdDSA"', '"Ed25519"'))
    signer = Signer(key_file)
    assert signer.jwks() == initial_jwks
    assert jwt.decode(signer.sign(b""), jwt.PyJWK(initial_jwks["keys"][0]), ["EdDSA"])["jti"]


def test_rotation_retains_one_previous_key_and_publishes_no_private_key():
    signer = Signer()
    signer.rotate()
    second_kid = list_kids(signer)[0]
    signer.rotate()
    assert list_kids(signer)[1:] == [second_kid]
    assert all("d" not in key for key in signer.jwks()["keys"])
    signer.rotate(keep_previous=False)
    assert len(list_kids(signer)) == 1


def test_key_file_is_private_and_shared_across_signers(tmp_path):
    key_file = tmp_path / "keys.json"
    first_signer, second_signer = Signer(key_file), Signer(key_file)
    assert list_kids(first_signer) == list_kids(second_signer)
    first_signer.rotate()
    assert list_kids(first_signer) == list_kids(second_signer) == list_kids(Signer(key_file))
    assert key_file.stat().st_mode & 0o077 == 0
    assert list(tmp_path.iterdir()) == [key_file]


@pytest.mark.parametrize("content", ["not keys", '{"keys": []}', "public"])
def test_invalid_key_file_is_rejected_and_not_modified(tmp_path, content):
    key_file = tmp_path / "keys.json"
    content = str(Signer().jwks()).replace("'", '"') if content == "public" else content
    key_file.write_text(content)
    with pytest.raises(ValueError, match="not a key file"):
        Signer(key_file)
    assert key_file.read_text() == content


def test_symmetric_algorithm_is_rejected():
    with pytest.raises(ValueError, match="ES256"):
        Signer(algorithm="HS256")
