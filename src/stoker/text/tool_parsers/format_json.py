"""Tool parsers for a `CallFormat` whose arguments are JSON."""

from typing import ClassVar

from stoker.text.markers import fill_slots, has_letters, peek_marker, read_marker
from stoker.text.scanner import Parsing
from stoker.text.tool_parsers.call_format import JsonObject, NameAndJson
from stoker.text.tool_parsers.format_base import FormatToolParser, build_marker
from stoker.text.tool_parsers.json_parsers import JsonToolParser
from stoker.text.tool_parsers.json_repair import stream_json_value
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.tool import Tool, to_json


class _JsonFormatParser(FormatToolParser, JsonToolParser):
    """The base of parsers whose calls end with a closing brace."""

    def end_after_json(self) -> Parsing[bool]:
        """End the call and return True, unless the model closed the object too early."""
        call_end = self.call_format.call_end
        if not (call_end.strip() and (yield from peek_marker(self.scanner, call_end))):
            while (yield from read_marker(self.scanner, "}")):
                pass
            for more_arguments in (', "{key}":', ", '{key}':"):
                if (yield from peek_marker(self.scanner, more_arguments)):
                    return False
        self.end_call()
        yield from self.read_call_end()
        return True


class JsonObjectParser(_JsonFormatParser):
    """Parses calls that are each a `JsonObject`."""

    body: ClassVar[JsonObject]
    body_start = "{"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name_key = cls.body.name_key
        cls.arguments_key = cls.body.arguments_key
        cls.metadata_keys = cls.body.other_keys

    def parse_call(self) -> Parsing[bool]:
        yield from self.scanner.read_space()
        return (yield from self.parse_object()) and (yield from self.end_after_json())

    @classmethod
    def build_body_grammar(cls, lark: LarkBuilder, tool: Tool) -> tuple[str, str]:
        layout = fill_slots(cls.body.layout, name=to_json(tool.name)[1:-1])
        head, _, tail = layout.rpartition("{arguments}")
        end = build_marker(lark, tail + cls.call_format.call_end, name=tool.name)
        return head, f"{lark.arguments(tool)} {end}"


class NameAndJsonParser(_JsonFormatParser):
    """Parses calls that are each a `NameAndJson`."""

    body: ClassVar[NameAndJson]

    def parse_call(self) -> Parsing[bool]:
        no_arguments = self.call_format.no_arguments
        endings = [end + "{" for end in (self.body.name_end, *self.body.other_name_ends)]
        if no_arguments is None and has_letters(self.call_format.call_end):
            no_arguments = self.body.name_end + self.call_format.call_end
        if no_arguments is not None:
            endings.append(no_arguments)
        name, ending = yield from self.read_name(endings)
        if not name:
            return False
        self.start_call(name)
        if ending == no_arguments:
            self.end_call("{}")
            return (yield from read_marker(self.scanner, ending))
        yield from read_marker(self.scanner, ending.removesuffix("{"))
        if not (
            yield from stream_json_value(self.scanner, self.emit_arguments, self.is_at_call_end)
        ):
            return False
        return (yield from self.end_after_json())

    @classmethod
    def build_body_grammar(cls, lark: LarkBuilder, tool: Tool) -> tuple[str, str]:
        end = build_marker(lark, cls.call_format.call_end, name=tool.name)
        return tool.name + cls.body.name_end, f"{lark.arguments(tool)} {end}"
