"""Runs a transformers model once on symbolic tensors, to get its graph."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils
from transformers.integrations.moe import ExpertsInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from stoker.errors import CheckpointError
from stoker.models.interfaces import ContextLimit
from stoker.models.transformers import aten  # noqa: F401 (It registers the operators.)
from stoker.models.transformers.attention import trace_attention
from stoker.models.transformers.context_length import table_limits
from stoker.models.transformers.experts import trace_experts
from stoker.models.transformers.functions import TracingMode
from stoker.models.transformers.graph import (
    BatchInput,
    Boundary,
    Columns,
    Graph,
    Linear,
    Unsupported,
)
from stoker.models.transformers.hf_model import VERSION, describe
from stoker.models.transformers.input_weighted_experts import (
    trace_layer,
    transposed_matrices,
    weighs_inputs,
)
from stoker.models.transformers.masks import MaskPattern, MaskReader, without_images
from stoker.models.transformers.recurrent import RECURRENT_FUNCTIONS
from stoker.models.transformers.rope import RopePatcher
from stoker.models.transformers.sparse_attention import INDEXER_FUNCTIONS
from stoker.models.transformers.symbolic import (
    NUM_TOKENS,
    Symbolic,
    SymbolicWeight,
    add_node,
    lift,
    token_columns,
)

_IMPLEMENTATION = "stoker"  # Under which the tracer's functions are registered with transformers.
# Tensors that models pass on to the attention function, which does not compute with them.
_UNUSED_ATTENTION_ARGUMENTS = ("position_ids", "cache_position", "input_ids")
_REPLACEMENTS = RECURRENT_FUNCTIONS | INDEXER_FUNCTIONS | {"blockwise_overlay": without_images}


@dataclass
class Trace:
    """A model's graph, from the token ids to the logits."""

    graph: Graph
    logits: Columns
    embeddings: Boundary  # The output of the input embeddings, which images replace.
    layer_inputs: list[Boundary] = field(default_factory=list)  # Only if they were asked for.
    transposed: set[str] = field(default_factory=set)  # Matrices kept as [inputs, outputs].
    limits: list[ContextLimit] = field(default_factory=list)
    long_sequence_threshold: int | None = None  # As in `Model`.
    hidden_states: Columns | None = None  # `last_hidden_state`, only if it was asked for.


def trace(
    model: PreTrainedModel,
    *,
    mark_layers: bool = False,
    ep_rank: int | None = None,
    keep_hidden_states: bool = False,
) -> Trace:
    """Trace a model that `build_on_meta` made, and leave it as it was."""
    tracer = _Tracer(model, Graph(ep_rank=ep_rank), mark_layers)
    try:
        return tracer.run(keep_hidden_states)
    except Unsupported as error:
        raise refusal(model, tracer.graph.module, f"{error}.") from None
    except Exception as error:
        problem = f"failed under Stoker's tracer with {describe(error)}"
        raise refusal(model, tracer.graph.module, problem) from None


def refusal(model: PreTrainedModel, module_name: str, problem: str) -> CheckpointError:
    """The error for a model in which this module does something that Stoker cannot."""
    module_class = type(model.get_submodule(module_name)).__name__
    subject = f"{module_name} ({module_class})" if module_name else module_class
    return CheckpointError(
        f"Stoker cannot run this {model.config.model_type} model from the code of {VERSION}: "
        f"{subject} {problem}",
        "No flag changes that. docs/models.md lists what the Transformers backend runs.",
    )


