"""POST /v1/chat/completions."""

from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from stoker import checks
from stoker.api.context import ServingContext
from stoker.api.images import respond_after_images
from stoker.api.openai.fields import GenerateFields, raise_unsupported
from stoker.api.openai.writer import ResponseWriter
from stoker.api.wire import Json, encode
from stoker.engine.chat.renderer import Conversation
from stoker.engine.chat.turn import ChatTurn
from stoker.engine.client_input import convert
from stoker.engine.input_processor import InputProcessor
from stoker.engine.lora.adapter import Adapter
from stoker.engine.request import ChoiceDelta
from stoker.errors import RequestError
from stoker.multimodal.inputs import ImageInserter
from stoker.text.content_parts import plain_text
from stoker.text.conversation import Effort
from stoker.text.events import Content, Event, Finish, Reasoning, ToolCallArguments, ToolCallStart
from stoker.text.placeholders import without_placeholders
from stoker.text.reasoning import APPEND_THINK
from stoker.text.template import Message

# The keys that a reply's message always has, with null if there is nothing to put in them.
_NULLABLE_KEYS = (
    "refusal",
    "annotations",
    "audio",
    "function_call",
    "reasoning",
    "reasoning_content",
)


class ChatFields(GenerateFields, kw_only=True):
    """The fields of a chat completion other than `messages`, which a batch shares."""

    # These become the `Conversation`.
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    functions: list[dict[str, Any]] = []
    function_call: str | dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    modalities: list[str] = []
    include_reasoning: bool = True
    add_special_tokens: bool = False
    return_prompt_text: bool = False

    def validate(self, headers: Headers) -> None:
        super().validate(headers)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if set(self.modalities) - {"text"}:
            raise_unsupported("modalities", "This model writes only text.")

    def to_conversation(self, messages: list[Message]) -> Conversation:
        names = (name for name in Conversation.__struct_fields__ if name != "messages")
        return Conversation(messages=messages, **{name: getattr(self, name) for name in names})


class ChatCompletionRequest(ChatFields, kw_only=True):
    """A request to continue a conversation."""

    messages: list[Message]


