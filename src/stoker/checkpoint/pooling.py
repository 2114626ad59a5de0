"""Decides whether a model pools or generates, and what it makes of its hidden states."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from stoker.checkpoint import filenames
from stoker.checkpoint.files import read_json_object, read_model_text
from stoker.checkpoint.hf_config import Json, parse_config, read_hf_config
from stoker.checkpoint.sentence_transformers import (
    DenseModule,
    LayerNormModule,
    Pipeline,
    PoolingMode,
    Size,
    TokenId,
    read_pipeline,
)
from stoker.config import ModelConfig, PoolerConfig, PoolingTask
from stoker.errors import CheckpointError, UsageError

ENCODER_TYPES = ("bert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")

# Where the outputs come from: the pooled vector, the architecture's classifier of a sequence or of
# tokens, sentence-transformers' modules, or some tokens' rows of the LM head.
Head = Literal["embedding", "sequence", "token", "modules", "lm_head"]
OutputActivation = Literal["normalize", "sigmoid", "softmax", "identity"]

_GENERATIVE = re.compile(r"For(CausalLM|ConditionalGeneration)|LMHead|EncoderDecoder|Chat")
_WITHOUT_HEAD = re.compile(r"(Model|ForMaskedLM|ForPreTraining)$")
_HEADS: dict[str, Head] = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
}
_MODES: dict[str, PoolingMode] = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}
_ACTIVATIONS: dict[str, OutputActivation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}
_MAX_LABELS = 2**20


class _CrossEncoderKeys(msgspec.Struct):
    """What CrossEncoder adds to config.json."""

    activation_fn: str | None = None


class PoolingKeys(msgspec.Struct):
    """The keys of config.json, and of --hf-overrides, that concern pooling."""

    model_type: str | None = None
    architectures: list[str] | None = None
    id2label: dict[str, str | int] | None = None
    label2id: Json | None = None
    num_labels: Annotated[int, msgspec.Meta(gt=0, le=_MAX_LABELS)] | None = None
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None
    sentence_transformers: _CrossEncoderKeys | None = None
    sbert_ce_default_activation_function: str | None = None
    is_matryoshka: bool = False
    matryoshka_dimensions: list[Size] | None = None
    classifier_from_token: list[str | TokenId] | None = None
    is_original_qwen3_reranker: bool = False
    method: Literal["from_2_way_softmax", "no_post_processing"] | None = None

    @property
    def architecture(self) -> str:
        return self.architectures[0] if self.architectures else ""

    @property
    def classifier(self) -> Head | None:
        """The classifier that the architecture has, if any."""
        return next((_HEADS[end] for end in _HEADS if self.architecture.endswith(end)), None)


class PoolingSpec(msgspec.Struct, frozen=True, kw_only=True):
    """How a model pools, from its files and the flags. It is hashed into `system_fingerprint`."""

    is_encoder: bool
    head: Head
    task: PoolingTask | None  # None leaves it to the head.
    modes: tuple[PoolingMode, ...]  # Empty leaves it to the family. Their vectors are concatenated.
    include_prompt: bool
    projections: tuple[DenseModule | LayerNormModule, ...]
    score_token_ids: tuple[int, ...]
    subtracts_logits: bool  # If so, the score is the second token's logit minus the first's.
    labels: tuple[str, ...]
    activation: OutputActivation
    use_activation: bool
    logit_mean: float
    logit_sigma: float
    dimensions: int | None
    matryoshka_dimensions: tuple[int, ...] | None
    max_seq_length: int | None  # The default for --max-model-len.
    prompts: dict[str, str]
    default_prompt_name: str | None
    do_lower_case: bool
    uses_chat_template: bool


def is_pooling_model(directory: Path, model: ModelConfig) -> bool:
    """Whether the model makes embeddings or scores, and so generates no text."""
    if model.runner != "auto":
        return model.runner == "pooling"
    if model.convert in ("embed", "classify") or (directory / filenames.MODULES).exists():
        return True
    hf_config = read_hf_config(directory, model)
    if hf_config.get("classifier_from_token"):
        return True
    architectures = hf_config.get("architectures")
    name = str(architectures[0]) if architectures and isinstance(architectures, list) else ""
    if _GENERATIVE.search(name):
        return False
    is_encoder = hf_config.get("model_type") in ENCODER_TYPES and not hf_config.get("is_decoder")
    return is_encoder or name.endswith(tuple(_HEADS)) or bool(_WITHOUT_HEAD.search(name))


def read_pooling_spec(directory: Path, model: ModelConfig) -> PoolingSpec | None:
    """How the model pools, or None if it generates."""
    pooler = model.pooler
    if not is_pooling_model(directory, model):
        if pooler != PoolerConfig():
            raise UsageError(
                f"--pooler-config would change nothing, since {model.name} generates text.",
                "To pool its hidden states, pass --runner pooling.",
            )
        return None
    keys = parse_config(read_hf_config(directory, model), PoolingKeys)
    # vLLM's way to score by tokens replaces the checkpoint's, with its prompts and its activation.
    pipeline = Pipeline() if keys.classifier_from_token else read_pipeline(directory)
    is_encoder = keys.model_type in ENCODER_TYPES
    head = _choose_head(model, keys, pipeline)
    is_embedding = head == "embedding"
    _check_pooler_config(pooler, is_embedding=is_embedding)
    if head != ("modules" if pipeline.model.model_type == "CrossEncoder" else "embedding"):
        # --convert has chosen another head than the one that the modules make.
        pipeline = pipeline._replace(pooling_modes=(), projections=())

    token_ids, subtracts_logits = _find_score_tokens(directory, keys, pipeline, head)
    labels = _list_labels(keys, head, pipeline, len(token_ids) - subtracts_logits)
    normalizes = pipeline.normalizes or not pipeline.pooling_modes
    choices = pooler.use_activation, pooler.normalize if is_embedding else pooler.activation
    default = normalizes if is_embedding else True
    dimensions = pooler.dimensions or pipeline.model.truncate_dim if is_embedding else None
    can_cut = is_embedding and (keys.is_matryoshka or keys.matryoshka_dimensions or dimensions)
    mode = _MODES.get(pooler.seq_pooling_type or pooler.pooling_type or "")
    token_task: PoolingTask = "token_embed" if is_embedding else "token_classify"
    return PoolingSpec(
        is_encoder=is_encoder,
        head=head,
        task=pooler.task or (token_task if pooler.pooling_type == "ALL" else None),
        modes=(mode,) if mode else pipeline.pooling_modes,
        include_prompt=pipeline.include_prompt,
        projections=pipeline.projections,
        score_token_ids=token_ids,
        subtracts_logits=subtracts_logits,
        labels=labels,
        activation="normalize" if is_embedding else _choose_activation(keys, pipeline, len(labels)),
        use_activation=next((choice for choice in choices if choice is not None), default),
        logit_mean=pooler.logit_mean or 0.0,
        logit_sigma=pooler.logit_sigma or 1.0,
        dimensions=dimensions,
        matryoshka_dimensions=tuple(keys.matryoshka_dimensions or ()) if can_cut else None,
        max_seq_length=_find_max_seq_length(directory, pipeline, is_encoder=is_encoder),
        prompts={name: text or "" for name, text in pipeline.model.prompts.items()},
        default_prompt_name=pipeline.model.default_prompt_name,
        do_lower_case=pipeline.transformer.do_lower_case,
        uses_chat_template=pipeline.transformer.modality_config.message is not None,
    )


def _choose_head(model: ModelConfig, keys: PoolingKeys, pipeline: Pipeline) -> Head:
    """--convert decides, then sentence-transformers' modules, and then the architecture."""
    if model.convert == "embed":
        return "embedding"
    if keys.classifier_from_token or keys.is_original_qwen3_reranker or pipeline.score_token_ids:
        return "lm_head"
    if pipeline.pooling_modes and pipeline.model.model_type == "CrossEncoder":
        return "modules"
    if model.convert == "classify":
        return keys.classifier or "sequence"
    if pipeline.pooling_modes:
        return "embedding"
    if keys.classifier:
        return keys.classifier
    is_generative = bool(_GENERATIVE.search(keys.architecture))
    can_convert = is_generative and model.convert == "auto"
    has_no_head = not is_generative and _WITHOUT_HEAD.search(keys.architecture)
    if keys.architecture and not (can_convert or has_no_head):
        raise CheckpointError(
            f"The model is a {keys.architecture}, whose head Stoker cannot run as a pooler.",
            "To embed texts with the layers below that head, pass --convert embed.",
        )
    return "embedding"


