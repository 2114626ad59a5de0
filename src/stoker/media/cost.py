"""What preparing images will cost, estimated from their headers, and what a request may spend.

The estimate is arithmetic on sizes, so a request is accepted or refused alike on any machine, under
any load, and whatever is cached. Times are those of one core of a current x86 server, rounded up.
"""

from collections.abc import Sequence

from msgspec import Struct
from PIL import Image

from stoker.errors import RequestError

# Any request may spend this much, and one with larger files as much for each BUDGET_FILE_BYTES.
BUDGET_SECONDS = 0.7
BUDGET_BYTES = 85 << 20
BUDGET_FILE_BYTES = 20_000

RGB_BYTES = 4  # Pillow pads a pixel of several channels.

_FILTER_TAPS = {Image.Resampling.BICUBIC: 4, Image.Resampling.LANCZOS: 6}
_PASS_NANOSECONDS, _TAP_NANOSECONDS, _WEIGHT_NANOSECONDS = 3, 1.4, 50

Size = tuple[int, int]


class Cost(Struct, frozen=True):
    nanoseconds: float = 0
    memory: int = 0  # Bytes, at the peak.

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.nanoseconds + other.nanoseconds, self.memory + other.memory)


def in_turn(steps: Sequence[Cost]) -> Cost:
    """Of steps that each free their memory before the next."""
    return Cost(sum(step.nanoseconds for step in steps), max(step.memory for step in steps))


def per_pixel(size: Size, nanoseconds: float, memory: int) -> Cost:
    return Cost(size[0] * size[1] * nanoseconds, size[0] * size[1] * memory)


def resize_cost(old: Size, new: Size, resample: Image.Resampling) -> Cost:
    """Pillow resizes the rows, then the columns. To shrink, it widens its filter in proportion."""
    if old == new:
        return Cost()
    taps, between = _FILTER_TAPS.get(resample, 2), (new[0], old[1])
    width, height = max(old[0], new[0]), max(old[1], new[1])
    products = taps * (width * old[1] + new[0] * height)
    weights = taps * (width + height)
    return (
        Cost(products * _TAP_NANOSECONDS + weights * _WEIGHT_NANOSECONDS, weights * 8)
        + per_pixel(between, _PASS_NANOSECONDS, RGB_BYTES)
        + per_pixel(new, _PASS_NANOSECONDS, RGB_BYTES)
    )


def check_budget(cost: Cost, tile_bytes: int, file_bytes: int) -> None:
    scale = max(1, file_bytes / BUDGET_FILE_BYTES)
    seconds, memory = cost.nanoseconds / 1e9, cost.memory + tile_bytes
    if seconds > BUDGET_SECONDS * scale or memory > BUDGET_BYTES * scale:
        raise RequestError(
            f"The images would take about {seconds:,.1f} CPU seconds and {memory >> 20:,} MiB to "
            f"prepare. For {file_bytes:,} bytes of image files, the limits are "
            f"{BUDGET_SECONDS * scale:,.1f} seconds and {int(BUDGET_BYTES * scale) >> 20:,} MiB.",
            "Send fewer images or fewer pixels, or ask for fewer tiles in mm_processor_kwargs.",
            param="messages",
        )
