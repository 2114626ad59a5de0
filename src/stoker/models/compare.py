"""Finds the first layer and operation at which Stoker and a transformers model differ.

It compares the input and the output of each matmul, in transformers' order. Equal inputs with
different outputs mean different weights. A different input means that the fault is in what ran
since the last matmul that agreed: a norm, an activation, attention, experts or a recurrence.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from stoker.config import CacheDtype
from stoker.models.interfaces import Model
from stoker.models.recording import Call, Matmul, TransformersRecorder, is_experts, record_stoker
from stoker.weights.spec import ModelSpec

_MAX_POSITIONS = 128  # Of a longer sequence, only this many are compared, to bound the memory.

_OPERATIONS = {
    "embedding": "the embeddings",
    "linear": "the weights",
    "norm": "the norm, or the residual sum before it",
    "activation": "the activation or scaling that gives its input",
    "qk_norm": "the norm of the queries or keys",
    "rope": "RoPE",
    "attention": "the attention's positions, mask or scores",
    "convolution": "the convolution",
    "recurrence": "the recurrence",
    "experts": "the experts, or their routing",
    "logits": "the scaling or cap of the logits",
}


class Difference(NamedTuple):
    """Where Stoker first departs from transformers."""

    module: str  # transformers' name for it.
    operation: str  # A key of `_OPERATIONS`.
    position: int  # The first compared token that differs.
    error: float  # The largest over the tokens, as `relative_errors` measures it.

    @property
    def layer(self) -> int | None:
        match = re.search(r"\.(\d+)(\.|$)", self.module)
        return int(match[1]) if match else None

    def __str__(self) -> str:
        where = self.module if self.layer is None else f"layer {self.layer} ({self.module})"
        return (
            f"{where}, in {_OPERATIONS[self.operation]}: "
            f"a relative error of {self.error:.2g}, from position {self.position}"
        )


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For each row, the norm of its error over its own norm, or over a typical row's if larger.

    An infinite value, such as a masked logit, must be the same on both sides. A NaN never agrees.
    """
    errors: Tensor = torch.where(actual == expected, 0, actual - expected).double().norm(dim=1)
    is_masked = ~(expected.abs() < torch.finfo(torch.float32).max)
    norms = expected.masked_fill(is_masked, 0).double().norm(dim=1)
    scales: Tensor = norms.clamp(min=max(float(norms.median()), torch.finfo(torch.float32).tiny))
    return (errors / scales).nan_to_num(nan=torch.inf, posinf=torch.inf)


def find_first_difference(
    model: Model,
    spec: ModelSpec,
    hf_model: nn.Module,
    token_ids: Sequence[int],
    tolerance: float,
    chunks: Sequence[int] | None = None,
    cache_dtype: CacheDtype = "float32",
) -> Difference | None:
    """Run a sequence through both models, and return the first error above `tolerance`, if any.

    Stoker's model is loaded, on one rank. It takes the sequence in `chunks` and then token by
    token, or by default all at once.
    """
    num_tokens = len(token_ids)
    positions = torch.linspace(0, num_tokens - 1, min(num_tokens, _MAX_POSITIONS)).round().long()
    chunks = [num_tokens] if chunks is None else chunks
    calls = record_stoker(model, spec, token_ids, chunks, positions, cache_dtype)
    recorded = TransformersRecorder(hf_model, token_ids, positions)
    return _Comparison(hf_model, spec, calls, recorded, positions, tolerance).first_difference()


def match_parameters(hf_model: nn.Module, spec: ModelSpec) -> dict[str, str]:
    """transformers' name for each declared weight that is a whole parameter there.

    A native family may declare its weights under the checkpoint's prefix, which transformers
    renames. Those are found by the rest of their name.
    """
    by_suffix = defaultdict(list)
    for name, _ in hf_model.named_parameters(remove_duplicate=False):
        for suffix in _suffixes(name):
            by_suffix[suffix].append(name)
    matches = {}
    for declared in spec.stored_shapes:
        aliases = [declared, *spec.weight_map.stored_names(declared)]
        exact = (alias for alias in aliases if alias in by_suffix.get(alias, ()))
        unique = (by_suffix[s][0] for s in _suffixes(declared) if len(by_suffix.get(s, ())) == 1)
        if found := next(exact, None) or next(unique, None):
            matches[declared] = found
    return matches


def _suffixes(name: str) -> list[str]:
    """The name, and its endings that still have the layer's index or the module's name."""
    parts = name.split(".")
    last = next((i for i, part in enumerate(parts) if part.isdigit()), len(parts) - 2)
    return [".".join(parts[start:]) for start in range(max(last, 0) + 1)]


