"""Implements `truncate_prompt_tokens`, keeping the special tokens at either end of a text."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import structs

from stoker.ipc.engine_messages import MultiModalItem
from stoker.multimodal.inputs import slice_prompt
from stoker.text.tokenizer import Tokenizer

_GLM_START = "[gMASK]<sop>"  # GLM's templates write this, and its tokenizers name no bos_token.
_HEAD_CHARACTERS = 256  # Longer than any model's start tokens.


class Affixes(NamedTuple):
    """The special tokens before and after a text."""

    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()


def tokenizer_affixes(tokenizer: Tokenizer) -> Affixes:
    """The special tokens that the tokenizer puts around every text."""
    wrapped = tokenizer.encode("a", special=True)
    bare = tokenizer.encode("a", special=False)
    start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), 0)
    return Affixes(wrapped[:start], wrapped[start + len(bare) :])


def affixes_to_keep(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Affixes:
    """The tokens that the tokenizer adds, or else the start tokens that a chat template wrote."""
    added = tokenizer_affixes(tokenizer)
    if add_special_tokens and added.prefix:
        return added
    candidates = [list(added.prefix)]
    for start in (tokenizer.special_tokens_map.get("bos_token"), _GLM_START):
        # ChatML models call <|im_start|> their bos_token, but it begins every turn.
        if start and text.startswith(start) and text.find(start, 1) < 0:
            candidates.append(tokenizer.encode(start, special=False))
    head = tokenizer.encode(text[:_HEAD_CHARACTERS], special=False)
    written = [ids for ids in candidates if head[: len(ids)] == ids]
    return Affixes(max(written, key=len, default=()), added.suffix if add_special_tokens else ())


def truncate(
    ids: list[int],
    mm_items: list[MultiModalItem],
    max_len: int,
    side: Literal["left", "right"],
    affixes: Affixes,
) -> tuple[list[int], list[MultiModalItem]]:
    """Cut a prompt that is longer than `max_len` on one `side`, with the images that remain."""
    shift = len(affixes.prefix)
    num_kept = max(max_len - shift - len(affixes.suffix), 0)
    start = len(ids) - len(affixes.suffix) - num_kept if side == "left" else shift
    ids, mm_items = slice_prompt(ids, mm_items, start, start + num_kept)
    shifted = [
        structs.replace(item, start=item.start + shift, stop=item.stop + shift) for item in mm_items
    ]
    return [*affixes.prefix, *ids, *affixes.suffix][:max_len], shifted
