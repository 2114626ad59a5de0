"""The decoder that every family is a variation of, and its two kinds of block."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stoker.models.config import DecoderConfig
from stoker.models.experts import Experts
from stoker.models.interfaces import Model, MultiModalEncoder
from stoker.models.layers import GatedMLP, Table
from stoker.models.stages import divide
from stoker.ops.interface import Batch
from stoker.weights.blueprint import Declared, Scope, Tie, Weight

Mixer = Callable[[Tensor, Batch], Tensor]


class Block:
    """A norm before each sublayer. A sublayer gives one rank's part of a sum."""

    def __init__(
        self,
        config: DecoderConfig,
        scope: Scope,
        attention: Mixer,
        mlp: GatedMLP | Experts | None = None,
        mlp_norm: str = "post_attention",
    ) -> None:
        self.add, self.sum = scope.ops.add, scope.share.sum
        self.before_attention, self.attention = config.norm(scope / "input_layernorm"), attention
        self.before_mlp = config.norm(scope / f"{mlp_norm}_layernorm")
        self.mlp = mlp or GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.add(x, self._attend(x, batch))
        return self.add(x, self._transform(x))

    def _attend(self, x: Tensor, batch: Batch) -> Tensor:
        return self.sum(self.attention(self.before_attention(x), batch), self.attention)

    def _transform(self, x: Tensor) -> Tensor:
        return self.sum(self.mlp(self.before_mlp(x)), self.mlp)


class SandwichBlock(Block):
    """A norm after each sublayer too. `norms` names the three that follow the attention."""

    def __init__(
        self,
        config: DecoderConfig,
        scope: Scope,
        attention: Mixer,
        mlp: GatedMLP,
        norms: tuple[str, str, str],
    ) -> None:
        super().__init__(config, scope, attention, mlp, mlp_norm=norms[1])
        self.after_attention = config.norm(scope / f"{norms[0]}_layernorm")
        self.after_mlp = config.norm(scope / f"{norms[2]}_layernorm")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.add(x, self.after_attention(self._attend(x, batch)))
        return self.add(x, self.after_mlp(self._transform(x)))


class Decoder(Model):
    """Embeddings, a stack of `layer(scope, index)` under `body`, and the output head.

    `layers` are those of this rank's stage.
    """

    def __init__(
        self,
        config: DecoderConfig,
        root: Scope,
        layer: Callable[[Scope, int], Block],
        *,
        body: str = "model",
        embedding_scale: float = 1,
    ) -> None:
        scope, hidden, blueprint = root / body, config.hidden_size, root.blueprint
        self.ops, self.vocab_size, self.max_len = root.ops, config.vocab_size, config.max_len
        self.has_dynamic_rope = any(rope.rope_type == "dynamic" for rope in config.ropes.values())
        self.width, self.embedding_scale, self.share = hidden, embedding_scale, root.share
        self._floats = root.ops.floats(blueprint.dtype)
        blocks: dict[Block, Declared] = {}
        with blueprint.collect() as declared:
            self.table = Table(scope / "embed_tokens", config.vocab_size, hidden)
            first = len(blueprint.matrices)
            for index in range(config.num_hidden_layers):
                with blueprint.collect() as own:
                    blocks[layer(scope / "layers" / index, index)] = own
            self._layer_matrices = blueprint.matrices[first:]
            self.norm = config.norm(scope / "norm")
            self.head = self.table

            def untie() -> None:
                self.head = Table(root / "lm_head", config.vocab_size, hidden)

            if config.tie_word_embeddings:
                prefixes = (scope / "embed_tokens").prefix, (root / "lm_head").prefix
                blueprint.tie = Tie(*prefixes, untie)
            else:
                untie()
        self.weights, self._blocks = set(declared.weights), list(blocks)
        self.layers = self._staged(blocks)
        self.vision: MultiModalEncoder | None = None
        blueprint.weight_map.ignore(r".*\.rotary_emb\.\w+")

    def embed(self, batch: Batch) -> Tensor:
        """Positions of pictures have no id, and only the first rank has their features."""
        x = self.table.rows(batch.ids)
        if self.embedding_scale != 1:
            x = self.ops.scale(x, self.embedding_scale)
        for row, features in batch.features:
            x[row : row + len(features)] = features
        return self.share.sum(x, self)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        for layer in self.layers:
            x = layer(x, batch)
        return x

    def lend_experts(self) -> None:
        """A step of other replicas, in which this one has no rows."""
        for layer in self.layers:
            if isinstance(layer.mlp, Experts):
                layer.mlp.for_everyone(self.blank(0))

    def blank(self, rows: int) -> Tensor:
        """Hidden states."""
        return torch.zeros(rows, self.width, dtype=self._floats, device=self.ops.card.device)

    def logits(self, x: Tensor) -> Tensor:
        return self.head.logits(self.norm(x))

    @property
    def use(self) -> dict[Weight, float]:
        """For each matrix of the layers, the chance that a token passes through it."""
        use = {weight: 1.0 for weight in self._layer_matrices if weight.ours}
        for mlp in (layer.mlp for layer in self._blocks if isinstance(layer.mlp, Experts)):
            use |= dict.fromkeys(mlp.gate_up.weights + mlp.down.weights, mlp.chance)
        return use

    @property
    def active_parameters(self) -> float:
        return sum(math.prod(weight.shape) * share for weight, share in self.use.items())

    def _staged(self, blocks: dict[Block, Declared]) -> list[Block]:
        place = self.share.place
        bound = [getattr(block.attention, "needs_layer_before", False) for block in blocks]
        stages = divide(bound, place.layout.pipeline)
        for (weights, caches), stage in zip(blocks.values(), stages, strict=True):
            for weight in weights:
                weight.stage = stage
            for cache in caches:
                cache.stage = stage
        return [block for block, stage in zip(blocks, stages, strict=True) if stage == place.stage]
