"""JSON pointers into a schema or a value, for error messages."""

from collections.abc import Iterable

MAX_CHARACTERS = 200


def format_pointer(path: Iterable[str | int]) -> str:
    """Format a path as a JSON pointer. A long one is shortened in the middle."""
    text = "".join("/" + str(segment).replace("~", "~0").replace("/", "~1") for segment in path)
    half = MAX_CHARACTERS // 2
    return "#" + (text if len(text) <= MAX_CHARACTERS else f"{text[:half]}...{text[-half:]}")


def pointer_to(root: object, node: object, *suffix: str | int) -> str:
    """Find `node` in `root` by identity, and return its JSON pointer followed by `suffix`."""
    queue: list[tuple[object, tuple[str | int, ...]]] = [(root, ())]
    for each, path in queue:
        if each is node:
            return format_pointer((*path, *suffix))
        if isinstance(each, dict | list):
            children = each.items() if isinstance(each, dict) else enumerate(each)
            queue += [(c, (*path, key)) for key, c in children if isinstance(c, dict | list)]
    return format_pointer(suffix)
