"""The output item of a call, by the kind of its tool."""

from stoker.api.blocks import Block
from stoker.api.responses.builtin import BUILTINS
from stoker.api.responses.tools import INPUT, SEARCH, Origin
from stoker.api.wire import Json
from stoker.errors import GenerationFailed


def call_fields(origin: Origin, block: Block) -> Json:
    """For any tool but a function the call must be whole. Raises if its item cannot hold it."""
    fields: Json = {"call_id": block.call_id}
    if builtin := BUILTINS.get(origin.kind):
        arguments = block.arguments()
        _check(origin, arguments, builtin.schema)
        return fields | {"type": f"{builtin.name}_call"} | builtin.fields(arguments)
    if origin.kind == SEARCH:
        fields |= {"type": "tool_search_call", "execution": "client"}
        return fields | {"arguments": block.arguments()}
    fields |= {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
    if origin.kind == "function":
        return fields | {"type": "function_call", "arguments": block.text}
    return fields | {"type": "custom_tool_call", "input": _free_text(origin, block.arguments())}


def _free_text(origin: Origin, arguments: Json) -> str:
    """One string under another name can only be the input."""
    only = next(iter(arguments.values())) if len(arguments) == 1 else None
    if not isinstance(text := arguments.get(INPUT, only), str):
        raise _failure(origin, f"{INPUT} is not a string")
    return text


def _check(origin: Origin, arguments: Json, schema: Json) -> None:
    import jsonschema  # Slow to import, and seldom needed.

    if error := next(jsonschema.Draft202012Validator(schema).iter_errors(arguments), None):
        # The error's own message would quote the model's output, which must stay out of the log.
        raise _failure(origin, f"they break the schema's {error.validator!r}")


def _failure(origin: Origin, problem: str) -> GenerationFailed:
    return GenerationFailed(
        f"The model called {origin.function!r} with arguments that it does not take: {problem}.",
        "Send the request again.",
    )
