"""A traced transformers model, cut into stages and compiled, as a worker uses it."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from stoker.models.decoder import partition_layers
from stoker.models.interfaces import Implementation, LMHeadParts, Model, MultiModalEncoder
from stoker.models.transformers import graph as nodes
from stoker.models.transformers.compiler import Stage, StageCompiler
from stoker.models.transformers.context_length import configured_length
from stoker.models.transformers.graph import Boundary, Columns, Graph, RowOp, Unsupported
from stoker.models.transformers.hf_model import build_on_meta
from stoker.models.transformers.kernels import matmuls, mixers
from stoker.models.transformers.lora import find_unadaptable_modules
from stoker.models.transformers.tensor_parallel import shard_trace
from stoker.models.transformers.tracer import Trace, refusal, trace
from stoker.ops.interface import ForwardBatch
from stoker.weights.spec import ModelSpec, ParamScope, TiedHead, Weight


class TransformersModel(Model):
    """A model whose structure comes from transformers, and whose operations are Stoker's."""

    implementation: Implementation  # Set by `models.build`.

    def __init__(self, config: PreTrainedConfig, spec: ModelSpec, *, pools: bool = False) -> None:
        """If it `pools`, the layers end at `last_hidden_state`, and not at the LM head's input."""
        self.ops = spec.ops
        self.parallel_state = spec.parallel_state
        self.mm_encoder: MultiModalEncoder | None = None
        self._activation_dtype = spec.ops.activation_dtype(spec.dtype)
        self._scope = ParamScope(spec)
        rank_info = self.parallel_state.rank_info
        parallel_config = rank_info.parallel_config

        self.hf_model = build_on_meta(config)
        traced = trace(
            self.hf_model,
            mark_layers=parallel_config.pipeline_parallel_size > 1,
            ep_rank=rank_info.rank if parallel_config.uses_dp_with_ep else None,
            keep_hidden_states=pools,
        )
        if parallel_config.tensor_parallel_size > 1:
            traced = shard_trace(traced, self.parallel_state)
        self.transposed = traced.transposed
        self.vocab_size = len(traced.logits)
        self.hidden_size = traced.embeddings.width
        self.long_sequence_threshold = traced.long_sequence_threshold
        self.context_limit = min(traced.limits, default=None)
        length = configured_length(self.hf_model.config.get_text_config())
        self.max_model_len = min([length, *(limit.num_tokens for limit in traced.limits)])
        try:
            self._compile(traced)
        except Unsupported as error:
            raise refusal(self.hf_model, traced.graph.module, f"{error}.") from None

    def embed(self, batch: ForwardBatch) -> Tensor:
        x = self._embed_stage(None, batch)
        if self.mm_encoder and self.parallel_state.tp_group:
            # Only the driver has the images' embeddings, so the other ranks take its result.
            if self.parallel_state.rank_info.tp_rank > 0:
                x = self.ops.scale(x, 0.0)
            return self.parallel_state.all_reduce(_merge_images(x, batch), self)
        return _merge_images(x, batch)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        is_last_stage = self.parallel_state.rank_info.pp_rank == 0
        # An accelerator must wait for the host to pick rows, which only whole layers repay.
        gains = self.ops.device.is_host or self._layers_stage.ends_in_kv_sharing
        if is_last_stage and gains and batch.sampled_seqs is not None:
            return self._layers_stage.run_for_sampling(x, batch, batch.sampled_seqs)
        return self._layers_stage(x, batch)

    @property
    def lm_head_parts(self) -> LMHeadParts:
        return self._lm_head_parts

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return x  # The last stage ends with it.

    def compute_logits(self, x: Tensor) -> Tensor:
        return self._head_stage(x, None)

    def run_dummy_batch(self) -> None:
        self._layers_stage.run_dummy_batch()

    def set_full_attention_causal(self, is_causal: bool) -> None:
        """Choose whether a bidirectional image is that only in layers with a sliding window."""
        for kernel in (step.kernel for step in self._layers_stage.steps):
            if isinstance(kernel, mixers.AttentionKernel):
                kernel.is_causal = is_causal and not kernel.has_window

    def allocate_hidden_states(self, num_tokens: int) -> Tensor:
        device = self.ops.device.torch_device
        return torch.zeros(
            num_tokens, self.hidden_size, dtype=self._activation_dtype, device=device
        )

    @property
    def weight_usage(self) -> dict[Weight, float]:
        return self._weight_usage

    def _compile(self, traced: Trace) -> None:
        graph, spec = traced.graph, self._scope.spec
        live = graph.ancestors(graph.nodes_of(traced.logits))
        head = [node for node in live if isinstance(node, nodes.Linear)][-1]

        self._embed_stage = self._compile_stage(graph, None, traced.embeddings.operands[0])
        first_matrix = len(spec.matrices)
        result = head.operands[0] if traced.hidden_states is None else traced.hidden_states
        stages = self._compile_layers(traced, result)
        if not spec.caches:
            raise Unsupported("has neither attention nor a recurrent layer")
        self._weight_usage = {
            weight: 1.0
            for weight in spec.matrices[first_matrix:]
            if weight.is_local and not weight.is_embedding
        }
        for kernel in (step.kernel for stage in stages for step in stage.steps):
            if isinstance(kernel, matmuls.FusedExpertsKernel | matmuls.GroupedLinearKernel):
                self._weight_usage |= dict.fromkeys(kernel.weights, kernel.active_fraction)
        self.activation_width = max(stage.peak_width for stage in stages)
        if self.parallel_state.uses_dp_with_ep:  # The experts' buffers hold every replica's tokens.
            self.activation_width *= (
                self.parallel_state.rank_info.parallel_config.data_parallel_size
            )
        self._compile_head(graph, head, traced.logits, np.array_equal(result, head.operands[0]))
        if spec.lora:
            spec.lora.refused_modules = find_unadaptable_modules(self.hf_model, live)

    def _compile_layers(self, traced: Trace, result: Columns) -> list[Stage]:
        """Compile every pipeline stage, so that all weights are declared, and keep this rank's."""
        graph, spec = traced.graph, self._scope.spec
        rank_info = self.parallel_state.rank_info
        starts = _stage_starts(traced, result, rank_info.parallel_config.pipeline_parallel_size)
        results = [boundary.operands[0] for boundary in list(starts.values())[1:]] + [result]
        stages = []
        for (pp_rank, source), columns in zip(starts.items(), results, strict=True):
            with spec.collect_declarations() as declared:
                stages.append(self._compile_stage(graph, source, columns))
            for weight in declared.weights:
                weight.pp_rank = pp_rank
            for cache in declared.caches:
                cache.pp_rank = pp_rank
            if pp_rank == rank_info.pp_rank:
                self._layers_stage = stages[-1]
        return stages

    def _compile_head(
        self, graph: Graph, head: nodes.Linear, logits: Columns, follows_layers: bool
    ) -> None:
        """Compile the LM head and what follows it. That stage is given no ids or positions."""
        graph.module = head.module
        following = graph.ancestors(graph.nodes_of(logits), {head})
        others = [node for node in following if node is not head]
        if head.rows_per_token > 1 or not all(
            isinstance(node, RowOp | nodes.Literal | nodes.Parameter) for node in others
        ):
            raise Unsupported("is not the only source of the logits")
        hidden = graph.cut_before(head)
        spec = self._scope.spec
        tied_to = next((each for each in spec.matrices if list(each.parts) == [head.name]), None)
        compiler = StageCompiler(graph, self._scope, hidden, logits, head=head, tied_to=tied_to)
        with spec.collect_declarations() as declared:
            self._head_stage = compiler.compile()
        head_kernel = self._head_stage.steps[0].kernel
        assert isinstance(head_kernel, matmuls.HeadKernel)
        is_plain = follows_layers and not (others or head_kernel.bias)
        self._lm_head_parts = LMHeadParts(head_kernel.weight, declared.weights, is_plain)
        own_name = f"{head.module}.weight"
        is_head_module = own_name in dict(self.hf_model.named_parameters(remove_duplicate=False))
        if tied_to and is_head_module and own_name != head.name:

            def untie() -> None:
                head_kernel.weight = matmuls.declare_embedding(self._scope, own_name, head)

            spec.tied_head = TiedHead(head.name.removesuffix("weight"), f"{head.module}.", untie)

    def _compile_stage(self, graph: Graph, source: Boundary | None, result: Columns) -> Stage:
        return StageCompiler(graph, self._scope, source, result).compile()


def _merge_images(x: Tensor, batch: ForwardBatch) -> Tensor:
    for row, mm_embeds in batch.mm_embeds:
        x[row : row + len(mm_embeds)] = mm_embeds
    return x


def _stage_starts(traced: Trace, result: Columns, pp_size: int) -> dict[int, Boundary]:
    """Each pipeline stage's input, by its rank, in the order in which the stages run.

    A stage may start only where the hidden states are all that later layers take from earlier ones.
    """
    graph, embeddings = traced.graph, traced.embeddings
    starts = [embeddings, *traced.layer_inputs[:-1]]

    def needs_previous(boundary: Boundary) -> bool:
        reached = graph.ancestors(graph.nodes_of(result), {boundary})
        return boundary.width != embeddings.width or embeddings in reached

    pp_ranks = partition_layers([False, *map(needs_previous, starts[1:])], pp_size)
    by_rank = {pp_ranks[0]: embeddings}
    for boundary, (previous, pp_rank) in zip(starts[1:], pairwise(pp_ranks), strict=True):
        if pp_rank != previous:
            by_rank[pp_rank] = boundary
    return by_rank
