"""Builders for push requests. PyJWT signs them, independently of the library's signer."""

import hashlib
import json
import time
from functools import cache

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

TOKEN_HEADER = "X-A2A-Notification-Token"


def encode_json(document):
    return json.dumps(document).encode()


def build_status_body(state="working", task_id="task-1", **status):
    status = {"state": f"TASK_STATE_{state.upper()}", **status}
    return encode_json({"statusUpdate": {"taskId": task_id, "status": status}})


@cache
def _generate_rsa_key(bits, name):
    return rsa.generate_private_key(65537, bits)


class Key:
    def __init__(self, kid="key-1", alg="ES256", bits=2048):
        self.kid, self.alg = kid, alg
        if alg.startswith("ES"):
            curve = {"ES256": ec.SECP256R1, "ES384": ec.SECP384R1, "ES512": ec.SECP521R1}[alg]
            self.private = ec.generate_private_key(curve())
        elif alg == "EdDSA":
            self.private = ed25519.Ed25519PrivateKey.generate()
        else:
            self.private = _generate_rsa_key(bits, kid)

    def jwk(self, **members):
        public_jwk = jwt.get_algorithm_by_name(self.alg).to_jwk(
            self.private.public_key(), as_dict=True
        )
        return _omit_none_values(public_jwk | {"kid": self.kid} | members)

    def sign(self, body, *, header=(), **claims):
        """Return a valid JWT for `body`, with `claims` as overrides. None omits a claim."""
        default_claims = {
            "iat": int(time.time()),
            "request_body_sha256": hashlib.sha256(body).hexdigest(),
        }
        headers = _omit_none_values({"kid": self.kid} | dict(header))
        key = jwt.Key.load(self.private, self.alg)
        return jwt.PyJWS().encode(
            encode_json(_omit_none_values(default_claims | claims)), key, self.alg, headers
        )

    def headers(self, body, **options):
        return build_bearer_headers(self.sign(body, **options))


def build_bearer_headers(credential):
    return {"Authorization": f"Bearer {credential}"}


def _omit_none_values(members):
    return {name: value for name, value in members.items() if value is not None}


class Webhook:
    """A task sent to a fake agent, with a method to post arbitrary requests to its webhook."""

    def __init__(self, harness, agent=None, id="t"):
        self.harness, self.id, self.agent = harness, id, agent or harness.agent()
        harness.receiver.send(self.agent.url, "Do it", id=id)
        self.remote = self.agent.task(id)
        (self.config,) = self.remote.configs.values()
        self.token = {TOKEN_HEADER: self.config["token"]}

    def post(self, body, headers=None, **options):
        body = body if isinstance(body, bytes) else encode_json(body)
        headers = self.token if headers is None else headers
        return self.harness.receiver.handle(self.config["id"], headers, body, **options)

    @property
    def task(self):
        return self.harness.receiver.get(self.id)

    def updates(self, kind=None):
        return [
            update
            for update in self.harness.receiver.updates(self.id)
            if kind in (None, update.kind)
        ]
