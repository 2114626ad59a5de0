"""`get_tokenizer`: a transformers tokenizer, for programs that tokenize their own prompts."""

import os
from typing import Any, TypeAlias

from stoker.errors import InvalidArgument, describe_lack

__all__ = ["TokenizerLike", "get_tokenizer"]

TokenizerLike: TypeAlias = Any


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    **kwargs: Any,
) -> TokenizerLike:
    """Load a tokenizer into the calling process. Other keywords go to `AutoTokenizer`."""
    if tokenizer_mode not in ("auto", "hf", "slow"):
        raise InvalidArgument(
            describe_lack(f"tokenizer_mode={tokenizer_mode!r} in get_tokenizer"), 'Pass "auto".'
        )
    from transformers import AutoTokenizer

    defaults = {"truncation_side": "left", "cache_dir": download_dir}
    return AutoTokenizer.from_pretrained(
        os.fspath(tokenizer_name),
        trust_remote_code=trust_remote_code,
        revision=revision,
        **defaults | kwargs,
    )
