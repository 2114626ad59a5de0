"""A model's tokenizer, loaded from tokenizer.json, since importing transformers takes seconds."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import tokenizers

from stoker.checkpoint.checksums import tokenizer_checksums, verify_after_reading
from stoker.checkpoint.files import read_json_object, read_model_text
from stoker.checkpoint.source import has_tokenizer, needs_conversion
from stoker.errors import CheckpointError
from stoker.ipc.control_messages import Checksums
from stoker.text.byte_level import BYTE_OF
from stoker.text.convert_tokenizer import NO_TOKENIZER_REMEDY, convert_tokenizer
from stoker.text.tiktoken_vocab import is_kimi_tokenizer, load_kimi_tokenizer
from stoker.text.windowed_encoding import WINDOW_CHARACTERS, encode_in_windows
from stoker.text.word_cache import list_normalizers

MAX_SINGLE_CALL_BYTES = (
    128 << 10
)  # A longer text is tokenized in windows, in less memory and more time.

_TOKENS_PER_CUT = 64  # More tokens than a cut through a word or a special token can add.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """Encodes text and decodes token ids, with the tokenizers library."""

    def __init__(
        self,
        directory: Path,
        checksums: Checksums | None = None,
        mode: Literal["auto", "hf"] = "auto",
    ) -> None:
        """Load the tokenizer in a directory.

        With `checksums`, files that have changed since the server started are an error. In the mode
        "hf", it is the tokenizer that transformers' AutoTokenizer builds from the same files.
        """
        self.directory = directory
        self.checksums = tokenizer_checksums(checksums or {})
        self.mode = mode
        with verify_after_reading(self.checksums):
            tokenizer_config = read_json_object(
                directory / "special_tokens_map.json", optional=True
            )
            tokenizer_config |= read_json_object(directory / "tokenizer_config.json", optional=True)
            if not has_tokenizer(directory):
                raise CheckpointError(f"{directory} has no tokenizer.", NO_TOKENIZER_REMEDY)
            if not needs_conversion(directory, mode):
                self._backend = _parse(directory, read_model_text(directory / "tokenizer.json"))
                self._add_missing_tokens(tokenizer_config.get("added_tokens_decoder") or {})
            elif is_kimi_tokenizer(directory, tokenizer_config):
                self._backend = load_kimi_tokenizer(directory, tokenizer_config)
            else:
                converted = convert_tokenizer(directory, mode, tokenizer_config)
                self._backend = _parse(directory, converted.tokenizer_json)
                self._backend.encode_special_tokens = (
                    mode == "hf" and converted.split_special_tokens
                )
                tokenizer_config |= converted.special_tokens
        self.tokenizer_config = tokenizer_config  # The entries of tokenizer_config.json.
        self._backend.no_truncation()
        self._backend.no_padding()
        # The text of bos_token, eos_token and so on, which chat templates read as variables.
        self.special_tokens_map: dict[str, str] = {
            key: text
            for key, value in tokenizer_config.items()
            if key.endswith("_token") and (text := _token_text(value))
        }
        added = self._backend.get_added_tokens_decoder()
        self._added: dict[int, str] = {token: entry.content for token, entry in added.items()}
        named = {self._backend.token_to_id(text) for text in self.special_tokens_map.values()}
        self.special_ids = frozenset(t for t, entry in added.items() if entry.special or t in named)
        self.vocab_size: int = max(self._backend.get_vocab_size(), max(added, default=0) + 1)
        eos = self.special_tokens_map.get("eos_token")
        self.eos_token_id: int | None = self._backend.token_to_id(eos) if eos else None

        decoder = self._backend.decoder
        decoder_state = decoder.__getstate__().decode() if decoder else ""
        self._is_byte_level = '"ByteLevel"' in decoder_state
        self._has_byte_fallback = '"ByteFallback"' in decoder_state
        self._bytes_cache: dict[int, bytes] = {}
        self._text_cache: dict[int, str] = {}

    @property
    def backend(self) -> Any:
        """The library's tokenizer, which neither pads nor truncates."""
        return self._backend

    def enable_lowercasing(self) -> None:
        """Lowercase every text from now on, as sentence-transformers' `do_lower_case` does."""
        if all(step["type"] != "Lowercase" for step in list_normalizers(self._backend)):
            steps = [tokenizers.normalizers.Lowercase()]
            if self._backend.normalizer is not None:
                steps.append(self._backend.normalizer)
            self._backend.normalizer = tokenizers.normalizers.Sequence(steps)

    def encode(self, text: str, *, special: bool) -> list[int]:
        """The token ids of a text. `special` is transformers' `add_special_tokens`."""
        return list(chain.from_iterable(self.encode_in_parts(text, special=special)))

    def encode_in_parts(self, text: str, *, special: bool) -> Iterator[list[int]]:
        """Yield the ids of `encode` in parts, so that a caller can stop when there are too many."""
        if len(text.encode()) <= MAX_SINGLE_CALL_BYTES:
            # The batch call is the one that releases the interpreter lock.
            yield self._backend.encode_batch_fast([text], add_special_tokens=special)[0].ids
            return
        probe = self._backend.encode("a", add_special_tokens=special)
        text_indices = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        yield probe.ids[: text_indices[0]]
        yield from encode_in_windows(self._backend, text)
        yield probe.ids[text_indices[-1] + 1 :]

    def offsets(self, text: str, *, special: bool) -> list[int]:
        """The character offset of each token in the text as given, before any normalization."""
        encoding = self._backend.encode_batch([text], add_special_tokens=special)[0]
        starts = []
        covered = 0
        for sequence, (start, stop) in zip(encoding.sequence_ids, encoding.offsets, strict=True):
            if sequence is None:  # Added before or after the text.
                start = stop = covered
            while start > covered and text[start - 1] == " ":  # Some post-processors trim spaces.
                start -= 1
            starts.append(start)
            covered = max(covered, stop)
        return starts

    def tail(self, text: str, tokens: int) -> str:
        """A suffix of the text that has a little more than this many tokens, or else all of it."""
        start = len(text)
        while start and tokens > 0:
            stop = start
            start = max(0, stop - WINDOW_CHARACTERS)
            tokens -= len(self.encode(text[start:stop], special=False)) - _TOKENS_PER_CUT
        return text[start:]

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        kept = (token for token in ids if not (skip_special and token in self.special_ids))
        pieces = (self.token_bytes(token, first=i == 0) for i, token in enumerate(kept))
        return b"".join(pieces).decode(errors="replace")

    def decoded_size(self, ids: Iterable[int]) -> int:
        """The size in bytes of these tokens' text, found without building that text."""
        return sum(len(self.token_bytes(token)) * count for token, count in Counter(ids).items())

    def token_bytes(self, token: int, *, first: bool = False) -> bytes:
        """The bytes that a token adds to a text. `first` says that it begins the text.

        An id that only pads the model's vocabulary adds none.
        """
        piece = self._bytes_cache.get(token)
        if piece is None:
            piece = self._bytes_cache[token] = self._compute_token_bytes(token)
        if first and piece.startswith(b" ") and not self._is_byte_level:
            # SentencePiece drops the space that it put in front of the text.
            return str(self._backend.decode([token], skip_special_tokens=False)).encode()
        return piece

    def token_text(self, token: int) -> str:
        """A token's bytes as text, with U+FFFD for part of a character."""
        text = self._text_cache.get(token)
        if text is None:
            text = self._text_cache[token] = self.token_bytes(token).decode(errors="replace")
        return text

    def tag_ids(self, tags: Iterable[str]) -> dict[str, int]:
        """The ids of the added tokens that these tags are or contain, by their text."""
        found = {}
        for tag in tags:
            whole = self._backend.token_to_id(tag)
            for token in [whole] if whole in self._added else self.encode(tag, special=False):
                text = self._added.get(token, "")
                if text.strip() and text in tag:
                    found[text] = token
        return found

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, if it has one."""
        found: int | None = self._backend.token_to_id(token)
        return found

    def id_to_token(self, token: int) -> str:
        """A token as the vocabulary spells it."""
        return self._backend.id_to_token(token) or ""

    def to_json(self) -> str:
        """The tokenizer as a complete tokenizer.json, whichever files it was loaded from."""
        return str(self._backend.to_str())

    def _compute_token_bytes(self, token: int) -> bytes:
        """Compute a token's bytes for a position other than the start of a text."""
        # An added token stands for its own text. But Gemma adds runs of spaces, spelled with ▁.
        if self.mode == "auto" and (added := self._added.get(token)):
            is_spaces = not self._is_byte_level and not added.strip("▁")
            return b" " * len(added) if is_spaces else added.encode()
        name = self.id_to_token(token)
        if self._is_byte_level:
            is_bytes = all(c in BYTE_OF for c in name)
            return bytes(BYTE_OF[c] for c in name) if is_bytes else name.encode()
        if self._has_byte_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        # Decoders treat the start of a text specially, so see what a second copy of the token adds.
        once: str = self._backend.decode([token], skip_special_tokens=False)
        twice: str = self._backend.decode([token, token], skip_special_tokens=False)
        return twice[len(once) :].encode()

    def _add_missing_tokens(self, listed: dict[str, Any]) -> None:
        """Add the tokens that tokenizer_config.json lists and tokenizer.json lacks."""
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        options = ("single_word", "lstrip", "rstrip", "normalized", "special")
        for _, entry in sorted(listed.items(), key=lambda item: int(item[0])):
            if entry["content"] not in known:
                flags = {key: entry[key] for key in options if key in entry}
                self._backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])


def _token_text(value: object) -> str | None:
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def _parse(directory: Path, source: str) -> Any:
    try:
        return tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        path = directory / "tokenizer.json"
        raise CheckpointError(f"{path} is not a usable tokenizer: {error}.") from None
