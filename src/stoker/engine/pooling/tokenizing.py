"""Tokenizes the inputs of a pooling model, and truncates or refuses those that are too long."""

from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple, NoReturn

from stoker import checks
from stoker.engine.input_processor import MAX_TEXT_CHARACTERS
from stoker.engine.truncation import Affixes, tokenizer_affixes, truncate
from stoker.errors import ContextExceeded, RequestError
from stoker.text.pairs import PairTemplate, cut, cut_longest_first
from stoker.text.tokenizer import Tokenizer
from stoker.text.windowed_encoding import WINDOW_CHARACTERS
from stoker.text.word_cache import WordCache, is_wordwise

_CUT_MARGIN_TOKENS = 64  # Tokens near the place where a text is cut may differ from the uncut's.


class InputName(NamedTuple):
    """How an error names an input."""

    field: str
    position: int | None  # None for a field that holds one text.

    def __str__(self) -> str:
        return self.field if self.position is None else f"{self.field}[{self.position}]"


class LengthLimit(NamedTuple):
    """The most tokens that an input may have, and what becomes of a longer one."""

    num_tokens: int
    side: Literal["left", "right"] | None  # Where it is cut. None: it is refused.

    def refuse(self, name: InputName, count: int, *, is_exact: bool = True) -> NoReturn:
        """Keep the wording: clients of vLLM look for "maximum context length is N tokens"."""
        raise ContextExceeded(
            f"{name} is too long: it makes {'' if is_exact else 'at least '}{count} tokens, and "
            f"this model's maximum context length is {self.num_tokens} tokens.",
            "Shorten it, or set truncate_prompt_tokens to -1 to have it cut.",
            param=name.field,
        )

    def find_room(self, num_special_tokens: int) -> int:
        """How many tokens are left for text."""
        if self.side and num_special_tokens >= self.num_tokens:
            raise RequestError(
                f"truncate_prompt_tokens leaves no room for text: it allows {self.num_tokens} "
                f"tokens, and this model adds {num_special_tokens} to each input.",
                param="truncate_prompt_tokens",
            )
        return self.num_tokens - num_special_tokens


