"""Reads the entries of a `sharegpt` or `custom` dataset, from JSON Lines or a JSON array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stoker.bench.config import FileDataset
from stoker.checkpoint.files import LFS_MAGIC, lfs_pointer_error
from stoker.errors import StokerError

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Entry(NamedTuple):
    """One prompt of a dataset, before it is tokenized."""

    prompt: str
    answer: str = ""
    output_len: int | None = None  # None: as long as the answer.


def read_entries(dataset: FileDataset) -> list[Entry]:
    """Return the file's usable entries. An error names the line or entry at fault."""
    convert = _sharegpt_entry if dataset.format == "sharegpt" else _custom_entry
    entries = []
    for location, record in _read_records(dataset.path):
        try:
            if not isinstance(record, dict):
                raise ValueError("expected a JSON object")
            if entry := convert(record, dataset.output_len):
                entries.append(entry)
        except ValueError as error:
            raise StokerError(f"{dataset.path}, {location}: {error}.") from None
    if entries:
        return entries
    if dataset.format == "sharegpt":
        raise StokerError(
            f'{dataset.path} has no entry with two or more turns under "conversations".',
            'For lines with a "prompt", use --dataset-name custom.',
        )
    raise StokerError(f"{dataset.path} holds no prompts.")


def _sharegpt_entry(record: dict[str, Any], output_len: int | None) -> Entry | None:
    """Take the first two turns that are not system messages as the prompt and the answer."""
    turns = record.get("conversations") or []
    if not isinstance(turns, list):
        raise ValueError('"conversations" must be a list')
    turns = [turn for turn in turns if not _is_system_turn(turn)]
    if len(turns) < 2:  # The published file has many of these.
        return None
    return Entry(_get_text(turns[0], "value"), _get_text(turns[1], "value"), output_len)


def _is_system_turn(turn: object) -> bool:
    if not isinstance(turn, dict):
        return False
    speaker = turn.get("from") or turn.get("role")
    return str(speaker).lower() in ("system", "developer")


def _custom_entry(record: dict[str, Any], output_len: int | None) -> Entry:
    prompt = _get_text(record, "prompt")
    if not prompt:
        raise ValueError('"prompt" is empty')
    if output_len is None:
        # Tables that pass through a spreadsheet or pandas come back with "12" or 12.0.
        match = re.fullmatch(r"0*([1-9][0-9]*)(\.0*)?", str(record.get("output_tokens")).strip())
        if not match:
            raise ValueError('an output length of -1 needs a positive whole "output_tokens"')
        output_len = int(match[1])
    return Entry(prompt, output_len=output_len)


def _get_text(record: object, key: str) -> str:
    value = record.get(key) if isinstance(record, dict) else None
    if not isinstance(value, str):
        raise ValueError(f'expected text under "{key}"')
    # Scraped text is often cut inside an emoji, and a tokenizer refuses the half that is left.
    return value if value.isascii() else _LONE_SURROGATE.sub("\ufffd", value)


def _read_records(path: Path) -> Iterator[tuple[str, object]]:
    """Yield the values of a JSON array or of JSON Lines, each with its location in the file."""
    text = _read(path)
    if re.match(r"\s*\[", text):
        for number, record in enumerate(_parse(text, path, first_line=1), 1):
            yield f"entry {number}", record
        return
    # Not splitlines(): a JSON string may hold U+2028 and other separators as they are.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # Files joined by `cat` keep their BOMs.
            yield f"line {number}", _parse(line, path, first_line=number)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line, reason = first_line + error.lineno - 1, f"{error.msg}: column {error.colno}"
    except (ValueError, RecursionError):
        line, reason = first_line, "a value is too long or too deeply nested"
    raise StokerError(
        f"{path}, line {line}: not valid JSON ({reason}).",
        "The file must hold one JSON object on each line, or one array of them.",
    )


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StokerError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise StokerError(f"{path}, line {line}: not UTF-8 text.", "Save it as UTF-8.") from None
    if "\0" in text[:16]:  # UTF-16 without a BOM decodes as UTF-8, with NULs.
        raise StokerError(f"{path} is not UTF-8 text.", "Save it as UTF-8.")
    if text.startswith(LFS_MAGIC.decode()):
        raise lfs_pointer_error(path)
    return text
