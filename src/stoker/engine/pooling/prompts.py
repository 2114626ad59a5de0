"""Makes a pooling model's prompts from texts, token ids, conversations and pairs of texts."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from stoker import checks
from stoker.config import ChatConfig
from stoker.engine.chat.renderer import ChatRenderer, Conversation
from stoker.engine.input_processor import raise_over_limit
from stoker.engine.pooling.options import resolve_limit, resolve_prompt
from stoker.engine.pooling.request import PoolingRequest, ScoreRequest
from stoker.engine.pooling.tokenizing import InputName, InputTokenizer, LengthLimit, fit_token_ids
from stoker.engine.truncation import Affixes, affixes_to_keep
from stoker.errors import RequestError
from stoker.ipc.engine_messages import ResolvedPooling
from stoker.ipc.model_info import ModelInfo
from stoker.text.score_template import CONCATENATION, ScoreTemplate

MAX_REPEATED_CHARACTERS = 1_000_000  # What a template is given again for each input, in all.

_CONTENT_PROBE = "\ue000content\ue000"


class PoolingPrompt(NamedTuple):
    """One input's token ids, and what to make of them."""

    name: InputName
    token_ids: list[int]
    pooling: ResolvedPooling


def check_repeated(field: str, num_inputs: int, *shared: object) -> None:
    """Limit the work of a template that is given the same values for each input."""
    num_characters = (num_inputs - 1) * len(repr(shared))
    if num_characters > MAX_REPEATED_CHARACTERS:
        noun = "characters of repeated template input"
        raise_over_limit(field, num_characters, noun, MAX_REPEATED_CHARACTERS)


