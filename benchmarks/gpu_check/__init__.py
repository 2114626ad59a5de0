"""The cases of benchmarks/gpu.py. `runner`, `sizes` and `stages` import no installed package."""

from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

Figures = dict[str, Any]  # What a case measured, as JSON.


class CaseFailed(Exception):
    """A case ran, and its result was wrong."""
