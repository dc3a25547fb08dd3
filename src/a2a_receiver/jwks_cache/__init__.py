"""A cache of an agent's public keys that refetches the JWKS when a `kid` is missing."""