class PromptBuilder:
    """Gives each input the tokens that sentence-transformers would, or with a template, vLLM.

    The methods are generators, so that a request stops at its first input that is refused.
    """

    def __init__(
        self,
        config: ChatConfig,
        model_info: ModelInfo,
        tokenizer: InputTokenizer | None,
        renderer: ChatRenderer,
    ) -> None:
        assert model_info.pooling
        self._config = config
        self._model_info = model_info
        self._info = model_info.pooling
        self._tokenizer = tokenizer
        self._renderer = renderer

    def build(self, request: PoolingRequest, pooling: ResolvedPooling) -> Iterator[PoolingPrompt]:
        """A prompt for each input."""
        field = request.input_field
        limit = resolve_limit(self._model_info.max_model_len, request.fields)
        prefix = resolve_prompt(self._info, request.fields.prompt_name)
        add_special = request.add_special_tokens
        text_pooling = pooling
        if prefix and not self._info.include_prompt and self._tokenizer:
            count = self._tokenizer.count_prompt_tokens(prefix, add_special is not False)
            text_pooling = replace(pooling, num_excluded_tokens=count)
        for index, each in enumerate(request.inputs, request.first_index):
            name = InputName(field, index)
            if isinstance(each, str) and not self._info.uses_chat_template:
                tokenizer = self._require_tokenizer(field)
                ids = tokenizer.encode_text(prefix + each, name, limit, add_special is not False)
                yield PoolingPrompt(name, ids, text_pooling)
                continue
            if isinstance(each, str):
                each = _as_conversation(prefix, each)
            elif request.fields.prompt_name:
                raise RequestError(
                    f"prompt_name applies only to a text, and {name} is not one.",
                    param="prompt_name",
                )
            if isinstance(each, Conversation):
                ids = self._encode_conversation(each, name, limit, bool(add_special))
            else:
                ids = fit_token_ids(each, name, limit, self._model_info.input_vocab_size)
            yield PoolingPrompt(name, ids, pooling)

    def build_apart(
        self, request: ScoreRequest, pooling: ResolvedPooling
    ) -> Iterator[PoolingPrompt]:
        """A prompt for each query and then for each document, for an embedding model."""
        _refuse_instruction(request)
        request = self._cut_texts(request)
        queries = PoolingRequest(
            inputs=request.queries,
            fields=request.fields,
            input_field=request.queries_field,
            first_index=request.first_index if len(request.queries) > 1 else 0,
        )
        documents = PoolingRequest(
            inputs=request.documents,
            fields=replace(request.fields, prompt_name=None),
            input_field=request.documents_field,
            first_index=request.first_index,
        )
        yield from self.build(queries, pooling)
        yield from self.build(documents, pooling)

    def build_pairs(
        self, request: ScoreRequest, pooling: ResolvedPooling
    ) -> Iterator[PoolingPrompt]:
        """A prompt for each document with its query, for a cross-encoder."""
        request = self._cut_texts(request)
        if template := self._find_score_template(request):
            return self._render_pairs(request, pooling, template)
        return self._join_pairs(request, pooling)

    def _require_tokenizer(self, field: str) -> InputTokenizer:
        return checks.require_tokenizer(field, self._tokenizer)

    def _encode_conversation(
        self, conversation: Conversation, name: InputName, limit: LengthLimit, add_special: bool
    ) -> list[int]:
        """A cut keeps what the template writes after the last message, where a model may pool."""
        tokenizer = self._require_tokenizer(name.field)
        text = self._renderer.render(conversation)

        def find_affixes() -> Affixes:
            *earlier, last = conversation.messages
            probe = replace(conversation, messages=[*earlier, last | {"content": _CONTENT_PROBE}])
            _, _, ending = self._renderer.render(probe).partition(_CONTENT_PROBE)
            prefix, suffix = affixes_to_keep(tokenizer.tokenizer, text, add_special)
            return Affixes(prefix, [*tokenizer.tokenizer.encode(ending, special=False), *suffix])

        return tokenizer.encode_rendered(text, name, limit, add_special, find_affixes)

    def _cut_texts(self, request: ScoreRequest) -> ScoreRequest:
        """Apply `max_tokens_per_query` and `max_tokens_per_doc`."""
        tokenizer = self._require_tokenizer(request.documents_field)

        def cut_each(texts: Sequence[str], field: str, num_tokens: int) -> Sequence[str]:
            checks.require_range(field, num_tokens, 0)
            if not 0 < num_tokens <= self._model_info.max_model_len:
                return texts
            return [tokenizer.cut_text(text, num_tokens) for text in texts]

        fields = request.fields
        return replace(
            request,
            queries=cut_each(request.queries, "max_tokens_per_query", fields.max_tokens_per_query),
            documents=cut_each(request.documents, "max_tokens_per_doc", fields.max_tokens_per_doc),
        )

    def _join_pairs(
        self, request: ScoreRequest, pooling: ResolvedPooling
    ) -> Iterator[PoolingPrompt]:
        """Each document after its query, with the tokenizer's separators and token types."""
        tokenizer = self._require_tokenizer(request.documents_field)
        limit = resolve_limit(self._model_info.max_model_len, request.fields)
        prefix = resolve_prompt(self._info, request.fields.prompt_name)
        query_ids: list[int] = []
        for offset, document in enumerate(request.documents):
            index = request.first_index + offset
            if offset < len(request.queries):
                name = InputName(request.queries_field, index if len(request.queries) > 1 else None)
                query_ids = tokenizer.encode_query(prefix + request.queries[offset], name, limit)
            name = InputName(request.documents_field, index)
            ids, second_start = tokenizer.encode_pair(query_ids, document, name, limit)
            if self._info.num_token_types == 1:
                second_start = None
            yield PoolingPrompt(name, ids, replace(pooling, second_segment_start=second_start))

    def _find_score_template(self, request: ScoreRequest) -> ScoreTemplate | None:
        """The operator's template, or the checkpoint's if sentence-transformers would use it.

        Other rerankers ship their base model's chat template, which they were not trained with.
        """
        fields = request.fields
        template = self._renderer.template
        variables = dict(self._config.default_chat_template_kwargs)
        if fields.instruction:
            variables["instruction"] = fields.instruction
        variables |= fields.chat_template_kwargs
        if template and self._config.chat_template:
            system = resolve_prompt(self._info, fields.prompt_name or "")
        elif template and self._info.uses_chat_template:
            system = fields.instruction or resolve_prompt(self._info, fields.prompt_name)
        else:
            _refuse_instruction(request)
            if not self._info.concatenates_pairs:
                return None
            template, system = CONCATENATION, resolve_prompt(self._info, fields.prompt_name)
        shared_query = request.queries[0] if len(request.queries) == 1 else ""
        check_repeated(request.documents_field, len(request.documents), shared_query, variables)
        return ScoreTemplate(template, variables, system)

    def _render_pairs(
        self, request: ScoreRequest, pooling: ResolvedPooling, template: ScoreTemplate
    ) -> Iterator[PoolingPrompt]:
        """Each pair as the template writes it. A cut keeps all of the template's own text."""
        tokenizer = self._require_tokenizer(request.documents_field)
        limit = resolve_limit(self._model_info.max_model_len, request.fields)
        # vLLM adds special tokens around an operator's template. A checkpoint's writes its own.
        add_special = bool(self._config.chat_template) or not self._info.uses_chat_template

        def find_affixes() -> Affixes:
            prefix, suffix = tokenizer.affixes if add_special else Affixes()
            return Affixes(
                [*prefix, *tokenizer.tokenizer.encode(template.prefix, special=False)],
                [*tokenizer.tokenizer.encode(template.suffix, special=False), *suffix],
            )

        def encode(query: str, document: str, name: InputName) -> list[int]:
            text = template.render(query, document)
            return tokenizer.encode_rendered(text, name, limit, add_special, find_affixes)

        @cache
        def find_room() -> int:
            empty = tokenizer.tokenizer.encode(template.render("", ""), special=add_special)
            return limit.find_room(len(empty))

        for offset, document in enumerate(request.documents):
            name = InputName(request.documents_field, request.first_index + offset)
            query = request.queries[offset % len(request.queries)]
            ids = encode(query, document, name)
            if limit.side and len(ids) == limit.num_tokens:
                # Cut as one text, the pair could have lost its whole query or its whole document.
                texts = tokenizer.cut_pair(query, document, name, find_room(), limit.side)
                ids = encode(*texts, name)
            yield PoolingPrompt(name, ids, pooling)


def _as_conversation(prompt: str, text: str) -> Conversation:
    """A text as sentence-transformers gives it to a model that takes messages."""
    system = [{"role": "system", "content": prompt}] if prompt else []
    messages = [*system, {"role": "user", "content": text}]
    return Conversation(messages=messages, add_generation_prompt=False)


def _refuse_instruction(request: ScoreRequest) -> None:
    if request.fields.instruction:
        raise RequestError(
            "instruction needs a reranker with a score template, and this server has none.",
            "Leave it out, or put it in the query.",
            param="instruction",
        )
