"""Triton kernels.

Whatever is loaded becomes float32 at once, unless it goes into a product. Offsets that grow with
the rows, the cache or a matrix are int64. Counts that vary between steps are not specialized on,
so no shape causes a compile.
"""
