"""Converts untrusted values, from a request body or the Python API, to typed structs."""

import re
from collections.abc import Hashable
from enum import Enum
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
import msgspec.inspect

from stoker.errors import MalformedRequest

T = TypeVar("T")

_FIELD_IN_ERROR = re.compile(r"`\$\.(\w+)|missing required field `(\w+)`")


class ClientInput(msgspec.Struct):
    """The base of every type that a client's JSON may become. Nothing in one is trusted."""


def convert(value: object, kind: type[T], field: str | None = None, strict: bool = False) -> T:
    """Convert a client's value to `kind`, or raise `MalformedRequest`.

    `field` names the value in that error. Leave it out for a whole body.
    """
    check_is_client_input(cast(Hashable, kind))
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        text = str(error)[:300].replace("`$[", f"`$.{field}[")
        if not field and (found := _FIELD_IN_ERROR.search(text)):
            field = found[1] or found[2]
        raise MalformedRequest(f"Invalid {field or 'body'}: {text}.", param=field) from None


@cache
def check_is_client_input(kind: Any) -> None:
    """Raise `TypeError` if `kind` contains an internal type, whose values the engine trusts."""
    unseen = [msgspec.inspect.type_info(kind)]
    seen = set()
    while unseen:
        info = unseen.pop()
        if (cls := getattr(info, "cls", None)) in seen:
            continue
        if cls is not None:
            if not issubclass(cls, ClientInput | Enum):
                raise TypeError(f"A request's {kind} reaches the internal type {cls.__name__}.")
            seen.add(cls)
        for member in msgspec.structs.astuple(info):
            for each in member if isinstance(member, tuple) else [member]:
                inner = each.type if isinstance(each, msgspec.inspect.Field) else each
                if isinstance(inner, msgspec.inspect.Type):
                    unseen.append(inner)
