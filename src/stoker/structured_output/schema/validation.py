"""The final check: a finished value against its schema as the client wrote it, by `jsonschema`."""

import json
import math
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, NoReturn

from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from referencing import Registry

from stoker.structured_output.protocol import Unusable
from stoker.structured_output.schema import dialect
from stoker.structured_output.schema.nulls import remove_nulls
from stoker.structured_output.schema.places import place, pointer
from stoker.structured_output.schema.shapes import as_decimal, is_number

KEPT_VALIDATORS = 32

Errors = Iterator[Any]

# During one check: the first error of each reference, by the ids of its schema and of the value.
_followed: ContextVar[dict[tuple[int, int], ValidationError | None]] = ContextVar("followed")


def draft_of(schema: dict[str, Any], default: Any = Draft202012Validator) -> Any:
    """The validator class that `$schema` names."""
    if not isinstance(schema.get("$schema"), str):
        return default
    try:
        return validators.validator_for(schema, default)
    except ValueError:  # It is no URI.
        return default


def validate(schema: str, text: str) -> None:
    """Raises `Unusable` with words that follow a subject such as "The answer"."""
    if (reason := _fault(schema, text)) is not None:
        raise Unusable(reason)


def _fault(schema: str, text: str) -> str | None:
    try:
        value = json.loads(text, parse_constant=_not_json)
    except (ValueError, RecursionError) as error:
        return f"is not complete JSON: {error}"
    token = _followed.set({})
    try:
        validator = _validator(schema)
        found = next(validator.iter_errors(value), None)
    except MemoryError:
        raise
    except RecursionError:
        return "could not be checked: it or its schema's references are nested too deeply"
    except Exception as error:  # A malformed schema makes it raise nearly anything.
        return f"could not be checked: its schema is malformed ({type(error).__name__})"
    finally:
        _followed.reset(token)
    if found is None:
        return None
    where = f"does not match its schema: the value at {pointer(found.absolute_path)}"
    if found.validator is None:
        return f"{where} is not allowed by {pointer(found.absolute_schema_path)}"
    return f"{where} breaks {place(validator.schema, found.schema, found.validator)}"


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")


@lru_cache(KEPT_VALIDATORS)
def _validator(text: str) -> Any:
    schema = json.loads(text.removeprefix("\ufeff"))
    if not isinstance(schema, dict):
        return Draft202012Validator(schema)
    remove_nulls(schema)
    draft = draft_of(schema)
    schema.pop("$schema", None)  # Or a reference to the root would go back to the plain class.
    return _tolerant(draft)(schema, registry=Registry())  # The default one fetches references.


@cache
def _tolerant(draft: Any) -> Any:
    """The draft's validator, which also reads what it would fail on or misjudge.

    That is JavaScript's patterns, the spellings of older drafts, and decimal multiples. Its
    time grows with the value, where the draft's own doubles with each level of a recursive union.
    """
    own = draft.VALIDATORS

    def reference(validator: Any, given: str, value: Any, schema: Any) -> Errors:
        followed, key = _followed.get(), (id(schema), id(value))
        if key not in followed:
            followed[key] = next(own["$ref"](validator, given, value, schema), None)
        if error := followed[key]:
            yield ValidationError.create_from(error)  # A copy, since callers extend its path.

    def unique_items(validator: Any, given: Any, value: Any, schema: Any) -> Errors:
        if given and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
            yield ValidationError("an item is repeated")

    def pattern(validator: Any, given: str, value: Any, schema: Any) -> Errors:
        if isinstance(value, str) and not dialect.search(given, value):
            yield ValidationError("no match")

    def pattern_properties(validator: Any, given: Any, value: Any, schema: Any) -> Errors:
        yield from own["patternProperties"](validator, _for_python(given), value, schema)

    def additional_properties(validator: Any, given: Any, value: Any, schema: Any) -> Errors:
        if "patternProperties" in schema:
            schema = schema | {"patternProperties": _for_python(schema["patternProperties"])}
        yield from own["additionalProperties"](validator, given, value, schema)

    def items(validator: Any, given: Any, value: Any, schema: Any) -> Errors:
        if isinstance(given, list):
            yield from Draft7Validator.VALIDATORS["items"](validator, given, value, schema)
        else:
            yield from own["items"](validator, given, value, schema)

    def additional_items(validator: Any, given: Any, value: Any, schema: Any) -> Errors:
        if isinstance(schema.get("items"), list):
            check = Draft7Validator.VALIDATORS["additionalItems"]
            yield from check(validator, given, value, schema)

    def required(validator: Any, given: Any, value: Any, schema: Any) -> Errors:
        if not isinstance(given, bool):
            yield from own["required"](validator, given, value, schema)

    def exclusive(keyword: str, inclusive: str) -> Any:
        def check(validator: Any, given: Any, value: Any, schema: Any) -> Errors:
            bound = schema.get(inclusive) if given is True else given
            if is_number(bound):
                yield from own[keyword](validator, bound, value, schema)

        return check

    def multiple(validator: Any, given: Any, value: Any, schema: Any) -> Errors:
        # In floating point, 19.99 is no multiple of 0.01.
        if is_number(value) and (abs(value) == math.inf or as_decimal(value) % as_decimal(given)):
            yield ValidationError("not a multiple")

    replaced = {
        "$ref": reference,
        "uniqueItems": unique_items,
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
        "items": items,
        "required": required,
        "exclusiveMinimum": exclusive("exclusiveMinimum", "minimum"),
        "exclusiveMaximum": exclusive("exclusiveMaximum", "maximum"),
        "multipleOf": multiple,
    }
    added = {
        "additionalItems": additional_items,
        "dependencies": own.get("dependencies", Draft7Validator.VALIDATORS["dependencies"]),
    }
    return validators.extend(draft, {k: v for k, v in replaced.items() if k in own} | added)


def _hashable(value: Any) -> Hashable:
    """Equal for values that are equal in JSON, where true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(each)) for key, each in value.items())
    if isinstance(value, list):
        return list, *map(_hashable, value)
    return isinstance(value, bool), value


def _for_python(by_pattern: dict[str, Any]) -> dict[str, Any]:
    return {dialect.for_python(pattern): schema for pattern, schema in by_pattern.items()}
