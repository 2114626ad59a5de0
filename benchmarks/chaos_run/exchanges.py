"""Exchanges: what a client does for one answer, and the part of the answer that must not vary."""

import asyncio
import itertools
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from chaos_run.client import ApiServerKilled, BadReply, Client, Json
from tests.support.kv_transfer import PREFILL_PARAMS

RESPONSES = "/v1/responses"

# Identifiers, times, and counts that depend on what is cached.
VARYING_KEYS = {
    *("id", "item_id", "call_id", "previous_response_id", "sequence_number", "cache_salt"),
    *("created", "created_at", "completed_at"),
    *("cached_tokens", "cache_write_tokens", "cache_creation_input_tokens"),
    *("cache_read_input_tokens", "kv_transfer_params"),
}
EVENTS_PER_CONNECTION = 12  # A background response's stream is dropped after this many.
POLL_SECONDS = 0.05
KEEP_ALIVES = {"ping", "response.in_progress"}

_schema_numbers = itertools.count(2)


def stable_part(value: Any) -> Any:
    """A reply without what may vary between two answers to the same request."""
    if isinstance(value, list):
        return [stable_part(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "cache_read_input_tokens" in value:  # Messages count only the other tokens as input.
        cached = value["cache_read_input_tokens"] or 0
        value = value | {"input_tokens": value["input_tokens"] + cached}
    return {key: stable_part(each) for key, each in value.items() if key not in VARYING_KEYS}


def order_events(events: list[Json]) -> list[Json]:
    """A stream's events without keep-alives, and with each choice's together."""
    numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
    if numbers != list(range(len(numbers))):
        raise BadReply(f"Events were lost or repeated: their numbers are {numbers}")
    events = [event for event in events if event.get("type") not in KEEP_ALIVES]
    return sorted(events, key=lambda event: [each["index"] for each in event.get("choices", ())])


async def post(client: Client, route: str, body: Json) -> Any:
    """Send a request, and return its JSON or its stream's events."""
    if not body.get("stream"):
        return await client.ask("POST", route, body)
    async with client.request("POST", route, body) as response:
        return order_events([event async for event in client.events(response)])


async def retrieve(client: Client, route: str) -> Json:
    """Get something that must outlive any API server."""
    while True:
        with suppress(ApiServerKilled):
            return await client.ask("GET", route)


@dataclass
class Exchange:
    """One request and its reply."""

    route: str
    body: Json
    has_grammar: bool = False

    async def run(self, clients: list[Client], extra_fields: Json) -> Any:
        """Return the answer. `extra_fields` go into each request, and must not change it.

        With a second server, that one computes the prompt first, as a router would have it do.
        """
        body = self.body | extra_fields
        if len(clients) == 2:
            limit = "max_output_tokens" if self.route == RESPONSES else "max_tokens"
            fields = {limit: 1, "min_tokens": 0, "stream": False}
            prefill = body | fields | {"kv_transfer_params": PREFILL_PARAMS}
            reply = await post(clients[1], self.route, prefill)
            body["kv_transfer_params"] = reply["kv_transfer_params"]
        return await post(clients[0], self.route, body)


class NewSchema(Exchange):
    """A request whose schema the server has not seen, so that every pool of helpers works on it."""

    async def run(self, clients: list[Client], extra_fields: Json) -> Any:
        schema = self.body["structured_outputs"]["json"] | {"maxProperties": next(_schema_numbers)}
        return await super().run(clients, extra_fields | {"structured_outputs": {"json": schema}})


class ReloadedAdapter(Exchange):
    """A request whose adapter is first loaded again, in place, while others are using it."""

    async def run(self, clients: list[Client], extra_fields: Json) -> Any:
        name = self.body["model"]
        models = (await retrieve(clients[0], "/v1/models"))["data"]
        (path,) = [model["root"] for model in models if model["id"] == name]
        body = {"lora_name": name, "lora_path": path, "load_inplace": True}
        async with clients[0].request("POST", "/v1/load_lora_adapter", body) as response:
            await response.read()
        return await super().run(clients, extra_fields)


class StoredConversation(Exchange):
    """A response that is stored, retrieved and continued."""

    async def run(self, clients: list[Client], extra_fields: Json) -> Any:
        client = clients[0]
        body = self.body | extra_fields | {"store": True}
        first = await post(client, RESPONSES, body | {"stream": False})
        stored = await retrieve(client, f"{RESPONSES}/{first['id']}")
        follow_up = {"previous_response_id": first["id"], "input": "and the train", "store": False}
        return [first, stored, await post(client, RESPONSES, body | follow_up)]


class BackgroundResponse(Exchange):
    """A background response whose stream is dropped, and then polled or picked up again.

    It may be lost with the API server that runs it, but not with one that only serves its events.
    """

    async def run(self, clients: list[Client], extra_fields: Json) -> Any:
        client = clients[0]
        body = self.body | extra_fields | {"background": True, "store": True, "stream": True}
        async with client.request("POST", RESPONSES, body) as response:
            job = client.start_job()
            events = [await anext(client.events(response))]
        route = f"{RESPONSES}/{events[0]['response']['id']}"
        try:
            if self.body["stream"]:
                return await self._follow(client, route, events)
            return await self._poll(client, route)
        except BadReply as error:
            if job.is_api_server_killed and "The API server that ran this" in str(error):
                raise ApiServerKilled from error
            raise

    async def _follow(self, client: Client, route: str, events: list[Json]) -> list[Json]:
        while events[-1]["type"] != "response.completed":
            query = f"?stream=true&starting_after={events[-1]['sequence_number']}"
            with suppress(ApiServerKilled):
                async with client.request("GET", route + query) as response:
                    async for event in client.events(response):
                        events.append(event)
                        if len(events) % EVENTS_PER_CONNECTION == 0:
                            break
        return order_events(events)

    async def _poll(self, client: Client, route: str) -> Json:
        while (response := await retrieve(client, route))["status"] in ("queued", "in_progress"):
            await asyncio.sleep(POLL_SECONDS)
        if response["error"]:
            raise BadReply(f"The response failed: {response['error']}")
        return response
