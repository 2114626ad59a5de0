"""Runs many variants of one tiny config.json, in Stoker and in transformers.

Each side's result is kept under all that the side can read of the config, so a variant that differs
only in keys which a side never reads is not computed again.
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
from stoker.checkpoint.description import parse
from stoker.config import DeviceConfig
from stoker.ops import open_device
from stoker.weights.blueprint import Blueprint
from tests.support import inline, oracle, tiny

TOKENS = 40  # More than the tiny models' windows.


class Variants:
    def __init__(self, family, base, root):
        transformers.logging.set_verbosity_error()
        self.family, self._root = family, root
        self._ops = open_device(DeviceConfig(kind="cpu", threads=1), 0, 1)
        self._has_images = family in tiny.PICTURE_TOKENS
        self._theirs, self._ours, self._folders = {}, {}, {}
        config = self.their_config(base)
        self.keys_read = defaultdict(set)  # By the class of config.
        with _recording(self.keys_read):
            self._run_theirs(self._their_model(config), seed=0)

    def their_config(self, description):
        (self._root / "config.json").write_text(json.dumps(description))
        with mock.patch.object(
            PreTrainedConfig, "get_config_dict", return_value=(copy.deepcopy(description), {})
        ):
            return AutoConfig.from_pretrained(self._root)

    def declare(self, description):
        """Stoker's number of parameters. Raises if it refuses the config."""
        blueprint = Blueprint(self._ops, "float32")
        models.build(description, blueprint)
        return blueprint.parameters

    def theirs(self, description, seed=0):
        """The model's tensors and its outputs, or None if transformers cannot run the config."""
        try:
            config = self.their_config(description)
            key = self._as_read(config), seed
            if key not in self._theirs:
                self._theirs[key] = None
                model = self._their_model(config)
                self._theirs[key] = _saved(model), self._run_theirs(model, seed)
            return self._theirs[key]
        except Exception:
            return None

    def their_parameters(self, description):
        """Their number, or None if transformers cannot build the model."""
        try:
            config = self.their_config(description)
            with torch.device("meta"):
                return sum(t.numel() for t in _saved(_class_of(config)(config)).values())
        except Exception:
            return None

    def ours(self, description, tensors, seed=0):
        family = import_module(f"stoker.models.families.{description['model_type']}")
        folder = self._folder(tensors)
        key = repr(parse(description, family.Config)), folder, seed
        if key not in self._ours:
            tiny.write_json(folder / "config.json", description)
            self._ours[key] = self._run_ours(folder, seed)
        return self._ours[key]

    def _as_read(self, config):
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

    def _their_model(self, config):
        config._attn_implementation = "eager"
        config._experts_implementation = "eager"
        model = _class_of(config)(config)
        drawn = {n: _drawn(self.family, n, t.shape) for n, t in model.state_dict().items()}
        model.load_state_dict(drawn, assign=True)
        model.tie_weights()
        return oracle.corrected(model.eval())

    @torch.inference_mode()
    def _run_theirs(self, model, seed):
        ids = oracle.random_ids(TOKENS, seed)
        outputs = [oracle.logprobs(model, ids)[range(TOKENS - 1), ids[1:]]]
        if self._has_images:
            pixels = _pixels(model.config.vision_config.image_size).permute(2, 0, 1) / 127.5 - 1
            pixels = pixels[None, None] if self.family == "idefics3" else pixels[None]
            outputs.extend(model.get_image_features(pixels, return_dict=True).pooler_output)
        return torch.cat([output.flatten() for output in outputs])

    def _run_ours(self, folder, seed):
        replica = inline.load_replica(
            folder, dtype="float32", max_len=64, seqs=1, blocks=16, threads=1, eager=True
        )
        ids = oracle.random_ids(TOKENS, seed)
        (steps,) = inline.run(replica, inline.submit(0, ids, max_tokens=0, prompt_logprobs=0))
        outputs = [torch.tensor([score.value for step in steps for score in step.prompt_logprobs])]
        if self._has_images:
            outputs.append(_encoded(replica._runner.model.vision))
        return torch.cat([output.flatten() for output in outputs])

    def _folder(self, tensors):
        shapes = tuple((name, tensor.shape) for name, tensor in tensors.items())
        if shapes not in self._folders:
            folder = self._folders[shapes] = self._root / str(len(self._folders))
            folder.mkdir()
            save_file({n: t.bfloat16() for n, t in tensors.items()}, folder / "model.safetensors")
        return self._folders[shapes]


@contextmanager
def _recording(names):
    """Notes every attribute that is asked of any config, whether or not the config has it."""
    lookup = PreTrainedConfig.__getattribute__

    def noting(config, name):
        names[type(config)].update([name, type(config).attribute_map.get(name, name)])
        return lookup(config, name)

    with mock.patch.object(PreTrainedConfig, "__getattribute__", noting):
        yield


def _class_of(config):
    """As the Auto classes choose it: by the config's class, and not by its architectures."""
    (name,) = tiny.architectures(config.model_type)
    return getattr(transformers, name)


def _saved(model):
    tensors = model.state_dict()
    if model.config.model_type.startswith("qwen3_5"):  # Stoker skips its vision tower.
        tensors = {name: t for name, t in tensors.items() if ".visual." not in name}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return tensors


@cache
def _drawn(family, name, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return tiny.draw(family, name, shape, generator).bfloat16().float()


def _pixels(side):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (side, side, 3), dtype=torch.uint8, generator=generator)


def _encoded(vision):
    job = vision.encode(_pixels(vision.config.image_size).numpy().tobytes())
    try:
        while True:
            next(job)
    except StopIteration as finished:
        return finished.value
