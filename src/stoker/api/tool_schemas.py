"""Shorthands for writing the JSON schemas of the built-in tools."""

from stoker.api.wire import Json


def object_of(required: Json, optional: Json | None = None) -> Json:
    """Return the schema of an object with these properties and no others."""
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
    }


def of_type(kind: str | list[str], description: str = "") -> Json:
    return {"type": kind, "description": description} if description else {"type": kind}


def string(description: str = "") -> Json:
    return of_type("string", description)


def integer(description: str = "") -> Json:
    return of_type("integer", description)


def enum(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


def array(items: Json, description: str = "", length: int | None = None) -> Json:
    """Return the schema of an array, which with `length` has exactly that many items."""
    bounds = {} if length is None else {"minItems": length, "maxItems": length}
    return of_type("array", description) | {"items": items} | bounds
