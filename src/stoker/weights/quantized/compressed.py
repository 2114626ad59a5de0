"""compressed-tensors and FP8, which keep a grid of scales beside each weight."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct
from torch import Tensor

from stoker.checkpoint.description import Json, parse
from stoker.checkpoint.tensors import FLOAT_BYTES, Stored
from stoker.ops.interface.quantized import PANEL, Coding, Packing
from stoker.ops.reference.quantized import unpack_words
from stoker.weights.quantized.module import SCALE_TYPES, Module, Quantized, Scheme, refuse, span_of
from stoker.weights.quantized.selection import Modules
from stoker.weights.reading import read_whole

Size = Annotated[int, Meta(ge=1)]
Block = tuple[int, int]  # Outputs and inputs that share a scale.

_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")
_FP8 = "F8_E4M3"
# Activations are scaled as they come, which is finer than any stored scale.
_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")


class _Rounding(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None

    @property
    def block(self) -> Block | None:
        return (1, self.group_size) if self.group_size else self.block_structure


class _Group(Struct):
    targets: list[str] = []
    weights: _Rounding | None = None
    input_activations: _Rounding | None = None
    format: str | None = None


class _Compressed(Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    ignore: list[str] = []
    sparsity_config: Json | None = None
    transform_config: Json | None = None


class _Fp8(Struct):
    weight_block_size: tuple[Size, Size] | None = None
    ignored_layers: list[str] = []
    modules_to_not_convert: list[str] = []


class Fp8(Scheme):
    name = "fp8"

    def __init__(self, settings: Json) -> None:
        given = parse(settings, _Fp8)
        self._block = given.weight_block_size
        self.select(but=given.ignored_layers + given.modules_to_not_convert)

    def guess(self, name: str, inputs: int) -> Coding:
        return Coding("fp8", span_of(self._block and self._block[1], inputs), shared=True)

    def take(self, module: Module) -> Quantized | None:
        if module.type_of("weight") in (None, *FLOAT_BYTES):
            return None
        module.skip(*_OF_ACTIVATIONS)
        levels = module.take("weight", (module.outputs, module.inputs), types=[_FP8])
        # Despite its name, the inverse is multiplied by.
        name = "weight_scale_inv" if module.type_of("weight_scale_inv") else "weight_scale"
        grid = _Grid(module, name, [self._block])
        return Quantized(module, grid.coding(Coding("fp8", 0)), "bytes", levels, grid.scales)


class CompressedTensors(Scheme):
    name = "compressed-tensors"

    def __init__(self, settings: Json) -> None:
        given = parse(settings, _Compressed)
        if (sparse := (given.sparsity_config or {}).get("format", "dense")) != "dense":
            refuse(f"compressed-tensors' {sparse}")
        if given.transform_config:
            refuse("compressed-tensors' transforms (transform_config)")
        groups = given.config_groups.values()
        self._weights = [group.weights for group in groups if group.weights]
        for kind in {group.format or given.format for group in groups if group.weights}:
            if kind not in _FORMATS:
                refuse(f"compressed-tensors' format {kind}")
        for each in self._weights:
            if (each.type, each.num_bits) not in (("int", 4), ("int", 8), ("float", 8)):
                refuse(f"compressed-tensors' {each.type}{each.num_bits}")
        inputs = [group.input_activations for group in groups]
        self._exact = not all(each and each.type == "int" for each in inputs)
        targets = [target for group in groups if group.weights for target in group.targets]
        by_class = any(target[:1].isupper() for target in targets)  # Such as Linear.
        self.select(only=() if by_class else targets, but=given.ignore)
        self._targeted = [(Modules(g.targets), g.weights) for g in groups if g.weights]

    def guess(self, name: str, inputs: int) -> Coding | None:
        if not self._weights:
            return None
        module = [name.removesuffix(".weight")]
        own = [weights for targets, weights in self._targeted if targets.match(module)]
        general = [weights for targets, weights in self._targeted if targets.match(["Linear"])]
        widest = max(own or general or self._weights, key=lambda each: each.num_bits)
        span = span_of(widest.block and widest.block[1], inputs)
        coding = Coding("int8", span, "bfloat16", not widest.symmetric, exact=self._exact)
        if widest.type == "float":
            return Coding("fp8", span)
        return coding._replace(levels="int4") if widest.num_bits == 4 else coding

    def take(self, module: Module) -> Quantized | None:
        packed = module.tensors.get("weight_packed")
        if not packed and module.type_of("weight") in (None, *FLOAT_BYTES):
            return None
        module.skip("weight_shape", *_OF_ACTIVATIONS)
        outputs, inputs = module.outputs, module.inputs
        packing: Packing = "row_words" if packed else "bytes"
        if packed:
            shapes = [(outputs, inputs * each.num_bits // 32) for each in self._weights]
            levels = module.take(
                "weight_packed", *shapes or [(outputs, inputs // 8)], types=["I32"]
            )
            narrow = levels.shape[1] == inputs // 8
        else:
            levels = module.take("weight", (outputs, inputs), types=["I8", _FP8])
            narrow = all(each.num_bits == 4 for each in self._weights)
        grid = _Grid(module, "weight_scale", [each.block for each in self._weights])
        groups = None
        if module.type_of("weight_g_idx"):
            groups = module.take("weight_g_idx", (inputs,), types=["I32", "I64"])
        coding = Coding("fp8", 0)
        if levels.dtype != _FP8:
            shifted = not all(each.symmetric for each in self._weights)
            shifted &= "weight_zero_point" in module.tensors
            coding = Coding("int4" if narrow else "int8", 0, zeros=shifted, exact=self._exact)
        zeros = self._zeros(module, grid, coding.bits)
        coding = grid.coding(coding._replace(ordered=groups is not None))
        return Quantized(module, coding, packing, levels, grid.scales, zeros, groups)

    def _zeros(self, module: Module, grid: "_Grid", bits: int) -> Callable[[], Tensor] | None:
        name = "weight_zero_point"
        if not module.type_of(name) and any(each.symmetric for each in self._weights):
            return None
        if module.type_of(name) != "I32":
            plain = module.take(name, grid.stored.shape, types=["I8", _FP8])
            return lambda: grid.spread(read_whole(plain).float())
        rows, spans = grid.shape
        words = module.take(name, (-(-rows * bits // 32), spans), types=["I32"])
        return lambda: grid.spread(unpack_words(read_whole(words).T, bits).T[:rows])


class _Grid:
    """Scales for the whole tensor, for each output, or for blocks of a stated size."""

    def __init__(self, module: Module, name: str, blocks: list[Block | None]) -> None:
        self._outputs, inputs = module.outputs, module.inputs
        sizes = [(self._outputs, inputs), (1, inputs)]
        sizes += [block for block in blocks if block and block[1] > 0]
        grids = {(-(-self._outputs // n), -(-inputs // k)): (n, k) for n, k in sizes}
        self.stored: Stored = module.take(name, *reversed(grids), (), (1,), (self._outputs,))
        self.shape = (*self.stored.shape, 1, 1)[:2]
        self._rows, group = grids[self.shape[0], self.shape[1]]
        self._span = span_of(group, inputs)

    def coding(self, coding: Coding) -> Coding:
        shared = self._rows % PANEL == 0 and coding.levels == "fp8"
        scales = "float32" if shared else SCALE_TYPES[self.stored.dtype]
        return coding._replace(span=self._span, scales=scales, shared=shared)

    def scales(self) -> Tensor:
        return self.spread(read_whole(self.stored))

    def spread(self, values: Tensor) -> Tensor:
        return values.reshape(self.shape).repeat_interleave(self._rows, 0)[: self._outputs]
