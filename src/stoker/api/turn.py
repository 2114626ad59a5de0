"""An assistant's turn, whatever the protocol: a conversation goes in, and events come out."""

import json
from collections.abc import Iterable
from typing import Any

from stoker.api.chat_prompt import Conversation, Prompt
from stoker.api.service import Service
from stoker.engine.admission import Admission
from stoker.engine.request import Constraint, Delta, Options, Request, Thinking
from stoker.media.prompt import Illustrator
from stoker.text.calls.format import CallFormat
from stoker.text.calls.lark import Lark
from stoker.text.calls.schemas import Schema
from stoker.text.events import Arguments, CallEnd, CallStart, Content, Event, Finish, Reasoning
from stoker.text.reasoning import CLOSING, OPENING, ReasoningParser


class Turn:
    """An admitted job, with a reader for each choice. Make it off the event loop."""

    def __init__(
        self,
        service: Service,
        admission: Admission,
        conversation: Conversation,
        options: Options,
        illustrator: Illustrator | None = None,
        constraint: Constraint | None = None,
        **fields: Any,
    ) -> None:
        """A `constraint` on the answer replaces the options' own. `fields` are a `Request`'s."""
        fields.setdefault("add_special_tokens", False)
        fields.setdefault("prompt_field", "messages")
        tokenizer = admission.tokenizer(fields["prompt_field"])
        self.prompt = prompt = service.prompter.prompt(conversation)
        illustrated = illustrator(prompt.text) if illustrator else None
        self.text = illustrated.text if illustrated else prompt.text
        call_tags = tokenizer.tag_ids(prompt.calls.tags if prompt.offer.tools else ())
        think_tags = tokenizer.tag_ids((OPENING, CLOSING))
        reasoning_tags = think_tags if prompt.reasoning else {}
        answer = constraint or options.constraint()
        request = Request(
            prompts=[illustrated or prompt.text],
            options=options,
            constraint=_constraint(prompt, Lark(call_tags), answer, think_tags.values()),
            thinking=Thinking(OPENING, CLOSING, opened=True) if prompt.reasoning else None,
            **fields,
        )
        self.job = admission.admit(request)
        self.job.tag_ids = frozenset((call_tags | reasoning_tags).values())
        parser = prompt.calls.factory(prompt.offer.tools) if prompt.offer.tools else None
        self.readers = [Reader(prompt, parser() if parser else None) for _ in range(options.n)]

    @property
    def reasoning_tokens(self) -> int:
        return sum(reader.reasoning_tokens for reader in self.readers)

    def read(self, delta: Delta) -> list[Event]:
        return self.readers[delta.index].read(delta)


class Reader:
    """Turns one choice's deltas into events, of which the last is a `Finish`."""

    def __init__(self, prompt: Prompt, calls: CallFormat | None) -> None:
        offer, style = prompt.offer, prompt.reasoning
        self.reasoning_tokens = 0
        self._calls = calls
        interruptions = style.interruptions if style and offer.tools else ()
        self._reasoning = ReasoningParser(interruptions) if style else None
        self._parallel = offer.parallel
        self._called = False

    @property
    def reasoning(self) -> bool:
        """Whether the next token will count as reasoning."""
        return self._reasoning is not None and self._reasoning.inside

    def read(self, delta: Delta) -> list[Event]:
        text, reason, last = delta.text, delta.finish_reason, delta.finish_reason is not None
        events: list[Event] = []
        if self._reasoning:
            self.reasoning_tokens += self.reasoning
            thought, text = self._reasoning.push(text, last)
            if thought:
                events.append(Reasoning(thought))
        if self._calls:
            events += filter(self._wanted, self._calls.push(text, last))
        elif text:
            events.append(Content(text))
        if reason:
            called = self._called and reason == "stop"
            events.append(Finish("tool_calls" if called else reason, delta.stop_reason))
        return events

    def _wanted(self, event: Event) -> bool:
        if not isinstance(event, CallStart | Arguments | CallEnd):
            return True
        if event.index and not self._parallel:
            return False
        self._called = isinstance(event, CallEnd)
        return True


def _constraint(
    prompt: Prompt, lark: Lark, answer: Constraint | None, text_tags: Iterable[int]
) -> Constraint | None:
    offer, calls = prompt.offer, prompt.calls
    schema = _schema(answer) if answer and offer.tools and not offer.forced else None
    # Where a call needs no opener, nothing says in time that one has begun.
    strict = not answer and not calls.bare and any(tool.strict for tool in offer.tools.values())
    if not offer.forced and schema is None and not strict:
        return answer
    start = calls.grammar(lark, list(offer.tools.values()), offer.parallel)
    if strict and not offer.forced:
        start = lark.text_or(start, calls.openers[0], text_tags)
        return Constraint("grammar", lark.source(start), offer.field)
    if schema is not None:
        # An agent sends its answer's schema on every turn, and must still be able to call.
        start = lark.either([start, lark.json(schema)])
    field = answer.field if answer and schema is not None else offer.field
    gap = r'"\n"? "\n"? ' if prompt.reasoning else ""
    return Constraint("grammar", lark.source(gap + start), field)


def _schema(answer: Constraint) -> Schema | None:
    if answer.kind != "json":
        return {"type": "object"} if answer.kind == "json_object" else None
    try:
        schema = json.loads(answer.value) if isinstance(answer.value, str) else answer.value
    except (ValueError, RecursionError):
        return None  # Admission says what is wrong with it.
    return schema if isinstance(schema, dict) else None
