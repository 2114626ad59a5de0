"""Makes a float32 transformers model round as Stoker does, in order to measure what that costs.

The weights are rounded once and for both of transformers' runs, since their rounding can be
reproduced exactly. That of activations and the KV cache cannot, so it is the noise.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Cache

from stoker.config import CacheDtype, WeightFormat
from stoker.models.recording import is_experts
from stoker.ops.cpu import CpuOps
from stoker.ops.interface import MatrixFormat
from stoker.ops.interface.kv_cache import StateSpec
from stoker.ops.interface.quantization import QUANT_BLOCK
from stoker.ops.reference import fp8
from stoker.ops.reference.quantization import dequantize, online_quant_spec, quantize
from stoker.verify.report import Difference
from stoker.weights.quantization.fp8 import quantize_to_fp8
from stoker.weights.spec import ModelSpec, Weight

# The float32 sums of a wide model, taken in another order, differ in up to this many bits.
FLOAT32_NOISY_BITS = 10
# Stoker's quantizers are at least as good as rounding to the nearest step.
MAX_QUANTIZATION_ERROR_RATIO = 1.25
MAX_INT8_HALF_NORM = 179

_MATMULS = ("linear", "addmm", "matmul", "__matmul__", "mm", "bmm")
# The methods of transformers' cache that write keys and values, and how many tensors each stores.
_CACHE_UPDATES = {"update": 2, "update_compressed_states": 1}

Rounder = Callable[[Tensor], Tensor]


def round_weights(spec: ModelSpec, matrices: Mapping[str, Tensor]) -> list[Difference]:
    """Round transformers' matrices in place, to the format in which Stoker holds each.

    They pass through Stoker's own quantizer, so its error is checked against a plain one's.
    """
    differences = []
    done = set()  # Tied matrices have two names.
    for weight, name, matrix in _declared_matrices(spec, matrices):
        if name in spec.quant_specs or matrix.data_ptr() in done:
            continue
        done.add(matrix.data_ptr())
        if fp8_spec := spec.online_fp8_spec(weight):
            matrix.copy_(dequantize(quantize_to_fp8(matrix.cpu(), fp8_spec)))
            continue
        weight_format = spec.matrix_format(weight).weight_format
        quant_spec = online_quant_spec(weight_format, matrix.shape[1])
        if quant_spec is None:
            matrix.copy_(matrix.to(getattr(torch, weight_format)))
            continue
        original = matrix.cpu().contiguous()
        if isinstance(spec.ops, CpuOps):
            is_sensitive = (
                spec.matrix_format(weight).sensitive_outputs and name in spec.sensitive_tensors
            )
            stored = _pack_and_read(spec.ops, original, weight_format, bool(is_sensitive))
        else:
            stored = dequantize(quantize(original, quant_spec))
        error = (stored - original).norm()
        plain = round_to_integers(original, quant_spec.bits, quant_spec.group_size)
        plain_error = (plain - original).norm()
        if isinstance(spec.ops, CpuOps) and weight_format == "int8":
            plain_error *= _int8_step_ratio(original)
        if not error <= MAX_QUANTIZATION_ERROR_RATIO * plain_error + 1e-5 * original.norm():
            message = (
                f"Quantizing {name} to {weight_format} changes it {error / plain_error:.2g} times "
                "as much as rounding each weight to the nearest step would."
            )
            differences.append(Difference("weights", None, message))
        matrix.copy_(stored)
    return differences[:1]


def round_to_integers(x: Tensor, bits: int, group_size: int) -> Tensor:
    """Round to signed integers, with a scale for each group along the last dimension."""
    width = x.shape[-1]
    groups = nn.functional.pad(x, (0, -width % group_size)).unflatten(-1, (-1, group_size))
    steps = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    rounded: Tensor = (groups / steps).nan_to_num().round() * steps
    return rounded.flatten(-2)[..., :width]


class Noise(TorchFunctionMode):
    """The rounding of activations and of the KV cache that Stoker does for a declared model.

    `is_original` says that Stoker reads a quantized checkpoint and transformers its float original.
    Quantizing the weights is then part of the noise too.
    """

    def __init__(
        self,
        spec: ModelSpec,
        matrices: Mapping[str, Tensor],
        cache_dtype: CacheDtype,
        is_original: bool,
    ) -> None:
        super().__init__()
        self.has_top_k = False  # Whether the model was seen to select experts or keys.
        self.has_kv_cache = not all(isinstance(each.spec, StateSpec) for each in spec.caches)
        self._cache_dtype = cache_dtype
        self._activation_dtype = spec.ops.activation_dtype(spec.dtype)
        # By the address of a matrix, which is how a matmul's arguments are recognized.
        self._input_rounders: dict[int, Rounder] = {}
        self._weight_rounders: dict[int, Rounder] = {}
        self._input_formats: set[str] = set()
        for weight, name, matrix in _declared_matrices(spec, matrices):
            input_format = _input_format(spec, weight, name)
            self._input_formats.add(input_format)
            self._input_rounders[matrix.data_ptr()] = partial(_round, input_format)
            if is_original and (quant_spec := spec.quant_specs.get(name)):
                self._weight_rounders[matrix.data_ptr()] = (
                    partial(_round, "fp8")
                    if quant_spec.qtype == "fp8"
                    else partial(
                        round_to_integers, bits=quant_spec.bits, group_size=quant_spec.group_size
                    )
                )

    @property
    def descriptions(self) -> list[str]:
        """What is rounded, in words."""
        texts = []
        if self._weight_rounders:
            texts.append("its weights to the checkpoint's quantization")
        if self._activation_dtype != torch.float32:
            texts.append(f"activations to {str(self._activation_dtype).removeprefix('torch.')}")
        elif formats := sorted(self._input_formats - {"float32"}):
            texts.append(f"matmul inputs to {' or '.join(formats)}")
        if self.has_kv_cache and self._cache_dtype != "float32":
            texts.append(f"keys and values to {self._cache_dtype}")
        return texts or [
            f"off the last {FLOAT32_NOISY_BITS} bits of matmul inputs, as adding in another order "
            "would"
        ]

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        """Round in the model's forward passes. Keys and values are rounded under `use_cache`."""
        self.has_top_k |= any(map(is_experts, model.modules()))
        with ExitStack() as stack:
            for name in _CACHE_UPDATES.keys() & vars(Cache):
                rounded = self._with_rounded_tensors(getattr(Cache, name), _CACHE_UPDATES[name])
                stack.enter_context(mock.patch.object(Cache, name, rounded))
            if self._activation_dtype != torch.float32:
                for module in model.modules():
                    stack.enter_context(module.register_forward_hook(self._round_output))
            stack.enter_context(self)
            yield

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "topk":
            self.has_top_k = True
        if name in _MATMULS and len(args) > 1:
            args = list(args)
            index = 2 if name == "addmm" else 1
            address = args[index].data_ptr()
            if rounder := self._input_rounders.get(address):
                args[index - 1] = rounder(args[index - 1])
            if rounder := self._weight_rounders.get(address):
                args[index] = (
                    rounder(args[index]) if name == "linear" else rounder(args[index].mT).mT
                )
        return func(*args, **(kwargs or {}))

    def _with_rounded_tensors(self, update: Callable[..., Any], count: int) -> Callable[..., Any]:
        def rounded_update(cache: Cache, *args: Any, **kwargs: Any) -> Any:
            rounded = [_round(self._cache_dtype, each) for each in args[:count]]
            return update(cache, *rounded, *args[count:], **kwargs)

        return rounded_update

    def _round_output(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if type(output) is tuple and output:
            return self._round_output(module, inputs, output[0]), *output[1:]
        if isinstance(output, Tensor) and output.dtype == torch.float32:
            return output.to(self._activation_dtype).float()
        return output


def has_int8_inputs(spec: ModelSpec) -> bool:
    """Whether any matmul of the model quantizes its input."""
    return any(
        _input_format(spec, weight, name) == "int8"
        for weight in spec.matrices
        for name in weight.parts
    )


def _declared_matrices(
    spec: ModelSpec, matrices: Mapping[str, Tensor]
) -> Iterator[tuple[Weight, str, Tensor]]:
    for weight in spec.matrices:
        for name in weight.parts:
            if name in matrices:
                yield weight, name, matrices[name]


def _input_format(spec: ModelSpec, weight: Weight, name: str) -> str:
    """The type to which a matmul rounds its input, as docs/models.md gives it under Precision."""
    matrix_format = spec.matrix_format(weight)
    if not isinstance(spec.ops, CpuOps):
        return "float32" if spec.ops.device.is_host else matrix_format.dtype
    if spec.local_quant_spec(weight, name):
        quant_specs = [each for _, each in matrix_format.segments if each]
        is_float = all(each.weight_only or each.qtype == "fp8" for each in quant_specs)
        return "float32" if is_float else "int8"
    if matrix_format.weight_format in ("int8", "int4"):
        return "int8"
    is_rounded = matrix_format.weight_format == "bfloat16" and spec.ops.multiplies_in_bfloat16
    return "bfloat16" if is_rounded else "float32"


def _round(number_format: str, x: Tensor) -> Tensor:
    """Round float32 values to a format, and return them in float32."""
    if x.dtype != torch.float32 or not x.numel():
        return x
    if number_format == "int8":
        return round_to_integers(x, 8, QUANT_BLOCK)
    if number_format == "fp8":
        return fp8.dequantize(*fp8.quantize(x))
    if number_format == "float32":
        step = 1 << FLOAT32_NOISY_BITS
        return ((x.view(torch.int32) + step // 2) & -step).view(torch.float32)
    return x.to(getattr(torch, number_format)).float()


def _int8_step_ratio(rows: Tensor) -> Tensor:
    """How much wider the CPU's int8 steps may be than the largest weights alone would need.

    Without a byte dot, it also bounds the norm of each half of a block (csrc/simd/activations.h).
    """
    blocks = torch.nn.functional.pad(rows.float(), (0, -rows.shape[1] % QUANT_BLOCK))
    norms = blocks.unflatten(1, (-1, QUANT_BLOCK // 4, 2, 2)).norm(dim=(2, 4)).amax((1, 2))
    steps = blocks.abs().amax(1) / 127
    ratio: Tensor = steps.maximum(norms / MAX_INT8_HALF_NORM).norm() / steps.norm()
    return ratio.nan_to_num(1)


def _pack_and_read(
    ops: CpuOps, rows: Tensor, weight_format: WeightFormat, is_sensitive: bool
) -> Tensor:
    """Quantize rows with the CPU kernels, and read them back as floats."""
    sensitive = (range(len(rows)),) if is_sensitive else ()
    matrix_format = MatrixFormat(
        len(rows), rows.shape[1], weight_format, sensitive_outputs=sensitive
    )
    (matrix,) = ops.allocate_matrices([matrix_format])
    ops.load_rows(matrix, 0, rows)
    return ops.embed(matrix, torch.arange(len(rows), dtype=torch.int32))
