"""Rewrites a conversation so that gpt-oss's chat template renders all of it.

That template reads one system message and the first call of each turn, takes every result for that
of the latest call, and fails on content beside reasoning or on a result without a call. A message
that it cannot write is passed as a user's, with its real header after `HEADER_MARKER`.
"""

from collections import defaultdict, deque
from itertools import groupby
from typing import Any

from stoker.text.content_parts import plain_text
from stoker.text.events import Content, Reasoning
from stoker.text.harmony.header import CHANNEL, MESSAGE, NAMESPACE
from stoker.text.harmony.parser import HarmonyContinuationParser
from stoker.text.template import REASONING_KEYS, Message
from stoker.text.tool_parsers.tool import to_json

HEADER_MARKER = "\ue000header\ue000"


def adapt_history(messages: list[Message]) -> list[Message]:
    """The messages that give this conversation's prompt, once `restore_headers` is applied."""
    messages = _pair_calls_with_results([_split_channels(message) for message in messages])
    answers = (i for i, m in enumerate(messages) if m["role"] == "assistant" and not _get_call(m))
    last_answer = max(answers, default=-1)
    adapted: list[Message] = []
    names: dict[str, str] = {}  # Of the tools that were called, by call id.
    latest_name = None  # The tool to which the template would attribute a result.
    is_opening = True
    for index, message in enumerate(messages):
        role, text = message["role"], plain_text(message["content"])
        is_opening = is_opening and role == "system"
        if role == "system" and not is_opening:
            message = _with_header("developer", f"# Instructions\n\n{text}")
        elif role == "assistant" and (call := _get_call(message)):
            latest_name = names[message["tool_calls"][0]["id"]] = call["name"]
            if text and (reasoning := message.get("thinking")):
                if index > last_answer:  # Reasoning is dropped once it has led to an answer.
                    adapted.append(_with_header(f"assistant{CHANNEL}analysis", reasoning))
                adapted.append(_with_header(f"assistant{CHANNEL}commentary", text))
                message = _only_call(message["tool_calls"][0])
        elif role == "assistant":
            latest_name = None
        elif role == "tool":
            name = names.get(message["tool_call_id"]) or latest_name or message.get("name", "tool")
            if name != latest_name:
                header = f"{NAMESPACE}{name} to=assistant{CHANNEL}commentary"
                message = _with_header(header, to_json(text))
        elif role not in ("system", "user"):  # Harmony has no other role.
            message = message | {"role": "user"}
        adapted.append(message)
    return adapted


def restore_headers(prompt: str) -> str:
    """Give the messages that were passed as a user's their real headers."""
    return prompt.replace(f"user{MESSAGE}{HEADER_MARKER}", "").replace(HEADER_MARKER, "")


def _with_header(header: str, body: str) -> Message:
    return {"role": "user", "content": f"{HEADER_MARKER}{header}{MESSAGE}{body}"}


def _get_call(message: Message) -> dict[str, Any] | None:
    """The function of a message's only call, if it has one."""
    return message["tool_calls"][0]["function"] if "tool_calls" in message else None


def _only_call(call: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _split_channels(message: Message) -> Message:
    """An assistant's message without Harmony's tags, which the text from `LLM.chat` has."""
    if message["role"] != "assistant":
        return {key: value for key, value in message.items() if key != "tool_calls"}
    reasoning = str(message.get("thinking", ""))
    if CHANNEL in reasoning:
        reasoning = "\n".join(filter(None, _parse_text(reasoning)))
    message = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if CHANNEL in (text := plain_text(message["content"])):
        more_reasoning, message["content"] = _parse_text(text)
        reasoning = reasoning or more_reasoning
    return message | dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)


def _parse_text(text: str) -> tuple[str, str]:
    """The reasoning and the content in a model's output."""
    events = HarmonyContinuationParser({}).extract_tool_calls_streaming(text, is_last=True)
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    return reasoning, "".join(event.text for event in events if isinstance(event, Content))


def _pair_calls_with_results(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, followed by its result, as the model would see them."""
    paired: list[Message] = []
    calls: list[Message] = []  # The latest message, as one for each call.
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            paired += _interleave(calls, list(group))
            calls = []
            continue
        for message in group:
            paired += calls
            calls = _split_calls(message)
            if not calls:
                paired.append(message)
    return paired + calls


def _split_calls(message: Message) -> list[Message]:
    """A message for each call, if there are any. The first keeps the reasoning and the content."""
    messages = []
    for call in message.get("tool_calls", ()):
        given = call.get("function") or call
        function = given | {"name": str(given.get("name")), "arguments": given.get("arguments", {})}
        function.pop("content_type", None)
        messages.append(_only_call(call | {"function": function}))
    if messages:
        messages[0] = message | {"tool_calls": messages[0]["tool_calls"]}
    return messages


def _interleave(calls: list[Message], results: list[Message]) -> list[Message]:
    """Put each result after the call with its id. Results without ids are taken in order."""
    indices = defaultdict[str, deque[int]](deque)
    for index, result in enumerate(results):
        indices[result["tool_call_id"]].append(index)
    unpaired = dict(enumerate(results))
    messages = []
    for call in calls:
        messages.append(call)
        if queue := indices[call["tool_calls"][0]["id"]] or indices[""]:
            messages.append(unpaired.pop(queue.popleft()))
    return [*messages, *unpaired.values()]
