"""`stoker store`: show, verify or prune a KV store directory, even while servers use it."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from stoker.args.arg_types import STORE_SIZE
from stoker.args.base import InvalidValue
from stoker.cli.command_parser import CommandParser
from stoker.errors import StokerError, UsageError
from stoker.kv_store.directory import ROOT_NAME, StoreDirectory, StoreFile
from stoker.kv_store.entry import VERSION, CorruptEntry
from stoker.kv_store.quota import disk_cost, usable_bytes
from stoker.kv_store.settings import parse_directories
from stoker.logs import escape_control_chars, format_bytes

FORMAT_VERSION = 1
NUM_READERS = 8

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}

Report = dict[str, Any]


def main(argv: list[str]) -> int:
    parser = CommandParser(prog="stoker store", description="Show, verify or prune a KV store.")
    parser.add_argument("verb", choices=("show", "verify", "prune"))
    parser.add_argument("directory", metavar="DIR[:DIR]", help="the same value as --kv-store")
    parser.add_argument(
        "--size", help="prune: evict the least recently used down to this, such as 20G"
    )
    parser.add_argument(
        "--older-than", metavar="AGE", help="prune: entries unused this long, such as 7d"
    )
    parser.add_argument("--corrupt", action="store_true", help="prune: entries that fail to verify")
    parser.add_argument("--json", action="store_true", help="print one JSON line per directory")
    options = parser.parse(argv or ["--help"], "Join several directories with a colon.")
    if options.verb != "prune" and (options.size or options.older_than or options.corrupt):
        raise UsageError("--size, --older-than and --corrupt go with `stoker store prune`.")
    capacity = _parse_size(options.size)
    max_age_seconds = _parse_age(options.older_than)
    stores = [_open(path) for path in parse_directories(options.directory) or ("",)]
    capacity_per_store = None if capacity is None else capacity // len(stores)
    verbs: dict[str, Callable[[StoreDirectory], Report]] = {
        "show": _show,
        "verify": _verify,
        "prune": lambda store: _prune(store, capacity_per_store, max_age_seconds, options.corrupt),
    }
    status = 0
    for store in stores:
        try:
            report = {"directory": store.root} | verbs[options.verb](store)
        except OSError as error:
            raise StokerError(f"{error.filename or store.root}: {error.strerror}.") from None
        print(
            json.dumps({"version": FORMAT_VERSION} | report)
            if options.json
            else _format_table(report)
        )
        if report.get("corrupt"):
            status = 1
    return status


def _open(path: str) -> StoreDirectory:
    store = StoreDirectory(os.path.dirname(path) if os.path.basename(path) == ROOT_NAME else path)
    if not os.path.isdir(store.root):
        raise StokerError(
            f"{escape_control_chars(path)} holds no KV store: it has no readable subdirectory "
            f"{ROOT_NAME}.",
            "Pass the same directory as to --kv-store or storage_backends.",
        )
    return store


def _parse_size(text: str | None) -> int | None:
    if text is None:
        return None
    text = text.strip()
    # A bare number is seldom meant as bytes, and read as bytes it would empty the store.
    if text != "0" and not re.fullmatch(r"[0-9.]+(B|[kmgtKMGT](i?B)?)", text):
        raise UsageError(
            "--size takes a number and a unit, such as 100G or 500M.", "Nothing was removed."
        )
    try:
        return int(STORE_SIZE.parse(text))
    except InvalidValue as error:
        raise UsageError(f"--size: {error}") from None


def _parse_age(text: str | None) -> float | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", text)):
        raise UsageError("--older-than takes a number and s, m (minutes), h or d, such as 7d.")
    return float(found[1]) * _SECONDS_PER_UNIT[found[2]]


def _show(store: StoreDirectory) -> Report:
    """Count the entries and their bytes, and find the range of their last uses."""
    counts = Counter[str]()
    first = float("inf")
    last = 0.0
    for file in store.scan():
        counts.update({"entries" if file.key else "unfinished": 1, "bytes": file.size})
        first = min(first, file.last_used)
        last = max(last, file.last_used)
    report: Report = {"format": VERSION} | {
        n: counts[n] for n in ("entries", "unfinished", "bytes")
    }
    if counts:
        report |= {"least_recent": _format_time(first), "most_recent": _format_time(last)}
    return report


def _verify(store: StoreDirectory) -> Report:
    """Read every entry, and list those that are corrupt."""
    num_sound = 0
    corrupt = []
    for file, problem in _read_entries(store):
        if problem:
            corrupt.append(f"{file.path} {problem}")
        else:
            num_sound += 1
    return {"sound": num_sound, "corrupt": corrupt}


def _prune(
    store: StoreDirectory, capacity: int | None, max_age_seconds: float | None, corrupt: bool
) -> Report:
    """Remove the entries that the options select, and any file that a dead writer left behind."""
    damaged = {file.path for file, problem in _read_entries(store) if problem} if corrupt else set()
    counts = Counter[str]()
    now = time.time()
    kept_bytes = 0
    for file in sorted(store.scan(), reverse=True):
        should_remove = file.is_abandoned or file.path in damaged
        if file.key and not should_remove:
            kept_bytes += disk_cost(file.size)
            is_too_old = max_age_seconds is not None and now - file.last_used > max_age_seconds
            is_over_capacity = capacity is not None and kept_bytes > usable_bytes(capacity)
            should_remove = is_too_old or is_over_capacity
        if not should_remove:
            counts.update(kept=1, kept_bytes=file.size)
        elif store.remove(file.path):
            counts.update(removed=1, removed_bytes=file.size)
    return {name: counts[name] for name in ("removed", "removed_bytes", "kept", "kept_bytes")}


def _read_entries(store: StoreDirectory) -> Iterator[tuple[StoreFile, str | None]]:
    """Read each entry on a thread pool, and yield it with its problem, or None if it has none."""

    def check(file: StoreFile) -> list[tuple[StoreFile, str | None]]:
        try:
            gone = file.key is None or store.read(file.key, file.size) is None
        except CorruptEntry as error:
            return [(file, str(error))]
        return [] if gone else [(file, None)]

    files = store.scan()
    with ThreadPoolExecutor(NUM_READERS) as pool:
        while batch := list(islice(files, 64 * NUM_READERS)):
            for results in pool.map(check, batch):
                yield from results


def _format_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp))


def _format_table(report: Report) -> str:
    lines = []
    for name, value in report.items():
        details = value if isinstance(value, list) else []
        value = len(value) if isinstance(value, list) else value
        if isinstance(value, int):
            value = format_bytes(value) if name.endswith("bytes") else f"{value:,}"
        lines += [f"{name.replace('_', ' ').capitalize():14} {value}", *(f"  {m}" for m in details)]
    return "\n".join(map(escape_control_chars, lines))
