"""Runs many variants of one tiny config.json, in Stoker and in transformers.

Each side's results are cached by the keys that it can read, so a variant that differs only in other
keys is not recomputed.
"""

import copy
import json
import zlib
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, PreTrainedConfig

from stoker import models
from stoker.config import DeviceConfig
from stoker.ops import open_device
from stoker.weights.spec import ModelSpec
from tests.support import in_process, oracle, qwen_images, tiny
from tests.support.images import tile_item

TOKENS = 40  # More than the tiny models' windows.


class Variants:
    """Runs variants of one family's `base` config. Their files are written under `root`."""

    def __init__(self, family, base, root):
        transformers.logging.set_verbosity_error()
        self.family = family
        self._root = root
        self._ops = open_device(DeviceConfig(device_type="cpu", num_threads=1), 0, 1)
        # With M-RoPE, an image changes the text's logprobs in ways that its embeddings do not show.
        self._prompt_has_image = family in tiny.QWEN_VISION_FAMILIES
        self._has_images = family in tiny.IMAGE_TOKENS and not self._prompt_has_image
        self._hf_results = {}
        self._stoker_results = {}
        self._directories = {}
        config = self.hf_config_object(base)
        self.keys_read = defaultdict(set)  # By the class of config.
        with _record_attribute_reads(self.keys_read):
            self._run_hf(self._build_hf_model(config), seed=0)

    def hf_config_object(self, hf_config):
        (self._root / "config.json").write_text(json.dumps(hf_config))
        with mock.patch.object(
            PreTrainedConfig, "get_config_dict", return_value=(copy.deepcopy(hf_config), {})
        ):
            return AutoConfig.from_pretrained(self._root)

    def count_parameters(self, hf_config):
        """The number of parameters that Stoker declares. Raises if it refuses the config."""
        spec = ModelSpec(self._ops, "float32")
        models.build(hf_config, spec)
        return spec.num_parameters

    def hf_result(self, hf_config, seed=0):
        """The weights and outputs of transformers' model, or None if it cannot run the config."""
        try:
            config = self.hf_config_object(hf_config)
            key = self._cache_key(config), seed
            if key not in self._hf_results:
                self._hf_results[key] = None
                model = self._build_hf_model(config)
                self._hf_results[key] = _saved_tensors(model), self._run_hf(model, seed)
            return self._hf_results[key]
        except Exception:
            return None

    def count_hf_parameters(self, hf_config):
        """The number of parameters in transformers, or None if it cannot build the model."""
        try:
            config = self.hf_config_object(hf_config)
            with torch.device("meta"):
                return sum(t.numel() for t in _saved_tensors(_model_class(config)(config)).values())
        except Exception:
            return None

    def stoker_result(self, hf_config, tensors, seed=0):
        """Stoker's outputs for the config, with the weights that `hf_result` returned."""
        family = import_module(f"stoker.models.families.{hf_config['model_type']}")
        directory = self._directory(tensors)
        key = repr(family.Config.parse(hf_config)), directory, seed
        if key not in self._stoker_results:
            tiny.write_json(directory / "config.json", hf_config)
            tiny.write_json(directory / "preprocessor_config.json", {})
            self._stoker_results[key] = self._run_stoker(directory, seed)
        return self._stoker_results[key]

    def _cache_key(self, config):
        parts = [config, *(getattr(config, name) for name in config.sub_configs)]
        values = [
            (type(part), name, value)
            for part in parts
            for name, value in sorted(vars(part).items())
            if name not in part.sub_configs and self._may_read(part, name.lstrip("_"))
        ]
        return repr([*values, [part.is_heterogeneous for part in parts]])

    def _may_read(self, config, name):
        return type(config) not in self.keys_read or name in self.keys_read[type(config)]

    def _build_hf_model(self, config):
        config._attn_implementation = "eager"
        config._experts_implementation = "eager"
        model = _model_class(config)(config)
        weights = {
            n: _random_weight(self.family, n, t.shape) for n, t in model.state_dict().items()
        }
        model.load_state_dict(weights, assign=True)
        model.tie_weights()
        return oracle.match_vllm_norm_eps(model.eval())

    @torch.inference_mode()
    def _run_hf(self, model, seed):
        ids = oracle.random_ids(TOKENS, seed)
        if self._prompt_has_image:
            item = _grid_item(model.config.vision_config)
            prompt = [model.config.image_token_id] * item.stop + ids
            logprobs = qwen_images.logprobs(model, prompt, [item])[item.stop :]
            return logprobs[range(TOKENS - 1), ids[1:]]
        outputs = [oracle.logprobs(model, ids)[range(TOKENS - 1), ids[1:]]]
        if self._has_images:
            pixels = _pixels(model.config.vision_config.image_size).permute(2, 0, 1) / 127.5 - 1
            pixels = pixels[None, None] if self.family == "idefics3" else pixels[None]
            outputs.extend(model.get_image_features(pixels, return_dict=True).pooler_output)
        return torch.cat([output.flatten() for output in outputs])

    def _run_stoker(self, directory, seed):
        core = in_process.load_engine_core(
            directory, dtype="float32", max_len=64, seqs=1, blocks=16, threads=1, eager=True
        )
        ids = oracle.random_ids(TOKENS, seed)
        items = []
        if self._prompt_has_image:
            items = [_grid_item(core._runner.model.mm_encoder.config)]
            ids = [0] * items[0].stop + ids
        (steps,) = in_process.run_requests(
            core, in_process.make_request(0, ids, None, items, max_tokens=0, prompt_logprobs=0)
        )
        logprobs = [logprob.logprob for step in steps for logprob in step.prompt_logprobs]
        outputs = [torch.tensor(logprobs[1 - TOKENS :])]
        if self._has_images:
            outputs.append(_encode_image(core._runner.model.mm_encoder))
        return torch.cat([output.flatten() for output in outputs])

    def _directory(self, tensors):
        shapes = tuple((name, tensor.shape) for name, tensor in tensors.items())
        if shapes not in self._directories:
            directory = self._directories[shapes] = self._root / str(len(self._directories))
            directory.mkdir()
            save_file(
                {n: t.bfloat16() for n, t in tensors.items()}, directory / "model.safetensors"
            )
        return self._directories[shapes]


@contextmanager
def _record_attribute_reads(names):
    """Record every attribute that is read from any config, whether or not the config has it."""
    lookup = PreTrainedConfig.__getattribute__

    def recording(config, name):
        names[type(config)].update([name, type(config).attribute_map.get(name, name)])
        return lookup(config, name)

    with mock.patch.object(PreTrainedConfig, "__getattribute__", recording):
        yield


def _model_class(config):
    """The model class, chosen as the Auto classes do: by model_type, and not by architectures."""
    (name,) = tiny.architectures(config.model_type)
    return getattr(transformers, name)


def _saved_tensors(model):
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return tensors


@cache
def _random_weight(family, name, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return tiny.draw(family, name, shape, generator).bfloat16().float()


def _pixels(side):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (side, side, 3), dtype=torch.uint8, generator=generator)


def _grid_item(vision_config):
    return qwen_images.grid_item(
        0, 4, 5, vision_config.patch_size * vision_config.spatial_merge_size
    )


def _encode_image(vision):
    pixels = _pixels(vision.config.image_size).numpy().tobytes()
    job = vision.encode(tile_item(0, vision.max_item_tokens, pixels))
    try:
        while True:
            next(job)
    except StopIteration as finished:
        return finished.value
