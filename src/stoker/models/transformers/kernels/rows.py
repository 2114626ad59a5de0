"""The kernel that runs a row program, and the constants that it and other kernels read."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stoker.models.transformers.graph import Columns, Graph, Literal, Parameter, Unsupported
from stoker.ops.interface import ForwardBatch
from stoker.ops.interface.program import ProgramHandle, RowProgram
from stoker.weights.digest import tensor_digest
from stoker.weights.spec import ParamScope, Weight


class Constant:
    """Columns that come from one parameter and from literals, as a tensor of one row."""

    def __init__(self, scope: ParamScope, graph: Graph, columns: Columns) -> None:
        self._device = scope.ops.device
        self._weight: Weight | None = None
        self._literals = torch.zeros(1, len(columns))
        for node, own in graph.split(columns):
            indices = columns[own] - node.start
            if isinstance(node, Literal):
                self._literals[0, own] = torch.from_numpy(node.values[indices])
            elif isinstance(node, Parameter) and self._weight is None:
                self._own = own
                self._indices = slice(None) if np.array_equal(columns, node.columns) else indices
                self._weight = scope.declare_tensor(node.name, node.shape, self._arrange)
            else:
                raise Unsupported("computes a kernel's weights, which must be stored")
        if self._weight is None:
            name = f"literal {tensor_digest(self._literals).hex()}"
            scope.spec.computed_tables[name] = self._literals

    @cached_property
    def value(self) -> Tensor:
        """The tensor on the device. Only a worker may ask, after the weights are loaded."""
        return self._weight.value if self._weight else self._device.upload(self._literals)

    def _arrange(self, stored: Tensor) -> Tensor:
        arranged = self._literals.clone()
        arranged[0, self._own] = stored.flatten()[self._indices]
        return arranged


class ProgramKernel:
    """A row program. `constants` has an entry for each input: None if the step is given it."""

    def __init__(
        self, scope: ParamScope, program: RowProgram, constants: list[Constant | None]
    ) -> None:
        self.ops = scope.ops
        self.program = program
        self._constants = constants

    @cached_property
    def _handle(self) -> ProgramHandle:
        return self.ops.compile_program(self.program)

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        given = iter(inputs)
        arguments = [each.value if each else next(given) for each in self._constants]
        num_rows = len(inputs[0]) if inputs else len(batch.positions)
        return self.ops.run_program(self._handle, arguments, num_rows)
