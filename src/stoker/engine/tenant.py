"""The tenant of the current request: whose stored responses and cached prefixes it may use.

On a server with several API keys, each key is a tenant, named by a digest of the key. With one
key or none, the name is empty.
"""

import hashlib
from collections.abc import Sequence
from contextvars import ContextVar

from stoker.config import Secret

current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")


def tenants_by_key(keys: Sequence[Secret]) -> dict[Secret, str]:
    """The tenant's name for each API key.

    A name depends only on its own key, so stored KV blocks survive a change to the other keys.
    """
    if len(set(keys)) == 1:
        return {keys[0]: ""}
    return {key: hashlib.sha256(f"tenant:{key.value}".encode()).hexdigest() for key in keys}


def tenant_names(keys: Sequence[Secret]) -> list[str]:
    """All tenants of a server, in the same order in every process."""
    return list(tenants_by_key(keys).values()) or [""]
