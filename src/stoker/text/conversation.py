"""Adapts a client's messages to what a chat template accepts, so that no text is lost."""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, get_args

from stoker.config import ChatConfig
from stoker.errors import RequestError
from stoker.text.content_parts import plain_text, read_parts
from stoker.text.derive.probes import Prober
from stoker.text.parser_choice import ParserChoice, choose_parsers
from stoker.text.placeholders import with_image_parts
from stoker.text.template import REASONING_KEYS, ChatTemplate, Message, TemplateFailed
from stoker.text.tool_parsers import fallback_prompt
from stoker.text.tool_parsers.history import adapt_history
from stoker.text.tool_parsers.tool import ToolCall

ContentFormat = Literal["auto", "string", "openai"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
# Marks where the prompt is cut for continue_final_message.
_CONTINUE_MARKER = "\ue000continue\ue000"
_NO_ANSWER = {"role": "assistant", "content": "[No answer.]"}
_NO_FLAGS = ChatConfig()
_PROBE_ID = "123456789"
_PROBE_USER = {"role": "user", "content": "probe"}
_PROBE_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "a", "parameters": _PROBE_SCHEMA},
}


class TemplateAdapter:
    """A chat template, with the rewrites of a conversation that it needs.

    Templates reject or silently drop some conversations: system messages, repeated roles, content
    parts, tool calls or their results. The constructor finds out which by rendering probe
    conversations. It also chooses the parsers, by the flags in `config` and by the tokenizer's
    `response_template`.
    """

    def __init__(
        self,
        template: ChatTemplate,
        content_format: ContentFormat,
        config: ChatConfig = _NO_FLAGS,
        response_template: object = None,
    ) -> None:
        self._template = template
        self.source = template.source
        keeps_strings = self._keeps_text("user")
        keeps_parts = self._keeps_text("user", as_parts=True)
        self._accepts_parts = content_format == "openai" or (
            content_format == "auto" and keeps_parts
        )
        self._needs_parts = content_format == "openai" or (
            self._accepts_parts and not keeps_strings
        )

        def keeps(*roles: str) -> bool:
            return self._keeps_text(*roles, as_parts=self._needs_parts)

        def keeps_anywhere(role: str) -> bool:
            return keeps(role, role, "user") and keeps("user", "assistant", role, "user", role)

        # A template that fails even this is not adapted, so that requests get its own error.
        can_render = keeps("user")
        self._accepts_system = keeps("system", "user") or not can_render
        self._accepts_late_system = keeps_anywhere("system") or not can_render
        self._accepts_repeated_roles = keeps("user", "user") or not can_render
        self._role_aliases = {"function": "tool"}
        if not ("developer" in template.source and keeps_anywhere("developer")):
            self._role_aliases["developer"] = "system"

        prober = Prober(template, config.default_chat_template_kwargs, self._needs_parts)
        self.parsers = self._choose_parsers(prober, config, response_template)
        self.tool_parser = self.parsers.tool_parser
        self.shows_tools = "probe_tool" in self._probe(tools=[_PROBE_TOOL])
        self._explains_calls = self.shows_tools and self.parsers.knows_calls
        no_call, one_call, two_calls = (self._probe(_make_probe_turn(count)) for count in range(3))
        self._shows_calls = one_call not in (no_call, "") or not can_render
        self._takes_one_call = bool(one_call) and two_calls in (one_call, "")
        self._result_role = self._find_result_role() if can_render else "tool"
        self._needs_answers = self._requires_answers()
        thought = {"role": "assistant", "content": _make_thinking_parts("probethought", "probe")}
        self._accepts_thinking_parts = self._renders_text(thought, "probethought")

        self._drops_later_turns = False  # `render` reads this during the next probes.
        self.drops_user_message = self._drops_last_message([])
        self._drops_later_turns = self._drops_last_message([_PROBE_USER, _NO_ANSWER])
        markers = self.parsers.reasoning_markers
        reasoning_prompt = self._probe(enable_thinking=True, thinking=True).rstrip()
        self.opens_reasoning = markers is not None and reasoning_prompt.endswith(markers.start)
        # Reasoning may be a message of its own, whose end marker is the header of the next one.
        self.has_header_as_end_marker = bool(
            self.parsers.markers_source and markers and reasoning_prompt.endswith(markers.end)
        )
        reads_effort = "reasoning_effort" in template.source
        accepted = list(filter(self._takes_effort, _EFFORTS)) if reads_effort else []
        self._efforts = accepted or _EFFORTS

    def nearest_effort(self, wanted: Effort) -> Effort | None:
        """The closest reasoning_effort that the template accepts.

        "none" gives None if the template can turn reasoning off only by its on/off variable.
        """
        if wanted == "none":
            return wanted if wanted in self._efforts else None
        rank = _EFFORTS.index
        accepted = [effort for effort in reversed(self._efforts) if effort != "none"]
        return min(accepted, key=lambda effort: abs(rank(effort) - rank(wanted)), default=None)

    def render(
        self,
        messages: Sequence[Message],
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool = True,
        continue_final: bool = False,
        may_call: bool = False,
    ) -> str:
        """Rewrite the messages as the template needs, and render the prompt.

        `may_call` says that the model may call the tools in `variables`. If the template does not
        explain how, the fallback tool prompt is added.
        """
        newest_start = find_newest_turn(messages)
        if self._drops_later_turns and 0 < newest_start < len(messages):
            raise RequestError(
                "The chat template leaves out what the user says after the first turn.",
                "Send one turn, or start the server with another --chat-template.",
                param="messages",
            )
        adapted = [
            self._normalize(m, f"messages[{i}]", i >= newest_start) for i, m in enumerate(messages)
        ]
        adapted = adapt_history(adapted, self.parsers.history_format)
        if may_call and not self._explains_calls:
            adapted = self._add_fallback_tool_prompt(adapted, variables["tools"])
        adapted = [turn for message in adapted for turn in self._adapt_tool_turn(message)]
        if may_call and not self.shows_tools:
            _add_result_reminders(adapted)
        adapted = self._arrange(adapted)
        if self._needs_answers:
            adapted = _insert_missing_answers(adapted)
        if continue_final:
            adapted[-1]["content"] = plain_text(adapted[-1]["content"]) + f"{_CONTINUE_MARKER} "
        detached_placeholders = ""
        for message in adapted:
            if self._needs_parts and isinstance(message["content"], str):
                message["content"] = _make_text_parts(message["content"])
            if self._accepts_parts and _has_only_text_parts(message):
                message["content"], detached = with_image_parts(message["content"])
                detached_placeholders += detached
        try:
            text = self._template.render(adapted, add_generation_prompt, **variables)
        except TemplateFailed as error:
            raise RequestError(f"The chat template failed: {error}", param="messages") from None
        if continue_final:
            text, found, after = text.rpartition(_CONTINUE_MARKER)
            if not found:
                raise RequestError(
                    "The chat template leaves out the final message, so it cannot be continued.",
                    param="continue_final_message",
                )
            if not after.startswith(" "):  # The template trims its messages.
                text = text.rstrip()
        return detached_placeholders + text

    def _choose_parsers(
        self, prober: Prober, config: ChatConfig, response_template: object
    ) -> ParserChoice:
        return choose_parsers(
            prober, config.tool_call_parser, config.reasoning_parser, response_template
        )

    def _keeps_text(self, *roles: str, as_parts: bool = False) -> bool:
        """Whether messages with these roles render with the text of every one."""
        texts = [f"probe{i}probe" for i in range(len(roles))]
        contents = [_make_text_parts(text) if as_parts else text for text in texts]
        messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
        try:
            rendered = self._template.render(messages)
        except TemplateFailed:
            return False
        # A quote before the text means that the template printed the list of parts as it is.
        is_printed = as_parts and any(f"{mark}probe" in rendered for mark in "'\"")
        return all(text in rendered for text in texts) and not is_printed

    def _renders_text(self, message: Message, text: str) -> bool:
        """Whether this text of a message's parts is rendered, and not as the list of parts."""
        try:
            rendered = self._template.render([_PROBE_USER, message], add_generation_prompt=False)
        except TemplateFailed:
            return False
        return text in rendered and not any(mark + text in rendered for mark in "'\"")

    def _find_result_role(self) -> str:
        """The role in which the template renders a tool's result, or "user" if there is none."""
        call_turn = _make_probe_turn(1 if self._shows_calls else 0)
        roles = ("tool", "observation") if "observation" in self.source else ("tool",)
        for role in roles:
            result = {"role": role, "content": "probe_result", "tool_call_id": _PROBE_ID}
            if "probe_result" in self._probe(call_turn, result):
                return role
        return "user"

    def _requires_answers(self) -> bool:
        """Whether the assistant must answer before a user speaks again, as for Mistral's models."""
        result = {"role": "tool", "content": "probe", "tool_call_id": _PROBE_ID}
        call_and_result = [_make_probe_turn(1), result]
        if not self._probe(*call_and_result, _NO_ANSWER, _PROBE_USER):
            return False
        if not self._probe(*call_and_result, _PROBE_USER):
            return True
        return not self._probe(_NO_ANSWER | {"content": ""}, _PROBE_USER)

    def _drops_last_message(self, earlier: list[Message]) -> bool:
        """Whether the template gives the same prompt whatever a user says after these turns."""
        questions = ({"role": "user", "content": text} for text in ("Hi", "Why not?"))
        try:
            first, second = (self.render([*earlier, message], {}) for message in questions)
        except RequestError:
            return False
        return first == second

    def _takes_effort(self, effort: Effort) -> bool:
        return bool(self._probe(reasoning_effort=effort, enable_thinking=effort != "none"))

    def _probe(self, *turns: Message, **variables: Any) -> str:
        """Render a user's message and then these turns. Returns "" if the template fails."""
        messages = adapt_history([_PROBE_USER, *turns], self.parsers.history_format)
        if self._needs_parts:
            messages = [
                message | {"content": _make_text_parts(message["content"])} for message in messages
            ]
        try:
            return self._template.render(messages, **variables)
        except TemplateFailed:
            return ""

    def _normalize(self, given: Message, where: str, is_newest: bool) -> Message:
        """Validate a message, and return a copy in the form that templates read.

        `where` names it in errors. `is_newest` says that it is part of the user's newest turn.
        """
        message = {key: value for key, value in given.items() if value is not None}
        role = message.get("role")
        content = message.get("content", "")
        if not isinstance(role, str) or not role:
            raise RequestError(f"{where}.role must be a string.", param="messages")
        message["role"] = self._role_aliases.get(role, role)
        reasoning = next(filter(None, map(message.get, REASONING_KEYS)), "")
        part_reasoning = ""
        if isinstance(content, list):
            texts, part_reasoning = read_parts(
                content, f"{where}.content", message["role"], is_newest
            )
            reasoning = reasoning or part_reasoning
            # Templates that read parts do so for users, and often print any other role's list.
            as_parts = self._needs_parts or (self._accepts_parts and role == "user")
            content = _make_text_parts(*texts) if as_parts and texts else "\n".join(texts)
        elif not isinstance(content, str):
            raise RequestError(
                f"{where}.content must be a string or a list of parts.", param="messages"
            )
        refusal = message.pop("refusal", None)
        if isinstance(refusal, str) and refusal not in (text := plain_text(content)):
            content = f"{text}\n{refusal}".lstrip("\n")
        if part_reasoning and self._accepts_thinking_parts:
            content = _make_thinking_parts(part_reasoning, plain_text(content))
        message["content"] = content
        if function_call := message.pop("function_call", None):
            message.setdefault("tool_calls", [{"type": "function", "function": function_call}])
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _normalize_tool_calls(calls, f"{where}.tool_calls")
            for call in message["tool_calls"]:
                call["id"] = self.tool_parser.make_call_id(str(call.get("id") or ""))
        if message["role"] == "tool":
            message["tool_call_id"] = self.tool_parser.make_call_id(
                str(message.get("tool_call_id", ""))
            )
        if reasoning:
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        return message

    def _add_fallback_tool_prompt(
        self, messages: list[Message], tools: list[dict[str, Any]]
    ) -> list[Message]:
        """Add the fallback tool prompt to the system message, or as one if there is none."""
        instructions = [] if self.shows_tools else [fallback_prompt.describe_tools(tools)]
        instructions.append(fallback_prompt.describe_calls(self.tool_parser))
        system = [{"role": "system", "content": text} for text in instructions]
        num_system = 1 if messages[0]["role"] == "system" else 0
        return [_merge_messages(messages[:num_system] + system), *messages[num_system:]]

    def _adapt_tool_turn(self, message: Message) -> list[Message]:
        """Rewrite a message with tool calls or a result as turns that the template renders."""
        if message["role"] == "tool":
            if self._result_role == "user":
                message["content"] = fallback_prompt.describe_result(plain_text(message["content"]))
            return [message | {"role": self._result_role}]
        if "tool_calls" in message and not self._shows_calls:
            functions = (call.get("function") or call for call in message.pop("tool_calls"))
            calls = [
                ToolCall(
                    str(function.get("name", "")), parse_call_arguments(function.get("arguments"))
                )
                for function in functions
            ]
            return self.tool_parser.format_as_content(
                message | {"content": plain_text(message["content"])}, calls
            )
        return _split_calls(message) if self._takes_one_call else [message]

    def _arrange(self, messages: list[Message]) -> list[Message]:
        """Move system messages to where the template accepts them, and merge consecutive turns."""
        if not (self._accepts_system and self._accepts_late_system):
            system = [m for m in messages if m["role"] == "system"]
            messages = [m for m in messages if m["role"] != "system"]
            if system:
                role = "system" if self._accepts_system else "user"
                messages.insert(0, _merge_messages(system) | {"role": role})
        runs: list[list[Message]] = []
        for message in messages:
            if runs and self._must_merge(runs[-1][-1], message):
                runs[-1].append(message)
            else:
                runs.append([message])
        return [_merge_messages(run) for run in runs]

    def _must_merge(self, first: Message, second: Message) -> bool:
        """Whether two consecutive messages must become one."""
        if first["role"] != second["role"] or first["role"] not in ("user", "assistant"):
            return False
        if "tool_call_id" in first and "tool_call_id" in second:
            return True
        return not self._accepts_repeated_roles and not {"tool_calls", "metadata"} & {
            *first,
            *second,
        }