def _check_pooler_config(pooler: PoolerConfig, *, is_embedding: bool) -> None:
    """Refuse a key that only the other kind of model reads."""
    for key in ("logit_mean", "logit_sigma") if is_embedding else ("dimensions",):
        if getattr(pooler, key) is not None:
            result = "embeddings" if is_embedding else "scores"
            raise UsageError(
                f"--pooler-config: {key} would change nothing, since the model gives {result}.",
                "Leave it out.",
            )


def _find_score_tokens(
    directory: Path, keys: PoolingKeys, pipeline: Pipeline, head: Head
) -> tuple[tuple[int, ...], bool]:
    """The tokens whose logits are the scores, and whether the score is a difference of two."""
    if head != "lm_head":
        return (), False
    if pipeline.score_token_ids:
        return pipeline.score_token_ids, len(pipeline.score_token_ids) == 2
    tokens = keys.classifier_from_token
    subtracts = keys.is_original_qwen3_reranker or keys.method == "from_2_way_softmax"
    if not tokens or (subtracts and len(tokens) != 2):
        raise UsageError(
            "classifier_from_token must name the false token and then the true one.",
            'Give it in --hf-overrides, as in {"classifier_from_token": ["no", "yes"]}.',
        )
    if not (subtracts or keys.method):
        raise UsageError(
            "classifier_from_token needs a method.",
            'In --hf-overrides, set "method" to from_2_way_softmax, for one score from a false and '
            "a true token, or to no_post_processing, for a score from each token.",
        )
    return _look_up_tokens(directory, tokens), subtracts