class InputTokenizer:
    """Makes the ids of texts and of pairs, with the special tokens and cuts of transformers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.affixes = tokenizer_affixes(tokenizer)
        self._words = WordCache(tokenizer.backend) if is_wordwise(tokenizer.backend) else None

    @cached_property
    def pair_template(self) -> PairTemplate:
        return PairTemplate.from_tokenizer(self.tokenizer.backend)

    def encode_text(
        self, text: str, name: InputName, limit: LengthLimit, add_special_tokens: bool
    ) -> list[int]:
        prefix, suffix = self.affixes if add_special_tokens else Affixes()
        room = limit.find_room(len(prefix) + len(suffix))
        ids = self._encode(text, name, room + 1, limit.side)
        if len(ids) > room:
            if limit.side is None:
                count = len(prefix) + len(ids) + len(suffix)
                limit.refuse(name, count, is_exact=_is_short(text))
            ids = cut(ids, room, limit.side)
        return [*prefix, *ids, *suffix]

    def encode_rendered(
        self,
        text: str,
        name: InputName,
        limit: LengthLimit,
        add_special_tokens: bool,
        find_affixes: Callable[[], Affixes],
    ) -> list[int]:
        """Tokenize what a template wrote. A cut keeps the tokens that `find_affixes` gives."""
        if limit.side is None:
            return self.encode_text(text, name, limit, add_special_tokens)
        prefix, suffix = self.affixes if add_special_tokens else Affixes()
        ids = [*prefix, *self._encode(text, name, limit.num_tokens + 1, limit.side), *suffix]
        if len(ids) <= limit.num_tokens:
            return ids
        kept = find_affixes()
        limit.find_room(len(kept.prefix) + len(kept.suffix))
        return truncate(ids, [], limit.num_tokens, limit.side, kept)[0]

    def encode_query(self, text: str, name: InputName, limit: LengthLimit) -> list[int]:
        """Tokenize the first text of pairs, for `encode_pair`."""
        if limit.side is None:
            return self.encode_text(text, name, limit, add_special_tokens=False)
        # All of it, since the cut depends on which text of a pair is longer.
        return self._encode(text, name, MAX_TEXT_CHARACTERS, "right")

    def encode_pair(
        self, query_ids: list[int], document: str, name: InputName, limit: LengthLimit
    ) -> tuple[list[int], int | None]:
        """The ids of a pair, and where its second token type begins."""
        template = self.pair_template
        room = limit.find_room(template.num_special_tokens)
        ids = self._encode(document, name, max(room, len(query_ids)) + 1, limit.side)
        if len(query_ids) + len(ids) > room:
            if limit.side is None:
                count = template.num_special_tokens + len(query_ids) + len(ids)
                limit.refuse(name, count, is_exact=_is_short(document))
            query_ids, ids = cut_longest_first(query_ids, ids, room, limit.side)
        return template.join(query_ids, ids), template.find_second_segment(query_ids)

    def count_prompt_tokens(self, prompt: str, add_special_tokens: bool) -> int:
        """How many of an input's first tokens belong to its prompt, by sentence-transformers."""
        ids = self.tokenizer.encode(prompt, special=add_special_tokens)
        ends_with_special = bool(ids) and ids[-1] in self.tokenizer.special_ids
        return len(ids) - ends_with_special

    def cut_text(self, text: str, num_tokens: int, side: Literal["left", "right"] = "right") -> str:
        """Drop text on one side, so that `num_tokens` tokens are left."""
        enough = num_tokens + _CUT_MARGIN_TOKENS
        if side == "left":
            text = self.tokenizer.tail(text, enough)
            return text[self._find_token(text, self._count_tokens(text) - num_tokens) :]
        offsets = self.tokenizer.offsets(text[: 8 * enough], special=False)
        if len(offsets) >= enough:
            return text[: offsets[num_tokens]]
        return text[: self._find_token(text, num_tokens)]

    def cut_pair(
        self, query: str, document: str, name: InputName, room: int, side: Literal["left", "right"]
    ) -> tuple[str, str]:
        """Cut two texts to `room` tokens in all, as `encode_pair` cuts their ids."""
        whole = [self._encode(text, name, room + 1, side) for text in (query, document)]
        query_ids, ids = cut_longest_first(whole[0], whole[1], room, side)
        return self.cut_text(query, len(query_ids), side), self.cut_text(document, len(ids), side)

    def _count_tokens(self, text: str) -> int:
        return sum(map(len, self.tokenizer.encode_in_parts(text, special=False)))

    def _find_token(self, text: str, index: int) -> int:
        """Where a token begins, or the text's length. Windows bound the library's memory."""
        if index <= 0:
            return 0
        size = max(64 * (index + _CUT_MARGIN_TOKENS), WINDOW_CHARACTERS)
        for start in range(0, len(text), size):
            offsets = self.tokenizer.offsets(text[start : start + size], special=False)
            if index < len(offsets):
                return start + offsets[index]
            index -= len(offsets)
        return len(text)

    def _encode(
        self, text: str, name: InputName, enough: int, side: Literal["left", "right"] | None
    ) -> list[int]:
        """The ids of a text with no special tokens. Past `enough`, some on `side` may be missing.

        So the work is bounded by the model's context, and not by the body.
        """
        if _is_short(text):
            if self._words is not None:
                return self._words.encode(text)
            return self.tokenizer.encode(text, special=False)
        if len(text) > MAX_TEXT_CHARACTERS:
            raise RequestError(
                f"{name} has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}.",
                param=name.field,
            )
        if side == "left":
            tail = self.tokenizer.tail(text, enough + _CUT_MARGIN_TOKENS)
            return self.tokenizer.encode(tail, special=False)
        ids: list[int] = []
        for part in self.tokenizer.encode_in_parts(text, special=False):
            ids += part
            if len(ids) >= enough:
                break
        return ids


def fit_token_ids(
    ids: list[int], name: InputName, limit: LengthLimit, vocab_size: int
) -> list[int]:
    """Check a client's own ids, and cut them as they were given."""
    try:
        checks.require_token_ids(str(name), ids, vocab_size)
    except RequestError as error:
        raise RequestError(
            str(error),
            "Send text: some clients send OpenAI's ids, as LangChain does unless it is given "
            "check_embedding_ctx_length=False.",
            param=name.field,
        ) from None
    if limit.side:
        return cut(ids, limit.num_tokens, limit.side)
    if len(ids) > limit.num_tokens:
        limit.refuse(name, len(ids))
    return ids


def _is_short(text: str) -> bool:
    """Whether a text is always tokenized whole."""
    return len(text) <= WINDOW_CHARACTERS
