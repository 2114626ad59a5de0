"""The KV store: KV blocks in host memory and on disk, kept by a process of its own.

It is only a cache. A block that is late, lost or corrupt is a miss, and is recomputed.
"""
