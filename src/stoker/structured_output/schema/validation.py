"""Output validation: checks a finished value against the client's schema, with `jsonschema`."""

import json
import math
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, NoReturn

from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from referencing import Registry

from stoker.structured_output.protocol import GrammarError
from stoker.structured_output.schema import regex_dialect
from stoker.structured_output.schema.json_pointer import format_pointer, pointer_to
from stoker.structured_output.schema.null_keywords import remove_null_keywords
from stoker.structured_output.schema.shapes import as_decimal, is_number

VALIDATOR_CACHE_SIZE = 32

Errors = Iterator[Any]

# A cache for one validation: each reference's first error, by the ids of its schema and the value.
_reference_errors: ContextVar[dict[tuple[int, int], ValidationError | None]] = ContextVar(
    "followed"
)


def get_draft(schema: dict[str, Any], default: Any = Draft202012Validator) -> Any:
    """Return the validator class for the draft that `$schema` names."""
    if not isinstance(schema.get("$schema"), str):
        return default
    try:
        return validators.validator_for(schema, default)
    except ValueError:  # It is not a URI.
        return default


def validate(schema: str, text: str) -> None:
    """Raise `GrammarError` if the text is invalid. The message follows a subject: "The answer"."""
    if (reason := _find_error(schema, text)) is not None:
        raise GrammarError(reason)


def _find_error(schema: str, text: str) -> str | None:
    try:
        value = json.loads(text, parse_constant=_reject_constant)
    except (ValueError, RecursionError) as error:
        return f"is not complete JSON: {error}"
    token = _reference_errors.set({})
    try:
        validator = _get_validator(schema)
        found = next(validator.iter_errors(value), None)
    except MemoryError:
        raise
    except RecursionError:
        return "could not be checked: it or its schema's references are nested too deeply"
    except Exception as error:  # A malformed schema makes it raise nearly anything.
        return f"could not be checked: its schema is malformed ({type(error).__name__})"
    finally:
        _reference_errors.reset(token)
    if found is None:
        return None
    where = f"does not match its schema: the value at {format_pointer(found.absolute_path)}"
    if found.validator is None:
        return f"{where} is not allowed by {format_pointer(found.absolute_schema_path)}"
    return f"{where} breaks {pointer_to(validator.schema, found.schema, found.validator)}"


def _reject_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")


@lru_cache(VALIDATOR_CACHE_SIZE)
def _get_validator(text: str) -> Any:
    schema = json.loads(text.removeprefix("\ufeff"))
    if not isinstance(schema, dict):
        return Draft202012Validator(schema)
    remove_null_keywords(schema)
    draft = get_draft(schema)
    # Otherwise a reference to the root would switch back to the unextended validator.
    schema.pop("$schema", None)
    # The default registry fetches remote references.
    return _extend_validator(draft)(schema, registry=Registry())


@cache
def _extend_validator(draft: Any) -> Any:
    """Extend a draft's validator to handle what it would fail on or misjudge.

    That is JavaScript's patterns, the syntax of older drafts, and decimal multiples. The extended
    validator's time grows with the size of the value, where the original's doubles with each level
    of a recursive union.
    """
    original = draft.VALIDATORS

    def reference(validator: Any, keyword_value: str, value: Any, schema: Any) -> Errors:
        errors, key = _reference_errors.get(), (id(schema), id(value))
        if key not in errors:
            errors[key] = next(original["$ref"](validator, keyword_value, value, schema), None)
        if error := errors[key]:
            yield ValidationError.create_from(error)  # A copy, since callers extend its path.

    def unique_items(validator: Any, keyword_value: Any, value: Any, schema: Any) -> Errors:
        if (
            keyword_value
            and isinstance(value, list)
            and len(set(map(_hashable, value))) < len(value)
        ):
            yield ValidationError("an item is repeated")

    def pattern(validator: Any, keyword_value: str, value: Any, schema: Any) -> Errors:
        if isinstance(value, str) and not regex_dialect.search(keyword_value, value):
            yield ValidationError("no match")

    def pattern_properties(validator: Any, keyword_value: Any, value: Any, schema: Any) -> Errors:
        yield from original["patternProperties"](
            validator, _patterns_to_python(keyword_value), value, schema
        )

    def additional_properties(
        validator: Any, keyword_value: Any, value: Any, schema: Any
    ) -> Errors:
        if "patternProperties" in schema:
            schema = schema | {
                "patternProperties": _patterns_to_python(schema["patternProperties"])
            }
        yield from original["additionalProperties"](validator, keyword_value, value, schema)

    def items(validator: Any, keyword_value: Any, value: Any, schema: Any) -> Errors:
        if isinstance(keyword_value, list):
            yield from Draft7Validator.VALIDATORS["items"](validator, keyword_value, value, schema)
        else:
            yield from original["items"](validator, keyword_value, value, schema)

    def additional_items(validator: Any, keyword_value: Any, value: Any, schema: Any) -> Errors:
        if isinstance(schema.get("items"), list):
            check = Draft7Validator.VALIDATORS["additionalItems"]
            yield from check(validator, keyword_value, value, schema)

    def required(validator: Any, keyword_value: Any, value: Any, schema: Any) -> Errors:
        if not isinstance(keyword_value, bool):
            yield from original["required"](validator, keyword_value, value, schema)

    def exclusive(keyword: str, inclusive: str) -> Any:
        def check(validator: Any, keyword_value: Any, value: Any, schema: Any) -> Errors:
            bound = schema.get(inclusive) if keyword_value is True else keyword_value
            if is_number(bound):
                yield from original[keyword](validator, bound, value, schema)

        return check

    def multiple(validator: Any, keyword_value: Any, value: Any, schema: Any) -> Errors:
        # In floating point, 19.99 is not a multiple of 0.01.
        if is_number(value) and (
            abs(value) == math.inf or as_decimal(value) % as_decimal(keyword_value)
        ):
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
        "dependencies": original.get("dependencies", Draft7Validator.VALIDATORS["dependencies"]),
    }
    return validators.extend(draft, {k: v for k, v in replaced.items() if k in original} | added)


def _hashable(value: Any) -> Hashable:
    """Return a key that is equal for values that are equal in JSON, where true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(each)) for key, each in value.items())
    if isinstance(value, list):
        return list, *map(_hashable, value)
    return isinstance(value, bool), value


def _patterns_to_python(by_pattern: dict[str, Any]) -> dict[str, Any]:
    return {
        regex_dialect.to_python_syntax(pattern): schema for pattern, schema in by_pattern.items()
    }
