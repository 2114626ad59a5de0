"""Fitting what clients send to what a chat template can take, so that no text is lost."""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, get_args

from stoker.config import ToolParserName
from stoker.errors import RequestError
from stoker.text.parts import plain_text, read_parts
from stoker.text.placeholders import with_image_parts
from stoker.text.reasoning import Markers, markers_of
from stoker.text.template import ChatTemplate, Message, TemplateFailed
from stoker.text.tool_parsers import FORMATS, format_of, teaching
from stoker.text.tool_parsers.json_formats import HermesList
from stoker.text.tool_parsers.tool import Call

ContentFormat = Literal["auto", "string", "openai"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # Templates read any of these.
_CONTINUE = "\ue000continue\ue000"
_NO_ANSWER = {"role": "assistant", "content": "[No answer.]"}
_PROBE_ID = "123456789"
_PROBE_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "a", "parameters": _PROBE_SCHEMA},
}


class ChatFormat:
    """A template, and what it was seen to do with each awkward shape of conversation."""

    def __init__(
        self,
        template: ChatTemplate,
        content_format: ContentFormat,
        tool_format: ToolParserName | None = None,
    ) -> None:
        self._template, self.source = template, template.source
        strings = self._keeps("user")
        parts = self._keeps("user", parts=True)
        self._keep_parts = content_format == "openai" or (content_format == "auto" and parts)
        self._only_parts = content_format == "openai" or (self._keep_parts and not strings)

        def keeps(*roles: str) -> bool:
            return self._keeps(*roles, parts=self._only_parts)

        def keeps_anywhere(role: str) -> bool:
            return keeps(role, role, "user") and keeps("user", "assistant", role, "user", role)

        # A template that can take nothing is left to say so itself.
        works = keeps("user")
        self._system = keeps("system", "user") or not works
        self._late_system = keeps_anywhere("system") or not works
        self._repeats = keeps("user", "user") or not works
        self._roles = {"function": "tool"}
        if not ("developer" in template.source and keeps_anywhere("developer")):
            self._roles["developer"] = "system"

        own = format_of(template.source)
        self.tool_format = tool_format or own
        self.shows_tools = "probe_tool" in self._probe(tools=[_PROBE_TOOL])
        taught = not own and self.tool_format in (None, "hermes")
        self.calls = HermesList if taught else FORMATS[self.tool_format or "hermes"]
        self._explains_calls = self.shows_tools and self.tool_format is not None
        none, one, two = (self._probe(_probe_turn(count)) for count in range(3))
        self._shows_calls = one not in (none, "") or not works
        self._one_call = bool(one) and two in (one, "")
        roles = ("tool", "observation") if "observation" in template.source else ("tool",)
        self._result_role = next((r for r in roles if self._keeps_results(r) or not works), "user")

        # Mistral's templates want some answer before each further message of a user.
        user = {"role": "user", "content": "probe"}
        called = [_probe_turn(1), {"role": "tool", "content": "probe", "tool_call_id": _PROBE_ID}]
        self._needs_answers = bool(self._probe(*called, _NO_ANSWER, user)) and not (
            self._probe(*called, user) and self._probe(_NO_ANSWER | {"content": ""}, user)
        )

        self._drops_later_turns = False  # The probes render through this.
        self.drops_user = self._drops_last([])
        self._drops_later_turns = self._drops_last([user, _NO_ANSWER])
        self.markers: Markers | None = markers_of(template.source)
        asked = self._probe(enable_thinking=True, thinking=True).rstrip()
        self.opens_reasoning = self.markers is not None and asked.endswith(self.markers.opening)
        reads_effort = "reasoning_effort" in template.source
        self._efforts = [e for e in _EFFORTS if reads_effort and self._takes_effort(e)] or _EFFORTS

    def nearest_effort(self, wanted: Effort) -> Effort | None:
        """Of those that the template takes. None for "none", if it takes only a switch for that."""
        if wanted == "none":
            return wanted if wanted in self._efforts else None
        rank = _EFFORTS.index
        taken = [effort for effort in reversed(self._efforts) if effort != "none"]
        return min(taken, key=lambda effort: abs(rank(effort) - rank(wanted)), default=None)

    def render(
        self,
        messages: Sequence[Message],
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool = True,
        continue_final: bool = False,
        may_call: bool = False,
    ) -> str:
        newest = _newest_turn(messages)
        if self._drops_later_turns and 0 < newest < len(messages):
            raise RequestError(
                "The chat template leaves out what the user says after the first turn.",
                "Send one turn, or start the server with another --chat-template.",
                param="messages",
            )
        fitted = [self._normal(m, f"messages[{i}]", i >= newest) for i, m in enumerate(messages)]
        if may_call and not self._explains_calls:
            fitted = self._teach(fitted, variables["tools"])
        fitted = [turn for message in fitted for turn in self._turns(message)]
        if may_call and not self.shows_tools:
            _remind(fitted)
        fitted = self._arrange(fitted)
        if self._needs_answers:
            fitted = _with_answers(fitted)
        if continue_final:
            fitted[-1]["content"] = plain_text(fitted[-1]["content"]) + f"{_CONTINUE} "
        for message in fitted:
            if self._only_parts and isinstance(message["content"], str):
                message["content"] = _parts(message["content"])
            if self._keep_parts and isinstance(message["content"], list):
                message["content"] = with_image_parts(message["content"])
        try:
            text = self._template.render(fitted, add_generation_prompt, **variables)
        except TemplateFailed as error:
            raise RequestError(f"The chat template failed: {error}", param="messages") from None
        if continue_final:
            text, found, after = text.rpartition(_CONTINUE)
            if not found:
                raise RequestError(
                    "The chat template leaves out the final message, so it cannot be continued.",
                    param="continue_final_message",
                )
            if not after.startswith(" "):  # The template trims its messages.
                text = text.rstrip()
        return text

    def _keeps(self, *roles: str, parts: bool = False) -> bool:
        texts = [f"probe{i}probe" for i in range(len(roles))]
        contents = [_parts(text) if parts else text for text in texts]
        messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
        try:
            rendered = self._template.render(messages)
        except TemplateFailed:
            return False
        # Quoted, it is a list that was printed and not read.
        printed = parts and any(f"{mark}probe" in rendered for mark in "'\"")
        return all(text in rendered for text in texts) and not printed

    def _keeps_results(self, role: str) -> bool:
        result = {"role": role, "content": "probe_result", "tool_call_id": _PROBE_ID}
        return "probe_result" in self._probe(_probe_turn(int(self._shows_calls)), result)

    def _drops_last(self, earlier: list[Message]) -> bool:
        """Whether it renders, and gives the same prompt whatever a user says after these turns."""
        asked = ({"role": "user", "content": text} for text in ("Hi", "Why not?"))
        try:
            first, second = (self.render([*earlier, message], {}) for message in asked)
        except RequestError:
            return False
        return first == second

    def _takes_effort(self, effort: Effort) -> bool:
        return bool(self._probe(reasoning_effort=effort, enable_thinking=effort != "none"))

    def _probe(self, *turns: Message, **variables: Any) -> str:
        messages = [{"role": "user", "content": "probe"}, *turns]
        if self._only_parts:
            messages = [message | {"content": _parts(message["content"])} for message in messages]
        try:
            return self._template.render(messages, **variables)
        except TemplateFailed:
            return ""

    def _normal(self, given: Message, where: str, newest: bool) -> Message:
        message = {key: value for key, value in given.items() if value is not None}
        role, content = message.get("role"), message.get("content", "")
        if not isinstance(role, str) or not role:
            raise RequestError(f"{where}.role must be a string.", param="messages")
        message["role"] = self._roles.get(role, role)
        reasoning = next(filter(None, map(message.get, _REASONING_KEYS)), "")
        if isinstance(content, list):
            texts, thought = read_parts(content, f"{where}.content", message["role"], newest)
            reasoning = reasoning or thought
            # Templates that read parts do so for users, and often print any other role's list.
            as_parts = self._only_parts or (self._keep_parts and role == "user")
            content = _parts(*texts) if as_parts and texts else "\n".join(texts)
        elif not isinstance(content, str):
            raise RequestError(
                f"{where}.content must be a string or a list of parts.", param="messages"
            )
        refusal = message.pop("refusal", None)
        if isinstance(refusal, str) and refusal not in (said := plain_text(content)):
            content = f"{said}\n{refusal}".lstrip("\n")
        message["content"] = content
        if called := message.pop("function_call", None):
            message.setdefault("tool_calls", [{"type": "function", "function": called}])
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls")
            for call in message["tool_calls"]:
                call["id"] = self.calls.call_id(str(call.get("id") or ""))
        if message["role"] == "tool":
            message["tool_call_id"] = self.calls.call_id(str(message.get("tool_call_id", "")))
        if reasoning:
            message |= dict.fromkeys(_REASONING_KEYS, reasoning)
        return message

    def _teach(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        lesson = [] if self.shows_tools else [teaching.describe_tools(tools)]
        lesson.append(teaching.describe_calls(self.calls))
        system = [{"role": "system", "content": text} for text in lesson]
        own = int(messages[0]["role"] == "system")
        return [_merged(messages[:own] + system), *messages[own:]]

    def _turns(self, message: Message) -> list[Message]:
        """A call or a result, as turns that the template does not leave out."""
        if message["role"] == "tool":
            if self._result_role == "user":
                message["content"] = teaching.describe_result(plain_text(message["content"]))
            return [message | {"role": self._result_role}]
        if "tool_calls" in message and not self._shows_calls:
            called = (call.get("function") or call for call in message.pop("tool_calls"))
            calls = [
                Call(str(c.get("name", "")), call_arguments(c.get("arguments"))) for c in called
            ]
            return self.calls.turns(message | {"content": plain_text(message["content"])}, calls)
        return _one_call_each(message) if self._one_call else [message]

    def _arrange(self, messages: list[Message]) -> list[Message]:
        if not (self._system and self._late_system):
            system = [m for m in messages if m["role"] == "system"]
            messages = [m for m in messages if m["role"] != "system"]
            if system:
                role = "system" if self._system else "user"
                messages.insert(0, _merged(system) | {"role": role})
        runs: list[list[Message]] = []
        for message in messages:
            if runs and self._joins(runs[-1][-1], message):
                runs[-1].append(message)
            else:
                runs.append([message])
        return [_merged(run) for run in runs]

    def _joins(self, first: Message, second: Message) -> bool:
        if first["role"] != second["role"] or first["role"] not in ("user", "assistant"):
            return False
        if "tool_call_id" in first and "tool_call_id" in second:
            return True
        return not self._repeats and not {"tool_calls", "metadata"} & {*first, *second}


def _newest_turn(messages: Sequence[Message]) -> int:
    """Where what the user has just said begins. After a tool's result, an agent speaks for them."""
    for index in reversed(range(len(messages))):
        if (role := messages[index].get("role")) in ("assistant", "tool", "function"):
            return index + 1 if role == "assistant" else len(messages)
    return 0


def _with_answers(messages: list[Message]) -> list[Message]:
    """With a note wherever a user speaks again and the assistant has said nothing but calls."""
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


def _remind(messages: list[Message]) -> None:
    """After every run of results, so that a prompt still begins with the last turn's."""
    for message, following in pairwise([*messages, {}]):
        if "tool_call_id" in message and "tool_call_id" not in following:
            message["content"] = plain_text(message["content"]) + teaching.AFTER_RESULTS


def _probe_turn(calls: int) -> Message:
    function = {"name": "f", "arguments": {"a": "b"}}
    call = {"id": _PROBE_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * calls}


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    return messages[0] | {"content": "\n\n".join(plain_text(m["content"]) for m in messages)}


def _one_call_each(message: Message) -> list[Message]:
    turns = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
    return turns[:1] + [turn | {"content": ""} for turn in turns[1:]] or [message]


def _tool_calls(calls: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise RequestError(f"{where} must be a list of objects.", param="messages")
    return [_tool_call(call) for call in calls]


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    called, custom = call.get("function"), call.get("custom")
    if called is None and isinstance(custom, dict):  # A tool that takes one free text.
        called = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
        call = {"id": call.get("id"), "type": "function"}
    if not isinstance(called, dict):
        return {key: value for key, value in call.items() if key != "function"}
    return call | {"function": called | {"arguments": call_arguments(called.get("arguments"))}}


def call_arguments(given: object) -> dict[str, Any]:
    """Templates want a mapping. Refusing a broken earlier call would end the conversation."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = given
    if isinstance(value, dict):
        return value
    return {"arguments": given} if value else {}
