"""One assistant turn in any protocol: a conversation becomes a request, and its deltas events."""

import json
from collections.abc import Callable, Iterator
from functools import partial

from stoker.engine.chat.constraints import TurnConstraint, resolve_turn_constraint
from stoker.engine.chat.harmony import make_harmony_parser_factory, resolve_harmony_constraint
from stoker.engine.chat.renderer import Conversation, RenderedPrompt
from stoker.engine.chat.tools import ToolConfig
from stoker.engine.context import EngineContext
from stoker.engine.input_processor import InputProcessor
from stoker.engine.lora.adapter import Adapter
from stoker.engine.request import (
    ChoiceDelta,
    Constraint,
    GenerationRequest,
    SamplingFields,
    SchemaCheck,
)
from stoker.ipc.engine_messages import ReasoningConfig
from stoker.multimodal.inputs import ImageInserter
from stoker.text.answer_markers import AnswerMarkers
from stoker.text.events import Content, Event, Finish, Reasoning, ToolCallArguments, ToolCallStart
from stoker.text.harmony.header import find_prompt_end
from stoker.text.harmony.parser import HarmonySegmenter
from stoker.text.output_parser import OutputParser
from stoker.text.reasoning import APPEND_THINK
from stoker.text.tokenizer import Tokenizer
from stoker.text.tool_parsers.tool import Tool


class ChatTurn:
    """A processed chat request, with a parser of reasoning and tool calls for each choice.

    Creating one renders the template and tokenizes, so do that off the event loop.
    """

    def __init__(
        self,
        context: EngineContext,
        input_processor: InputProcessor,
        conversation: Conversation,
        fields: SamplingFields,
        insert_images: ImageInserter | None = None,
        constraint: Constraint | None = None,
        *,
        adapter: Adapter | None = None,
        split_reasoning: bool = True,
        add_special_tokens: bool = False,
        logprobs: int | None = None,
        allow_zero_max_tokens: bool = False,
        prompt_field: str = "messages",
        max_tokens_field: str = "max_tokens",
        logprobs_field: str = "logprobs",
    ) -> None:
        """`constraint` is the answer's, and replaces any in `fields`.

        Without `split_reasoning`, reasoning stays in the content, unless the content is
        constrained or has markers. The other keyword arguments are those of `GenerationRequest`.
        """
        tokenizer = input_processor.require_tokenizer(prompt_field)
        self.prompt = prompt = context.renderer.render_prompt(conversation)
        mm_prompt = insert_images(prompt.text) if insert_images else None
        self.prompt_text = mm_prompt.text if mm_prompt else prompt.text

        answer_constraint = constraint or fields.get_constraint()
        make_segmenter = None
        if prompt.is_harmony:
            resolved = resolve_harmony_constraint(prompt, tokenizer, answer_constraint, fields)
            make_segmenter = partial(HarmonySegmenter, find_prompt_end(prompt.text))
        else:
            resolved = resolve_turn_constraint(
                prompt, tokenizer, answer_constraint, fields, context.config
            )
        reasoning = resolved.reasoning
        tool_config = prompt.tool_config
        tools = tool_config.tools
        tool_tags = prompt.tool_parser.tags if tools or prompt.is_harmony else ()
        reasoning_markers = (reasoning.start_marker, reasoning.end_marker) if reasoning else ()
        is_content_constrained = answer_constraint is not None and resolved.starts_after_reasoning
        if prompt.is_harmony:
            make_parser = make_harmony_parser_factory(prompt, is_content_constrained)
        else:
            make_parser = _make_parser_factory(prompt, reasoning)
        find_schema_checks = None
        if resolved.answer_schema is not None or any(tool.strict for tool in tools.values()):
            find_schema_checks = partial(_find_schema_checks, make_parser, tool_config, resolved)

        request = GenerationRequest(
            prompts=[mm_prompt or prompt.text],
            sampling_fields=fields,
            add_special_tokens=add_special_tokens,
            logprobs=logprobs,
            adapter=adapter,
            constraint=resolved.constraint,
            allow_zero_max_tokens=allow_zero_max_tokens,
            reasoning=reasoning,
            constrain_after_reasoning=resolved.starts_after_reasoning,
            constraint_allows_free_text=resolved.allows_free_text,
            make_segmenter=make_segmenter,
            parser_token_ids=_find_parser_token_ids(
                tokenizer, tool_tags + reasoning_markers, prompt.answer_markers
            ),
            find_schema_checks=find_schema_checks,
            prompt_field=prompt_field,
            max_tokens_field=max_tokens_field,
            logprobs_field=logprobs_field,
        )
        self.request = input_processor.process(request)

        is_content_marked = bool(prompt.answer_markers and prompt.answer_markers.starts)
        wants_split = split_reasoning or is_content_constrained or is_content_marked
        split = prompt.is_harmony or (reasoning is not None and wants_split)
        # Whether the output's first token is reasoning that is reported apart from the content.
        self.starts_in_reasoning = split and reasoning is not None and reasoning.starts_in_reasoning
        prefix = ""
        if context.config.chat.reasoning_parser == APPEND_THINK and reasoning and not split:
            prefix = reasoning.start_marker if reasoning.starts_in_reasoning else ""
        self.parsers = [
            ChoiceParser(make_parser(split=split), split, prefix, prompt.needs_content)
            for _ in range(fields.n)
        ]

    @property
    def reasoning_tokens(self) -> int:
        """How many reasoning tokens have been parsed, over all choices."""
        return sum(parser.reasoning_tokens for parser in self.parsers)

    def parse(self, delta: ChoiceDelta) -> list[Event]:
        return self.parsers[delta.index].parse(delta)


