"""The KV connector, which saves KV cache blocks to the KV store and loads them from it.

`scheduler.py` decides what to transfer, on the driver rank. `worker.py` copies it, on every rank.
"""
