"""The layers that model families share.

A layer's constructor declares its weights and caches. Its call uses only `ops` and tensor views,
so that a step can be captured and replayed.
"""
