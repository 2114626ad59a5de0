"""Builds the OpenAPI document from the table of routes and the structs that parse the requests.

Replies are written as plain dictionaries, so the document gives only their media types.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from stoker import __version__
from stoker.api.endpoint import BodyTypes, Endpoint
from stoker.api.nested import ANY_TYPE, LOCATION_KEY, RAW_KEY, TAG_KEY
from stoker.api.wire import Json

_REF_TEMPLATE = "#/components/schemas/{name}"
_NULL = {"type": "null"}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def build_openapi(
    routes: Mapping[str, Mapping[str, Endpoint]],
    open_paths: Collection[str],
    root_path: str,
    has_api_key: bool,
) -> Json:
    """Describe every public endpoint in an OpenAPI 3.1 document."""
    endpoints = [endpoint for methods in routes.values() for endpoint in methods.values()]
    structs = [struct for endpoint in endpoints for body in endpoint.bodies for struct in body]
    refs, schemas = msgspec.json.schema_components(structs, ref_template=_REF_TEMPLATE)
    ref_by_struct = dict(zip(structs, refs, strict=True))
    paths: Json = {}
    for path, methods in routes.items():
        for method, endpoint in methods.items():
            if endpoint.summary is None:
                continue
            operation = _describe_operation(path, endpoint, ref_by_struct)
            if has_api_key and path not in open_paths:
                operation["security"] = [{name: []} for name in _SECURITY_SCHEMES]
            paths.setdefault(path, {})[method.lower()] = operation
    document: Json = {
        "openapi": "3.1.0",
        "info": {"title": "Stoker", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": {name: _as_sent(schema, schemas) for name, schema in schemas.items()},
            "securitySchemes": _SECURITY_SCHEMES,
        },
    }
    if prefix := root_path.strip("/"):
        document["servers"] = [{"url": f"/{prefix}"}]
    return document


def _describe_operation(path: str, endpoint: Endpoint, ref_by_struct: Mapping[Any, Json]) -> Json:
    success: Json = {"description": "Success."}
    if endpoint.media_types:
        success["content"] = {media_type: {} for media_type in endpoint.media_types}
    operation: Json = {
        "summary": endpoint.summary,
        "responses": {"200": success, "default": {"description": "An error."}},
    }
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", path)
    ]
    if endpoint.query:
        (query,) = msgspec.json.schema_components([endpoint.query])[1].values()
        for name, schema in query["properties"].items():
            parameters.append({"name": name, "in": "query", "schema": schema})
    if parameters:
        operation["parameters"] = parameters

    def describe_body(body: BodyTypes) -> Json:
        return _join_schemas("allOf", [ref_by_struct[struct] for struct in body])

    if endpoint.bodies:
        schema = _join_schemas("anyOf", [describe_body(body) for body in endpoint.bodies])
        content = {"application/json": {"schema": schema}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _join_schemas(keyword: str, schemas: list[Json]) -> Json:
    return schemas[0] if len(schemas) == 1 else {keyword: schemas}


def _as_sent(schema: Json, schemas: Mapping[str, Json]) -> Json:
    """Turn the schema of a struct into that of the JSON that a client sends for it.

    This undoes what `parse_fields` and `parse_nested` do before msgspec sees a body.
    """
    properties = {
        name: _without_discriminators(member)
        for name, member in schema["properties"].items()
        if name not in (TAG_KEY, LOCATION_KEY, RAW_KEY)
    }
    required = [
        name
        for name in schema["required"]
        if name in properties and not _is_nested_object(properties[name], schemas)
    ]
    if TAG_KEY in schema["properties"]:
        (tag,) = schema["properties"][TAG_KEY]["enum"]
        properties["type"] = {"type": "string", "pattern": f"^({tag})$"}
        if not re.fullmatch(tag, ""):
            required.append("type")
    for name, member in properties.items():
        if name not in required:
            properties[name] = _nullable(member)
    return schema | {"properties": properties, "required": required}


def _is_nested_object(schema: Json, schemas: Mapping[str, Json]) -> bool:
    """Whether a field takes a `Nested` struct, and so is read as an empty object if absent."""
    if "$ref" in schema:
        return LOCATION_KEY in schemas[schema["$ref"].rpartition("/")[2]]["properties"]
    return any(_is_nested_object(member, schemas) for member in schema.get("anyOf", ()))


def _without_discriminators(schema: Json) -> Json:
    """Rewrite the tagged unions in a field's schema, whose members a client tells by `type`."""
    if "items" in schema:
        return schema | {"items": _without_discriminators(schema["items"])}
    if "discriminator" in schema:
        ref_by_tag = schema["discriminator"]["mapping"]
        known = "|".join(tag for tag in ref_by_tag if tag != ANY_TYPE)
        members: list[Json] = []
        for tag, ref in ref_by_tag.items():
            members.append({"$ref": ref})
            if tag == ANY_TYPE:  # It must not take a malformed object of a known type.
                known_type = {"type": "string", "pattern": f"^({known})$"}
                members[-1]["properties"] = {"type": {"not": known_type}}
                if re.fullmatch(known, ""):
                    members[-1]["required"] = ["type"]
        others = {key: value for key, value in schema.items() if key != "discriminator"}
        return others | {"anyOf": members}
    if "anyOf" in schema:
        return schema | {"anyOf": [_without_discriminators(each) for each in schema["anyOf"]]}
    return schema


def _nullable(schema: Json) -> Json:
    """Let an optional field be null, which counts as absent."""
    if "anyOf" in schema:
        members = [member for member in schema["anyOf"] if member != _NULL]
        return schema | {"anyOf": [*members, _NULL]}
    constraints = {key: value for key, value in schema.items() if key != "default"}
    if not constraints:
        return schema
    nullable: Json = {"anyOf": [constraints, _NULL]}
    if "default" in schema:
        nullable["default"] = schema["default"]
    return nullable