class _Comparison:
    """Walks through transformers' matmuls, each with Stoker's call of the same weight."""

    def __init__(
        self,
        hf_model: nn.Module,
        spec: ModelSpec,
        calls: list[Call],
        recorded: TransformersRecorder,
        positions: Tensor,
        tolerance: float,
    ) -> None:
        self._hf_model = hf_model
        self._recorded = recorded
        self._positions = positions
        self._tolerance = tolerance
        self._logits = calls[-1].tensors["output"]
        self._expert_calls = deque(call for call in calls if call.operation == "experts")
        self._num_expert_runs = Counter[str]()
        self._suspect_experts: str | None = (
            None  # They may have differed, and nothing shows it yet.
        )
        # By transformers' parameter: Stoker's calls, each with the mixer that ran just before it.
        self._calls: dict[int, deque[tuple[Call, Call | None]]] = defaultdict(deque)
        names = match_parameters(hf_model, spec)
        mixer = None
        for call in calls:
            if call.weight_name in names:
                parameter = hf_model.get_parameter(names[call.weight_name])
                self._calls[id(parameter)].append((call, mixer))
                mixer = None
            elif call.operation in ("attention", "convolution", "recurrence"):
                mixer = call

    def first_difference(self) -> Difference | None:
        modules_before: list[str] = []
        for matmul in self._recorded.matmuls:
            modules_before += matmul.modules_before
            self._check_experts(matmul.modules_before)
            if not self._calls[id(matmul.weight)]:
                continue
            call, mixer = self._calls[id(matmul.weight)].popleft()
            if found := self._differs(call.tensors.get("input"), matmul.input):
                return Difference(*self._blame(matmul, mixer, modules_before), *found)
            if found := self._output_differs(call, matmul):
                return Difference(matmul.module, call.operation, *found)
            modules_before = []
            block = (self._suspect_experts or "").rpartition(".")[0]
            if not matmul.module.startswith(f"{block}."):
                self._suspect_experts = None
        if found := self._differs(self._logits, self._recorded.logits):
            matmuls = self._recorded.matmuls
            return Difference(matmuls[-1].module if matmuls else "", "logits", *found)
        return None

    def _differs(self, actual: Tensor | None, expected: Tensor | None) -> tuple[int, float] | None:
        """The first position that differs and the largest error, if the two are comparable."""
        if actual is None or expected is None or actual.shape != expected.shape:
            return None
        errors = relative_errors(actual, expected)
        differing = self._positions[errors > self._tolerance]
        return (int(differing[0]), float(errors.max())) if len(differing) else None

    def _output_differs(self, call: Call, matmul: Matmul) -> tuple[int, float] | None:
        """Either side may add the bias after its matmul, and not in it."""
        output = call.tensors["output"]
        found = self._differs(output, matmul.output)
        bias = getattr(self._hf_model.get_submodule(matmul.module), "bias", None)
        if found and isinstance(bias, Tensor) and bias.shape == output.shape[1:]:
            bias = bias.detach().float().cpu()
            if not all(self._differs(output + each, matmul.output) for each in (bias, -bias)):
                return None
        return found

    def _check_experts(self, modules: list[str]) -> None:
        """Suspect experts until their output is seen to agree, up to the routing's scale."""
        for name in modules:
            if not is_experts(self._hf_model.get_submodule(name)):
                continue
            expected = self._recorded.expert_outputs[name][self._num_expert_runs[name]]
            self._num_expert_runs[name] += 1
            self._suspect_experts = name
            if self._expert_calls and expected is not None:
                actual = self._expert_calls.popleft().tensors["output"]
                if not self._differs(actual / actual.norm(), expected / expected.norm()):
                    self._suspect_experts = None

    def _blame(self, matmul: Matmul, mixer: Call | None, modules: list[str]) -> tuple[str, str]:
        """The module and the operation that gave a matmul a different input."""
        if mixer:
            return matmul.module.rpartition(".")[0], self._mixer_operation(mixer, matmul)
        if self._suspect_experts:
            return self._suspect_experts, "experts"
        for name in reversed(modules):
            if "Norm" in type(self._hf_model.get_submodule(name)).__name__:
                return name, "norm"
        return matmul.module, "activation"

    def _mixer_operation(self, mixer: Call, matmul: Matmul) -> str:
        """Tell a fault in the queries and keys from one in what attention does with them."""
        if not (mixer.tensors and matmul.queries_and_keys):
            return mixer.operation
        for actual, expected in zip(mixer.tensors.values(), matmul.queries_and_keys, strict=True):
            # The two sides may order a head's values differently, and scale them in other places.
            first_head = actual[:, : expected.shape[1]]
            heads = [functional.normalize(x.sort(dim=1).values) for x in (first_head, expected)]
            if found := self._differs(*heads):
                return "rope" if found[0] > 0 else "qk_norm"  # RoPE leaves position 0 as it is.
        return mixer.operation
