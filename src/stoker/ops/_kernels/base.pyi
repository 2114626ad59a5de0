import enum

View = tuple[int, int, int, int]

PANEL: int
SOURCES: str  # A digest of all that was compiled.

def supported() -> list[str]: ...

class Dtype(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    fp8 = 3

class Recording: ...
