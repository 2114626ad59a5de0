"""`stoker store`: looking after a directory, which servers may be using meanwhile."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from stoker.cli.arguments import Parser
from stoker.cli.kinds import STORE_SIZE
from stoker.cli.rows import BadValue
from stoker.errors import StokerError, UsageError
from stoker.logs import printable, size
from stoker.store.directory import FOLDER, Directory, File
from stoker.store.entry import VERSION, Corrupt
from stoker.store.quota import cost, room_in
from stoker.store.settings import directories

FORMAT_VERSION = 1
READERS = 8

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}

Facts = dict[str, Any]


def main(words: list[str]) -> int:
    parser = Parser(prog="stoker store", description="Show, verify or prune a KV store.")
    parser.add_argument("verb", choices=("show", "verify", "prune"))
    parser.add_argument("directory", metavar="DIR[:DIR]", help="As the server was given it")
    parser.add_argument("--size", help="prune: the least recently used, down to this, such as 20G")
    parser.add_argument("--older-than", metavar="AGE", help="prune: those unused for, say, 7d")
    parser.add_argument("--corrupt", action="store_true", help="prune: those that fail to verify")
    parser.add_argument("--json", action="store_true", help="Print a line of JSON for each")
    options = parser.read(words or ["--help"], "Join several directories with a colon.")
    if options.verb != "prune" and (options.size or options.older_than or options.corrupt):
        raise UsageError("--size, --older-than and --corrupt go with `stoker store prune`.")
    capacity, age = _capacity(options.size), _age(options.older_than)
    stores = [_open(path) for path in directories(options.directory) or ("",)]
    share = capacity and capacity // len(stores)
    verbs: dict[str, Callable[[Directory], Facts]] = {
        "show": _show,
        "verify": _verify,
        "prune": lambda store: _prune(store, share, age, options.corrupt),
    }
    status = 0
    for store in stores:
        try:
            facts = {"directory": store.root} | verbs[options.verb](store)
        except OSError as error:
            raise StokerError(f"{error.filename or store.root}: {error.strerror}.") from None
        print(json.dumps({"version": FORMAT_VERSION} | facts) if options.json else _table(facts))
        status |= bool(facts.get("corrupt"))
    return status


def _open(path: str) -> Directory:
    store = Directory(os.path.dirname(path) if os.path.basename(path) == FOLDER else path)
    if not os.path.isdir(store.root):
        raise StokerError(
            f"{printable(path)} holds no KV store: it has no folder {FOLDER} that you may enter.",
            "Name the directory that --kv-store or storage_backends names.",
        )
    return store


def _capacity(text: str | None) -> int | None:
    if text is None:
        return None
    text = text.strip()
    # A bare number is seldom meant as bytes, and read as bytes it would empty the store.
    if text != "0" and not re.fullmatch(r"[0-9.]+(B|[kmgtKMGT](i?B)?)", text):
        raise UsageError(
            "--size takes a number and a unit, such as 100G or 500M.", "Nothing was removed."
        )
    try:
        return int(STORE_SIZE.read(text))
    except BadValue as error:
        raise UsageError(f"--size: {error}") from None


def _age(text: str | None) -> float | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", text)):
        raise UsageError("--older-than takes a number and s, m (minutes), h or d, such as 7d.")
    return float(found[1]) * _SECONDS[found[2]]


def _show(store: Directory) -> Facts:
    counts, first, last = Counter[str](), float("inf"), 0.0
    for file in store.scan():
        counts.update({"entries" if file.name else "unfinished": 1, "bytes": file.size})
        first, last = min(first, file.used), max(last, file.used)
    facts: Facts = {"format": VERSION} | {n: counts[n] for n in ("entries", "unfinished", "bytes")}
    return facts | ({"least_recent": _when(first), "most_recent": _when(last)} if counts else {})


def _verify(store: Directory) -> Facts:
    problems = Counter[str | None]()
    damaged = []
    for file, problem in _checked(store):
        problems[problem] += 1
        damaged += [f"{file.path} {problem}"] * bool(problem)
    return {"sound": problems[None], "corrupt": damaged}


def _prune(store: Directory, capacity: int | None, age: float | None, corrupt: bool) -> Facts:
    """Unfinished files that have lost their writers always go."""
    damaged = {file.path for file, problem in _checked(store) if problem} if corrupt else set()
    counts, now, kept = Counter[str](), time.time(), 0
    for file in sorted(store.scan(), reverse=True):
        unwanted = file.abandoned or file.path in damaged
        if file.name and not unwanted:
            kept += cost(file.size)
            unwanted = age is not None and now - file.used > age
            unwanted |= capacity is not None and kept > room_in(capacity)
        if not unwanted:
            counts.update(kept=1, kept_bytes=file.size)
        elif store.remove(file.path):
            counts.update(removed=1, removed_bytes=file.size)
    return {name: counts[name] for name in ("removed", "removed_bytes", "kept", "kept_bytes")}


def _checked(store: Directory) -> Iterator[tuple[File, str | None]]:
    def check(file: File) -> list[tuple[File, str | None]]:
        try:
            gone = file.name is None or store.read(file.name, file.size) is None
        except Corrupt as error:
            return [(file, str(error))]
        return [] if gone else [(file, None)]

    files = store.scan()
    with ThreadPoolExecutor(READERS) as pool:
        while batch := list(islice(files, 64 * READERS)):
            for results in pool.map(check, batch):
                yield from results


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def _table(facts: Facts) -> str:
    lines = []
    for name, value in facts.items():
        more = value if isinstance(value, list) else []
        value = len(value) if isinstance(value, list) else value
        if isinstance(value, int):
            value = size(value) if name.endswith("bytes") else f"{value:,}"
        lines += [f"{name.replace('_', ' ').capitalize():14} {value}", *(f"  {m}" for m in more)]
    return "\n".join(map(printable, lines))
