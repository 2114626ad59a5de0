"""Builds Kimi's tokenizer from its tiktoken vocabulary.

The checkpoint has no tokenizer.json, and its own loader is Python code, which Stoker does not run.
"""

from base64 import b64decode
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from stoker.checkpoint import filenames
from stoker.checkpoint.files import read_model_text
from stoker.errors import CheckpointError
from stoker.text.byte_level import BYTE_OF

_NUM_RESERVED_TOKENS = 256  # The ids after the vocabulary. Special tokens are among them.

# A tiktoken file does not say how a text is split before merging. This is Kimi's rule.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def is_kimi_tokenizer(directory: Path, tokenizer_config: dict[str, Any]) -> bool:
    has_vocabulary = (directory / filenames.TIKTOKEN).exists()
    return has_vocabulary and tokenizer_config.get("tokenizer_class") == "TikTokenTokenizer"


def load_kimi_tokenizer(directory: Path, tokenizer_config: dict[str, Any]) -> tokenizers.Tokenizer:
    """A byte-level BPE that gives the ids that tiktoken gives."""
    vocab = _read_vocabulary(directory / filenames.TIKTOKEN)
    # tiktoken joins the two neighbours that make the token of the lowest rank.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()

    listed = tokenizer_config.get("added_tokens_decoder") or {}
    vocab_size = len(vocab) + _NUM_RESERVED_TOKENS
    if (last_id := max(map(int, listed), default=0)) >= vocab_size:
        raise CheckpointError(
            f"{directory / filenames.TIKTOKEN} is cut short, or is another model's: its ids end at "
            f"{vocab_size - 1:,}, and tokenizer_config.json lists {last_id:,}.",
            "Download the file again.",
        )
    reserved = []
    for token_id in range(len(vocab), vocab_size):
        entry = listed.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        is_special = entry.get("special", True)
        reserved.append(
            tokenizers.AddedToken(entry["content"], special=is_special, normalized=False)
        )
    tokenizer.add_tokens(reserved)
    if tokenizer.get_vocab_size() != vocab_size:
        raise CheckpointError(
            f"The added_tokens_decoder in {directory / 'tokenizer_config.json'} repeats a token."
        )
    return tokenizer


def _read_vocabulary(path: Path) -> dict[str, int]:
    """Each token's rank, which is also its id, by its spelling in the byte-level alphabet."""
    alphabet = {byte: character for character, byte in BYTE_OF.items()}
    vocab = {}
    for number, line in enumerate(read_model_text(path).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token = b64decode(encoded, validate=True)
            vocab[token.decode("latin-1").translate(alphabet)] = int(rank)
        except ValueError:
            raise CheckpointError(
                f"Line {number} of {path} is not a token in base64 and its rank.",
                "Download the file again.",
            ) from None
    if sorted(vocab.values()) != list(range(len(vocab))) or not BYTE_OF.keys() <= vocab.keys():
        raise CheckpointError(
            f"{path} lacks some ranks or some single bytes.", "Download the file again."
        )
    return vocab
