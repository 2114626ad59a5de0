"""The ticket's format: what a prefill server states, and its signatures."""

import base64
import hmac
from typing import NamedTuple, Self

import msgspec
from msgspec import Struct

from stoker.engine.kv_transfer.signing_keys import SigningKeys

PREFIX = "v1."
MAX_CHARACTERS = 4096


class Claims(Struct, array_like=True):
    """What a prefill server states about one request."""

    host: str
    port: int
    grant: bytes  # For its transfer port. It has a nonce, and the time at which the ticket expires.
    request_digest: bytes  # Of the prompts, the tenant and the cache salt.
    settings: dict[str, str]  # All that its blocks depend on.


class _Seal(NamedTuple):
    """One signing key's signature, and the grant's key in a form that only its holders can read."""

    masked_key: bytes
    signature: bytes


class Ticket(Struct, array_like=True):
    """Encoded claims, which are decoded only once a signature has been checked."""

    claims: bytes
    seals: list[_Seal]
    own_signature: bytes  # By `SigningKeys.own`, or empty. It is trusted for nothing.

    @classmethod
    def sign(cls, claims: Claims, grant_key: bytes, keys: SigningKeys) -> Self:
        encoded = msgspec.msgpack.encode(claims)
        seals = []
        for key in keys.trusted:
            masked_key = _mask(key, encoded, grant_key)
            seals.append(_Seal(masked_key, _digest(key, b"seal", encoded + masked_key)))
        return cls(encoded, seals, _digest(keys.own, b"own", encoded) if keys.own else b"")

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Raises ValueError if it is not a ticket of this version."""
        if not text.startswith(PREFIX) or len(text) > MAX_CHARACTERS:
            raise ValueError("not a ticket")
        data = base64.b64decode(text.removeprefix(PREFIX), validate=True)
        try:
            return msgspec.msgpack.decode(data, type=cls)
        except RecursionError:
            raise ValueError("not a ticket") from None

    def to_text(self) -> str:
        return PREFIX + base64.b64encode(msgspec.msgpack.encode(self)).decode()

    def verify(self, keys: SigningKeys) -> tuple[Claims, bytes] | None:
        """Return the claims and the grant's key, or None if no trusted key has signed them."""
        for key in keys.trusted:
            for masked_key, signature in self.seals:
                is_whole = len(masked_key) == len(key)  # Or bytes could move between the two.
                expected = _digest(key, b"seal", self.claims + masked_key)
                if is_whole and hmac.compare_digest(signature, expected):
                    claims = msgspec.msgpack.decode(self.claims, type=Claims)
                    return claims, _mask(key, self.claims, masked_key)
        return None

    def has_own_signature(self, keys: SigningKeys) -> bool:
        """Whether it comes from a server that knows the tenant's API key, or from the tenant."""
        return keys.own is not None and hmac.compare_digest(
            self.own_signature, _digest(keys.own, b"own", self.claims)
        )


def _digest(key: bytes, purpose: bytes, data: bytes) -> bytes:
    return hmac.digest(key, purpose + b":" + data, "sha256")


def _mask(key: bytes, claims: bytes, grant_key: bytes) -> bytes:
    """Hide a grant's key, or reveal it again. No pad is used twice, as each grant has a nonce."""
    pad = _digest(key, b"mask", claims)
    return bytes(a ^ b for a, b in zip(grant_key, pad, strict=True))
