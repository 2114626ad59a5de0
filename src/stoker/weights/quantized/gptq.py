"""GPTQ and AWQ, which differ in how they pack words and store zero points."""

import re

import torch
from msgspec import Struct
from torch import Tensor

from stoker.checkpoint.description import Json, parse
from stoker.checkpoint.tensors import Stored
from stoker.ops.interface.quantized import Coding
from stoker.ops.reference.quantized import unpack_words
from stoker.weights.quantized.module import SCALE_TYPES, Module, Quantized, Scheme, refuse, span_of
from stoker.weights.reading import read_whole


class _Gptq(Struct):
    bits: int = 4
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    dynamic: Json = {}
    modules_in_block_to_quantize: list[list[str] | str] = []
    modules_to_not_convert: list[str] = []
    rotation: str | None = None
    adapter: Json | None = None


class _Awq(Struct):
    bits: int = 4
    group_size: int = 128
    version: str = "gemm"
    modules_to_not_convert: list[str] = []


class Gptq(Scheme):
    name = "gptq"

    def __init__(self, settings: Json) -> None:
        self._given = given = parse(settings, _Gptq)
        kind = "marlin" if given.is_marlin_format else given.checkpoint_format or given.format
        if kind not in (None, "gptq", "gptq_v2"):
            refuse(f"GPTQ's format {kind}")
        if given.bits not in (4, 8):
            refuse(f"GPTQ in {given.bits} bits")
        if any(own for rule, own in given.dynamic.items() if not rule.startswith("-:")):
            refuse("GPTQ's settings for each module (dynamic)")
        if given.rotation or given.adapter:
            refuse(f"GPTQ's {'rotation' if given.rotation else 'adapter'}")
        self._shift = int(kind != "gptq_v2")
        groups = given.modules_in_block_to_quantize
        only = [name for group in groups for name in ([group] if isinstance(group, str) else group)]
        skipped = [f"re:{rule[2:]}" for rule in given.dynamic if rule.startswith("-:")]
        self.select(only=only, but=skipped + given.modules_to_not_convert)

    def guess(self, name: str, inputs: int) -> Coding:
        given, span = self._given, span_of(self._given.group_size, inputs)
        ordered = given.desc_act and span < inputs
        return Coding(
            "int4" if given.bits == 4 else "int8", span, "float16", not given.sym, ordered
        )

    def take(self, module: Module) -> Quantized | None:
        if not module.type_of("qweight"):
            return None
        coding, scales, zeros = _groups(module, self.guess("", module.inputs))
        shape = module.inputs * coding.bits // 32, module.outputs
        levels, groups = module.take("qweight", shape, types=["I32"]), None
        if coding.ordered or module.type_of("g_idx"):
            groups = module.take("g_idx", (module.inputs,), types=["I32", "I64"])

        def read_zeros() -> Tensor:
            middle = 1 << coding.bits - 1
            stored = unpack_words(read_whole(zeros), coding.bits).int() + middle
            # Whichever format they name, quantizers store a symmetric zero with the shift or not.
            if self._given.sym and ((stored == middle).all() or (stored == middle - 1).all()):
                return torch.zeros_like(stored).T
            return ((stored + self._shift) % (2 * middle) - middle).T

        return Quantized(
            module, coding, "column_words", levels, lambda: read_whole(scales).T, read_zeros, groups
        )


class Awq(Scheme):
    name = "awq"

    def __init__(self, settings: Json) -> None:
        self._given = given = parse(settings, _Awq)
        if given.version.lower() != "gemm" or given.bits != 4:
            refuse(f"AWQ's {given.version} layout in {given.bits} bits")
        # AutoAWQ looks for each entry anywhere in a module's name.
        anywhere = [f"re:.*{re.escape(entry)}" for entry in given.modules_to_not_convert]
        self.select(but=anywhere + given.modules_to_not_convert)

    def guess(self, name: str, inputs: int) -> Coding:
        return Coding("int4", span_of(self._given.group_size, inputs), "float16", zeros=True)

    def take(self, module: Module) -> Quantized | None:
        if not module.type_of("qweight"):
            return None
        coding, scales, zeros = _groups(module, self.guess("", module.inputs))
        return Quantized(
            module,
            coding,
            "interleaved_words",
            module.take("qweight", (module.inputs, module.outputs // 8), types=["I32"]),
            lambda: read_whole(scales).T,
            lambda: unpack_words(read_whole(zeros), 4, interleaved=True).T,
        )


def _groups(module: Module, coding: Coding) -> tuple[Coding, Stored, Stored]:
    spans, (words, left) = (
        -(-module.inputs // coding.span),
        divmod(module.outputs * coding.bits, 32),
    )
    if left:
        refuse(f"{module.outputs} outputs of {module.prefix}qweight")
    scales = module.take("scales", (spans, module.outputs))
    zeros = module.take("qzeros", (spans, words), types=["I32"])
    return coding._replace(scales=SCALE_TYPES[scales.dtype]), scales, zeros
