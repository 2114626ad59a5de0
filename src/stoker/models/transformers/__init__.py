"""The Transformers backend: serves a model that has no family file, from transformers' own code.

The model runs once on symbolic tensors (`tracer`), and the graph that results is compiled into
Stoker's operations (`compiler`). No transformers code runs in a step.
"""

# Increment this when a change to the tracer or the compiler changes any bit of the KV cache.
NUMERICS_VERSION = 2
