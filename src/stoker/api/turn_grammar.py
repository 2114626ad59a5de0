"""What holds an assistant's turn to its tools and its response format, and from where on."""

import json
from typing import NamedTuple

import msgspec

from stoker.api.chat_prompt import Prompt
from stoker.config import Config
from stoker.engine.request import Constraint, Options, Thinking
from stoker.text.calls.lark import Lark
from stoker.text.calls.schemas import Schema
from stoker.text.reasoning import THINK
from stoker.text.tokenizer import Tokenizer


class TurnGrammar(NamedTuple):
    constraint: Constraint | None
    thinking: Thinking | None  # How the output begins.
    after_reasoning: bool  # Otherwise the constraint holds from the first token.
    free_text: bool = False  # It holds only the calls within any text.
    answer_schema: Schema | None = None  # If the constraint has it beside the calls.


def turn_grammar(
    prompt: Prompt,
    tokenizer: Tokenizer,
    answer: Constraint | None,
    options: Options,
    config: Config,
) -> TurnGrammar:
    offer, calls, thinking = prompt.offer, prompt.calls, prompt.thinking
    tools = list(offer.tools.values())
    lark = Lark(tokenizer.tag_ids(calls.tags if tools else ()))
    if not answer and not offer.forced:
        if not any(tool.strict for tool in tools):
            return TurnGrammar(None, thinking, True)
        markers = (thinking.opening, thinking.closing) if thinking else THINK
        start = calls.text_or_calls(
            lark, tools, offer.parallel, tokenizer.tag_ids(markers).values()
        )
        return TurnGrammar(
            Constraint("grammar", lark.source(start), offer.field), thinking, True, True
        )

    # A client that constrains the answer gets it at once, unless someone asked for reasoning.
    parsed = thinking is not None and thinking.opened and config.chat.reasoning_format is not None
    budgeted = thinking is not None and options.thinking_token_budget is not None
    after = (parsed or budgeted) and not config.grammar.enable_in_reasoning
    if thinking and not after and not _spells(answer, thinking.closing):
        thinking = msgspec.structs.replace(thinking, opened=False)

    schema = _schema(answer) if answer and tools and not offer.forced else None
    if not offer.forced and schema is None:
        return TurnGrammar(answer, thinking, after)
    start = calls.grammar(lark, tools, offer.parallel)
    if schema is not None:
        # An agent sends its answer's schema on every turn, and must still be able to call.
        start = lark.either([start, lark.json(schema)])
    field = answer.field if answer and schema is not None else offer.field
    gap = r'"\n"? "\n"? ' if after else ""
    constraint = Constraint("grammar", lark.source(gap + start), field)
    return TurnGrammar(constraint, thinking, after, answer_schema=schema)


def _spells(answer: Constraint | None, closing: str) -> bool:
    """Whether a pattern or a grammar has the reasoning in it, as well as the answer."""
    return answer is not None and answer.kind != "json" and closing in str(answer.value)


def _schema(answer: Constraint) -> Schema | None:
    if answer.kind != "json":
        return {"type": "object"} if answer.kind == "json_object" else None
    try:
        schema = json.loads(answer.value) if isinstance(answer.value, str) else answer.value
    except (ValueError, RecursionError):
        return None  # Admission says what is wrong with it.
    return schema if isinstance(schema, dict) else None
