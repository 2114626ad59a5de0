"""`truncate_prompt_tokens`: a text loses its own tokens, and not the special ones around it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import structs

from stoker.media.prompt import window
from stoker.messages import Picture
from stoker.text.tokenizer import Tokenizer

_GLM_START = "[gMASK]<sop>"  # Its templates write this, and its tokenizers name no bos_token.
_HEAD_CHARACTERS = 256  # More than any start tokens have.


class Affixes(NamedTuple):
    """The special tokens before and after a text."""

    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()


def added_tokens(tokenizer: Tokenizer) -> Affixes:
    """Those that the tokenizer puts around every text."""
    whole, own = tokenizer.encode("a", special=True), tokenizer.encode("a", special=False)
    start = next((i for i in range(len(whole)) if whole[i : i + len(own)] == own), 0)
    return Affixes(whole[:start], whole[start + len(own) :])


def kept_tokens(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Affixes:
    """Those that the tokenizer adds, or else the start tokens that a chat template has written."""
    added = added_tokens(tokenizer)
    if add_special_tokens and added.prefix:
        return added
    starts = [list(added.prefix)]
    for start in (tokenizer.variables.get("bos_token"), _GLM_START):
        # ChatML models call <|im_start|> their bos_token, but it begins every turn.
        if start and text.startswith(start) and text.find(start, 1) < 0:
            starts.append(tokenizer.encode(start, special=False))
    head = tokenizer.encode(text[:_HEAD_CHARACTERS], special=False)
    written = [ids for ids in starts if head[: len(ids)] == ids]
    return Affixes(max(written, key=len, default=()), added.suffix if add_special_tokens else ())


def truncate(
    ids: list[int],
    pictures: list[Picture],
    count: int,
    side: Literal["left", "right"],
    kept: Affixes,
) -> tuple[list[int], list[Picture]]:
    """At most `count` of the ids, which are more than that. `side` is the one that is cut."""
    shift = len(kept.prefix)
    room = max(count - shift - len(kept.suffix), 0)
    start = len(ids) - len(kept.suffix) - room if side == "left" else shift
    ids, pictures = window(ids, pictures, start, start + room)
    moved = [structs.replace(p, start=p.start + shift, stop=p.stop + shift) for p in pictures]
    return [*kept.prefix, *ids, *kept.suffix][:count], moved
