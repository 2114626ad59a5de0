"""How often a model calls tools correctly with Stoker's fallback tool prompt.

That prompt is used when a chat template ignores tools. Each question is asked greedily with
`tool_choice` required and auto. A call is correct if it names the expected tool and has the
expected arguments. The questions and answers are model-written.
"""

import argparse
import asyncio
import json
from collections import Counter
from typing import Any

from own_server import Server, serving

Json = dict[str, Any]


def tool(name: str, description: str, /, **types: str) -> Json:
    properties = {key: {"type": kind} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


PERSON = [tool("final_result", "The final response.", name="string", age="integer")]
PLACE = [tool("final_result", "The final response.", city="string", country="string")]
HOME = [
    tool("get_weather", "Gives the current weather in a city.", city="string"),
    tool("set_timer", "Starts a timer.", minutes="integer"),
    tool("translate", "Translates a text.", text="string", language="string"),
]
SHOP = [
    tool("add_to_cart", "Puts a product in the cart.", product="string", quantity="integer"),
    tool("track_order", "Says where an order is.", order_id="string"),
]
# The tools, the question, and the call that answers it.
CASES = [
    (PERSON, "John is 30", "final_result", {"name": "John", "age": 30}),
    (PERSON, "Extract: Maria, 52 years old.", "final_result", {"name": "Maria", "age": 52}),
    (PERSON, "My son Theo turned 7 today.", "final_result", {"name": "Theo", "age": 7}),
    (PERSON, "Aged 81, Ines still swims.", "final_result", {"name": "Ines", "age": 81}),
    (PLACE, "I live in Lyon, France.", "final_result", {"city": "Lyon", "country": "France"}),
    (PLACE, "We fly to Lima in Peru.", "final_result", {"city": "Lima", "country": "Peru"}),
    (PLACE, "Japan's Osaka is large.", "final_result", {"city": "Osaka", "country": "Japan"}),
    (HOME, "What is the weather in Oslo?", "get_weather", {"city": "Oslo"}),
    (HOME, "Is it raining in Madrid now?", "get_weather", {"city": "Madrid"}),
    (HOME, "Set a timer for 12 minutes.", "set_timer", {"minutes": 12}),
    (HOME, "Wake me in 45 minutes.", "set_timer", {"minutes": 45}),
    (HOME, "Translate cat into German.", "translate", {"text": "cat", "language": "German"}),
    (SHOP, "Add 3 apples to my cart.", "add_to_cart", {"product": "apple", "quantity": 3}),
    (SHOP, "I want to buy two lamps.", "add_to_cart", {"product": "lamp", "quantity": 2}),
    (SHOP, "Where is order A173?", "track_order", {"order_id": "A173"}),
    (SHOP, "Has my order 9042 shipped?", "track_order", {"order_id": "9042"}),
]
NO_CALL = ["Hello!", "Who wrote Hamlet?", "Tell me a joke.", "Thanks, that is all."]


async def ask(server: Server, tools: list[Json], question: str, choice: str) -> Json | None:
    """The reply's message, or None if it ended with an error."""
    body = {"messages": [{"role": "user", "content": question}], "tools": tools}
    body |= {"tool_choice": choice, "parallel_tool_calls": False}
    body |= {"temperature": 0, "max_tokens": 48}
    async with server.session.post("/v1/chat/completions", json=body) as response:
        return (await response.json())["choices"][0]["message"] if response.ok else None


def is_correct(message: Json | None, name: str, arguments: Json) -> bool:
    if not message or not message.get("tool_calls"):
        return False
    called = message["tool_calls"][0]["function"]
    try:
        given = json.loads(called["arguments"])
    except ValueError:  # Cut off.
        return False
    found = (str(value).lower() in str(given.get(key)).lower() for key, value in arguments.items())
    return called["name"] == name and all(found)


async def measure(server: Server) -> dict[str, str]:
    correct: Counter[str] = Counter()

    async def call(choice: str, tools: list[Json], question: str, *expected: Any) -> None:
        message = await ask(server, tools, question, choice)
        if is_correct(message, *expected):
            correct[choice] += 1

    async def chat(question: str) -> None:
        message = await ask(server, HOME, question, "auto")
        if not message or message.get("tool_calls"):
            return
        if message["content"] and "tool_call" not in message["content"]:
            correct["no_call"] += 1

    calls = [call(choice, *case) for choice in ("required", "auto") for case in CASES]
    await asyncio.gather(*calls, *map(chat, NO_CALL))
    counts = {"required": len(CASES), "auto": len(CASES), "no_call": len(NO_CALL)}
    return {kind: f"{correct[kind]}/{count}" for kind, count in counts.items()}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    async with serving(parser.parse_args().model, "--max-model-len", "1024") as server:
        print(json.dumps(await measure(server)))


if __name__ == "__main__":
    asyncio.run(main())
