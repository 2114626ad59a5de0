"""An assistant's turn, whatever the protocol: a conversation goes in, and events come out."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from stoker.api.chat_prompt import Conversation
from stoker.api.service import Service
from stoker.api.turn_grammar import TurnGrammar, turn_grammar
from stoker.engine.admission import Admission
from stoker.engine.request import Constraint, Delta, Options, Request, Validation
from stoker.media.prompt import Illustrator
from stoker.text.calls.tool import Tool
from stoker.text.events import Arguments, CallStart, Content, Event, Finish
from stoker.text.output import OutputParser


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
        *,
        split_reasoning: bool = True,
        **fields: Any,
    ) -> None:
        """A `constraint` on the answer replaces the options' own. `fields` are a `Request`'s.

        Without `split_reasoning`, reasoning stays in the content, unless that is constrained.
        """
        fields.setdefault("add_special_tokens", False)
        fields.setdefault("prompt_field", "messages")
        tokenizer = admission.tokenizer(fields["prompt_field"])
        self.prompt = prompt = service.prompter.prompt(conversation)
        illustrated = illustrator(prompt.text) if illustrator else None
        self.text = illustrated.text if illustrated else prompt.text
        offer, answer = prompt.offer, constraint or options.constraint()
        grammar = turn_grammar(prompt, tokenizer, answer, options, service.config)
        request = Request(
            prompts=[illustrated or prompt.text],
            options=options,
            constraint=grammar.constraint,
            thinking=grammar.thinking if grammar.after_reasoning else None,
            **fields,
        )
        self.job = job = admission.admit(request)
        thinking = job.thinking = grammar.thinking
        job.stops_apply |= grammar.free_text
        tags = prompt.calls.tags if offer.tools else ()
        markers = (thinking.opening, thinking.closing) if thinking else ()
        job.tag_ids = frozenset(tokenizer.tag_ids(tags + markers).values())

        constrained = answer is not None and grammar.after_reasoning
        self.splits_reasoning = thinking is not None and (split_reasoning or constrained)
        calls = prompt.calls.factory(offer.tools) if offer.tools else None
        parser = partial(OutputParser, thinking, calls, parallel=offer.parallel)
        if grammar.answer_schema is not None or any(t.strict for t in offer.tools.values()):
            job.validations = partial(_validations, parser, offer.tools, offer.field, grammar)
        split = self.splits_reasoning
        self.readers = [Reader(parser(split=split), split) for _ in range(options.n)]

    @property
    def reasoning_tokens(self) -> int:
        return sum(reader.reasoning_tokens for reader in self.readers)

    def read(self, delta: Delta) -> list[Event]:
        return self.readers[delta.index].read(delta)


class Reader:
    """Turns one choice's deltas into events, of which the last is a `Finish`."""

    def __init__(self, parser: OutputParser, split: bool) -> None:
        self.reasoning_tokens = 0
        self._parser, self._split = parser, split

    @property
    def reasoning(self) -> bool:
        """Whether the next token will count as reasoning."""
        return self._split and self._parser.in_reasoning

    def read(self, delta: Delta) -> list[Event]:
        was_reasoning = self.reasoning
        finish = Finish(delta.finish_reason, delta.stop_reason) if delta.finish_reason else None
        events = self._parser.push(delta.text, finish)
        self.reasoning_tokens += was_reasoning or self.reasoning
        return events


def _validations(
    parser: Callable[..., OutputParser],
    tools: dict[str, Tool],
    field: str,
    grammar: TurnGrammar,
    text: str,
) -> Iterator[Validation]:
    """What a finished choice must get right: the calls of strict tools, or else its answer."""
    calls: list[tuple[Tool, list[str]]] = []
    content = []
    for event in parser(split=True).push(text, Finish("stop", None)):
        if isinstance(event, CallStart):
            calls.append((tools[event.name], []))
        elif isinstance(event, Arguments):
            calls[-1][1].append(event.text)
        elif isinstance(event, Content):
            content.append(event.text)
    for tool, arguments in calls:
        if tool.strict:
            subject = f"The call of {tool.name}"
            yield Validation(json.dumps(tool.parameters), "".join(arguments), subject, field)
    if grammar.constraint and grammar.answer_schema is not None and not calls:
        schema = json.dumps(grammar.answer_schema)
        yield Validation(schema, "".join(content), "The answer", grammar.constraint.field)
