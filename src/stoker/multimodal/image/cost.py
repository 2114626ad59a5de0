"""Estimates the CPU time and memory of preparing images, and limits what a request may spend.

The estimate is arithmetic on the sizes in the headers, so a request is accepted or refused alike on
any machine, under any load, and whatever is cached. Times are those of one core of a current x86
server, rounded up.
"""

from collections.abc import Sequence

from msgspec import Struct
from PIL import Image

from stoker.errors import RequestError

# Any request may spend this much. One with larger files may spend it for each BUDGET_FILE_BYTES.
BUDGET_SECONDS = 0.7
BUDGET_BYTES = 85 << 20
BUDGET_FILE_BYTES = 20_000

RGB_BYTES = 4  # Pillow pads a pixel of several channels.

_FILTER_TAPS = {Image.Resampling.BICUBIC: 4, Image.Resampling.LANCZOS: 6}
_PASS_NANOSECONDS = 3
_TAP_NANOSECONDS = 1.4
_WEIGHT_NANOSECONDS = 50

Size = tuple[int, int]  # Width and height.


class Cost(Struct, frozen=True):
    """CPU time and memory. Adding two costs assumes that both hold their memory at once."""

    nanoseconds: float = 0
    memory_bytes: int = 0  # At the peak.

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.nanoseconds + other.nanoseconds, self.memory_bytes + other.memory_bytes)


def sequential_cost(steps: Sequence[Cost]) -> Cost:
    """The total cost of steps that each free their memory before the next begins."""
    return Cost(sum(step.nanoseconds for step in steps), max(step.memory_bytes for step in steps))


def per_pixel_cost(size: Size, nanoseconds: float, memory_bytes: int) -> Cost:
    return Cost(size[0] * size[1] * nanoseconds, size[0] * size[1] * memory_bytes)


def resize_cost(old: Size, new: Size, resample: Image.Resampling) -> Cost:
    """The cost of Pillow's resize.

    It resizes the rows and then the columns. To shrink, it widens its filter in proportion.
    """
    if old == new:
        return Cost()
    taps = _FILTER_TAPS.get(resample, 2)
    intermediate = (new[0], old[1])
    width, height = max(old[0], new[0]), max(old[1], new[1])
    multiply_adds = taps * (width * old[1] + new[0] * height)
    weights = taps * (width + height)
    return (
        Cost(multiply_adds * _TAP_NANOSECONDS + weights * _WEIGHT_NANOSECONDS, weights * 8)
        + per_pixel_cost(intermediate, _PASS_NANOSECONDS, RGB_BYTES)
        + per_pixel_cost(new, _PASS_NANOSECONDS, RGB_BYTES)
    )


def check_budget(cost: Cost, result_bytes: int, file_bytes: int) -> None:
    """Refuse images whose cost is out of proportion to the size of their files."""
    scale = max(1, file_bytes / BUDGET_FILE_BYTES)
    seconds = cost.nanoseconds / 1e9
    memory_bytes = cost.memory_bytes + result_bytes
    if seconds > BUDGET_SECONDS * scale or memory_bytes > BUDGET_BYTES * scale:
        raise RequestError(
            f"The images would take about {seconds:,.1f} CPU seconds and {memory_bytes >> 20:,} "
            f"MiB to prepare. For {file_bytes:,} bytes of image files, the limits are "
            f"{BUDGET_SECONDS * scale:,.1f} seconds and {int(BUDGET_BYTES * scale) >> 20:,} MiB.",
            "Send fewer images or fewer pixels, or ask for fewer tiles in mm_processor_kwargs.",
            param="messages",
        )
