"""POST /v1/chat/completions."""

from typing import Any

from starlette.datastructures import Headers

from stoker.api.body import parse
from stoker.api.chat_prompt import Effort
from stoker.api.fields import Generate, refuse
from stoker.api.reply import Reply
from stoker.api.service import Service
from stoker.api.wire import Json
from stoker.engine.admission import Admission
from stoker.engine.request import Delta, Job, Request
from stoker.errors import RequestError
from stoker.text.conversation import plain_text
from stoker.text.template import Message


class Body(Generate, kw_only=True):
    messages: list[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    functions: list[Any] = []
    modalities: list[str] = []
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: Effort | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    return_prompt_text: bool = False

    def check(self, headers: Headers) -> None:
        super().check(headers)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.tool_choice not in (("none",) if self.tools else (None, "none", "auto")):
            raise RequestError(
                'tools are supported only with tool_choice "none".',
                "Tool-call parsers are not built yet.",
                param="tool_choice" if self.tool_choice else "tools",
            )
        if self.functions:
            refuse("functions", "Tool-call parsers are not built yet.")
        if set(self.modalities) - {"text"}:
            refuse("modalities", "This model writes only text.")


def admit(service: Service, admission: Admission, data: bytes, headers: Headers) -> Reply:
    body = parse(data, Body)
    service.check_model(body.model)
    body.check(headers)
    admission.tokenizer("messages")
    text = service.prompter.render(body)
    request = Request(
        prompts=[text],
        options=body,
        add_special_tokens=body.add_special_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_field="messages",
        logprobs_field="top_logprobs",
    )
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
        request.max_tokens_field = "max_completion_tokens"
    return ChatReply(service, body, admission.admit(request), headers, text)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: Body, job: Job, headers: Headers, text: str) -> None:
        super().__init__(service, body, job, headers)
        self.body, last = body, body.messages[-1]
        answering = body.add_generation_prompt is not False and not body.continue_final_message
        self._role = service.config.chat.response_role if answering else last["role"]
        echoed = body.echo and last["role"] == self._role
        self._echo = plain_text(last.get("content")) if echoed else ""
        self._prompt: Json = {"prompt_token_ids": job.prompts[0]} if body.return_token_ids else {}
        self._prompt |= {"prompt_text": text} if body.return_prompt_text else {}

    def whole_choice(self, deltas: list[Delta]) -> Json:
        message = {"role": self._role, "content": self._echo + "".join(d.text for d in deltas)}
        unused = (
            "refusal",
            "annotations",
            "audio",
            "function_call",
            "reasoning",
            "reasoning_content",
        )
        return self._choice(deltas, message=message | dict.fromkeys(unused))

    def whole_extras(self, first: Delta) -> Json:
        extras = {"prompt_logprobs": self.prompt_logprobs(first), "prompt_token_ids": None}
        return extras | self._prompt

    def chunk_choices(self, deltas: list[Delta], first: bool) -> list[Json]:
        text = "".join(delta.text for delta in deltas)
        choices = [self._choice(deltas, delta={"content": self._echo * first + text})]
        if first:
            opening = {"index": deltas[0].index, "delta": {"role": self._role, "content": ""}}
            choices.insert(0, opening | {"logprobs": None, "finish_reason": None})
        return choices

    def chunk_extras(self, first: bool) -> Json:
        return self._prompt if first else {}

    def _choice(self, deltas: list[Delta], **content: Json) -> Json:
        scored = [(delta.token, delta.logprobs) for delta in deltas if delta.token is not None]
        named = bool(self.body.logprob_token_ids)
        return {
            "index": deltas[0].index,
            **content,
            "logprobs": self.logprobs.chat(scored, named) if self.body.logprobs else None,
            "finish_reason": deltas[-1].finish_reason,
            "stop_reason": deltas[-1].stop_reason,
            "token_ids": self.token_ids(deltas),
        }
