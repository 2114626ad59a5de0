"""The tenant of the current request: whose stored responses and cached prefixes it may use.

On a server with several API keys or a key file, each key is a tenant, named by a digest of the
key. With one fixed key or none, the name is empty.
"""

import hashlib
from contextvars import ContextVar

from stoker.config import HttpConfig
from stoker.ipc.control_messages import ApiKeys

current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")


class Tenants:
    """The API keys that are valid now, and the tenant of each.

    A name depends only on its own key, so a tenant keeps what it has cached and stored as others
    come and go. A key file's only key is named too, since a second may join it or replace it.
    """

    def __init__(self, http: HttpConfig) -> None:
        self._are_named = http.api_key_file is not None or len(set(http.api_keys)) > 1
        self.replace_keys(ApiKeys(http.api_keys))

    def replace_keys(self, api_keys: ApiKeys) -> None:
        self.api_keys = api_keys
        # Keys are looked up by digest, so that timing reveals nothing about them.
        self._names = {
            hashlib.sha256(key.value.encode()).digest(): self._name(key.value)
            for key in api_keys.keys
        }

    def find(self, key: bytes) -> str | None:
        """Return the name of a key's tenant, or None if the key is not valid."""
        return self._names.get(hashlib.sha256(key).digest())

    def _name(self, key: str) -> str:
        return hashlib.sha256(f"tenant:{key}".encode()).hexdigest() if self._are_named else ""
