"""Navigates a JSON schema: subschemas, their scopes, and references as `jsonschema` resolves them.

No reference is ever fetched.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from jsonschema_specifications import REGISTRY
from referencing.jsonschema import specification_with

from stoker.structured_output.protocol import GrammarError
from stoker.structured_output.schema.validation import get_draft

REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")


class MalformedSchema(Exception):
    """A keyword's value is invalid. `path` locates it, relative to the keyword's subschema."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


class Subschema(NamedTuple):
    """A schema object, with the draft and the reference scope that its meaning depends on."""

    schema: dict[str, Any]
    draft: Any  # A validator class.
    resolver: Any
    depth: int


class ReferenceResolver:
    """Follows the references of one schema, and caches their targets."""

    def __init__(self) -> None:
        # Each entry holds its resolver, so that the id in its key is not reused.
        self._targets: dict[tuple[int, str], tuple[Any, Any]] = {}

    def resolve(self, subschema: Subschema, keyword: str) -> Subschema | bool:
        """Return the target of a reference keyword. Raises `MalformedSchema` if it has none."""
        reference = get_keyword(subschema, keyword, str, "a string")
        key = (id(subschema.resolver), reference)
        if key not in self._targets:
            try:
                self._targets[key] = subschema.resolver, subschema.resolver.lookup(reference)
            except Exception:  # A malformed schema makes it raise nearly anything.
                is_local = reference.startswith("#")
                reason = (
                    "leads nowhere" if is_local else "is outside the schema, and is not fetched"
                )
                raise MalformedSchema(f"the reference {quote(reference)} {reason}") from None
        _, target = self._targets[key]
        schema = target.contents
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise MalformedSchema(f"the reference {quote(reference)} does not lead to a schema")
        return Subschema(schema, get_draft(schema, subschema.draft), target.resolver, 1)

    def in_place_schemas(self, subschema: Subschema) -> Iterator[dict[str, Any]]:
        """Yield this schema and all that its in-place applicators may apply to the same value."""
        queue = [subschema]
        seen = {id(subschema.schema)}
        for current in queue:
            schema = current.schema
            yield schema
            inner = [schema.get(keyword) for keyword in ("if", "then", "else")]
            for keyword in ("allOf", "anyOf", "oneOf", "dependentSchemas"):
                given = schema.get(keyword)
                if isinstance(given, dict | list):
                    inner += given.values() if isinstance(given, dict) else given
            children = [enter_subschema(current, each) for each in inner if isinstance(each, dict)]
            targets = [self.resolve(current, each) for each in REFERENCE_KEYWORDS if each in schema]
            for child in [*children, *targets]:
                if isinstance(child, Subschema) and id(child.schema) not in seen:
                    seen.add(id(child.schema))
                    queue.append(child)


def root_subschema(schema: dict[str, Any]) -> Subschema:
    """Return the root of a schema, in whose scope the drafts' metaschemas are also known."""
    draft = get_draft(schema)
    try:
        resolver = REGISTRY.resolver_with_root(_as_resource(schema, draft))
    except (AttributeError, TypeError, ValueError):
        raise GrammarError("at #, the schema's id must be a URI") from None
    return Subschema(schema, draft, resolver, 1)


def enter_subschema(parent: Subschema, schema: dict[str, Any]) -> Subschema:
    """Return a child of `parent`, with its own scope or draft if it declares one."""
    resolver = parent.resolver
    if "$id" in schema or "id" in schema:
        try:
            resolver = resolver.in_subresource(_as_resource(schema, parent.draft))
        except (AttributeError, TypeError, ValueError):
            raise MalformedSchema("a schema's id must be a URI") from None
    return Subschema(schema, get_draft(schema, parent.draft), resolver, parent.depth + 1)


def get_keyword(subschema: Subschema, keyword: str, kind: type, description: str) -> Any:
    """Return a keyword's value. Raises `MalformedSchema` if it is not of type `kind`."""
    if not isinstance(subschema.schema[keyword], kind):
        raise MalformedSchema(f"the value must be {description}", keyword)
    return subschema.schema[keyword]


def quote(value: object) -> str:
    """Format a value as JSON for an error message, cut to 100 characters."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:100]}..."


def _as_resource(schema: dict[str, Any], draft: Any) -> Any:
    return specification_with(draft.ID_OF(draft.META_SCHEMA)).create_resource(schema)
