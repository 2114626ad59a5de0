"""The decoder-only transformer that every family builds, and its split into pipeline stages."""

from bisect import bisect_right
from collections.abc import Callable

import torch
from torch import Tensor

from stoker.errors import UsageError
from stoker.intmath import ceil_div
from stoker.models.config import DecoderConfig
from stoker.models.interfaces import (
    ContextLimit,
    Implementation,
    LMHeadParts,
    Model,
    MultiModalEncoder,
)
from stoker.models.layers.attention import SelfAttention
from stoker.models.layers.fused_moe import FusedMoE
from stoker.models.layers.linear import Embedding, GatedMLP
from stoker.ops.interface import ForwardBatch, LastTokens
from stoker.weights.spec import Declarations, ParamScope, TiedHead, Weight

# Self-attention, MLA or a Gated DeltaNet.
AttentionLayer = Callable[[Tensor, ForwardBatch], Tensor]


class DecoderLayer:
    """A pre-norm transformer layer: attention and then an MLP, each added to the residual.

    Each sublayer returns this rank's partial sum, which the layer all-reduces.
    """

    def __init__(
        self,
        config: DecoderConfig,
        scope: ParamScope,
        attention: AttentionLayer,
        mlp: GatedMLP | FusedMoE | None = None,
        mlp_norm_name: str = "post_attention_layernorm",
    ) -> None:
        self.add = scope.ops.add
        self.all_reduce = scope.parallel_state.all_reduce
        self.attention_norm = config.build_norm(scope / "input_layernorm")
        self.attention = attention
        self.mlp_norm = config.build_norm(scope / mlp_norm_name)
        self.mlp = mlp or GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size)
        # Set by a layer that reuses the previous one's results, and so must be in its stage.
        self.needs_previous_layer = False

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self._finish(x, self._run_attention(x, batch))

    def run_last_tokens(self, x: Tensor, batch: ForwardBatch, last: LastTokens) -> Tensor:
        """Write every token to the layer's cache, and compute the output of `last` alone."""
        if isinstance(self.attention, SelfAttention):
            partial_sum = self.attention.run_last_tokens(self.attention_norm(x), batch, last)
        else:
            partial_sum = self.attention(self.attention_norm(x), batch)[last.rows]
            batch.keep_only(last.rows)
        if not len(last.rows):
            return partial_sum
        return self._finish(x[last.rows], self.all_reduce(partial_sum, self.attention))

    def _finish(self, x: Tensor, attention_output: Tensor) -> Tensor:
        """All that follows attention, in which no token depends on another."""
        x = self.add(x, attention_output)
        return self.add(x, self._run_mlp(x))

    def _run_attention(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.all_reduce(self.attention(self.attention_norm(x), batch), self.attention)

    def _run_mlp(self, x: Tensor) -> Tensor:
        return self.all_reduce(self.mlp(self.mlp_norm(x)), self.mlp)


class SandwichNormLayer(DecoderLayer):
    """A decoder layer that also normalizes each sublayer's output, as in Gemma 3 and GLM-4.

    `norm_names` are the checkpoint's names for the norms of the attention's output, the MLP's
    input and the MLP's output.
    """

    def __init__(
        self,
        config: DecoderConfig,
        scope: ParamScope,
        attention: AttentionLayer,
        mlp: GatedMLP,
        norm_names: tuple[str, str, str],
    ) -> None:
        attention_output_name, mlp_input_name, mlp_output_name = norm_names
        super().__init__(config, scope, attention, mlp, mlp_input_name)
        self.attention_output_norm = config.build_norm(scope / attention_output_name)
        self.mlp_output_norm = config.build_norm(scope / mlp_output_name)

    def _finish(self, x: Tensor, attention_output: Tensor) -> Tensor:
        x = self.add(x, self.attention_output_norm(attention_output))
        return self.add(x, self.mlp_output_norm(self._run_mlp(x)))


class Decoder(Model):
    """A causal language model: token embeddings, decoder layers, a final norm and the LM head.

    `build_layer(scope, index)` builds each layer, and `prefix` is where the checkpoint keeps all
    but the LM head. Every layer is declared, but `layers` has only those of this rank's stage.
    """

    implementation: Implementation  # Set by `models.build`.

    def __init__(
        self,
        config: DecoderConfig,
        root: ParamScope,
        build_layer: Callable[[ParamScope, int], DecoderLayer],
        *,
        prefix: str = "model",
        embedding_scale: float = 1,
    ) -> None:
        spec = root.spec
        self.ops = root.ops
        self.parallel_state = root.parallel_state
        self.vocab_size = config.vocab_size
        self.hidden_size = config.hidden_size
        self.max_model_len = config.max_model_len
        self.context_limit = None
        if any(rope.rope_type == "dynamic" for rope in config.ropes.values()):
            self.context_limit = ContextLimit.of_dynamic_rope(self.max_model_len)
        self.embedding_scale = embedding_scale
        self.mm_encoder: MultiModalEncoder | None = None
        self._activation_dtype = root.ops.activation_dtype(spec.dtype)

        scope = root / prefix
        embeddings_scope, head_scope = scope / "embed_tokens", root / "lm_head"
        all_layers: dict[DecoderLayer, Declarations] = {}
        with spec.collect_declarations() as declared:
            self.embed_tokens = Embedding(embeddings_scope, config.vocab_size, config.hidden_size)
            first_matrix = len(spec.matrices)
            for index in range(config.num_hidden_layers):
                with spec.collect_declarations() as layer_declared:
                    all_layers[build_layer(scope / "layers" / index, index)] = layer_declared
            self._layer_matrices = spec.matrices[first_matrix:]
            self.norm = config.build_norm(scope / "norm")
            self.lm_head = self.embed_tokens

            def declare_head() -> None:
                self.lm_head = Embedding(head_scope, config.vocab_size, config.hidden_size)

            if config.tie_word_embeddings:
                spec.tied_head = TiedHead(embeddings_scope.prefix, head_scope.prefix, declare_head)
            else:
                declare_head()
        # An adapter changes these two apart, even if they share a matrix.
        self._embeddings_lora = root.declare_lora("embedding", self.embed_tokens.weight)
        head_name = head_scope.prefix.removesuffix(".")
        self._head_lora = root.declare_lora("head", self.lm_head.weight, [head_name])
        self.text_weights = set(declared.weights)  # All but those of a multimodal encoder.
        self._moe_layers = [each.mlp for each in all_layers if isinstance(each.mlp, FusedMoE)]
        self.layers = self._assign_stages(all_layers)
        # The widest operation's inputs and outputs, and a few copies of the residual stream.
        widths = [sum(weight.shape) for weight in self.weight_usage]
        widths += [3 * cache.query_width for cache in declared.caches]
        self.activation_width = max(widths) + 4 * config.hidden_size
        spec.weight_map.ignore(r".*\.rotary_emb\.\w+")

    def embed(self, batch: ForwardBatch) -> Tensor:
        x = self.embed_tokens.look_up(batch.input_ids, self._embeddings_lora)
        if self.embedding_scale != 1:
            x = self.ops.scale(x, self.embedding_scale)
        # An image's positions have no token id, so they are 0 on every rank. Only the driver has
        # the image's embeddings, and the all-reduce gives them to the others.
        for row, mm_embeds in batch.mm_embeds:
            x[row : row + len(mm_embeds)] = mm_embeds[:, : self.hidden_size]
        return self.parallel_state.all_reduce(x, self)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x, batch)
        if batch.sampled_seqs is None or not self._skips_unread_rows:
            return self.layers[-1](x, batch)
        last = batch.last_tokens(batch.sampled_seqs)
        result = torch.empty_like(x)
        result[last.rows] = self.layers[-1].run_last_tokens(x, batch, last)
        return result

    @property
    def _skips_unread_rows(self) -> bool:
        """Whether the last layer computes only the rows that are sampled.

        An accelerator would have to wait for the host to pick them, and other replicas' experts
        expect a row for each token.
        """
        parallel = self.parallel_state
        is_last_stage = parallel.rank_info.pp_rank == 0
        return is_last_stage and self.ops.device.is_host and not parallel.uses_dp_with_ep

    @property
    def lm_head_parts(self) -> LMHeadParts:
        matrix = self.lm_head.weight
        return LMHeadParts(matrix, [] if self.lm_head is self.embed_tokens else [matrix])

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return self.norm(x)

    def compute_logits(self, x: Tensor) -> Tensor:
        return self.lm_head.logits(self.norm(x), self._head_lora)

    def run_dummy_batch(self) -> None:
        for layer in self.layers:
            if isinstance(layer.mlp, FusedMoE):
                layer.mlp.run_across_dp(self.allocate_hidden_states(0))

    def allocate_hidden_states(self, num_tokens: int) -> Tensor:
        device = self.ops.device.torch_device
        return torch.zeros(
            num_tokens, self.hidden_size, dtype=self._activation_dtype, device=device
        )

    @property
    def weight_usage(self) -> dict[Weight, float]:
        usage = {weight: 1.0 for weight in self._layer_matrices if weight.is_local}
        for moe in self._moe_layers:
            expert_weights = moe.gate_up_proj.weights + moe.down_proj.weights
            usage |= dict.fromkeys(expert_weights, moe.active_fraction)
        return usage

    def _assign_stages(self, all_layers: dict[DecoderLayer, Declarations]) -> list[DecoderLayer]:
        """Mark each weight and cache with its pipeline stage, and return this rank's layers."""
        rank_info = self.parallel_state.rank_info
        needs_previous = [layer.needs_previous_layer for layer in all_layers]
        pp_ranks = partition_layers(
            needs_previous, rank_info.parallel_config.pipeline_parallel_size
        )
        local_layers = []
        for (layer, declared), pp_rank in zip(all_layers.items(), pp_ranks, strict=True):
            for weight in declared.weights:
                weight.pp_rank = pp_rank
            for cache in declared.caches:
                cache.pp_rank = pp_rank
            if pp_rank == rank_info.pp_rank:
                local_layers.append(layer)
        return local_layers


