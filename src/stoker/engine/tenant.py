"""The tenant of the current request: whose stored responses and cached prefixes it may use.

On a server with several API keys, each key is a tenant, named by a digest of the key. With one
key or none, the name is empty.
"""

from contextvars import ContextVar

current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")
