"""`FlexibleArgumentParser`, for programs that add the engine's flags to their own."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

__all__ = ["FlexibleArgumentParser"]


class FlexibleArgumentParser(argparse.ArgumentParser):
    """An argument parser that takes underscores for dashes, as in --max_model_len."""

    def _parse_known_args(self, arg_strings: Sequence[str], *args: Any, **kwargs: Any) -> Any:
        def normalize(flag: re.Match[str]) -> str:
            return flag[0] if flag[0] in self._option_string_actions else flag[0].replace("_", "-")

        normalized = [re.sub(r"^--[\w-]+", normalize, arg) for arg in arg_strings]
        return super()._parse_known_args(normalized, *args, **kwargs)