class ChoiceParser:
    """Parses one choice's deltas into reasoning, content and tool call events, then a `Finish`.

    The content begins with `prefix`. With `needs_content`, a choice that has nothing but reasoning
    ends with that as its content too.
    """

    def __init__(
        self, parser: OutputParser, split_reasoning: bool, prefix: str, needs_content: bool
    ) -> None:
        self.reasoning_tokens = 0
        self._parser = parser
        self._split_reasoning = split_reasoning
        self._prefix = prefix
        self._needs_content = needs_content
        self._reasoning: list[str] = []  # Kept only while the choice needs content.

    @property
    def in_reasoning(self) -> bool:
        """Whether the next token will count as reasoning."""
        return self._split_reasoning and self._parser.in_reasoning

    @property
    def in_header(self) -> bool:
        return self._parser.in_header

    def parse(self, delta: ChoiceDelta) -> list[Event]:
        was_in_reasoning = self.in_reasoning
        finish = Finish(delta.finish_reason, delta.stop_reason) if delta.finish_reason else None
        events = self._parser.push(delta.text, finish)
        if was_in_reasoning or self.in_reasoning:
            self.reasoning_tokens += 1
        if self._prefix:
            events.insert(0, Content(self._prefix))
            self._prefix = ""
        return self._ensure_content(events) if self._needs_content else events

    def _ensure_content(self, events: list[Event]) -> list[Event]:
        for event in events:
            if isinstance(event, Reasoning):
                self._reasoning.append(event.text)
            elif isinstance(event, ToolCallStart) or (
                isinstance(event, Content) and event.text.strip()
            ):
                self._needs_content = False
            elif isinstance(event, Finish) and self._needs_content and self._reasoning:
                return [*events[:-1], Content("".join(self._reasoning)), event]
        return events


def _make_parser_factory(
    prompt: RenderedPrompt, reasoning: ReasoningConfig | None
) -> Callable[..., OutputParser]:
    """A function that makes one choice's parser, given `split`."""
    tools = prompt.tool_config.tools
    make_tool_parser = prompt.tool_parser.make_factory(tools, prompt.num_earlier_calls)
    return partial(
        OutputParser,
        reasoning,
        make_tool_parser if tools else None,
        parallel=prompt.tool_config.allows_parallel,
        answer_markers=prompt.answer_markers,
    )


def _find_parser_token_ids(
    tokenizer: Tokenizer, tags: tuple[str, ...], answer_markers: AnswerMarkers | None
) -> frozenset[int]:
    """The special tokens that the detokenizer must keep for the parsers."""
    kept = set(tokenizer.tag_ids(tags).values())
    for marker in answer_markers.list_markers() if answer_markers else ():
        ids = tokenizer.encode(marker.strip(), special=False)
        # A marker whose tokens are all skipped leaves no text to remove.
        if not (tokenizer.special_ids.issuperset(ids) and kept.isdisjoint(ids)):
            kept.update(tokenizer.tag_ids([marker]).values())
    return frozenset(kept)


def _find_schema_checks(
    make_parser: Callable[..., OutputParser],
    tool_config: ToolConfig,
    resolved: TurnConstraint,
    text: str,
) -> Iterator[SchemaCheck]:
    """The checks for a finished choice: its calls of strict tools, or its answer if it has none."""
    calls: list[tuple[Tool, list[str]]] = []
    content = []
    for event in make_parser(split=True).push(text, Finish("stop", None)):
        if isinstance(event, ToolCallStart):
            calls.append((tool_config.tools[event.name], []))
        elif isinstance(event, ToolCallArguments):
            calls[-1][1].append(event.text)
        elif isinstance(event, Content):
            content.append(event.text)
    for tool, arguments in calls:
        if tool.strict:
            schema = json.dumps(tool.parameters)
            subject = f"The call of {tool.name}"
            yield SchemaCheck(schema, "".join(arguments), subject, tool_config.field)
    if resolved.constraint and resolved.answer_schema is not None and not calls:
        schema = json.dumps(resolved.answer_schema)
        yield SchemaCheck(schema, "".join(content), "The answer", resolved.constraint.field)
