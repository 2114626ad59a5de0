"""Integer division and rounding, for positions and for counts of blocks, tiles and bytes."""


def ceil_div(value: int, divisor: int) -> int:
    """`value / divisor`, rounded up."""
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple


def round_down(value: int, multiple: int) -> int:
    """The greatest multiple of `multiple` that is at most `value`."""
    return value // multiple * multiple


def window_start(position: int, window: int | None, is_chunked: bool) -> int:
    """The first position that a token attends to, in a sliding window or in its own chunk."""
    if not window:
        return 0
    return round_down(position, window) if is_chunked else max(0, position + 1 - window)
