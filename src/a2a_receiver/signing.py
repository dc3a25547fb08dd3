"""Sender-side support: sign an agent's pushes, and publish and rotate its keys."""

import base64
import hashlib
import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from joserfc import jwk, jws
from joserfc.errors import JoseError

from .agent.card import SIGNED_PUSH_EXTENSION
from .jwks_cache.key_set import MIN_RSA_BITS

__all__ = ["Signer"]

_KEY_GENERATORS: dict[str, Callable[[], jwk.Key]] = {
    "ES256": lambda: jwk.ECKey.generate_key("P-256"),
    "RS256": lambda: jwk.RSAKey.generate_key(MIN_RSA_BITS),
    "EdDSA": lambda: jwk.OKPKey.generate_key("Ed25519"),
}


class _Request(Protocol):
    """An httpx or httpx2 request."""

    headers: Any

    def read(self) -> bytes: ...


class Signer:
    """Signs pushes. Pass it as `auth=` to the httpx client that sends them.

    If `key_file` is set, the keys are stored in it, so they persist across restarts and are shared
    by all processes that use the file. A missing file is created with mode 0600.
    `algorithm` applies to new keys: ES256, RS256 or EdDSA (with the curve Ed25519).
    """

    def __init__(
        self,
        key_file: str | os.PathLike[str] | None = None,
        *,
        algorithm: str = "ES256",
        issuer: str | None = None,
    ) -> None:
        algorithm = _normalize_algorithm(algorithm)
        if algorithm not in _KEY_GENERATORS:
            raise ValueError(f"algorithm must be one of {list(_KEY_GENERATORS)}, not {algorithm!r}")
        self._algorithm = algorithm
        self._issuer = issuer
        self._key_file = None if key_file is None else Path(key_file).expanduser().absolute()
        self._file_version: tuple[int, int] | None = None
        self._keys: list[jwk.Key] = []
        if self._key_file is None or not self._key_file.exists():
            # `os.link` fails if another process created the file first. Its key is then used.
            with suppress(FileExistsError):
                self._save_keys([self._generate_key()], publish=os.link)
        self._load_keys()

    def __call__[R: _Request](self, request: R) -> R:
        request.headers["Authorization"] = f"Bearer {self.sign(request.read())}"
        return request

    def sign(self, body: bytes, *, now: float | None = None) -> str:
        """Return a JWT for the exact bytes of `body`, to send as a Bearer credential."""
        key = self._load_keys()[0]
        claims = {
            "iat": int(time.time() if now is None else now),
            "jti": secrets.token_urlsafe(16),
            "request_body_sha256": hashlib.sha256(body).hexdigest(),
        }
        if self._issuer:
            claims["iss"] = self._issuer
        algorithm = str(key["alg"])
        header = {"alg": algorithm, "kid": key.kid, "typ": "JWT"}
        signing_input = b".".join(
            _encode_base64url(json.dumps(part, separators=(",", ":")).encode())
            for part in (header, claims)
        )
        # Not `jwt.encode`, which warns about EdDSA on every push.
        signature = jws.JWSRegistry.algorithms[algorithm].sign(signing_input, key)
        return (signing_input + b"." + _encode_base64url(signature)).decode()

    def jwks(self) -> dict[str, Any]:
        """Return the JWKS to serve: the current public key and the previous one, if retained."""
        return {"keys": [key.as_dict(private=False) for key in self._load_keys()]}

    def rotate(self, *, keep_previous: bool = True) -> None:
        """Generate a new signing key.

        With `keep_previous`, the previous key stays published for pushes in flight. Pass False if
        that key is compromised.
        """
        previous_keys = self._load_keys()[:1] if keep_previous else []
        self._save_keys([self._generate_key(), *previous_keys], publish=os.replace)

    def card_extension(self, jwks_uri: str = "/.well-known/jwks.json") -> dict[str, Any]:
        """Return the `capabilities.extensions` entry of the agent card that declares `jwks_uri`."""
        algorithms = {self._algorithm, *(str(key["alg"]) for key in self._load_keys())}
        return {
            "uri": SIGNED_PUSH_EXTENSION,
            "description": "Push notifications carry a JWT over the body's SHA-256.",
            "params": {"jwks_uri": jwks_uri, "signingAlgorithms": sorted(algorithms)},
        }

    def _generate_key(self) -> jwk.Key:
        key = _KEY_GENERATORS[self._algorithm]()
        members = {"kid": key.thumbprint(), "alg": self._algorithm, "use": "sig"}
        return jwk.import_key(key.as_dict(private=True) | members)

    def _save_keys(self, keys: list[jwk.Key], publish: Callable[[Path, Path], None]) -> None:
        if self._key_file is None:
            self._keys = keys
            return
        # Publish a temporary file atomically, so that no reader sees a partial write.
        descriptor, temporary_path = tempfile.mkstemp(dir=self._key_file.parent)
        try:
            with open(descriptor, "w") as temporary_file:
                json.dump({"keys": [key.as_dict(private=True) for key in keys]}, temporary_file)
                temporary_file.flush()
                os.fsync(descriptor)
            publish(Path(temporary_path), self._key_file)
        finally:
            Path(temporary_path).unlink(missing_ok=True)

    def _load_keys(self) -> list[jwk.Key]:
        if self._key_file is not None:
            stat = self._key_file.stat()
            if (version := (stat.st_ino, stat.st_mtime_ns)) != self._file_version:
                self._keys, self._file_version = _read_keys(self._key_file), version
        return self._keys


def _normalize_algorithm(algorithm: str) -> str:
    """Map Ed25519, the newer JOSE name, to EdDSA, the only name that PyJWT supports."""
    return "EdDSA" if algorithm == "Ed25519" else algorithm


def _encode_base64url(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data, padded=False)


def _read_keys(key_file: Path) -> list[jwk.Key]:
    with suppress(JoseError, LookupError, TypeError, ValueError):
        entries = json.loads(key_file.read_bytes())["keys"]
        keys = [
            jwk.import_key(entry | {"alg": _normalize_algorithm(entry["alg"])}) for entry in entries
        ]
        if keys[0].is_private and keys[0].kid and keys[0]["alg"] in _KEY_GENERATORS:
            return keys
    raise ValueError(
        f"{key_file} is not a key file: expected a JWKS of private keys with kid and alg"
    )
