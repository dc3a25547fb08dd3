"""The signature algorithms allowed for pushes. All are asymmetric."""

ALGORITHMS_BY_KEY_TYPE = {
    "RSA": frozenset({"RS256", "RS384", "RS512", "PS256", "PS384", "PS512"}),
    "P-256": frozenset({"ES256"}),
    "P-384": frozenset({"ES384"}),
    "P-521": frozenset({"ES512"}),
    "Ed25519": frozenset({"EdDSA", "Ed25519"}),
    "Ed448": frozenset({"EdDSA"}),
}
ALGORITHMS = frozenset[str]().union(*ALGORITHMS_BY_KEY_TYPE.values())
