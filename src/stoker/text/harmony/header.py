"""Harmony's tags, and the header with which each message begins.

A message is `<|start|>ROLE<|channel|>CHANNEL<|message|>BODY<|end|>`. A call has `to=functions.NAME`
before or after its channel, and ends with `<|call|>`. The answer ends with `<|return|>`.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

import regex

from stoker.text.scanner import Parsing, Scanner

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
TURN_END_TAGS = (RETURN, CALL)  # These stop generation, and END does not.
END_TAGS = (END, *TURN_END_TAGS)
TAGS = (START, CHANNEL, CONSTRAIN, MESSAGE, *END_TAGS)

NAMESPACE = "functions."
ASSISTANT_START = f"{START}assistant"

# Where a prompt leaves off: after ASSISTANT_START, after a whole message, or within a body.
PromptEnd = Literal["header", "message", "body"]

_MAX_FIELD_CHARACTERS = 320  # Enough for a channel, a tool's name and a content type.
_HEADER_START = regex.compile(
    rf"\s{{0,8}}+(?:to=|assistant|{'|'.join(map(regex.escape, (START, CHANNEL)))})"
)
_CHANNEL_NAME = re.compile(r"\s*(analysis|commentary|final)")
_RECIPIENT = re.compile(r"to=\s*|(?=functions\.)")
_FIELDS = re.compile(
    r"\s*(assistant)?\s*(analysis|commentary|final)?\s*((to=|functions\.)\S*)?\s*(json\b)?\s*"
)


@dataclass
class Header:
    """What a message's header says. A model may leave out any part of it."""

    is_assistant: bool = True  # False: the model went on to write another role's message.
    channel: str = ""  # Empty if the header names none of the three.
    recipients: list[str] = field(default_factory=list)  # Each with any words that follow it.
    body_start: str = ""  # Text that was read in search of a missing MESSAGE tag.
    is_cut: bool = False  # The output ends within the header.

    @property
    def is_reasoning(self) -> bool:
        return self.channel == "analysis" or not self.is_assistant


def find_prompt_end(prompt: str) -> PromptEnd:
    if prompt.endswith(ASSISTANT_START):
        return "header"
    return "message" if prompt.endswith(END_TAGS) else "body"


def read_header(scanner: Scanner) -> Parsing[Header | None]:
    """Read a header through its MESSAGE tag. Returns None, having read nothing, if none is next."""
    if not (yield from scanner.peek_pattern(_HEADER_START, allow_cut=True)):
        return None
    header = Header()
    tag = ""
    while True:
        text = yield from _read_field(scanner)
        _apply_field(header, tag, text)
        next_tag = yield from scanner.read_tag(START, CHANNEL, CONSTRAIN, MESSAGE)
        if next_tag == MESSAGE:
            return header
        if not next_tag:
            break
        tag = next_tag
    following = yield from scanner.peek()
    header.is_cut = not following
    if not (tag or header.recipients):  # It was ordinary text after all.
        header.body_start = text
    elif not (header.recipients and following == "{"):
        fields = _FIELDS.match(text)
        header.body_start = text[fields.end() if fields else 0 :]
    header.is_assistant = True  # Without MESSAGE, the words after START are no role.
    return header


def _read_field(scanner: Scanner) -> Parsing[str]:
    """Read up to the next tag, or to what must be a body: a JSON object, or a long text."""
    characters: list[str] = []
    while len(characters) < _MAX_FIELD_CHARACTERS:
        character = yield from scanner.peek()
        if character in ("", "{") or (character == "<" and (yield from scanner.peek_tag(*TAGS))):
            break
        characters.append((yield from scanner.read_tag(character)))
    return "".join(characters)


def _apply_field(header: Header, tag: str, text: str) -> None:
    """Take in the text that follows a tag."""
    if tag == START:
        header.is_assistant = not text.strip() or text.lstrip().startswith(("assistant", "to="))
    if tag == CHANNEL and (channel := _CHANNEL_NAME.match(text)):
        header.channel = channel[1]
    if recipient := _RECIPIENT.search(text):
        header.recipients.append(text[recipient.end() :].strip())
