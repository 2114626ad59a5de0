"""Triton kernels, and the conventions that they share.

Loaded values become float32 at once, unless they go into a `tl.dot`. Offsets that grow with the
batch, the KV cache or a matrix are int64. Counts that vary between steps are not specialized on,
so a new batch shape never causes a compile. A function that returns nothing and has a public name
is a kernel that the host launches; the others are called from kernels.
"""
