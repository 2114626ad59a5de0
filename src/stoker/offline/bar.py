"""The progress bar of `LLM.generate`. It is tqdm's, since `use_tqdm` may bring its own."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from stoker.offline.outputs import RequestOutput

PIPE_SECONDS = 10

UseTqdm = bool | Callable[..., Any]


@contextmanager
def prompt_progress(use_tqdm: UseTqdm, total: int) -> Iterator[Callable[[RequestOutput], None]]:
    if not (use_tqdm and total):
        yield lambda output: None
        return
    began, read, written = time.monotonic(), 0, 0

    def advance(output: RequestOutput) -> None:
        nonlocal read, written
        read += len(output.prompt_token_ids)
        written += sum(len(choice.token_ids) for choice in output.outputs)
        seconds = time.monotonic() - began
        bar.postfix = f"{read / seconds:.0f} tokens/s in, {written / seconds:.0f} out"
        bar.update(1)

    make = use_tqdm if callable(use_tqdm) else _tqdm
    with closing(make(total=total, desc="Processed prompts", dynamic_ncols=True)) as bar:
        yield advance


def _tqdm(**options: Any) -> Any:
    from tqdm import tqdm  # type: ignore[import-untyped]

    watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    return tqdm(**options, unit="prompt", mininterval=0.1 if watched else PIPE_SECONDS)
