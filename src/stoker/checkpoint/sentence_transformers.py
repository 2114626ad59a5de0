"""Reads the files in which sentence-transformers says what surrounds the transformer."""

import json
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from stoker.checkpoint import filenames
from stoker.checkpoint.files import read_json_object, read_model_text
from stoker.checkpoint.hf_config import Json, parse_config
from stoker.errors import CheckpointError

T = TypeVar("T")
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Size = Annotated[int, msgspec.Meta(gt=0, lt=2**24)]
TokenId = Annotated[int, msgspec.Meta(ge=0)]
_Empty = Annotated[Json, msgspec.Meta(max_length=0)]

_PACKAGE = "sentence_transformers."
_KINDS_WITH_WEIGHTS = ("Dense", "LayerNorm")
# The older files have a switch for each mode. The vectors are concatenated in this order.
_MODES_BY_SWITCH: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class ModuleEntry(msgspec.Struct):
    """One entry of modules.json."""

    path: str
    type: str

    @property
    def kind(self) -> str:
        """The name of one of sentence-transformers' own classes, or else the whole import path."""
        return self.type.rpartition(".")[2] if self.type.startswith(_PACKAGE) else self.type


class ModelSettings(msgspec.Struct):
    """config_sentence_transformers.json."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None

    def __post_init__(self) -> None:
        if self.default_prompt_name not in (None, *self.prompts):
            raise ValueError("default_prompt_name is not one of the prompts")


class _Modality(msgspec.Struct):
    """Which of the transformer's results the next module takes."""

    method: Literal["forward"] = "forward"
    method_output_name: Literal["last_hidden_state", "logits"] = "last_hidden_state"


class _Modalities(msgspec.Struct):
    """The kinds of input that the transformer takes, apart from images and the like."""

    text: _Modality | None = None
    message: _Modality | None = None


class _TokenizerArguments(msgspec.Struct, forbid_unknown_fields=True):
    """The tokenizer's arguments that change no token. Any other is refused by name."""

    model_max_length: Size | None = None
    padding_side: str | None = None
    trust_remote_code: bool | None = None


class TransformerSettings(msgspec.Struct):
    """sentence_bert_config.json."""

    transformer_task: Literal[
        "feature-extraction", "sequence-classification", "text-generation"
    ] = "feature-extraction"
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: _Modalities = msgspec.field(default_factory=_Modalities)
    tokenizer_args: _TokenizerArguments | None = None
    processor_kwargs: _TokenizerArguments | None = None  # The same, under its newer name.
    # These would change the model or its tokens, and so are refused by name.
    config_args: _Empty | None = None
    config_kwargs: _Empty | None = None
    processing_kwargs: _Empty | None = None
    query_expansion: None = None
    query_length: None = None
    document_length: None = None

    @property
    def max_length(self) -> int | None:
        arguments = self.tokenizer_args or self.processor_kwargs or _TokenizerArguments()
        return arguments.model_max_length or self.max_seq_length


class _PoolingSettings(msgspec.Struct):
    """The config.json of a Pooling module, without the older switches."""

    pooling_mode: PoolingMode | Annotated[list[PoolingMode], msgspec.Meta(min_length=1)] = "mean"
    include_prompt: bool = True


class DenseModule(msgspec.Struct, frozen=True, tag=True):
    """A linear layer and an activation, applied to the pooled vector."""

    path: str
    in_features: Annotated[int, msgspec.Meta(gt=0, lt=2**24, multiple_of=2)]
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class LayerNormModule(msgspec.Struct, frozen=True, tag=True):
    """A LayerNorm of the pooled vector."""

    path: str
    dimension: Size


class _LogitScore(msgspec.Struct):
    """A score that is one token's logit, minus another's if there are two."""

    true_token_id: TokenId
    false_token_id: TokenId | None = None


class Pipeline(NamedTuple):
    """What a checkpoint's modules do. The defaults stand for a checkpoint that has none."""

    model: ModelSettings = ModelSettings()
    transformer: TransformerSettings = TransformerSettings()
    pooling_modes: tuple[PoolingMode, ...] = ()
    include_prompt: bool = True
    projections: tuple[DenseModule | LayerNormModule, ...] = ()
    normalizes: bool = False
    score_token_ids: tuple[int, ...] = ()  # A false token's if there is one, and the true token's.


