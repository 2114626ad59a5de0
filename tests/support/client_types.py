"""Generates example values of the request types that the openai and anthropic clients declare."""

import types
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Required, Union, get_args, get_origin

from openai._types import SequenceNotStr
from typing_extensions import get_type_hints, is_typeddict


def members(union):
    """List the TypedDicts of a union."""
    return [member for member in get_args(union) if is_typeddict(member)]


def examples(kind, depth=6):
    """List values with only the required keys, which together cover each branch of each union."""
    origin, arguments = get_origin(kind), get_args(kind)
    if depth == 0:
        return []
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        keys = [key for key, hint in hints.items() if _is_required(hint) or key == "type"]
        choices = {key: examples(hints[key], depth - 1) for key in keys}
        if not all(choices.values()):
            return []
        first = {key: values[0] for key, values in choices.items()}
        return [first] + [first | {key: v} for key, values in choices.items() for v in values[1:]]
    if origin in (Required, Annotated):
        return examples(arguments[0], depth)
    if origin in (Union, types.UnionType):
        return [value for branch in arguments for value in examples(branch, depth)]
    if origin is Literal:
        return list(arguments)
    if origin is dict or kind is object:
        return [{}]
    if origin in (list, Iterable, Sequence, SequenceNotStr):
        return [[value] for value in examples(arguments[0], depth)] or [[]]
    return {str: ["a"], int: [1], float: [1.0], bool: [True], type(None): [None]}.get(kind, [])


def _is_required(hint):
    return get_origin(hint) is Required or (
        get_origin(hint) is Annotated and _is_required(get_args(hint)[0])
    )
