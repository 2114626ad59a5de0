"""msModelSlim's W8A8 and W4A8, which a file beside config.json describes tensor by tensor."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stoker.checkpoint.description import Json
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.ops.interface.quantized import Coding, Packing
from stoker.weights.quantized.module import Module, Quantized, Scheme, refuse, span_of
from stoker.weights.reading import read_whole

_INT8, _INT4 = ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX"), "W4A8_DYNAMIC"
# Sums and static scales that only Ascend's own kernels need.
_UNUSED = ("input_scale", "input_offset", "deq_scale", "quant_bias", "scale_bias")


class Ascend(Scheme):
    name = "ascend"

    def __init__(self, settings: Json) -> None:
        self._types = {name: kind for name, kind in settings.items() if name.endswith(".weight")}
        kinds = set(map(str, self._types.values()))
        for kind in sorted(kinds - {"FLOAT", _INT4, *_INT8}):
            refuse(f"msModelSlim's {kind}")
        if _INT4 in kinds and settings.get("group_size"):
            refuse(f"msModelSlim's {_INT4} in groups")
        self._paired = settings.get("version") == "1.0.0"

    def guess(self, name: str, inputs: int) -> Coding | None:
        if (kind := self._types.get(name, "FLOAT")) == "FLOAT":
            return None
        return Coding("int4" if kind == _INT4 else "int8", span_of(None, inputs), exact=False)

    def take(self, module: Module) -> Quantized | None:
        coding = self.guess(f"{module.prefix}weight", module.inputs)
        if coding is None or module.type_of("weight") in FLOAT_BYTES:
            return None
        paired, column = self._paired and coding.levels == "int4", (module.outputs, 1)
        levels = module.take("weight", (module.outputs >> paired, module.inputs), types=["I8"])
        if module.type_of("weight_scale") or not module.type_of("deq_scale"):
            stored = module.take("weight_scale", column, column[:1])
            scales: Callable[[], Tensor] = lambda: read_whole(stored).view(column)  # noqa: E731
        else:
            scales = _static_scales(module)
        offsets = None
        if module.type_of("weight_offset"):
            offsets = partial(read_whole, module.take("weight_offset", column, column[:1]))
        module.skip(*_UNUSED)
        packing: Packing = "row_pairs" if paired else "bytes"
        return Quantized(module, coding, packing, levels, scales, offsets)


def _static_scales(module: Module) -> Callable[[], Tensor]:
    products = module.take("deq_scale", (module.outputs,), types=["F32", "I64"])
    inputs = module.take("input_scale", (1,), ())

    def read() -> Tensor:
        both = read_whole(products)
        if both.dtype == torch.int64:  # For float16 models: a float's bits, in the low half.
            both = both.view(torch.float32)[::2]
        return both[:, None] / read_whole(inputs).float()

    return read
