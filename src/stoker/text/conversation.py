"""Fitting what clients send to what a chat template can take, so that no text is lost."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from stoker.errors import RequestError
from stoker.text.template import ChatTemplate, Message, TemplateFailed

ContentFormat = Literal["auto", "string", "openai"]

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_CONTINUE = "\ue000continue\ue000"


class ChatFormat:
    """A template, and what it was seen to do with each awkward shape of conversation."""

    def __init__(self, template: ChatTemplate, content_format: ContentFormat) -> None:
        self._template = template
        strings = self._keeps("user")
        parts = self._keeps("user", parts=True)
        self._keep_parts = content_format == "openai" or (content_format == "auto" and parts)
        self._only_parts = content_format == "openai" or (self._keep_parts and not strings)

        def keeps(*roles: str) -> bool:
            return self._keeps(*roles, parts=self._only_parts)

        # A template that can take nothing is left to say so itself.
        works = keeps("user")
        self._system = keeps("system", "user") or not works
        self._late_system = keeps("system", "user", "assistant", "system", "user") or not works
        self._repeats = keeps("user", "user") or not works
        self._one_call = self._takes_calls(1) and not self._takes_calls(2)
        self._roles = {} if "developer" in template.source else {"developer": "system"}
        if not keeps("user", "assistant", "tool") and keeps("user", "assistant", "observation"):
            self._roles["tool"] = "observation"

    def render(
        self,
        messages: Sequence[Message],
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool = True,
        continue_final: bool = False,
    ) -> str:
        fitted = self._arrange([self._normal(m, f"messages[{i}]") for i, m in enumerate(messages)])
        if continue_final:
            fitted[-1]["content"] = plain_text(fitted[-1]["content"]) + _CONTINUE
        for message in fitted:
            if self._only_parts and isinstance(message["content"], str):
                message["content"] = _parts(message["content"])
        try:
            text = self._template.render(fitted, add_generation_prompt, **variables)
        except TemplateFailed as error:
            raise RequestError(f"The chat template failed: {error}", param="messages") from None
        if continue_final:
            text, found, _ = text.rpartition(_CONTINUE)
            if not found:
                raise RequestError(
                    "The chat template leaves out the final message, so it cannot be continued.",
                    param="continue_final_message",
                )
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

    def _takes_calls(self, count: int) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call] * count}
        try:
            self._template.render([{"role": "user", "content": "probe"}, turn])
        except TemplateFailed:
            return False
        return True

    def _normal(self, given: Message, where: str) -> Message:
        message = {key: value for key, value in given.items() if value is not None}
        role, content = message.get("role"), message.get("content", "")
        if not isinstance(role, str) or not role:
            raise RequestError(f"{where}.role must be a string.", param="messages")
        message["role"] = self._roles.get(role, role)
        if isinstance(content, list):
            texts = [_text_of(part, f"{where}.content[{i}]") for i, part in enumerate(content)]
            # Templates that read parts do so for users, and often print any other role's list.
            as_parts = self._only_parts or (self._keep_parts and role == "user")
            content = _parts(*texts) if as_parts and texts else "\n".join(texts)
        elif not isinstance(content, str):
            raise RequestError(
                f"{where}.content must be a string or a list of parts.", param="messages"
            )
        message["content"] = content
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls")
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return message

    def _arrange(self, messages: list[Message]) -> list[Message]:
        if self._one_call:
            messages = [turn for message in messages for turn in _one_call_each(message)]
        if not (self._system and self._late_system):
            system = [m for m in messages if m["role"] == "system"]
            messages = [m for m in messages if m["role"] != "system"]
            if system:
                role = "system" if self._system else "user"
                messages.insert(0, _merged(system) | {"role": role})
        if self._repeats:
            return messages
        runs: list[list[Message]] = []
        for message in messages:
            if runs and message["role"] == runs[-1][0]["role"] == "user":
                runs[-1].append(message)
            else:
                runs.append([message])
        return [_merged(run) for run in runs]


def plain_text(content: Any) -> str:
    """The text of a message's content, which `render` has accepted."""
    if isinstance(content, list):
        return "\n".join(_text_of(part, "content") for part in content)
    return content or ""


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    return messages[0] | {"content": "\n\n".join(plain_text(m["content"]) for m in messages)}


def _one_call_each(message: Message) -> list[Message]:
    turns = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
    return turns[:1] + [turn | {"content": ""} for turn in turns[1:]] or [message]


def _text_of(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise RequestError(f"{where} must be an object.", param="messages")
    kind = str(part.get("type") or next(iter(part), "text"))[:40]
    if kind not in _TEXT_KEYS:
        raise RequestError(
            f"{where} is of type {kind!r}, but this model takes only text.", param="messages"
        )
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise RequestError(f"{where}.{_TEXT_KEYS[kind]} must be a string.", param="messages")
    return text


def _tool_calls(calls: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise RequestError(f"{where} must be a list of objects.", param="messages")
    return [_tool_call(call) for call in calls]


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    called = call.get("function")
    if not isinstance(called, dict):
        return call
    return call | {"function": called | {"arguments": _arguments(called.get("arguments"))}}


def _arguments(given: object) -> dict[str, Any]:
    """Templates want a mapping. Refusing a broken earlier call would end the conversation."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = given
    if isinstance(value, dict):
        return value
    return {"arguments": given} if value else {}