def _look_up_tokens(directory: Path, tokens: list[str | int]) -> tuple[int, ...]:
    """The ids of tokens in the model's own vocabulary, which is the one that its LM head has."""
    if all(isinstance(token, int) for token in tokens):
        return tuple(map(int, tokens))
    from tokenizers import Tokenizer

    path = directory / "tokenizer.json"
    remedy = "Give classifier_from_token as token ids."
    if not path.exists():
        raise CheckpointError(f"{directory} has no tokenizer.json to look tokens up in.", remedy)
    text = read_model_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library has no class of its own for errors.
        raise CheckpointError(f"{path} is not usable: {error}.", remedy) from None
    token_ids = []
    for token in tokens:
        token_id = token if isinstance(token, int) else tokenizer.token_to_id(token)
        if token_id is None:
            raise UsageError(
                f"classifier_from_token has {token!r}, which is not one token of the model.",
                "Spell it as tokenizer.json does, or give its id.",
            )
        token_ids.append(token_id)
    return tuple(token_ids)


def _list_labels(
    keys: PoolingKeys, head: Head, pipeline: Pipeline, num_token_scores: int
) -> tuple[str, ...]:
    """A name for each score. The names that config.json gives count only if there is one each."""
    if head == "embedding":
        return ()
    names = keys.id2label or {}
    sizes = [each.out_features for each in pipeline.projections if isinstance(each, DenseModule)]
    if head == "modules" and not sizes:
        raise CheckpointError("The model is a CrossEncoder, but no Dense module gives its scores.")
    count = sizes[-1] if sizes else num_token_scores or keys.num_labels or len(names) or 2
    if len(names) != count:
        names = {}
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _choose_activation(keys: PoolingKeys, pipeline: Pipeline, num_labels: int) -> OutputActivation:
    """The one that CrossEncoder saved, or else the one that suits the loss of the training."""
    saved = (
        pipeline.model.activation_fn
        or (keys.sentence_transformers.activation_fn if keys.sentence_transformers else None)
        or keys.sbert_ce_default_activation_function
    )
    if saved:
        name = saved.rpartition(".")[2]
        if not saved.startswith("torch.nn.") or name not in _ACTIVATIONS:
            raise CheckpointError(
                f"The model's scores have the activation {saved!r}, which Stoker lacks.",
                f"It has torch.nn's {', '.join(_ACTIVATIONS)}.",
            )
        return _ACTIVATIONS[name]
    if keys.problem_type == "regression":
        return "identity"
    is_multi_label = keys.problem_type == "multi_label_classification"
    return "sigmoid" if is_multi_label or num_labels == 1 else "softmax"


def _find_max_seq_length(directory: Path, pipeline: Pipeline, *, is_encoder: bool) -> int | None:
    """The length that the model was trained to pool. Newer checkpoints keep it in the tokenizer."""
    if pipeline.transformer.max_length:
        return pipeline.transformer.max_length
    if not (is_encoder or (directory / filenames.MODULES).exists()):
        return None
    settings = read_json_object(directory / "tokenizer_config.json", optional=True)
    length = settings.get("model_max_length")
    # A tokenizer without a limit saves a huge number.
    return length if isinstance(length, int) and 1 < length < 2**24 else None
