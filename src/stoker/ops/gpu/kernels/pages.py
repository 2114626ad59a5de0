"""Finding a token's row in a paged cache, and writing it."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.formats import narrow


@triton.jit
def rows_at(
    cache: Value, table: Value, position: Value, live: Value, PAGE: constexpr, ROW: constexpr
) -> Value:
    block = tl.load(table + position // PAGE, live, 0)
    return cache + (block.to(tl.int64) * PAGE + position % PAGE) * ROW


@triton.jit(do_not_specialize=["rows"])
def store(
    keys: Value, values: Value, cache: Value,
    owners: Value, positions: Value, blocks: Value, tables: Value,
    rows: Value, key_stride: Value, value_stride: Value,
    PAGE: constexpr, ROW: constexpr, FIRST: constexpr, WIDTH: constexpr, TALL: constexpr,
    WIDE: constexpr,
) -> None:  # fmt: skip
    """Keys go FIRST values into the row, and any values follow. A row at position -1 is spare."""
    row = tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL)[:, None]
    at = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    position = tl.load(positions + row, row < rows, -1)
    real = position >= 0
    live = real & (at < WIDTH)
    table = blocks + tl.load(tables + tl.load(owners + row, real, 0), real, 0)
    places = rows_at(cache, table, position, real, PAGE, ROW) + FIRST + at
    DTYPE: constexpr = cache.dtype.element_ty
    key = tl.load(keys + row * key_stride + at, live, 0).to(tl.float32)
    if values is not None:
        # A masked key weighs zero, and zero times a value that is not finite would not be zero.
        value = tl.load(values + row * value_stride + at, live, 0).to(tl.float32)
        LIMIT: constexpr = 65520.0 if DTYPE == tl.float16 else 3.39e38
        sound = (tl.abs(key) < LIMIT) & (tl.abs(value) < LIMIT)
        key = tl.where(sound, key, float("nan"))
        tl.store(places + WIDTH, narrow(tl.where(sound, value, 0), DTYPE), live)
    tl.store(places, narrow(key, DTYPE), live)