def find_newest_turn(messages: Sequence[Message]) -> int:
    """The index at which the user's newest turn begins.

    If a tool's result came after the assistant last spoke, there is no such turn: an agent, and not
    the user, sends what follows.
    """
    for index in reversed(range(len(messages))):
        if (role := messages[index].get("role")) in ("assistant", "tool", "function"):
            return index + 1 if role == "assistant" else len(messages)
    return 0


def _insert_missing_answers(messages: list[Message]) -> list[Message]:
    """Insert a placeholder answer where a user speaks after only calls or an empty reply."""
    answered: list[Message] = []
    for message in messages:
        if message["role"] == "user" and answered:
            last = answered[-1]
            if last["role"] == "tool" or "tool_calls" in last:
                answered.append(dict(_NO_ANSWER))
            elif last["role"] == "assistant" and not plain_text(last["content"]):
                answered[-1] = last | _NO_ANSWER
        answered.append(message)
    return answered


def _add_result_reminders(messages: list[Message]) -> None:
    """Append the fallback tool prompt's reminder to each run of tool results, in place.

    Earlier runs get it too, so that the previous turn's prompt stays a prefix of this one.
    """
    for message, following in pairwise([*messages, {}]):
        if "tool_call_id" in message and "tool_call_id" not in following:
            message["content"] = plain_text(message["content"]) + fallback_prompt.AFTER_RESULTS


