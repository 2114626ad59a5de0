"""A model's tokenizer, straight from tokenizer.json: transformers takes seconds to import."""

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
from stoker.text.convert import REMEDY, convert
from stoker.text.windows import WINDOW_CHARACTERS, encode_in_windows

ONE_CALL_BYTES = 128 << 10  # A longer text is tokenized in windows, in less memory and more time.

_TOKENS_PER_CUT = 64  # More than a cut through a word or a special token adds.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell visible bytes as themselves, and the rest from U+0100 up."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(0x100 + i): b for i, b in enumerate(hidden)}


_BYTE_OF = _byte_alphabet()


class Tokenizer:
    def __init__(
        self, folder: Path, checksums: Checksums | None = None, mode: Literal["auto", "hf"] = "auto"
    ) -> None:
        """With `checksums`, it is the tokenizer that the server started with, or an error.

        In the mode hf it is the one that transformers' AutoTokenizer builds from the same files.
        """
        self.folder, self.checksums, self.mode = folder, tokenizer_checksums(checksums or {}), mode
        with verify_after_reading(self.checksums):
            settings = read_json_object(folder / "special_tokens_map.json", optional=True)
            settings |= read_json_object(folder / "tokenizer_config.json", optional=True)
            if not has_tokenizer(folder):
                raise CheckpointError(f"{folder} has no tokenizer.", REMEDY)
            if not needs_conversion(folder, mode):
                self._inner = _parse(folder, read_model_text(folder / "tokenizer.json"))
                self._add_missing(settings.get("added_tokens_decoder") or {})
            else:
                converted = convert(folder, mode, settings)
                self._inner = _parse(folder, converted.tokenizer_json)
                self._inner.encode_special_tokens = mode == "hf" and converted.split_special_tokens
                settings |= converted.special_tokens
        self.settings = settings  # Those of tokenizer_config.json.
        self._inner.no_truncation()
        self._inner.no_padding()
        # What a chat template calls bos_token, eos_token and so on.
        self.variables: dict[str, str] = {
            key: text
            for key, value in settings.items()
            if key.endswith("_token") and (text := _token_text(value))
        }
        added = self._inner.get_added_tokens_decoder()
        self._added: dict[int, str] = {token: entry.content for token, entry in added.items()}
        named = {self._inner.token_to_id(text) for text in self.variables.values()}
        self.special_ids = frozenset(t for t, entry in added.items() if entry.special or t in named)
        self.size: int = max(self._inner.get_vocab_size(), max(added, default=0) + 1)
        eos = self.variables.get("eos_token")
        self.eos_id: int | None = self._inner.token_to_id(eos) if eos else None

        decoder = self._inner.decoder
        steps = decoder.__getstate__().decode() if decoder else ""
        self._byte_level = '"ByteLevel"' in steps
        self._byte_fallback = '"ByteFallback"' in steps
        self._pieces: dict[int, bytes] = {}

    def encode(self, text: str, *, special: bool) -> list[int]:
        return list(chain.from_iterable(self.encode_in_parts(text, special=special)))

    def encode_in_parts(self, text: str, *, special: bool) -> Iterator[list[int]]:
        """Consecutive parts of the ids, for a caller that stops when there are too many."""
        if len(text.encode()) <= ONE_CALL_BYTES:
            # The batch call is the one that releases the interpreter lock.
            yield self._inner.encode_batch_fast([text], add_special_tokens=special)[0].ids
            return
        probe = self._inner.encode("a", add_special_tokens=special)
        own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        yield probe.ids[: own[0]]
        yield from encode_in_windows(self._inner, text)
        yield probe.ids[own[-1] + 1 :]

    def offsets(self, text: str, *, special: bool) -> list[int]:
        """Where each token of the text begins in it, whatever the normalizer makes of the text."""
        encoding = self._inner.encode_batch([text], add_special_tokens=special)[0]
        starts, done = [], 0
        for sequence, (start, stop) in zip(encoding.sequence_ids, encoding.offsets, strict=True):
            if sequence is None:  # Added before or after the text.
                start = stop = done
            while start > done and text[start - 1] == " ":  # Some post-processors trim spaces.
                start -= 1
            starts.append(start)
            done = max(done, stop)
        return starts

    def tail(self, text: str, tokens: int) -> str:
        """An end of the text that has a little more than this many tokens, or else all of it."""
        start = len(text)
        while start and tokens > 0:
            start, stop = max(0, start - WINDOW_CHARACTERS), start
            tokens -= len(self.encode(text[start:stop], special=False)) - _TOKENS_PER_CUT
        return text[start:]

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        kept = (token for token in ids if not (skip_special and token in self.special_ids))
        pieces = (self.piece(token, first=not i) for i, token in enumerate(kept))
        return b"".join(pieces).decode(errors="replace")

    def decoded_size(self, ids: Iterable[int]) -> int:
        """The bytes of their text, found without building it."""
        return sum(len(self.piece(token)) * count for token, count in Counter(ids).items())

    def piece(self, token: int, *, first: bool = False) -> bytes:
        """The bytes that a token adds to a text. A row that only pads the vocabulary adds none."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._spell(token)
        if first and piece.startswith(b" ") and not self._byte_level:
            # SentencePiece drops the space that it put in front of the text.
            return str(self._inner.decode([token], skip_special_tokens=False)).encode()
        return piece

    def tag_ids(self, tags: Iterable[str]) -> dict[str, int]:
        """Of these tags, those that were added to the vocabulary as single tokens."""
        found = {tag: self._inner.token_to_id(tag) for tag in tags}
        return {tag: token for tag, token in found.items() if token in self._added}

    def name(self, token: int) -> str:
        """A token as the vocabulary spells it."""
        return self._inner.id_to_token(token) or ""

    def to_json(self) -> str:
        """As a tokenizer.json with nothing missing, whatever the folder holds."""
        return str(self._inner.to_str())

    def _spell(self, token: int) -> bytes:
        # An added token stands for its own text. But Gemma adds runs of spaces, spelled with ▁.
        if self.mode == "auto" and (added := self._added.get(token)):
            is_spaces = not self._byte_level and not added.strip("▁")
            return b" " * len(added) if is_spaces else added.encode()
        name = self.name(token)
        if self._byte_level:
            is_bytes = all(c in _BYTE_OF for c in name)
            return bytes(_BYTE_OF[c] for c in name) if is_bytes else name.encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        # Decoders treat the start of a text apart, so see what a second copy of the token adds.
        once: str = self._inner.decode([token], skip_special_tokens=False)
        twice: str = self._inner.decode([token, token], skip_special_tokens=False)
        return twice[len(once) :].encode()

    def _add_missing(self, listed: dict[str, Any]) -> None:
        """Some checkpoints list tokens in tokenizer_config.json that tokenizer.json lacks."""
        known = {token.content for token in self._inner.get_added_tokens_decoder().values()}
        options = ("single_word", "lstrip", "rstrip", "normalized", "special")
        for _, entry in sorted(listed.items(), key=lambda item: int(item[0])):
            if entry["content"] not in known:
                flags = {key: entry[key] for key in options if key in entry}
                self._inner.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])


def _token_text(value: object) -> str | None:
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def _parse(folder: Path, source: str) -> Any:
    try:
        return tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        path = folder / "tokenizer.json"
        raise CheckpointError(f"{path} is not a usable tokenizer: {error}.") from None
