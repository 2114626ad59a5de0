"""Records the matmuls of a forward pass, in Stoker and in transformers, for `compare.py`.

A matmul is the one operation that both sides have, whatever the family and however Stoker fuses
the rest, and its weight says which one it is.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stoker.config import CacheDtype
from stoker.models.interfaces import Model
from stoker.models.standalone import StandaloneRunner, plan_steps
from stoker.weights.spec import ModelSpec

# What each of Stoker's operations over earlier tokens is called in a report.
_MIXERS = {
    "attention": "attention",
    "mla_attention": "attention",
    "causal_conv1d": "convolution",
    "linear_attention": "recurrence",
    "gated_delta_rule": "recurrence",
}
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class Call(NamedTuple):
    """One operation of Stoker's. Each tensor has a row for each recorded position."""

    operation: str  # "embedding", "linear", "experts", "logits", or one of `_MIXERS`' values.
    weight_name: str
    tensors: dict[str, Tensor]


@dataclass
class Matmul:
    """A matmul or embedding lookup of transformers', and what ran since the one before."""

    module: str
    weight: Tensor
    input: Tensor | None  # None if it is not laid out by token.
    output: Tensor | None
    modules_before: list[str] = field(default_factory=list)
    queries_and_keys: tuple[Tensor, Tensor] | None = None  # Of an attention's first head.


def record_stoker(
    model: Model,
    spec: ModelSpec,
    token_ids: Sequence[int],
    chunks: Sequence[int],
    positions: Tensor,
    cache_dtype: CacheDtype,
) -> list[Call]:
    """Run a sequence through Stoker, and return its calls with their rows at `positions`."""
    runner = StandaloneRunner(model, spec, [token_ids], cache_dtype)
    steps = []
    for step in plan_steps([len(token_ids)], chunks):
        span = step[0]
        rows = positions[(positions >= span.start) & (positions < span.stop)] - span.start
        recorder = _StokerRecorder(spec, len(span), rows)
        with recorder.installed():
            recorder.add("logits", output=runner.run(step))
        steps.append(recorder.calls)
    return [
        first._replace(
            tensors={
                role: torch.cat([call.tensors[role] for call in (first, *later)])
                for role in first.tensors
            }
        )
        for first, *later in zip(*steps, strict=True)
    ]


class _StokerRecorder:
    """Wraps a back end's operations for one step."""

    def __init__(self, spec: ModelSpec, num_tokens: int, rows: Tensor) -> None:
        self.calls: list[Call] = []
        self._ops = spec.ops
        self._weights = {id(weight.value): weight for weight in spec.matrices}
        self._num_tokens = num_tokens
        self._rows = rows

    def add(self, operation: str, weight_name: str = "", **tensors: Tensor) -> None:
        rows = {
            role: each.reshape(self._num_tokens, -1)[self._rows].float().cpu()
            for role, each in tensors.items()
        }
        self.calls.append(Call(operation, weight_name, rows))

    @contextmanager
    def installed(self) -> Iterator[None]:
        names = ["embed", "linear", "fused_moe", *_MIXERS]
        for name in names:
            setattr(self._ops, name, self._wrap(name, getattr(self._ops, name)))
        try:
            yield
        finally:
            for name in names:
                delattr(self._ops, name)

    def _wrap(self, name: str, operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def recorded(*args: Any, **kwargs: Any) -> Tensor:
            output = operation(*args, **kwargs)
            if name == "embed":
                (weight_name,) = self._weights[id(args[0])].parts
                self.add("embedding", weight_name, output=output)
            elif name == "linear":
                parts = self._weights[id(args[1])].parts
                outputs = output.split_with_sizes(
                    [shape[0] for shape in parts.values()] or [output.shape[1]], dim=1
                )
                for weight_name, part in zip(parts, outputs, strict=False):
                    self.add("linear", weight_name, input=args[0], output=part)
            elif name == "fused_moe":
                self.add("experts", output=output)
            elif name == "attention":
                self.add("attention", queries=args[0], keys=args[1])
            else:
                self.add(_MIXERS[name])
            return output

        return recorded


class TransformersRecorder(TorchFunctionMode):
    """Runs a sequence through a transformers model, and keeps the rows at some positions."""

    def __init__(self, hf_model: nn.Module, token_ids: Sequence[int], positions: Tensor) -> None:
        super().__init__()
        self.matmuls: list[Matmul] = []
        self.expert_outputs: dict[str, list[Tensor | None]] = defaultdict(list)
        self._matrices = {id(each) for each in hf_model.parameters() if each.ndim == 2}
        self._num_tokens = len(token_ids)
        self._positions = positions
        self._running: list[str] = []
        self._finished: list[str] = []
        self._queries_and_keys: tuple[Tensor, Tensor] | None = None
        with ExitStack() as hooks, self:
            for name, module in hf_model.named_modules():
                self._add_hooks(name, module, hooks)
            self.logits = transformers_logits(hf_model, token_ids)[positions]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is functional.embedding:
            self._add(args[1], None, output)
        elif func is torch.addmm:
            self._add(args[2], args[1], output)
        elif (func is functional.linear or func in _MATMULS) and len(args) > 1:
            self._add(args[1], args[0], output)
            if args[0].ndim == args[1].ndim == 4:
                self._add_scores(args[0], args[1].mT)
        elif func is functional.scaled_dot_product_attention and len(args) > 1:
            self._add_scores(args[0], args[1])
        return output

    def _add_hooks(self, name: str, module: nn.Module, hooks: ExitStack) -> None:
        def leave(_module: nn.Module, _inputs: Any, output: Any) -> None:
            self._finished.append(self._running.pop())
            if is_experts(module):
                self.expert_outputs[name].append(self._rows(output))

        hooks.enter_context(module.register_forward_pre_hook(lambda *_: self._running.append(name)))
        hooks.enter_context(module.register_forward_hook(leave))

    def _add(self, weight: Tensor, x: Tensor | None, output: Tensor) -> None:
        if weight._base is not None and weight._base.numel() == weight.numel():
            weight = weight._base  # It was transposed.
        if id(weight) in self._matrices:
            matmul = Matmul(self._running[-1], weight, self._rows(x), self._rows(output))
            matmul.modules_before, self._finished = self._finished, []
            matmul.queries_and_keys, self._queries_and_keys = self._queries_and_keys, None
            self.matmuls.append(matmul)

    def _add_scores(self, queries: Tensor, keys: Tensor) -> None:
        first_queries, first_keys = self._rows(queries[0, 0]), self._rows(keys[0, 0])
        if self._queries_and_keys is None and first_queries is not None and first_keys is not None:
            self._queries_and_keys = first_queries, first_keys

    def _rows(self, x: object) -> Tensor | None:
        if not isinstance(x, Tensor):
            return None
        rows = x.squeeze(0)
        if rows.ndim < 2 or len(rows) != self._num_tokens:
            return None
        return rows[self._positions].flatten(1).float().cpu()


def is_experts(module: nn.Module) -> bool:
    """Whether a transformers module holds a layer's experts."""
    return type(module).__name__.endswith("Experts")


@torch.no_grad()
def transformers_logits(hf_model: nn.Module, token_ids: Sequence[int]) -> Tensor:
    """Stoker's reference: the logits of transformers' forward pass over a whole sequence."""
    device = next(each.device for each in hf_model.parameters() if not each.is_meta)
    input_ids = torch.tensor([token_ids], device=device)
    logits: Tensor = hf_model(input_ids=input_ids, use_cache=False).logits
    return logits[0].float().cpu()