def _make_probe_turn(num_calls: int) -> Message:
    """An assistant's message with this many tool calls."""
    function = {"name": "f", "arguments": {"a": "b"}}
    call = {"id": _PROBE_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * num_calls}


def _make_text_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _has_only_text_parts(message: Message) -> bool:
    content = message["content"]
    return isinstance(content, list) and all(part["type"] == "text" for part in content)


def _make_thinking_parts(reasoning: str, text: str) -> list[dict[str, str]]:
    """An assistant's content with its reasoning as a part, as Mistral's templates take it."""
    return [{"type": "thinking", "thinking": reasoning}, *_make_text_parts(text)]


def _merge_messages(messages: list[Message]) -> Message:
    """One message with the texts of all these, and the other fields of the first."""
    if len(messages) == 1:
        return messages[0]
    return messages[0] | {"content": "\n\n".join(plain_text(m["content"]) for m in messages)}


def _split_calls(message: Message) -> list[Message]:
    """Split a message into one for each tool call. The first keeps the content."""
    if not message.get("tool_calls"):
        return [message]
    first, *rest = (message | {"tool_calls": [call]} for call in message["tool_calls"])
    return [first, *(turn | {"content": ""} for turn in rest)]


def _normalize_tool_calls(calls: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise RequestError(f"{where} must be a list of objects.", param="messages")
    return [_normalize_tool_call(call) for call in calls]


def _normalize_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """An earlier tool call as a function call whose arguments are a mapping."""
    function = call.get("function")
    custom = call.get("custom")
    if function is None and isinstance(custom, dict):  # A custom tool takes free text.
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
        call = {"id": call.get("id"), "type": "function"}
    if not isinstance(function, dict):
        return {key: value for key, value in call.items() if key != "function"}
    return call | {
        "function": function | {"arguments": parse_call_arguments(function.get("arguments"))}
    }


def parse_call_arguments(given: object) -> dict[str, Any]:
    """An earlier tool call's arguments as the mapping that templates need.

    Malformed ones are wrapped and not refused, since that would end the conversation for good.
    """
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = given
    if isinstance(value, dict):
        return value
    return {"arguments": given} if value else {}
