"""Implements `truncation: auto`, which drops old messages to leave room for an answer.

The opening instructions and the tools always stay. Whole turns go first, a turn being a user's
message and all that answers it. If the last turn is too long by itself, its oldest calls go with
their results, and after that the middle of its longest texts.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec

from stoker import checks
from stoker.api.context import ServingContext
from stoker.api.message_builder import Part, count_instructions, text_part
from stoker.api.wire import Json, encode
from stoker.engine.chat.renderer import Conversation
from stoker.engine.input_processor import InputProcessor
from stoker.multimodal.inputs import ImageInserter, MultiModalPrompt
from stoker.text import placeholders
from stoker.text.conversation import parse_call_arguments
from stoker.text.template import Message

ELLIPSIS = "\n[...]\n"
MAX_DEFAULT_OUTPUT_TOKENS = 16384
# No prompt has this many bytes of JSON for each token, so a larger one is not even rendered.
_MAX_BYTES_PER_TOKEN = 64
_MIN_TEXT_CHARACTERS = 16


class TruncatedConversation(NamedTuple):
    """What is left of a conversation, and the number of tokens in its prompt."""

    conversation: Conversation
    insert_images: ImageInserter | None  # For the images that are left.
    tokens: int


def truncate(
    context: ServingContext,
    input_processor: InputProcessor,
    conversation: Conversation,
    insert_images: ImageInserter | None,
    max_tokens: int | None,
) -> TruncatedConversation:
    """Shorten a conversation until its prompt leaves room for the answer.

    That is `max_tokens` if the last turn allows it, and otherwise a quarter of the context.
    """
    max_len = input_processor.model_info.max_model_len
    tokenizer = input_processor.require_tokenizer("input")
    if insert_images:
        insert_images = _allow_dropped_images(insert_images, conversation.messages)

    def with_messages(messages: list[Message]) -> Conversation:
        return msgspec.structs.replace(conversation, messages=messages)

    def count_tokens(messages: list[Message]) -> int:
        """Count a prompt's tokens. Past the context length the count is only a lower bound."""
        if len(encode(messages)) > _MAX_BYTES_PER_TOKEN * max_len:
            return max_len + 1
        text = context.renderer.render(with_messages(messages))
        total = 0
        if insert_images:
            prompt = insert_images(text)
            text = prompt.text
            runs = [length for item in prompt.items if item for length in item.run_lengths]
            total = sum(runs) - len(runs)  # The text has one token for each run.
        for ids in tokenizer.encode_in_parts(text, special=False):
            if (total := total + len(ids)) > max_len:
                break
        return total

    default_room = max(1, min(max_len // 4, MAX_DEFAULT_OUTPUT_TOKENS))
    room = default_room if max_tokens is None else max(1, max_tokens)
    if (tokens := count_tokens(conversation.messages)) <= max_len - room:
        return TruncatedConversation(conversation, insert_images, tokens)
    kept = _fit_messages(
        conversation.messages, count_tokens, max_len, room, min(room, default_room)
    )
    if kept is None:
        fact = "the prompt is too long even with only the instructions, tools and last turn"
        checks.raise_context_exceeded("input", max_len, fact)
    return TruncatedConversation(with_messages(kept), insert_images, count_tokens(kept))


def _fit_messages(
    messages: list[Message],
    count_tokens: Callable[[list[Message]], int],
    max_len: int,
    room: int,
    min_room: int,
) -> list[Message] | None:
    """Choose the messages to keep, so that `room` tokens are free or at least `min_room`.

    Return None if even the shortest form leaves no token free.
    """

    def leaves_free(tokens: int) -> Callable[[list[Message]], bool]:
        return lambda candidate: count_tokens(candidate) <= max_len - tokens

    num_instructions = count_instructions(messages)
    if num_instructions == len(messages):
        return messages if leaves_free(1)(messages) else None
    turns = [num_instructions, *_cut_points(messages, "user", num_instructions + 1)]
    steps = _cut_points(messages, "assistant", turns[-1]) or [len(messages)]
    question = messages[:num_instructions] + messages[turns[-1] : steps[0]]
    least = question + messages[steps[-1] :]
    free = max_len - count_tokens(least)
    if free < min_room:
        # A short answer reports that it was cut, so it is better than cutting a text that fits.
        if free >= max(1, min_room // 4):
            return least
        shortened = _shorten_texts(least, num_instructions, leaves_free(min_room))
        if shortened:
            return shortened
        return least if free > 0 else None
    fits = leaves_free(room if free >= room else min_room)
    if fits(messages[:num_instructions] + messages[turns[-1] :]):
        return _drop_oldest(messages[:num_instructions], messages, turns, fits)
    return _drop_oldest(question, messages, steps, fits)


def _cut_points(messages: list[Message], role: str, first: int) -> list[int]:
    """Find this role's messages, from index `first` on, at which no call awaits its result."""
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
    """Return `head`, followed by the messages from one of `starts` on. The last is known to fit.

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
    too_long = 0
    fitting = len(starts) - 1
    while choice(too_long + 1) != choice(fitting):
        middle = _roundest(too_long + 1, fitting - 1)
        if fits(head + messages[starts[middle] :]):
            fitting = middle
        else:
            too_long = middle
    return head + messages[starts[choice(fitting)] :]


def _roundest(low: int, high: int) -> int:
    """Return the number from `low` to `high` that is a multiple of the largest power of two."""
    zeros = ((low - 1) ^ high).bit_length() - 1
    return high >> zeros << zeros


def _shorten_texts(
    messages: list[Message], num_instructions: int, fits: Callable[[list[Message]], bool]
) -> list[Message] | None:
    """Cut every text after the instructions to one length, close to the greatest that fits."""

    def cut_to(length: int) -> list[Message]:
        return messages[:num_instructions] + [
            _cut_message(each, length) for each in messages[num_instructions:]
        ]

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
    """Remove the middle of each text in a message that is longer than `length` characters."""

    def cut(text: str) -> str:
        half = length // 2
        return (
            text if len(text) <= length + len(ELLIPSIS) else text[:half] + ELLIPSIS + text[-half:]
        )

    # A part that is a plain string is an image's placeholder.
    parts: Sequence[Part | str] = message["content"]
    content = [part if isinstance(part, str) else text_part(cut(part["text"])) for part in parts]
    result = message | {"content": content}
    if "reasoning" in message:
        result["reasoning"] = cut(message["reasoning"])
    if calls := message.get("tool_calls"):
        result["tool_calls"] = [_cut_call(call, cut) for call in calls]
    return result


def _cut_call(call: Json, cut: Callable[[str], str]) -> Json:
    function = call.get("function", {})
    given = parse_call_arguments(function.get("arguments"))
    kept = {key: cut(value) if isinstance(value, str) else value for key, value in given.items()}
    return call if kept == given else call | {"function": function | {"arguments": kept}}


def _allow_dropped_images(insert_images: ImageInserter, messages: list[Message]) -> ImageInserter:
    """Wrap `insert_images` so that it takes a prompt from which some images were dropped.

    It requires a placeholder for every image, so the dropped ones are put first and then cut off.
    """
    total = sum(isinstance(part, str) for message in messages for part in message["content"])

    def insert(text: str) -> MultiModalPrompt:
        dropped = set(range(total)) - set(placeholders.split(text)[1])
        whole = insert_images("".join(map(placeholders.placeholder, dropped)) + "\0" + text)
        before, _, rest = whole.text.partition("\0")
        items = list(whole.items)
        num_runs = before.count(whole.token.text)
        while num_runs and (item := items.pop(0)):
            num_runs -= len(item.run_lengths)
        return MultiModalPrompt(rest, whole.token, items)

    return insert
