"""Serves images on the Transformers backend in process, and compares with transformers."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest
import torch

from stoker.checkpoint.hf_processor import HfProcessor
from stoker.config import Config, DeviceConfig, ModelConfig, MultiModalConfig, SchedulerConfig
from stoker.engine.chat.renderer import Conversation
from stoker.engine.context import load_chat_renderer
from stoker.ipc.heartbeat import Heartbeat
from stoker.multimodal.inputs import ImageToken, extract_images, insert_placeholders
from stoker.multimodal.processors import helper
from stoker.multimodal.processors.transformers import (
    HelperRequest,
    HelperSettings,
)
from stoker.text.tokenizer import Tokenizer
from stoker.worker.engine_core import EngineCore
from stoker.worker.setup import WorkerSetup, set_up_worker
from tests.support import oracle
from tests.support.images import encoded, part, text
from tests.support.in_process import make_request


def declare(directory, threads=2, chunk=16, **mm_processor_kwargs):
    config = Config(
        model=ModelConfig(
            name=str(directory), dtype="float32", max_model_len=512, model_impl="transformers"
        ),
        scheduler=SchedulerConfig(max_num_batched_tokens=chunk),
        device=DeviceConfig(device_type="cpu", num_threads=threads),
        multimodal=MultiModalConfig(mm_processor_kwargs=mm_processor_kwargs),
    )
    return set_up_worker(config, [directory])


class Served(NamedTuple):
    """A model's engine core, and in this process what its API server and image helper do."""

    setup: WorkerSetup
    core: EngineCore
    processor: HfProcessor

    @classmethod
    def load(cls, directory, **options):
        setup, heartbeat = declare(directory, **options), Heartbeat()
        setup.load_weights(setup.open_weights([directory]), heartbeat.tick)
        setup.initialize_cache(heartbeat)
        return cls(setup, setup.make_engine_core(heartbeat), HfProcessor(directory))

    def process(self, image, **options):
        request = HelperRequest(encoded(image), msgspec.json.encode(options))
        settings = HelperSettings("", {}, self.setup.model_info.images)
        return helper.process(self.processor, request, settings)

    def request(self, request_id, *content, salt=None, **options):
        """A greedy request for a message of texts and images."""
        config, support = self.setup.config, self.setup.model_info.images
        tokenizer = Tokenizer(Path(config.model.name))
        parts = [text(each) if isinstance(each, str) else part("") for each in content]
        conversation = Conversation(messages=[{"role": "user", "content": parts}])
        extract_images(conversation.messages, follows_markers=True)
        prompt = insert_placeholders(
            load_chat_renderer(config.chat, config.model.name, tokenizer).render(conversation),
            [self.process(each, **options) for each in content if not isinstance(each, str)],
            ImageToken(support.token_text, support.token_id),
            support.marker,
        )
        ids, items = prompt.expand_placeholders(tokenizer.encode(prompt.text, special=False))
        return make_request(request_id, ids, salt, items, max_tokens=6, temperature=0, logprobs=0)


def assert_agrees(directory, content, prompt_ids, token_ids, logprobs, **options):
    """Compare with transformers, which takes the message through its template and processor."""
    processor = HfProcessor(directory)
    parts = [text(each) if isinstance(each, str) else {"type": "image"} for each in content]
    prompt = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=False, add_generation_prompt=True
    )
    inputs = processor(prompt, [each for each in content if not isinstance(each, str)], options)
    assert prompt_ids == inputs.text_inputs["input_ids"][0].tolist()
    model = oracle.load_model(directory)
    if model.config.image_token_id in token_ids:  # transformers would want an image for it.
        length = token_ids.index(model.config.image_token_id) + 1
        token_ids, logprobs = token_ids[:length], logprobs[:length]
    extras = {
        name: torch.nn.functional.pad(each, (0, len(token_ids) - 1))
        for name, each in inputs.text_inputs.items()
        if name.endswith("type_ids")
    }
    expected = oracle.logprobs(model, prompt_ids + token_ids[:-1], **extras, **inputs.image_inputs)
    best = expected[-len(token_ids) :].max(-1)
    assert token_ids == best.indices.tolist()
    assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
