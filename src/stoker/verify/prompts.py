"""The prompts of a verification. They are fixed, so that two reports can be compared."""

import io
import random
from typing import Any, NamedTuple

from PIL import Image

from stoker.text.template import Message


class Prompt(NamedTuple):
    """A text to complete, or a conversation in the form that transformers' templates take."""

    name: str
    text: str = ""
    messages: tuple[Message, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    image: bytes | None = None  # A PNG file, which goes before the text of the only message.


PLAIN = Prompt(
    "plain",
    "The first railways were built to carry coal from the mines to the nearest river. Horses "
    "pulled the wagons until steam engines became light enough to move their own weight. Within "
    "thirty years, trains connected most of the large cities in the country, and a journey that "
    "had taken several days could be made in an afternoon.",
)
UNUSUAL = Prompt(
    "unusual",
    "  Grüße, naïve café! 蒸汽机车 поезд قطار 🚂👩\u200d🔧 e\u0301 \ufb01\r\n"
    "\tif (x<=10) {\n        return  3.14159e-07;  \n}\n\n\nDON'T pay $1,234,567.89\u00a0 ",
)
CHAT = Prompt(
    "chat",
    messages=(
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is Paris."},
        {"role": "user", "content": "Which river flows through it?\nName its source too."},
    ),
)
SYSTEM = Prompt(
    "system",
    messages=(
        {"role": "system", "content": "You answer in one short sentence."},
        {"role": "user", "content": "Why is the sky blue?"},
    ),
)
_CALL_ID = "a1b2c3d4e"  # Mistral's templates take nine letters and digits.
_CALLED_CITY = "Lisbon"
_CALL = {"name": "get_weather", "arguments": {"city": _CALLED_CITY}}
_CITY = {"type": "string", "description": "The name of a city"}
_TOOL = {
    "name": "get_weather",
    "description": "Get today's weather",
    "parameters": {"type": "object", "properties": {"city": _CITY}, "required": ["city"]},
}
TOOLS = Prompt(
    "tools",
    messages=(
        {"role": "user", "content": "Do I need an umbrella?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
        },
        {"role": "tool", "tool_call_id": _CALL_ID, "content": "Light rain, 12 degrees"},
    ),
    tools=({"type": "function", "function": _TOOL},),
)
# For a template that shows the tools, and leaves it to the client to write out earlier calls.
TOOLS_WITHOUT_CALL = TOOLS._replace(messages=TOOLS.messages[:1])

_TOWNS = ("York", "Lyon", "Turin", "Porto", "Graz", "Malmo", "Ghent", "Basel", "Krakow")
_LOADS = ("coal", "timber", "wheat", "steel", "mail", "apples", "salt", "paper", "wool")
_ENTRIES = (
    "Train {number} left {town} with {count} wagons of {load}.",
    "At {town}, the driver of train {number} waited {count} minutes for a load of {load}.",
    "The price of {load} in {town} rose to {count}, so train {number} was sent there.",
    "Why was train {number} late? It took on {load} at {town}, and then {count} passengers.",
)


def required_texts(prompt: Prompt) -> list[str]:
    """What a template must print of a conversation, if it drops none of it."""
    texts = [line for message in prompt.messages for line in message["content"].splitlines()]
    if prompt.tools:
        texts.append(_CITY["description"])
    if any("tool_calls" in message for message in prompt.messages):
        texts.append(_CALLED_CITY)
    return texts


def make_image_prompt() -> Prompt:
    """A question about a picture that is wide, so that a model which tiles it makes few tiles."""
    size = (256, 64)
    bands = [
        Image.linear_gradient("L").resize(size),
        Image.radial_gradient("L").resize(size),
        Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50),
    ]
    file = io.BytesIO()
    Image.merge("RGB", bands).save(file, "PNG")
    question = {"role": "user", "content": "Describe this picture."}
    return Prompt("image", messages=(question,), image=file.getvalue())


def make_long_text(num_tokens: int) -> str:
    """A text of at least this many tokens, which never repeats itself for long."""
    rng = random.Random(0)
    entries = (
        rng.choice(_ENTRIES).format(
            number=rng.randrange(100, 130),
            town=rng.choice(_TOWNS),
            count=rng.randrange(2, 60),
            load=rng.choice(_LOADS),
        )
        for _ in range(num_tokens // 8 + 1)  # Each has more than 8 words.
    )
    return "\n".join(entries)