def read_pipeline(directory: Path) -> Pipeline:
    """Read every module's settings. A module or an order that Stoker cannot follow is refused."""
    modules = [module for module in list_modules(directory) if module.kind != "Dropout"]
    if not modules:
        return Pipeline()
    first, *others = modules
    if first.kind != "Transformer" or first.path not in ("", "."):
        raise _unsupported(first, "as the first module")
    settings_files = [name for name in filenames.TRANSFORMER_MODULE if (directory / name).exists()]
    settings_file = (settings_files or filenames.TRANSFORMER_MODULE)[0]
    pipeline = Pipeline(
        _read_settings(directory, filenames.SENTENCE_TRANSFORMER, ModelSettings),
        _read_settings(directory, settings_file, TransformerSettings),
    )
    for module in others:
        pipeline = _append(pipeline, directory, module)
    return pipeline


def list_modules(directory: Path) -> list[ModuleEntry]:
    """The entries of modules.json, or none if there is no such file."""
    path = directory / filenames.MODULES
    if not path.exists():
        return []
    try:
        modules = msgspec.convert(json.loads(read_model_text(path)), list[ModuleEntry])
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a valid list of modules: {error}.") from None
    for module in modules:
        folder = PurePosixPath(module.path)
        if folder.is_absolute() or ".." in folder.parts or "\0" in module.path:
            raise CheckpointError(f"{path} names {module.path!r}, which is outside the checkpoint.")
    return modules


def settings_files(directory: Path) -> list[str]:
    """The small files that `read_pipeline` may read. modules.json names all but itself."""
    modules = list_modules(directory)
    if not modules:
        return [filenames.MODULES]
    return [
        filenames.MODULES,
        filenames.SENTENCE_TRANSFORMER,
        *filenames.TRANSFORMER_MODULE,
        *(_config_file(module) for module in modules[1:]),
    ]


def folders_with_weights(directory: Path) -> list[str]:
    """The subfolders that hold weights of their own."""
    return [module.path for module in list_modules(directory) if module.kind in _KINDS_WITH_WEIGHTS]


def _append(pipeline: Pipeline, directory: Path, module: ModuleEntry) -> Pipeline:
    """The pipeline with one more module at its end."""
    file = _config_file(module)
    is_first = not (pipeline.pooling_modes or pipeline.score_token_ids)
    takes_vector = bool(pipeline.pooling_modes) and not pipeline.normalizes
    match module.kind:
        case "Pooling" if is_first:
            settings = read_json_object(directory / file)
            modes = [mode for key, mode in _MODES_BY_SWITCH.items() if settings.get(key)]
            pooling = parse_config(
                {"pooling_mode": modes or "mean"} | settings, _PoolingSettings, file
            )
            mode = pooling.pooling_mode
            return pipeline._replace(
                pooling_modes=(mode,) if isinstance(mode, str) else tuple(mode),
                include_prompt=pooling.include_prompt,
            )
        case "LogitScore" if is_first:
            score = parse_config(read_json_object(directory / file), _LogitScore, file)
            token_ids = (score.false_token_id, score.true_token_id)
            return pipeline._replace(score_token_ids=tuple(i for i in token_ids if i is not None))
        case "Dense" | "LayerNorm" if takes_vector:
            struct_type: Any = DenseModule if module.kind == "Dense" else LayerNormModule
            settings = read_json_object(directory / file) | {"path": module.path}
            projection = parse_config(settings, struct_type, file)
            return pipeline._replace(projections=(*pipeline.projections, projection))
        case "Normalize" if pipeline.pooling_modes:
            return pipeline._replace(normalizes=True)
    raise _unsupported(module, "in that place")


def _config_file(module: ModuleEntry) -> str:
    return str(PurePosixPath(module.path, "config.json"))


def _read_settings(directory: Path, name: str, struct_type: type[T]) -> T:
    return parse_config(read_json_object(directory / name, optional=True), struct_type, name)


def _unsupported(module: ModuleEntry, place: str) -> CheckpointError:
    return CheckpointError(
        f"The model's modules.json has {module.type!r} at {module.path!r}, which Stoker cannot run "
        f"{place}.",
        "It runs a Transformer at the top of the checkpoint, and then LogitScore, or Pooling, any "
        "Dense and LayerNorm modules, and Normalize.",
    )
