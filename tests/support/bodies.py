"""Random request bodies for each route, with values that are costly for their size."""

import json
import random
from functools import cache

from msgspec import inspect
from PIL import Image

from stoker.api.anthropic import protocol as anthropic
from stoker.api.openai import chat, completions, tokens
from stoker.api.responses import protocol as responses
from tests.support.images import data_url, encoded

MAX_BYTES = 20_000
HELLO = [{"role": "user", "content": "hello"}]
# The conversation fields of these two protocols, for which `BodyGenerator._field` has values.
_RESPONSES = ["input", "instructions", "tools", "tool_choice", "reasoning", "metadata"]
_MESSAGES = ["messages", "system", "tools", "tool_choice", "thinking", "chat_template_kwargs"]
BATCH = "/v1/chat/completions/batch"
# For each route: a valid body, its request types, and the names of its further fields.
SCHEMAS = {
    "/v1/completions": ({"prompt": "hello"}, [completions.CompletionRequest], []),
    "/v1/chat/completions": ({"messages": HELLO}, [chat.ChatCompletionRequest], []),
    BATCH: ({"messages": [HELLO] * 200}, [chat.ChatCompletionRequest], []),
    "/v1/responses": ({"input": "hello"}, [responses.ResponsesRequest], _RESPONSES),
    "/v1/responses/input_tokens": ({"input": "hello"}, [], _RESPONSES),
    "/v1/messages": ({"messages": HELLO}, [anthropic.MessagesRequest], _MESSAGES),
    "/v1/messages/count_tokens": ({"messages": HELLO}, [], _MESSAGES),
    "/tokenize": ({"messages": HELLO}, [tokens.TokenizeRequest], []),
    "/detokenize": ({"tokens": [1]}, [tokens.DetokenizeRequest], []),
}
# Those that multiply another field's cost, or that hold most of a body, are chosen more often.
_OFTEN = ["n", "echo", "prompt", "messages", "input", "tools", "tool_choice", "response_format"]
_NUMBERS = [1, 1, 2, 2, 5, 20, 128, 1024, 1024, 0, -1, 10**8, 2**63]
_TEXTS = ["a", " ", "steam ", "😀", "\\", "\n", "{{", "<start_of_image>", "</s>", "9", "\x00"]
_PATTERNS = ["(a|b)*a(a|b){22}", "((a{50}){50}){50}", "(a*)*b", r"\w{900}", "a"]


@cache
def _image(kind, width, height):
    return data_url(encoded(Image.new("L" if kind == "JPEG" else "1", (width, height)), kind))


def _size(value):
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


