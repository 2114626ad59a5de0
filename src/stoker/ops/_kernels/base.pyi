import enum

View = tuple[int, int, int, int]

PANEL: int
NUMERICS_VERSION: int
EMULATED: bool  # Whether AVX-512 runs on AVX2 instructions, for testing.

def libm_samples() -> bytes: ...
def supported() -> list[str]: ...

class Dtype(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    fp8 = 3

class Recording: ...
