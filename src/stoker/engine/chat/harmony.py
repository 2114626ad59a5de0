"""The engine's part of the Harmony format: its EOS tokens, and a turn's grammar and parser."""

from collections.abc import Callable
from functools import partial

from msgspec import structs

from stoker.engine.chat.constraints import TurnConstraint, extract_schema
from stoker.engine.chat.renderer import RenderedPrompt
from stoker.engine.generation_config import GenerationDefaults
from stoker.engine.request import Constraint, SamplingFields
from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.harmony.grammar import HarmonyGrammar
from stoker.text.harmony.header import (
    ASSISTANT_START,
    CHANNEL,
    END,
    MESSAGE,
    TAGS,
    TURN_END_TAGS,
    PromptEnd,
    find_prompt_end,
)
from stoker.text.harmony.parser import HarmonyOutputParser, HarmonyParser
from stoker.text.output_parser import OutputParser
from stoker.text.tokenizer import Tokenizer
from stoker.text.tool_parsers.lark_builder import LarkBuilder

_ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
# The reasoning ends as the prompt did, so the same grammar fits after it and in its place.
_REASONING_CONFIGS: dict[PromptEnd, ReasoningConfig] = {
    "header": ReasoningConfig(_ANALYSIS, END + ASSISTANT_START, starts_in_reasoning=False),
    "message": ReasoningConfig(ASSISTANT_START + _ANALYSIS, END, starts_in_reasoning=False),
}


def with_harmony_eos(defaults: GenerationDefaults, tokenizer: Tokenizer) -> GenerationDefaults:
    """Stop where a turn ends and not where a message does, whatever the checkpoint lists.

    gpt-oss was first published without `<|call|>` among its EOS tokens.
    """
    ids = tokenizer.tag_ids(TAGS)
    turn_ends = [ids[tag] for tag in TURN_END_TAGS if tag in ids]
    if not turn_ends:
        return defaults
    kept = [token for token in defaults.eos_token_ids if token != ids.get(END)]
    return structs.replace(defaults, eos_token_ids=tuple(dict.fromkeys(kept + turn_ends)))


def resolve_harmony_constraint(
    prompt: RenderedPrompt,
    tokenizer: Tokenizer,
    answer_constraint: Constraint | None,
    fields: SamplingFields,
) -> TurnConstraint:
    """Constrain a turn's messages, headers included, after at most one message of reasoning."""
    tool_config = prompt.tool_config
    tools = list(tool_config.tools.values())
    prompt_end = find_prompt_end(prompt.text)
    lark = LarkBuilder(tokenizer.tag_ids(TAGS))
    grammar = HarmonyGrammar(lark, prompt_end)
    reasoning = _REASONING_CONFIGS.get(prompt_end) if prompt.may_reason else None

    def constrain(start_rule: str, field: str) -> TurnConstraint:
        constraint = Constraint("grammar", lark.source(start_rule), field)
        return TurnConstraint(constraint, reasoning, starts_after_reasoning=True)

    if tool_config.is_required:
        return constrain(grammar.call(tools), tool_config.field)
    if answer_constraint and _describes_headers(answer_constraint, lark):
        return TurnConstraint(answer_constraint, None, starts_after_reasoning=False)
    if answer_constraint:
        schema = extract_schema(answer_constraint)
        is_json = answer_constraint.kind in ("json", "json_object")
        header = grammar.answer_header(is_json)
        if tools and schema is not None:
            # An agent sends its answer's schema on every turn, and must still be able to call.
            either = lark.one_of([grammar.call(tools), f"{header} {lark.json(schema)}"])
            return constrain(either, answer_constraint.field)._replace(answer_schema=schema)
        constraint = structs.replace(answer_constraint, prefix=header.strip())
        answer_schema = (schema or {}) if is_json else None
        return TurnConstraint(constraint, reasoning, True, answer_schema=answer_schema)

    is_strict = any(tool.strict for tool in tools)
    forbids_calls = bool(tool_config.definitions) and not tools
    has_budget = fields.thinking_token_budget not in (None, -1)
    # A budget needs the grammar too, or the model could open a second message of reasoning.
    limits_reasoning = prompt_end != "body" and (has_budget or not prompt.may_reason)
    if not (is_strict or forbids_calls or limits_reasoning):
        return TurnConstraint(None, reasoning, starts_after_reasoning=True)
    field = tool_config.field if tool_config.definitions else "thinking_token_budget"
    free_text = grammar.answer_or_call(tools, checks_arguments=is_strict)
    return constrain(free_text, field)._replace(allows_free_text=True)


def make_harmony_parser_factory(
    prompt: RenderedPrompt, is_answer_constrained: bool
) -> Callable[..., OutputParser]:
    """A function that makes one choice's parser, given `split`."""
    assert issubclass(prompt.tool_parser, HarmonyParser)
    tools = prompt.tool_config.tools
    make_parser = partial(
        prompt.tool_parser, tools, sorted(tools), is_answer_constrained=is_answer_constrained
    )
    parallel = prompt.tool_config.allows_parallel
    return partial(HarmonyOutputParser, None, make_parser, parallel=parallel)


def _describes_headers(constraint: Constraint, lark: LarkBuilder) -> bool:
    """Whether a pattern or grammar describes the whole turn, judged by a header's last tag."""
    if constraint.kind in ("json", "json_object"):
        return False
    text = str(constraint.value).replace("\\", "")
    return MESSAGE in text or lark.text(MESSAGE) in text
