"""Builds the output item for a tool call, whose form depends on the type of the tool."""

from stoker.api.responses.builtin import BUILTINS
from stoker.api.responses.tools import CUSTOM_INPUT, TOOL_SEARCH, ToolOrigin
from stoker.api.streaming.blocks import ContentBlock
from stoker.api.wire import Json
from stoker.errors import GenerationFailed


def call_item_fields(origin: ToolOrigin, block: ContentBlock) -> Json:
    """Return the fields of a call's item, or raise if the item cannot hold its arguments.

    Only a function call may still be incomplete.
    """
    fields: Json = {"call_id": block.call_id}
    if builtin := BUILTINS.get(origin.type):
        arguments = block.parse_arguments()
        _check_arguments(block, arguments, builtin.schema)
        return fields | {"type": f"{builtin.name}_call"} | builtin.item_fields(arguments)
    if origin.type == TOOL_SEARCH:
        fields |= {"type": "tool_search_call", "execution": "client"}
        return fields | {"arguments": block.parse_arguments()}
    fields["name"] = origin.name
    if origin.namespace:
        fields["namespace"] = origin.namespace
    if origin.type == "function":
        return fields | {"type": "function_call", "arguments": block.text}
    return fields | {"type": "custom_tool_call", "input": _custom_input(block)}


def _custom_input(block: ContentBlock) -> str:
    """Get a custom tool's input. A call's only argument is taken for it, whatever its name."""
    arguments = block.parse_arguments()
    only = next(iter(arguments.values())) if len(arguments) == 1 else None
    if not isinstance(text := arguments.get(CUSTOM_INPUT, only), str):
        raise _bad_arguments(block, f"{CUSTOM_INPUT} is not a string")
    return text


def _check_arguments(block: ContentBlock, arguments: Json, schema: Json) -> None:
    import jsonschema  # It is slow to import, and seldom needed.

    if error := next(jsonschema.Draft202012Validator(schema).iter_errors(arguments), None):
        # The error's own message would quote the model's output, which must stay out of the log.
        raise _bad_arguments(block, f"they break the schema's {error.validator!r}")


def _bad_arguments(block: ContentBlock, problem: str) -> GenerationFailed:
    return GenerationFailed(
        f"The model called {block.name!r} with arguments that it does not take: {problem}.",
        "Send the request again.",
    )