class _Tracer:
    """One run of a model on symbolic tensors."""

    def __init__(self, model: PreTrainedModel, graph: Graph, mark_layers: bool) -> None:
        self.model = model
        self.graph = graph
        self._mark_layers = mark_layers
        self._masks = MaskReader()
        self._callers: list[str] = []
        self._embeddings: Boundary | None = None
        self._last_hidden_state: Tensor | None = None
        self._layer_inputs: list[Boundary] = []
        self._transposed: set[str] = set()
        self._rope = RopePatcher(self.graph)

    def run(self, keep_hidden_states: bool) -> Trace:
        graph = self.graph
        ids = add_node(graph, BatchInput(width=1, name="input_ids"))
        graph.add(BatchInput(width=1, name="positions"))
        input_ids: Tensor = ids.with_entries(ids.entries, torch.int64)
        if isinstance(placeholder := getattr(self.model.config, "image_token_id", None), int):
            # A batch has negative ids where images go. Per-layer embeddings look those up too.
            input_ids = torch.where(input_ids < 0, placeholder, input_ids)
        arguments = {
            "input_ids": input_ids,
            "attention_mask": torch.ones(1, NUM_TOKENS, dtype=torch.int64),
        }
        accepted = inspect.signature(self.model.forward).parameters
        arguments = {name: value for name, value in arguments.items() if name in accepted}
        mode = TracingMode(graph)
        with self._instrumented(), torch.no_grad(), mode:
            logits = self.model(**arguments, use_cache=False, return_dict=True).logits
        if self._embeddings is None:
            raise Unsupported("does not use its input embeddings")
        if logits.shape[:-1] != (1, NUM_TOKENS):
            raise Unsupported("does not give one row of logits for each token")
        columns = token_columns(lift(graph, logits))
        if not any(isinstance(node, Linear) for node in graph.nodes):
            raise Unsupported("has no linear layer")
        transposed = {name for name, is_transposed in mode.is_transposed.items() if is_transposed}
        transposed |= self._transposed
        limits = self._rope.limits + mode.limits
        limits += table_limits(graph, self.model.config.get_text_config())
        return Trace(
            graph,
            columns,
            self._embeddings,
            self._layer_inputs,
            transposed,
            limits,
            self._rope.long_sequence_threshold,
            self._hidden_state_columns() if keep_hidden_states else None,
        )

    def _hidden_state_columns(self) -> Columns:
        hidden = self._last_hidden_state
        if not (isinstance(hidden, Symbolic) and hidden.shape[:-1] == (1, NUM_TOKENS)):
            raise Unsupported("does not give a last_hidden_state for each token")
        return token_columns(hidden)

    @contextmanager
    def _instrumented(self) -> Iterator[None]:
        """Give the model symbolic weights, and the tracer's functions and hooks."""
        model = self.model
        AttentionInterface.register(_IMPLEMENTATION, self._attend)
        AttentionMaskInterface.register(_IMPLEMENTATION, self._masks.make_mask)
        ExpertsInterface.register(_IMPLEMENTATION, trace_experts)
        modules = dict(model.named_modules())
        configs = {id(each.config): each.config for each in modules.values() if _has_config(each)}
        files = {sys.modules[type(each).__module__] for each in modules.values()}
        with ExitStack() as stack:
            for config in configs.values():
                for kind in ("attn", "experts"):
                    attribute = f"_{kind}_implementation_internal"
                    stack.enter_context(patch.dict(vars(config), {attribute: _IMPLEMENTATION}))
            for file, (name, function) in product([*files, masking_utils], _REPLACEMENTS.items()):
                if name in vars(file):
                    stack.enter_context(patch.object(file, name, function))
            weights: dict[int, SymbolicWeight] = {}  # Tied weights have the first of their names.
            for name, module in modules.items():
                self._replace_weights(name, module, weights, stack)
                if _has_config(module):
                    self._rope.patch(module, stack)
                if weighs_inputs(module):
                    stack.enter_context(
                        patch.object(module, "forward", partial(trace_layer, module))
                    )
                    self._transposed.update(transposed_matrices(name, module))
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(self._exit))
                if self._mark_layers and isinstance(module, GradientCheckpointingLayer):
                    stack.enter_context(module.register_forward_hook(self._mark_layer_output))
            embeddings = model.get_input_embeddings()
            stack.enter_context(embeddings.register_forward_hook(self._mark_embeddings))
            yield

    def _replace_weights(
        self, prefix: str, module: nn.Module, weights: dict[int, SymbolicWeight], stack: ExitStack
    ) -> None:
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
        for table in tables:
            for name, tensor in table.items():
                if tensor is None or name in module._non_persistent_buffers_set:
                    continue
                if id(tensor) not in weights:
                    full_name = f"{prefix}.{name}" if prefix else name
                    weights[id(tensor)] = SymbolicWeight.of(self.graph, full_name, tensor)
                stack.callback(table.__setitem__, name, tensor)
                table[name] = weights[id(tensor)]

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._callers.append(self.graph.module)
        self.graph.module = name

    def _exit(self, module: nn.Module, args: Any, output: Any) -> None:
        self.graph.module = self._callers.pop()
        if isinstance(module, PreTrainedModel):
            self._last_hidden_state = getattr(output, "last_hidden_state", self._last_hidden_state)

    def _mark_embeddings(self, module: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        if self._embeddings is not None:
            return None
        self._embeddings, result = self._add_boundary(output)
        return result

    def _mark_layer_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        hidden = output[0] if isinstance(output, tuple) else output
        if not (isinstance(hidden, Symbolic) and hidden.shape[:-1] == (1, NUM_TOKENS)):
            return None
        boundary, hidden = self._add_boundary(hidden)
        self._layer_inputs.append(boundary)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    def _add_boundary(self, x: Tensor) -> tuple[Boundary, Tensor]:
        columns = token_columns(lift(self.graph, x))
        boundary = Boundary(width=len(columns), operands=(columns,))
        return boundary, add_node(self.graph, boundary, len(columns)).view(x.shape)

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        for name, argument in kwargs.items():
            if isinstance(argument, Tensor) and name not in _UNUSED_ATTENTION_ARGUMENTS:
                raise Unsupported(f"gives attention a {name}, which Stoker's kernels do not take")
        is_sparse = indices is not None and attention_mask is None  # An indexer is causal.
        pattern = MaskPattern() if is_sparse else self._masks.pattern_of(attention_mask)
        output = trace_attention(
            query,
            key,
            value,
            scale=query.shape[-1] ** -0.5 if scaling is None else float(scaling),
            sliding_window=pattern.sliding_window,
            is_chunked=pattern.is_chunked,
            softcap=softcap or 0.0,
            sinks=s_aux,
            topk_indices=indices,
        )
        return output, None


def _has_config(module: nn.Module) -> bool:
    return hasattr(getattr(module, "config", None), "sub_configs")
