"""Whether sampled replies under varied schemas finish and validate, and what a grammar costs.

Each schema comes from a pydantic model, which also validates the reply. The script exits with 1 if
fewer than nine in ten finish, or if one that finished is not valid.
"""

import argparse
import asyncio
import datetime
import json
import statistics
import sys
import time
import uuid
from enum import Enum
from typing import Annotated, Any, Literal

from own_server import Server, serving
from pydantic import BaseModel, ConfigDict, Field, ValidationError

Json = dict[str, Any]

STREAMS = 16
COST_TOKENS = 128


# These classes have no docstrings, since pydantic would put them in the schemas.
class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Person(Strict):
    name: str
    age: int
    city: str


class Mood(Enum):
    POSITIVE = "positive"
    NEGATIVE = "negative"


class Review(Strict):
    mood: Mood
    stars: int = Field(ge=1, le=5)
    summary: str | None


class Item(Strict):
    product: str
    quantity: int = Field(gt=0, multiple_of=5)
    price: float = Field(ge=0, lt=1000)


class Order(Strict):
    id: uuid.UUID
    items: list[Item] = Field(min_length=1, max_length=3)


class Meeting(Strict):
    title: str = Field(min_length=3, max_length=40)
    day: datetime.date
    online: bool = False


class Contact(Strict):
    phone: str = Field(pattern=r"^\d{3}-\d{4}$")
    country: str = Field(pattern=r"^[A-Z]{2}$")


class Circle(Strict):
    kind: Literal["circle"]
    radius: float


class Square(Strict):
    kind: Literal["square"]
    corner: tuple[int, int]


class Drawing(Strict):
    shape: Annotated[Circle | Square, Field(discriminator="kind")]


class Folder(Strict):
    name: str
    directories: list["Folder"] = Field(max_length=2)


class Recipe(Strict):
    dish: str
    ingredients: list[str]


class Scoreboard(Strict):
    points: dict[str, int]


class Weather(BaseModel):  # It allows more properties.
    place: str
    degrees: float
    unit: Literal["celsius", "fahrenheit"]


class Crowd(Strict):
    people: list[Person] = Field(min_length=50)  # Never finished within COST_TOKENS.


MODELS: list[type[BaseModel]] = [
    Person,
    Review,
    Order,
    Meeting,
    Contact,
    Drawing,
    Folder,
    Recipe,
    Scoreboard,
    Weather,
]


def make_request(
    model: type[BaseModel], seed: int, max_tokens: int, temperature: float = 0.7
) -> Json:
    text = f"Make up one short example of a {model.__name__.lower()}, as JSON with the keys "
    named = {"name": model.__name__, "schema": model.model_json_schema()}
    return {
        "messages": [{"role": "user", "content": f"{text}{', '.join(model.model_fields)}."}],
        "response_format": {"type": "json_schema", "json_schema": named},
        "temperature": temperature,
        "seed": seed,
        "max_tokens": max_tokens,
    }


async def send_all(server: Server, bodies: list[Json]) -> list[Json]:
    slots = asyncio.Semaphore(STREAMS)

    async def send(body: Json) -> Json:
        async with slots, server.session.post("/v1/chat/completions", json=body) as response:
            if response.status != 200:
                raise SystemExit(await response.text())
            return dict(await response.json())

    return await asyncio.gather(*map(send, bodies))


async def measure_validity(server: Server, count: int, temperature: float) -> Json:
    """Count the replies that finish, and list those that are unfinished or invalid."""
    models = [MODELS[i % len(MODELS)] for i in range(count)]
    replies = await send_all(
        server, [make_request(m, i, 400, temperature) for i, m in enumerate(models)]
    )
    unfinished, invalid = [], []
    for model, reply in zip(models, replies, strict=True):
        (choice,) = reply["choices"]
        if choice["finish_reason"] != "stop":
            unfinished.append(model.__name__)
            continue
        try:
            model.model_validate_json(choice["message"]["content"])
        except ValidationError:
            invalid.append(choice["message"]["content"])
    finished = count - len(unfinished)
    return {"replies": count, "finished": finished, "unfinished": unfinished, "invalid": invalid}


async def measure_cost(server: Server, rounds: int) -> Json:
    """Compare throughput with a schema and without, on the same prompts and token counts."""

    async def seconds(bodies: list[Json]) -> float:
        start = time.perf_counter()
        replies = await send_all(server, bodies)
        assert {reply["usage"]["completion_tokens"] for reply in replies} == {COST_TOKENS}
        return time.perf_counter() - start

    pairs = []
    for first in range(0, (rounds + 1) * STREAMS, STREAMS):
        constrained = [make_request(Crowd, first + i, COST_TOKENS) for i in range(STREAMS)]
        free = [body | {"response_format": None, "ignore_eos": True} for body in constrained]
        pairs.append((await seconds(free), await seconds(constrained)))
    del pairs[0]  # A warm-up: it starts the grammar matchers and fills the prefix cache.
    speeds = [round(STREAMS * COST_TOKENS / statistics.median(s)) for s in zip(*pairs, strict=True)]
    costs = sorted(round(100 * (constrained / free - 1), 1) for free, constrained in pairs)
    return {
        "free_tokens_per_second": speeds[0],
        "constrained_tokens_per_second": speeds[1],
        "cost_percent": statistics.median(costs),
        "cost_percent_by_round": costs,
    }


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--replies", type=int, default=200)
    parser.add_argument("--temperature", type=float, default=0.7, help="for those replies")
    parser.add_argument("--rounds", type=int, default=5, help="rounds of measuring the cost")
    options = parser.parse_args()
    async with serving(options.model, "--max-model-len", "2048") as server:
        result = await measure_validity(server, options.replies, options.temperature)
        if options.rounds:
            result |= await measure_cost(server, options.rounds)
    print(json.dumps(result, indent=1))
    failed = result["invalid"] or result["finished"] < 0.9 * options.replies
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
