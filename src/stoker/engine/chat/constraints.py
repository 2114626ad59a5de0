"""Combines a chat turn's tools and response format into one structured output constraint."""

import json
from typing import NamedTuple

import msgspec

from stoker.config import Config
from stoker.engine.chat.renderer import RenderedPrompt
from stoker.engine.request import Constraint, SamplingFields
from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.reasoning import THINK_MARKERS
from stoker.text.tokenizer import Tokenizer
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.schemas import Schema

# Lark for the line breaks that models write between their reasoning and their answer.
_GAP_AFTER_REASONING = r'"\n"? "\n"? '


class TurnConstraint(NamedTuple):
    """What constrains a turn's output, and from which token on."""

    constraint: Constraint | None
    reasoning: ReasoningConfig | None  # How the output begins.
    starts_after_reasoning: bool  # False: the constraint holds from the first token.
    allows_free_text: bool = False  # It constrains only the tool calls in the text.
    answer_schema: Schema | None = None  # Set if the grammar allows this answer or tool calls.


def resolve_turn_constraint(
    prompt: RenderedPrompt,
    tokenizer: Tokenizer,
    answer_constraint: Constraint | None,
    fields: SamplingFields,
    config: Config,
) -> TurnConstraint:
    """Build the grammar for required or strict tools, together with the answer's constraint."""
    tool_config = prompt.tool_config
    tool_parser = prompt.tool_parser
    reasoning = prompt.reasoning
    tools = list(tool_config.tools.values())
    lark = LarkBuilder(tokenizer.tag_ids(tool_parser.tags if tools else ()))
    if not answer_constraint and not tool_config.is_required:
        if not any(tool.strict for tool in tools):
            return TurnConstraint(None, reasoning, starts_after_reasoning=True)
        markers = (reasoning.start_marker, reasoning.end_marker) if reasoning else THINK_MARKERS
        answer_markers = prompt.answer_markers.list_markers() if prompt.answer_markers else ()
        other_tag_ids = tokenizer.tag_ids([*markers, *answer_markers]).values()
        start_rule = tool_parser.build_auto_grammar(
            lark, tools, tool_config.allows_parallel, other_tag_ids
        )
        constraint = Constraint("grammar", lark.source(start_rule), tool_config.field)
        return TurnConstraint(
            constraint, reasoning, starts_after_reasoning=True, allows_free_text=True
        )

    # A constrained answer begins at once, unless the operator or the request asked for reasoning.
    has_parser = config.chat.reasoning_parser is not None
    has_budget = fields.thinking_token_budget is not None
    expects_reasoning = reasoning is not None and (
        reasoning.starts_in_reasoning
        or (prompt.asks_for_reasoning and not _covers_reasoning(answer_constraint, reasoning))
    )
    wants_reasoning = reasoning is not None and ((expects_reasoning and has_parser) or has_budget)
    after_reasoning = wants_reasoning and not config.structured_outputs.enable_in_reasoning
    if reasoning and not after_reasoning and not _covers_reasoning(answer_constraint, reasoning):
        reasoning = msgspec.structs.replace(reasoning, starts_in_reasoning=False)

    answer_schema = None
    field = tool_config.field
    if not tool_config.is_required:
        assert answer_constraint
        answer_schema = extract_schema(answer_constraint) if tools else None
        if answer_schema is None:
            return TurnConstraint(answer_constraint, reasoning, after_reasoning)
        field = answer_constraint.field
    start_rule = tool_parser.build_grammar(lark, tools, tool_config.allows_parallel)
    if answer_schema is not None:
        # An agent sends its answer's schema on every turn, and must still be able to call tools.
        start_rule = lark.one_of([start_rule, lark.json(answer_schema)])
    if after_reasoning:
        start_rule = _GAP_AFTER_REASONING + start_rule
    constraint = Constraint("grammar", lark.source(start_rule), field)
    return TurnConstraint(constraint, reasoning, after_reasoning, answer_schema=answer_schema)


def _covers_reasoning(constraint: Constraint | None, reasoning: ReasoningConfig) -> bool:
    """Whether a pattern or grammar describes the reasoning too, judged by its closing marker."""
    return (
        constraint is not None
        and constraint.kind != "json"
        and reasoning.end_marker in str(constraint.value)
    )


def extract_schema(constraint: Constraint) -> Schema | None:
    """The JSON schema of a constraint, or None if it is of another kind or malformed."""
    if constraint.kind == "json_object":
        return {"type": "object"}
    if constraint.kind != "json":
        return None
    schema = constraint.value
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError):
            return None  # The input processor reports what is wrong with it.
    return schema if isinstance(schema, dict) else None
