"""Checks that every spelling of the store's settings shares. None of them touches a disk."""

import os
import re
from typing import Any, TypeVar

import msgspec

from stoker.errors import UsageError
from stoker.logs import size
from stoker.setting_checks import Origin
from stoker.store.quota import LEAST_CAPACITY

T = TypeVar("T")

GIB = 1 << 30
MOST_DIRECTORIES = 64


def shaped(content: Any, kind: type[T], origin: Origin) -> T:
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        steps = re.findall(r"\w+", str(error).partition(" - at `$")[2])
        place = origin.at(*(int(step) if step.isdecimal() else step for step in steps))
        raise UsageError(f"{place}{str(error).replace('`$.', '`')}.") from None


def directories(named: str | list[str]) -> tuple[str, ...]:
    names = [name.strip() for name in (named.split(":") if isinstance(named, str) else named)]
    if len(names) > MOST_DIRECTORIES or not all(name.isprintable() for name in names):
        raise UsageError(f"A KV store takes up to {MOST_DIRECTORIES} directories with plain names.")
    return tuple(dict.fromkeys(os.path.abspath(os.path.expanduser(n)) for n in names if n))


def check_capacity(capacity: int | None, paths: tuple[str, ...], where: str) -> None:
    if capacity is not None and capacity < LEAST_CAPACITY * len(paths):
        raise UsageError(
            f"{where} is {size(capacity)}, and each directory needs {size(LEAST_CAPACITY)}.",
        )
