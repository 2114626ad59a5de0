"""Reading a request's nested JSON, with errors that say where the fault is."""

import re
from typing import Any, NoReturn, TypeVar

from stoker.engine import checks
from stoker.errors import RequestError

T = TypeVar("T")

_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "a boolean", int: "an integer"}


class Node:
    """An object at some place in a body. A member that is null is absent."""

    def __init__(self, value: object, where: str) -> None:
        self.where = where
        if not isinstance(value, dict):
            self.refuse("must be an object")
        self.value: dict[str, Any] = value

    def refuse(self, problem: str, key: str = "", remedy: str = "") -> NoReturn:
        place = f"{self.where}.{key}".strip(".")
        raise RequestError(f"{place} {problem}.", remedy, param=re.split(r"[.\[]", place)[0])

    def unsupported(self) -> NoReturn:
        self.refuse(self.not_supported())

    def not_supported(self) -> str:
        return f"is of type {checks.shown(self.kind())}, which is not supported"

    def refuse_any(self, remedies: dict[str, str]) -> None:
        """Refuses the first of these members that is set."""
        for key, remedy in remedies.items():
            if self.value.get(key):
                self.refuse("is not supported", key, remedy)

    def kind(self, default: str = "") -> str:
        return self.get("type", str) or default

    def get(self, key: str, kind: type[T]) -> T | None:
        return None if self.value.get(key) is None else self.need(key, kind)

    def need(self, key: str, kind: type[T]) -> T:
        if not isinstance(value := self.value.get(key), kind):
            self.refuse(f"must be {_NAMES[kind]}", key)
        return value

    def child(self, key: str) -> "Node":
        return Node(self.get(key, dict) or {}, f"{self.where}.{key}".strip("."))

    def children(self, key: str) -> list["Node"]:
        place = f"{self.where}.{key}".strip(".")
        return [Node(each, f"{place}[{i}]") for i, each in enumerate(self.get(key, list) or ())]

    def parts(self, key: str) -> list["Node"]:
        """Content, in which a string stands for one part of text."""
        if isinstance(text := self.value.get(key), str):
            return [Node({"type": "text", "text": text}, f"{self.where}.{key}".strip("."))]
        if not isinstance(text, list | None):
            self.refuse("must be a string or a list", key)
        return self.children(key)
