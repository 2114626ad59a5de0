"""`truncation: auto`: dropping the oldest of a conversation, to leave room for an answer.

The opening instructions and the tools always stay. Whole turns go first, a turn being a user's
message and all that answers it. If the last turn is too long by itself, its oldest calls go with
their results, and after that the middle of its longest texts.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec

from stoker.api.chat_prompt import Conversation
from stoker.api.service import Service
from stoker.api.transcript import Part, count_instructions, text_part
from stoker.api.wire import Json, encode
from stoker.engine import checks
from stoker.engine.admission import Admission
from stoker.media.prompt import Illustrated, Illustrator
from stoker.text import placeholders
from stoker.text.conversation import call_arguments
from stoker.text.template import Message

OMITTED = "\n[...]\n"
MAX_DEFAULT_ROOM = 16384
# No prompt has this many bytes of JSON for each token, so a larger one is not even rendered.
_MAX_BYTES_PER_TOKEN = 64
_MIN_TEXT_CHARACTERS = 16


class Truncated(NamedTuple):
    conversation: Conversation
    illustrator: Illustrator | None  # For the images that are left.
    tokens: int


def truncate(
    service: Service,
    admission: Admission,
    conversation: Conversation,
    illustrator: Illustrator | None,
    max_tokens: int | None,
) -> Truncated:
    """Leaves `max_tokens` free if the last turn allows, and otherwise a quarter of the context."""
    max_len, tokenizer = admission.facts.max_len, admission.tokenizer("input")
    if illustrator:
        illustrator = _for_any_subset(illustrator, conversation.messages)

    def with_messages(messages: list[Message]) -> Conversation:
        return msgspec.structs.replace(conversation, messages=messages)

    def count(messages: list[Message]) -> int:
        """Exact up to the context's length."""
        if len(encode(messages)) > _MAX_BYTES_PER_TOKEN * max_len:
            return max_len + 1
        text, total = service.prompter.render(with_messages(messages)), 0
        if illustrator:
            illustrated = illustrator(text)
            tiles = sum(slot is not None for slot in illustrated.slots)
            text, total = illustrated.text, tiles * (illustrated.token.run - 1)
        for ids in tokenizer.encode_in_parts(text, special=False):
            if (total := total + len(ids)) > max_len:
                break
        return total

    default_room = max(1, min(max_len // 4, MAX_DEFAULT_ROOM))
    room = default_room if max_tokens is None else max(1, max_tokens)
    if (tokens := count(conversation.messages)) <= max_len - room:
        return Truncated(conversation, illustrator, tokens)
    kept = _fit(conversation.messages, count, max_len, room, min(room, default_room))
    if kept is None:
        fact = "the prompt is too long even with only the instructions, tools and last turn"
        checks.too_long("input", max_len, fact)
    return Truncated(with_messages(kept), illustrator, count(kept))


def _fit(
    messages: list[Message],
    count: Callable[[list[Message]], int],
    max_len: int,
    room: int,
    least_room: int,
) -> list[Message] | None:
    def leaves(tokens: int) -> Callable[[list[Message]], bool]:
        return lambda candidate: count(candidate) <= max_len - tokens

    opening = count_instructions(messages)
    if opening == len(messages):
        return messages if leaves(1)(messages) else None
    turns = [opening, *_starts(messages, "user", opening + 1)]
    steps = _starts(messages, "assistant", turns[-1]) or [len(messages)]
    question = messages[:opening] + messages[turns[-1] : steps[0]]
    least = question + messages[steps[-1] :]
    free = max_len - count(least)
    if free < least_room:
        # An answer that runs out of room says so, which is better than cutting a text that fits.
        if free >= max(1, least_room // 4):
            return least
        shortened = _shorten(least, opening, leaves(least_room))
        return shortened or (least if free > 0 else None)
    fits = leaves(room if free >= room else least_room)
    if fits(messages[:opening] + messages[turns[-1] :]):
        return _drop_oldest(messages[:opening], messages, turns, fits)
    return _drop_oldest(question, messages, steps, fits)


def _starts(messages: list[Message], role: str, first: int) -> list[int]:
    """From `first` on, where this role's messages are with no result still due."""
    called: dict[str, int] = {}
    answered_at = list(range(len(messages)))  # For a message with calls, its last result.
    for index, message in enumerate(messages):
        called |= {call["id"]: index for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            answered_at[called.get(message["tool_call_id"], index)] = index
    due_until = list(accumulate(answered_at, max))
    return [
        index
        for index in range(first, len(messages))
        if messages[index]["role"] == role and (not index or due_until[index - 1] < index)
    ]


def _drop_oldest(
    head: list[Message],
    messages: list[Message],
    starts: list[int],
    fits: Callable[[list[Message]], bool],
) -> list[Message]:
    """`head`, and the messages from one of `starts` on. The last is known to fit.

    The earliest start that fits would move with every request, and defeat the prefix cache. So of
    the starts that keep at least half as much as it does, this takes the one with the roundest
    number, which stays the same while the conversation grows by several turns.
    """
    if len(starts) == 1 or fits(head + messages[starts[0] :]):
        return head + messages[starts[0] :]
    bytes_before = [0, *accumulate(len(encode(message)) for message in messages)]
    offsets = [bytes_before[start] for start in starts]

    def choice(earliest: int) -> int:
        halfway = (offsets[earliest] + bytes_before[-1]) // 2
        return _roundest(earliest, bisect_right(offsets, halfway) - 1)

    # A binary search for the earliest start that fits, which ends once the choice is certain.
    too_long, fitting = 0, len(starts) - 1
    while choice(too_long + 1) != choice(fitting):
        middle = _roundest(too_long + 1, fitting - 1)
        if fits(head + messages[starts[middle] :]):
            fitting = middle
        else:
            too_long = middle
    return head + messages[starts[choice(fitting)] :]


def _roundest(low: int, high: int) -> int:
    """The number from `low` to `high` that is a multiple of the largest power of two."""
    zeros = ((low - 1) ^ high).bit_length() - 1
    return high >> zeros << zeros


def _shorten(
    messages: list[Message], opening: int, fits: Callable[[list[Message]], bool]
) -> list[Message] | None:
    """Cuts every text after the instructions to one length: the greatest that fits, or nearly."""

    def cut_to(length: int) -> list[Message]:
        return messages[:opening] + [_cut_message(each, length) for each in messages[opening:]]

    fitting = _MIN_TEXT_CHARACTERS
    if not fits(cut_to(fitting)):
        return None
    while fits(cut_to(2 * fitting)):  # This ends, since the uncut messages do not fit.
        fitting *= 2
    for step in (fitting // 2, fitting // 4, fitting // 8):
        if fits(cut_to(fitting + step)):
            fitting += step
    return cut_to(fitting)


def _cut_message(message: Message, length: int) -> Message:
    def cut(text: str) -> str:
        half = length // 2
        return text if len(text) <= length + len(OMITTED) else text[:half] + OMITTED + text[-half:]

    # A part that is a plain string is an image's placeholder.
    parts: Sequence[Part | str] = message["content"]
    content = [part if isinstance(part, str) else text_part(cut(part["text"])) for part in parts]
    reasoning = {"reasoning": cut(message["reasoning"])} if "reasoning" in message else {}
    calls = [_cut_call(call, cut) for call in message.get("tool_calls", ())]
    return message | {"content": content} | reasoning | ({"tool_calls": calls} if calls else {})


def _cut_call(call: Json, cut: Callable[[str], str]) -> Json:
    function = call.get("function", {})
    given = call_arguments(function.get("arguments"))
    kept = {key: cut(value) if isinstance(value, str) else value for key, value in given.items()}
    return call if kept == given else call | {"function": function | {"arguments": kept}}


def _for_any_subset(illustrator: Illustrator, messages: list[Message]) -> Illustrator:
    """An illustrator wants every image placed, so the dropped ones go first and are cut off."""
    total = sum(isinstance(part, str) for message in messages for part in message["content"])

    def illustrate(text: str) -> Illustrated:
        dropped = set(range(total)) - set(placeholders.split(text)[1])
        whole = illustrator("".join(map(placeholders.placeholder, dropped)) + "\0" + text)
        before, _, rest = whole.text.partition("\0")
        return Illustrated(rest, whole.token, whole.slots[before.count(whole.token.text) :])

    return illustrate
