"""The keys that sign KV transfer tickets, from a secret or from the API keys."""

import hashlib
from functools import lru_cache
from typing import NamedTuple

from stoker.config import Secret
from stoker.engine.tenant import Tenants, current_tenant

# Two servers agree as long as one of the API keys that each has chosen is the same.
MAX_SIGNING_KEYS = 4


class SigningKeys(NamedTuple):
    """What signs the tickets of one tenant."""

    trusted: list[bytes]  # A signature by any of these is enough.
    # From the tenant's own API key. It tells a change of keys from a different secret.
    own: bytes | None


def find_signing_keys(secret: Secret | None, tenants: Tenants) -> SigningKeys:
    """The signing keys for the current tenant. The first call for a key takes about 50 ms.

    A client could forge what its own API key signs, so the other keys sign if there are any.
    """
    if secret:
        return SigningKeys([_derive(secret)], None)
    own, others = None, []
    for key in set(tenants.api_keys.keys):
        if tenants.find(key.value.encode()) == current_tenant.get():
            own = _derive(key)
        else:
            others.append(key)
    others.sort(key=lambda key: hashlib.sha256(key.value.encode()).digest())
    trusted = [_derive(key) for key in others[:MAX_SIGNING_KEYS]]
    return SigningKeys(trusted or ([own] if own else []), own)


@lru_cache(maxsize=4096)
def _derive(secret: Secret) -> bytes:
    """A slow hash, since whoever sees a ticket can test guesses at the secret against it."""
    salt = b"stoker kv transfer 1"
    return hashlib.scrypt(secret.value.encode(), salt=salt, n=1 << 14, r=8, p=1, dklen=32)
