"""The multimodal registry: whether the model takes images, and through which processor.

For a text-only model, Pillow and aiohttp are never imported.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.checkpoint import qwen_processor
from stoker.checkpoint.hf_config import read_hf_config
from stoker.config import Config
from stoker.errors import RequestError
from stoker.ipc.control_messages import Checksums
from stoker.ipc.model_info import ModelInfo
from stoker.multimodal.inputs import ImageUrl, extract_images
from stoker.text.conversation import find_newest_turn
from stoker.text.template import Message
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.multimodal.pipeline import ImagePipeline
    from stoker.multimodal.processors.base import ImageProcessor

log = logging.getLogger(__name__)


class MultiModalRegistry:
    """Holds the image pipeline of the model in `directory`, if it takes images.

    A native family's is made at once, and dropped if the weight holder leaves the tower out. On the
    Transformers backend the holder alone decides. `set_model_info` brings its decision before any
    request is taken.
    """

    def __init__(
        self, config: Config, directory: Path, tokenizer: Tokenizer | None, checksums: Checksums
    ) -> None:
        self.pipeline: ImagePipeline | None = None
        self.text_only_reason = ""  # Why a model with a vision tower takes no images.
        self._config = config
        self._directory = directory
        self._tokenizer = tokenizer
        self._checksums = checksums
        self._has_model_info = False
        if tokenizer and config.multimodal.is_enabled and config.model.model_impl != "transformers":
            self._use_native_processor(tokenizer)

    def set_model_info(self, model_info: ModelInfo) -> None:
        if self._has_model_info:  # From another replica, or a restarted one.
            return
        self._has_model_info = True
        self.text_only_reason = model_info.text_only_reason
        if self.text_only_reason:
            self.pipeline = None
        elif model_info.images and self._tokenizer:
            from stoker.multimodal.processors import transformers

            support = model_info.images
            settings = transformers.HelperSettings(str(self._directory), self._checksums, support)
            self._use(transformers.TransformersProcessor(settings))
        if self.pipeline is None and self._config.multimodal.mm_processor_kwargs:
            log.warning("--mm-processor-kwargs is ignored: this server takes no images.")

    def extract_images(self, messages: Sequence[Message]) -> list[ImageUrl]:
        """Remove the images from the messages, leave a placeholder for each, and return them.

        A text-only model's stay, for the chat renderer to refuse or replace. If there is a reason
        to give, those that it would refuse are refused here.
        """
        if self.pipeline:
            follows_markers = self.pipeline.processor.follows_markers
            return extract_images(messages, follows_markers=follows_markers)
        if self.text_only_reason and extract_images(messages[find_newest_turn(messages) :]):
            cause = "This server's model does not take images."
            raise RequestError(cause, self.text_only_reason, param="messages")
        return []

    def _use_native_processor(self, tokenizer: Tokenizer) -> None:
        hf_config = read_hf_config(self._directory, self._config.model)
        if hf_config.get("model_type") == "gemma3":
            from stoker.multimodal.processors.gemma3 import Gemma3Processor

            self._use(Gemma3Processor(self._directory, hf_config, tokenizer))
        elif hf_config.get("model_type") == "idefics3":
            from stoker.multimodal.processors.idefics3 import Idefics3Processor

            self._use(Idefics3Processor(self._directory, hf_config, tokenizer))
        elif qwen_processor.has_qwen_tower(hf_config):
            from stoker.multimodal.processors.qwen2_vl import Qwen2VLProcessor

            # Without settings, the weight holder leaves the tower out and gives the reason.
            if settings := qwen_processor.read_settings(self._directory):
                self._use(Qwen2VLProcessor(settings, hf_config, tokenizer))

    def _use(self, processor: "ImageProcessor[Any]") -> None:
        from stoker.multimodal.pipeline import ImagePipeline

        dp_size = self._config.parallel.data_parallel_size
        self.pipeline = ImagePipeline(self._config.multimodal, processor, dp_size)
