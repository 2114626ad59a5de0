"""The fill-in-the-middle (FIM) formats of code models, told apart by a tokenizer's tokens."""

from typing import NamedTuple

from stoker.text.tokenizer import Tokenizer


class FimFormat(NamedTuple):
    """The tokens before the prefix, the suffix and the middle, and the order of the first two."""

    prefix: str
    suffix: str
    middle: str | None  # None: the middle follows the prefix directly.
    is_suffix_first: bool = False
    # SentencePiece puts a space before a text. It never goes before the suffix.
    keeps_prefix_space: bool = False
    ends: tuple[str, ...] = ()  # Tokens that end the middle, as the three above do.


def _deepseek_token(name: str) -> str:
    """DeepSeek's tokens have full-width bars, and U+2581 between their words."""
    return f"<\uff5c{name}\uff5c>".replace(" ", "\u2581")


FIM_FORMATS = (
    # Qwen, CodeGemma, Granite 4 and OLMo.
    FimFormat(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ends=("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    # StarCoder and Granite 3.
    FimFormat(
        "<fim_prefix>",
        "<fim_suffix>",
        "<fim_middle>",
        ends=("<fim_pad>", "<file_sep>", "<repo_name>", "<filename>", "<reponame>"),
    ),
    FimFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ends=("<fim-pad>",)),  # SantaCoder.
    FimFormat(
        _deepseek_token("fim begin"),
        _deepseek_token("fim hole"),
        _deepseek_token("fim end"),
        ends=(_deepseek_token("end of sentence"), "<|EOT|>"),
    ),
    # Code Llama.
    FimFormat("▁<PRE>", "▁<SUF>", "▁<MID>", keeps_prefix_space=True, ends=("▁<EOT>",)),
    FimFormat("<PRE>", "<SUF>", "<MID>", keeps_prefix_space=True, ends=("<EOT>",)),
    # Codestral.
    FimFormat(
        "[PREFIX]",
        "[SUFFIX]",
        None,
        is_suffix_first=True,
        keeps_prefix_space=True,
        ends=("[MIDDLE]",),
    ),
    FimFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM-4.5 and later.
    # Seed-Coder.
    FimFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", is_suffix_first=True),
    FimFormat("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1.
)
# A base model ends the middle with this, and its chat model's config may not list it as EOS.
_END_OF_TEXT = "<|endoftext|>"


class FimTokens(NamedTuple):
    """A format, with the ids of its tokens in one tokenizer."""

    format: FimFormat
    prefix_id: int
    suffix_id: int
    middle_ids: list[int]  # One or none.
    stop_ids: list[int]

    @property
    def num_markers(self) -> int:
        return 2 + len(self.middle_ids)

    def join(self, prefix: list[int], suffix: list[int]) -> list[int]:
        """The prompt after which the model writes what goes between these."""
        parts = [[self.prefix_id, *prefix], [self.suffix_id, *suffix]]
        first, second = reversed(parts) if self.format.is_suffix_first else parts
        return first + second + self.middle_ids


def find_fim_tokens(tokenizer: Tokenizer) -> FimTokens | None:
    """The first format whose tokens the tokenizer has."""

    def find_ids(*tokens: str) -> list[int]:
        return [found for token in tokens if (found := tokenizer.token_to_id(token)) is not None]

    for form in FIM_FORMATS:
        markers = [token for token in (form.prefix, form.suffix, form.middle) if token]
        if len(ids := find_ids(*markers)) == len(markers):
            stop_ids = ids + find_ids(*form.ends, _END_OF_TEXT)
            return FimTokens(form, ids[0], ids[1], ids[2:], stop_ids)
    return None
