"""Loads and runs transformers' own processor for a checkpoint, on images alone.

Importing this module imports transformers, and with it torch. No checkpoint code is ever run.
"""

import inspect
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import (  # type: ignore[attr-defined]
    PROCESSOR_MAPPING_NAMES,
)

from stoker.checkpoint import filenames
from stoker.checkpoint.files import read_json_object
from stoker.checkpoint.hf_config import Json
from stoker.errors import CheckpointError

# These options say how arrays are handed over, and not what they hold.
_RESERVED_OPTIONS = ("data_format", "device", "disable_grouping", "input_data_format")


class ProcessorOutput(NamedTuple):
    """What a processor makes of a prompt and its images. The tensors are a batch of one."""

    text: str  # With each image's marker expanded.
    text_inputs: dict[str, Any]  # The tensors with a value for each token, such as `input_ids`.
    image_inputs: dict[str, Any]  # The others, such as `pixel_values`.


class _RecordingTokenizer:
    """A tokenizer that remembers the last text that it was called with.

    Processors return only token ids, and decoding those does not give the same text back.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.last_text = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        self.last_text = "".join(text)
        return self._tokenizer(text, **options)


class HfProcessor:
    """A checkpoint's processor, with the Pillow back end if the family has one.

    Its parts for video and audio are left out, since they need packages that images do not.
    """

    def __init__(self, directory: Path) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A process that forks must have no threads.
        if not has_processor_files(directory):
            raise CheckpointError(f"there is no {' or '.join(filenames.PROCESSOR)}")
        processor_class = _import_processor(_processor_name(directory))
        local: Json = {"local_files_only": True, "trust_remote_code": False}
        settings, _ = processor_class.get_processor_dict(directory, local_files_only=True)
        parameters = inspect.signature(processor_class).parameters
        arguments = {name: value for name, value in settings.items() if name in parameters}
        arguments |= dict.fromkeys(processor_class.get_attributes())
        arguments["tokenizer"] = transformers.AutoTokenizer.from_pretrained(directory, **local)
        arguments["image_processor"] = _load_image_processor(directory, processor_class, local)
        accepts_missing_parts = {"check_argument_for_proper_class": lambda *_: None}
        self._processor = type(processor_class.__name__, (processor_class,), accepts_missing_parts)(
            **arguments
        )
        self.tokenizer = self._processor.tokenizer = _RecordingTokenizer(arguments["tokenizer"])
        # What a chat template writes for an image.
        self.marker = str(getattr(self._processor, "image_token", None) or "")
        if not self.marker:
            raise CheckpointError(f"{processor_class.__name__} has no token for an image")

    @property
    def option_names(self) -> list[str]:
        """What `mm_processor_kwargs` may have."""
        names = self._processor.image_processor.valid_kwargs.__annotations__
        return sorted(
            name for name in names if name not in _RESERVED_OPTIONS and "return_" not in name
        )

    def __call__(self, text: str, images: list[Image.Image], options: Json) -> ProcessorOutput:
        """Process a prompt that has a marker for each image."""
        inputs = self._processor(
            text=[text], images=[images], add_special_tokens=False, return_tensors="pt", **options
        )
        shape = inputs["input_ids"].shape
        text_inputs = {name: each for name, each in inputs.items() if _is_text(name, each, shape)}
        image_inputs = {name: each for name, each in inputs.items() if name not in text_inputs}
        return ProcessorOutput(self.tokenizer.last_text, text_inputs, image_inputs)


def has_processor_files(directory: Path) -> bool:
    return any((directory / name).exists() for name in filenames.PROCESSOR)


def _load_image_processor(directory: Path, processor_class: Any, options: Json) -> Any:
    if processor_class.__name__ == "Gemma4UnifiedProcessor":
        return _gemma4_unified_image_processor().from_pretrained(directory, **options)
    try:
        return AutoImageProcessor.from_pretrained(directory, backend="pil", **options)
    except ValueError as error:
        if "Missing optional dependencies: torchvision" not in str(error):
            raise
        raise CheckpointError(
            "its image processor has no Pillow backend, and torchvision is not installed"
        ) from None


def _gemma4_unified_image_processor() -> Any:
    """The Pillow backend that transformers lacks for gemma4_unified.

    That family joins each square of patches that Gemma 4 would pool, so it is Gemma 4's processor
    with patches of that size.
    """
    base: Any = transformers.Gemma4ImageProcessorPil

    class Gemma4UnifiedImageProcessorPil(base):  # type: ignore[misc]
        def _preprocess(self, *args: Any, **settings: Any) -> Any:
            side = settings["patch_size"] * settings["pooling_kernel_size"]
            settings |= {"patch_size": side, "pooling_kernel_size": 1}
            return super()._preprocess(*args, **settings)

    return Gemma4UnifiedImageProcessorPil


def _is_text(name: str, tensor: Any, shape: tuple[int, ...]) -> bool:
    return tensor.shape == shape and not name.startswith(("pixel", "image"))


def _processor_name(directory: Path) -> str:
    """The name of the processor's class, from where `AutoProcessor` would take it."""
    names = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
    files = [read_json_object(directory / name, optional=True) for name in (*names, "config.json")]
    stated = next(filter(None, (each.get("processor_class") for each in files)), None)
    name = stated or PROCESSOR_MAPPING_NAMES.get(files[-1].get("model_type", ""))
    if not (isinstance(name, str) and name.endswith("Processor") and hasattr(transformers, name)):
        raise CheckpointError(
            f"transformers has no {name or 'processor for the family'}, "
            "and Stoker runs no code from a checkpoint"
        )
    return name


def _import_processor(name: str) -> Any:
    """Import a processor's class, even if its module wants packages that images do not need."""
    module_name = getattr(transformers, name).__module__
    package, _, family = module_name.rpartition(".processing_")
    try:
        module = import_module(module_name)
    except ModuleNotFoundError:
        # It takes a function from its torchvision back end, which the Pillow one has as well.
        backend = f"{package}.image_processing_{family}"
        sys.modules[backend] = import_module(f"{package}.image_processing_pil_{family}")
        try:
            module = import_module(module_name)
        finally:
            del sys.modules[backend]
    if vars(module).get("num2words", str) is None:  # It spells out the number of a video's frames.
        vars(module)["num2words"] = str
    return getattr(module, name)