def partition_layers(needs_previous: list[bool], pp_size: int) -> list[int]:
    """Return each layer's pipeline stage. A layer that needs the previous one shares its stage.

    The stages form a ring. Stage 0 embeds, the others run the early layers in turn, and stage 0
    runs the last layers and the LM head. This keeps the scheduler, the sampler and tied
    embeddings in one process.
    """
    num_layers = len(needs_previous)
    boundaries = [index for index in range(num_layers) if index == 0 or not needs_previous[index]]
    if pp_size > 1 and num_layers > 1 and len(boundaries) == 1:
        raise UsageError(
            "--pipeline-parallel-size cannot divide this model: at every layer, later ones need "
            "more from earlier ones than the hidden states, such as per-layer inputs.",
            "Use --tensor-parallel-size.",
        )
    if pp_size > len(boundaries):
        raise UsageError(
            f"--pipeline-parallel-size is {pp_size}, but the model's {num_layers} layers "
            f"make at most {len(boundaries)} stages.",
            f"It can be from 1 to {len(boundaries)}.",
        )
    # Rounding up gives the fewest layers to the last part, whose stage also has the LM head.
    starts = [boundaries[ceil_div(len(boundaries) * part, pp_size)] for part in range(pp_size)]
    return [bisect_right(starts, index) % pp_size for index in range(num_layers)]