def create_chat_completion(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> ASGIApp:
    """Handle a chat completion, and return the response that runs it."""
    body = convert(fields, ChatCompletionRequest)
    adapter = context.check_model(body.model)
    body.validate(headers)
    conversation = body.to_conversation(body.messages)
    make_response = partial(
        make_chat_response, context, input_processor, body, conversation, headers, adapter
    )
    return respond_after_images(
        context, input_processor, conversation, body.to_sampling_fields(), make_response
    )


def make_chat_response(
    context: ServingContext,
    input_processor: InputProcessor,
    body: ChatFields,
    conversation: Conversation,
    headers: Headers,
    adapter: Adapter | None,
    insert_images: ImageInserter | None,
) -> "ChatCompletionResponse":
    """Render and process one conversation, once its images are loaded."""
    sampling_fields = body.to_sampling_fields()
    max_tokens_field = "max_tokens"
    if body.max_completion_tokens is not None:
        sampling_fields.max_tokens = body.max_completion_tokens
        max_tokens_field = "max_completion_tokens"
    turn = ChatTurn(
        context,
        input_processor,
        conversation,
        sampling_fields,
        insert_images,
        body.get_constraint(),
        adapter=adapter,
        split_reasoning=context.config.chat.reasoning_parser not in (None, APPEND_THINK)
        or not body.include_reasoning,
        add_special_tokens=body.add_special_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        logprobs_field="top_logprobs",
        max_tokens_field=max_tokens_field,
    )
    return ChatCompletionResponse(context, body, conversation, turn, headers)


class ChatCompletionResponse(ResponseWriter):
    """Writes the choices of a chat completion, as messages or as the deltas of a stream."""

    id_prefix = "chatcmpl"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        context: ServingContext,
        body: ChatFields,
        conversation: Conversation,
        turn: ChatTurn,
        headers: Headers,
    ) -> None:
        super().__init__(context, body, turn.request, headers)
        self._fields = body
        self._turn = turn
        self._uses_functions = turn.prompt.tool_config.field == "functions"

        last_message = conversation.messages[-1]
        starts_new_message = (
            conversation.add_generation_prompt is not False
            and not conversation.continue_final_message
        )
        self._role = (
            context.config.chat.response_role if starts_new_message else last_message["role"]
        )
        self._echo = ""
        if body.echo and last_message["role"] == self._role:
            self._echo = without_placeholders(plain_text(last_message.get("content")))
        self._prompt_extras: Json = {}
        if body.return_token_ids:
            self._prompt_extras["prompt_token_ids"] = turn.request.prompts[0]
        if body.return_prompt_text:
            self._prompt_extras["prompt_text"] = turn.prompt_text

        checks.require_reply_size("echo", body.n * len(encode(self._echo)))
        checks.require_reply_size("messages", body.n * len(encode(self._role)))
        if body.stream and body.return_prompt_text:  # The first chunk of each choice has it.
            checks.require_reply_size("return_prompt_text", body.n * len(encode(turn.prompt_text)))

    def body_choice(self, deltas: list[ChoiceDelta]) -> Json:
        message, choice_fields = self._parse_deltas(deltas, self._echo)
        for call in message.get("tool_calls", ()):
            del call["index"]
        has_other_parts = message.keys() & {"reasoning", "tool_calls", "function_call"}
        # With no text, content is null if the model reasoned or called a tool, and else empty.
        no_content = None if self._turn.starts_in_reasoning or has_other_parts else ""
        defaults = {"role": self._role, "content": no_content} | dict.fromkeys(_NULLABLE_KEYS)
        return {"index": deltas[0].index, "message": defaults | message} | choice_fields

    def body_extras(self, first: ChoiceDelta) -> Json:
        extras = {"prompt_logprobs": self.prompt_logprobs(first), "prompt_token_ids": None}
        return extras | self._prompt_extras

    def chunk_choices(self, deltas: list[ChoiceDelta], is_first: bool) -> list[Json]:
        message, choice_fields = self._parse_deltas(deltas, self._echo if is_first else "")
        index = deltas[0].index
        choice = {"index": index, "delta": message or {"content": ""}} | choice_fields
        if not is_first:
            return [choice]
        role_choice = {
            "index": index,
            "delta": {"role": self._role, "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        return [role_choice, choice]

    def chunk_extras(self, is_first: bool) -> Json:
        return self._prompt_extras if is_first else {}

    def completion_details(self) -> Json | None:
        if not (self.context.config.chat.reasoning_parser or self._turn.prompt.is_harmony):
            return None
        return {"reasoning_tokens": self._turn.reasoning_tokens}

    def _parse_deltas(self, deltas: list[ChoiceDelta], echo: str) -> tuple[Json, Json]:
        """What one choice's deltas add to its message, and the choice's other fields."""
        parser = self._turn.parsers[deltas[0].index]
        visible = []  # Hidden reasoning is left out, since its logprobs and ids would reveal it.
        events: list[Event] = [Content(echo)]
        for delta in deltas:
            if self._fields.include_reasoning or not parser.in_reasoning:
                visible.append(delta)
            events += parser.parse(delta)
        logprobs = None
        if self._fields.logprobs:
            tokens = [(delta.token, delta.logprobs) for delta in visible if delta.token is not None]
            logprobs = self.logprob_writer.format_chat(tokens, bool(self._fields.logprob_token_ids))
        return self._build_message(events), {
            "logprobs": logprobs,
            "finish_reason": self._finish_reason(events[-1]),
            "stop_reason": deltas[-1].stop_reason,
            "token_ids": self.token_ids(visible),
        }

    def _build_message(self, events: list[Event]) -> Json:
        message: Json = {}
        if content := "".join(event.text for event in events if isinstance(event, Content)):
            message["content"] = content
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        if reasoning and self._fields.include_reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if tool_calls := _build_tool_calls(events):
            if self._uses_functions:
                message["function_call"] = tool_calls[0]["function"]
            else:
                message["tool_calls"] = tool_calls
        return message

    def _finish_reason(self, last_event: Event) -> str | None:
        if not isinstance(last_event, Finish):
            return None
        if last_event.reason != "tool_calls":
            return last_event.reason
        if self._turn.prompt.tool_config.is_named:
            return "stop"
        return "function_call" if self._uses_functions else "tool_calls"


def _build_tool_calls(events: list[Event]) -> list[Json]:
    """The `tool_calls` for some events. A call that began in an earlier chunk has no id or name."""
    starts = {event.index: event for event in events if isinstance(event, ToolCallStart)}
    arguments: dict[int, list[str]] = {}
    for event in events:
        if isinstance(event, ToolCallStart):
            arguments.setdefault(event.index, [])
        elif isinstance(event, ToolCallArguments):
            arguments.setdefault(event.index, []).append(event.text)
    calls = []
    for index, pieces in arguments.items():
        call: Json = {"index": index, "function": {"arguments": "".join(pieces)}}
        if start := starts.get(index):
            call |= {"id": start.id, "type": "function"}
            call["function"] = {"name": start.name} | call["function"]
        calls.append(call)
    return calls
