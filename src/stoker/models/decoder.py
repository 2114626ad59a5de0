"""The decoder that every family is a variation of, and its two kinds of block."""

import math
from collections.abc import Callable

from torch import Tensor

from stoker.models.config import DecoderConfig
from stoker.models.experts import Experts
from stoker.models.layers import GatedMLP, Table
from stoker.models.vision import Vision
from stoker.ops.interface import Batch
from stoker.weights.blueprint import Scope, Weight

Mixer = Callable[[Tensor, Batch], Tensor]


class Block:
    """A norm before each sublayer."""

    def __init__(
        self,
        config: DecoderConfig,
        scope: Scope,
        attention: Mixer,
        mlp: GatedMLP | Experts | None = None,
        mlp_norm: str = "post_attention",
    ) -> None:
        self.add = scope.ops.add
        self.before_attention, self.attention = config.norm(scope / "input_layernorm"), attention
        self.before_mlp = config.norm(scope / f"{mlp_norm}_layernorm")
        self.mlp = mlp or GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.add(x, self.attention(self.before_attention(x), batch))
        return self.add(x, self.mlp(self.before_mlp(x)))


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
        x = self.add(x, self.after_attention(self.attention(self.before_attention(x), batch)))
        return self.add(x, self.after_mlp(self.mlp(self.before_mlp(x))))


class Decoder:
    """Embeddings, a stack of `layer(scope, index)` under `body`, and the output head."""

    def __init__(
        self,
        config: DecoderConfig,
        root: Scope,
        layer: Callable[[Scope, int], Block],
        *,
        body: str = "model",
        embedding_scale: float = 1,
    ) -> None:
        scope, hidden, matrices = root / body, config.hidden_size, root.blueprint.matrices
        self.ops, self.vocab_size, self.max_len = root.ops, config.vocab_size, config.max_len
        self.width, self.embedding_scale = hidden, embedding_scale
        self.table = Table(scope / "embed_tokens", config.vocab_size, hidden)
        first = len(matrices)
        self.layers = [layer(scope / "layers" / i, i) for i in range(config.num_hidden_layers)]
        self._layer_matrices = matrices[first:]
        self.norm = config.norm(scope / "norm")
        tied = config.tie_word_embeddings
        self.head = self.table if tied else Table(root / "lm_head", config.vocab_size, hidden)
        self.vision: Vision | None = None
        root.blueprint.spare += [r"(.*\.)?lm_head\.weight", r".*\.rotary_emb\.\w+"]

    def __call__(self, batch: Batch) -> Tensor:
        x = self.table.rows(batch.ids)
        if self.embedding_scale != 1:
            x = self.ops.scale(x, self.embedding_scale)
        for row, features in batch.features:
            x[row : row + len(features)] = features
        for layer in self.layers:
            x = layer(x, batch)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.head.logits(self.norm(x))

    @property
    def use(self) -> dict[Weight, float]:
        """For each matrix of the layers, the chance that a token passes through it."""
        use = dict.fromkeys(self._layer_matrices, 1.0)
        for mlp in (layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)):
            use |= dict.fromkeys(mlp.gate_up.weights + mlp.down.weights, mlp.share)
        return use

    @property
    def active_parameters(self) -> float:
        return sum(math.prod(weight.shape) * share for weight, share in self.use.items())