class BodyGenerator:
    """Generates bodies for one route from its request types, reproducibly from a seed."""

    def __init__(self, route, seed):
        self._route = route
        self._random = random.Random(f"{route} {seed}")
        self._base, kinds, names = SCHEMAS[route]
        self._fields = dict.fromkeys(names, inspect.AnyType())
        self._fields |= {f.name: f.type for kind in kinds for f in inspect.type_info(kind).fields}

    def generate(self):
        """Generate a body of fewer than MAX_BYTES."""
        while True:
            often = [name for name in _OFTEN if name in self._fields]
            names = {self._pick(*self._fields) for _ in range(self._pick(1, 1, 2, 3))}
            names |= {name for name in often if self._random.random() < 0.3}
            if "tool_choice" in names:
                names.add("tools")
            if self._route in ("/v1/responses", "/v1/messages", BATCH):  # They have one choice.
                names.discard("n")
            truncation = {"truncate_prompt_tokens": self._pick(-1, -1, 4, None)}
            body = self._base | truncation | {"max_tokens": 2}
            room = MAX_BYTES - 500
            if self._route == BATCH:
                room -= _size(self._base)
            for name in self._random.sample(sorted(names), len(names)):
                body[name] = self._field(name, self._fields[name], room // self._pick(1, 1, 2, 9))
                room = max(100, room - _size(body[name]))
            if _size(body) < MAX_BYTES:
                return json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()

    def _pick(self, *choices):
        return self._random.choice(choices)

    def _repeat(self, item, room):
        most = max(1, room // (_size(item) + 1))
        return [item] * min(most, self._pick(1, 32, 64, 128, 1024, most, most))

    def _text(self, room):
        return "".join(self._repeat(self._pick(*_TEXTS), 2 * room // self._pick(1, 20)))

    def _field(self, name, kind, room):
        """Generate a value for a field, of about `room` bytes at most."""
        if self._random.random() < 0.05:
            return self._junk(room)
        schema = self._schema(room)
        text_format = {"format": {"type": "json_schema", "schema": schema}}
        match name:
            case "prompt":
                token = {"text": "a", "id": 64, "run": 10**8}
                internal = {"text": "a.", "token": token, "slots": [{"digest": "", "pixels": ""}]}
                item = self._pick(5, "a", [5], self._text(room // 9), internal)
                return self._pick(self._text(room), self._repeat(item, room))
            case "messages" if self._route == BATCH:
                return self._repeat(self._conversation(room // self._pick(1, 20, 500)), room)
            case "messages" | "input":
                return self._conversation(room)
            case "reasoning" | "thinking":
                return {"effort": "high", "type": "enabled"}
            case "system" | "instructions":
                return self._text(room)
            case "tools" | "functions":
                return self._tools(name, room)
            case "tool_choice":
                return {"type": "any"} if "messages" in self._route else "required"
            case "response_format":
                return {"type": "json_schema", "json_schema": {"schema": schema}}
            case "text" | "output_config":
                return text_format
            case "json" | "guided_json":
                return schema
            case "regex" | "guided_regex" | "whitespace_pattern":
                return self._pick(*_PATTERNS)
            case "grammar" | "guided_grammar":
                rules = (f"r{i}: r{i + 1} r{i + 1}\n" for i in range(room // 20))
                return f'start: r0\n{"".join(rules)}r{room // 20}: "a"'
            case "logit_bias":
                return {str(token): 1 for token in range(min(500, room // 9))}
            case "mm_processor_kwargs":
                crops = {"pan_and_scan_max_num_crops": self._pick(*_NUMBERS)}
                return {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 1} | crops
        return self._value(kind, room)

    def _value(self, kind, room):
        """Generate a value of a msgspec type."""
        match kind:
            case inspect.UnionType(types=types):
                return self._value(self._pick(*types), room)
            case inspect.BoolType():
                return True
            case inspect.IntType():
                return self._pick(*_NUMBERS)
            case inspect.FloatType():
                return self._pick(0.5, 1, 1e-300, 1e300)
            case inspect.StrType():
                return self._text(room)
            case inspect.LiteralType(values=values):
                return self._pick(*values)
            case inspect.NoneType():
                return None
            case inspect.ListType(item_type=item):
                return self._repeat(self._value(item, room // self._pick(1, 20, 500)), room)
            case inspect.StructType(fields=fields):
                field = self._pick(*fields)
                return {field.name: self._field(field.name, field.type, room)}
        return {"a": self._junk(room)}

    def _junk(self, room):
        """Generate a long or deeply nested value of no particular type."""
        value = self._repeat(self._pick(1, [], {}, "a"), room - 700)
        for _ in range(self._pick(0, 3, 110)):
            value = self._pick([value], {"a": value})
        return value

    def _schema(self, room):
        """Generate a JSON schema that is costly to compile."""

        def ref(name):
            return {"$ref": f"#/$defs/{name}"}

        count = max(1, room // 90)
        word = self._pick("anyOf", "allOf", "oneOf")
        nested = {"type": "string"}
        for _ in range(min(count, 55)):
            nested = {"type": "object", "properties": {"a": nested}, "required": ["a"]}
        doubling = {f"d{i}": {word: [ref(f"d{i + 1}")] * 2} for i in range(count)}
        definitions = self._pick(
            {"d0": ref("d0") | {"enum": list(range(room // 6))}},
            {"d0": {word: self._repeat(ref("d0"), room // 2)}},
            doubling | {f"d{count}": {"type": "string"}},
            {"d0": nested},
            {"d0": {"type": "array", "minItems": 10**8, "default": self._junk(room // 2)}},
            {"d0": {"type": "string", "pattern": self._pick(*_PATTERNS)}},
        )
        spare = max(1, (room - _size(definitions)) // 30)
        properties = {f"p{i}": ref("d0") for i in range(self._pick(1, spare))}
        return {"type": "object", "properties": properties, "$defs": definitions}

    def _tools(self, field, room):
        count = max(1, min(self._pick(1, 1, 8, 300), room // 60))
        schema = self._schema(room // count - 70) if room // count > 300 else {}
        key = "input_schema" if "messages" in self._route else "parameters"
        strict = self._pick(True, False)
        tools = [{"name": f"f{i}", key: schema, "strict": strict} for i in range(count)]
        wrapped = field == "tools" and self._route in ("/v1/chat/completions", BATCH, "/tokenize")
        return [{"function": tool} for tool in tools] if wrapped else tools

    def _conversation(self, room):
        sides = self._pick((1, 1), (8192, 8192), (1, 30000), (4000, 30), (2000, 2000))
        url = _image(self._pick("PNG", "GIF", "WEBP") if max(sides) < 5000 else "PNG", *sides)
        image = {"type": "image_url", "image_url": {"url": url}}
        call = {"role": "assistant", "tool_calls": self._repeat({"function": {}}, room // 2)}
        if "responses" in self._route:
            image = {"type": "input_image", "image_url": url}
            call = {"type": "function_call", "call_id": "", "name": "f"}
        elif "messages" in self._route:
            image = {"type": "image", "source": {"type": "url", "url": url}}
            use = {"type": "tool_use", "id": "", "name": "f", "input": self._junk(room // 2)}
            call = {"role": "assistant", "content": [use]}
        turn = {"role": self._pick("user", "assistant", "system"), "content": ""}
        return self._pick(
            [{"role": self._pick("user", "assistant"), "content": self._text(room)}],
            [{"role": "user", "content": self._repeat(image, room)}],
            [*HELLO, *self._repeat(call, room)],
            [*HELLO, *self._repeat(turn, room)],
        )
