"""Naming a place in a schema or in a value, as a JSON pointer."""

from collections.abc import Iterable

MAX_CHARACTERS = 200


def pointer(path: Iterable[str | int]) -> str:
    text = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)
    half = MAX_CHARACTERS // 2
    return "#" + (text if len(text) <= MAX_CHARACTERS else f"{text[:half]}...{text[-half:]}")


def place(root: object, node: object, *below: str | int) -> str:
    """Where this very node is in the root, and then some steps further."""
    queue: list[tuple[object, tuple[str | int, ...]]] = [(root, ())]
    for each, path in queue:
        if each is node:
            return pointer((*path, *below))
        if isinstance(each, dict | list):
            children = each.items() if isinstance(each, dict) else enumerate(each)
            queue += [(c, (*path, key)) for key, c in children if isinstance(c, dict | list)]
    return pointer(below)
