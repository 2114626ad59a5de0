"""POST /v1/chat/completions."""

from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from stoker.api.body import convert
from stoker.api.chat_prompt import Conversation
from stoker.api.fields import Generate, refuse
from stoker.api.pictures import after_images
from stoker.api.reply import Reply
from stoker.api.service import Service
from stoker.api.turn import Turn
from stoker.api.wire import Json, encode
from stoker.engine import checks
from stoker.engine.admission import Admission
from stoker.engine.request import Delta
from stoker.errors import RequestError
from stoker.media.prompt import Illustrator
from stoker.text.events import Arguments, CallStart, Content, Event, Finish, Reasoning
from stoker.text.parts import plain_text
from stoker.text.placeholders import without_placeholders

_UNUSED = ("refusal", "annotations", "audio", "function_call", "reasoning", "reasoning_content")


class Body(Generate, kw_only=True):
    """The fields that are not part of the `Conversation`."""

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    modalities: list[str] = []
    include_reasoning: bool = True
    add_special_tokens: bool = False
    return_prompt_text: bool = False

    def check(self, headers: Headers) -> None:
        super().check(headers)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if set(self.modalities) - {"text"}:
            refuse("modalities", "This model writes only text.")


def admit(service: Service, admission: Admission, fields: Json, headers: Headers) -> ASGIApp:
    body, conversation = convert(fields, Body), convert(fields, Conversation)
    service.check_model(body.model)
    body.check(headers)
    finish = partial(make_reply, service, admission, body, conversation, headers)
    return after_images(service, admission, conversation, body, finish)


def make_reply(
    service: Service,
    admission: Admission,
    body: Body,
    conversation: Conversation,
    headers: Headers,
    illustrator: Illustrator | None,
) -> "ChatReply":
    limit = "max_tokens"
    if body.max_completion_tokens is not None:
        body.max_tokens, limit = body.max_completion_tokens, "max_completion_tokens"
    turn = Turn(
        service,
        admission,
        conversation,
        body,
        illustrator,
        split_reasoning=bool(service.config.chat.reasoning_format) or not body.include_reasoning,
        add_special_tokens=body.add_special_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        logprobs_field="top_logprobs",
        max_tokens_field=limit,
    )
    return ChatReply(service, body, conversation, turn, headers)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, service: Service, body: Body, conversation: Conversation, turn: Turn, headers: Headers
    ) -> None:
        super().__init__(service, body, turn.job, headers)
        self.body, self._turn, last = body, turn, conversation.messages[-1]
        continuing = conversation.continue_final_message
        answering = conversation.add_generation_prompt is not False and not continuing
        self._role = service.config.chat.response_role if answering else last["role"]
        echoed = body.echo and last["role"] == self._role
        self._echo = without_placeholders(plain_text(last.get("content"))) if echoed else ""
        self._legacy = turn.prompt.offer.field == "functions"
        self._prompt: Json = (
            {"prompt_token_ids": turn.job.prompts[0]} if body.return_token_ids else {}
        )
        self._prompt |= {"prompt_text": turn.text} if body.return_prompt_text else {}
        checks.reply_text("echo", body.n * len(encode(self._echo)))
        checks.reply_text("messages", body.n * len(encode(self._role)))
        if body.stream and body.return_prompt_text:  # The first chunk of each choice has it.
            checks.reply_text("return_prompt_text", body.n * len(encode(turn.text)))

    def whole_choice(self, deltas: list[Delta]) -> Json:
        said, choice = self._said(deltas, self._echo)
        for call in said.get("tool_calls", ()):
            del call["index"]
        thinking = self.job.thinking
        reasons = self._turn.splits_reasoning and thinking and thinking.opened
        parsed = reasons or said.keys() & {"reasoning", "tool_calls", "function_call"}
        empty = {"role": self._role, "content": None if parsed else ""} | dict.fromkeys(_UNUSED)
        return {"index": deltas[0].index, "message": empty | said} | choice

    def whole_extras(self, first: Delta) -> Json:
        extras = {"prompt_logprobs": self.prompt_logprobs(first), "prompt_token_ids": None}
        return extras | self._prompt

    def chunk_choices(self, deltas: list[Delta], first: bool) -> list[Json]:
        said, choice = self._said(deltas, self._echo * first)
        index = {"index": deltas[0].index}
        choices = [index | {"delta": said or {"content": ""}} | choice]
        if first:
            opening = index | {"delta": {"role": self._role, "content": ""}}
            choices.insert(0, opening | {"logprobs": None, "finish_reason": None})
        return choices

    def chunk_extras(self, first: bool) -> Json:
        return self._prompt if first else {}

    def completion_details(self) -> Json | None:
        if not self.service.config.chat.reasoning_format:
            return None
        return {"reasoning_tokens": self._turn.reasoning_tokens}

    def _said(self, deltas: list[Delta], echo: str) -> tuple[Json, Json]:
        """What these deltas add to a message, and the other fields of its choice."""
        reader, shown = self._turn.readers[deltas[0].index], []
        events: list[Event] = [Content(echo)]
        for delta in deltas:
            if self.body.include_reasoning or not reader.reasoning:  # Logprobs spell the text.
                shown.append(delta)
            events += reader.read(delta)
        scored = [(delta.token, delta.logprobs) for delta in shown if delta.token is not None]
        named = bool(self.body.logprob_token_ids)
        return self._message(events), {
            "logprobs": self.logprobs.chat(scored, named) if self.body.logprobs else None,
            "finish_reason": self._finish_reason(events[-1]),
            "stop_reason": deltas[-1].stop_reason,
            "token_ids": self.token_ids(shown),
        }

    def _message(self, events: list[Event]) -> Json:
        message: Json = {}
        if content := "".join(event.text for event in events if isinstance(event, Content)):
            message["content"] = content
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        if reasoning and self.body.include_reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := _calls(events):
            message |= (
                {"function_call": calls[0]["function"]} if self._legacy else {"tool_calls": calls}
            )
        return message

    def _finish_reason(self, last: Event) -> str | None:
        if not isinstance(last, Finish):
            return None
        if last.reason != "tool_calls":
            return last.reason
        if self._turn.prompt.offer.named:
            return "stop"
        return "function_call" if self._legacy else "tool_calls"


def _calls(events: list[Event]) -> list[Json]:
    starts = {event.index: event for event in events if isinstance(event, CallStart)}
    pieces: dict[int, list[str]] = {}
    for event in events:
        if isinstance(event, CallStart | Arguments):
            texts = pieces.setdefault(event.index, [])
            texts.append(event.text if isinstance(event, Arguments) else "")
    calls = []
    for index, texts in pieces.items():
        call: Json = {"index": index, "function": {"arguments": "".join(texts)}}
        if start := starts.get(index):
            call |= {"id": start.id, "type": "function"}
            call["function"] = {"name": start.name} | call["function"]
        calls.append(call)
    return calls
