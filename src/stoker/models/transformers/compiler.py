"""Compiles a part of the graph into a stage: kernels in order, with row programs between them.

Row operations are put off until a kernel needs their result, so all that lies between two kernels
becomes one program. A result is stored only if a later step reads it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.models.transformers import graph as nodes
from stoker.models.transformers.graph import Columns, Graph, Node, RowOp, Unsupported, is_run
from stoker.models.transformers.kernels import Kernel, collectives, matmuls, mixers
from stoker.models.transformers.kernels.rows import Constant, ProgramKernel
from stoker.models.transformers.programs import ProgramAssembler, register_operands
from stoker.ops.interface import ForwardBatch, KVSpec
from stoker.ops.interface.program import Opcode
from stoker.weights.spec import LayerCache, ParamScope, Weight

# A stage starts with these buffers.
_HIDDEN_BUFFER = 0
_BATCH_BUFFERS = {"input_ids": 1, "positions": 2, "is_long": 3}


class View(NamedTuple):
    """Some columns of one of a stage's buffers. `columns` is None for all of them."""

    buffer: int
    dtype: torch.dtype
    columns: range | None = None


class Step(NamedTuple):
    kernel: Kernel
    inputs: list[View]
    outputs: list[int]  # Buffers.
    releases: list[int]  # The buffers that no later step reads.


class Stage:
    """A compiled function from hidden states, token ids and positions to one tensor."""

    def __init__(
        self, steps: list[Step], result: View, widths: list[int], num_caching_steps: int
    ) -> None:
        """`num_caching_steps` counts the steps up to the last that has a cache of its own."""
        self.steps = steps
        self._result = result
        self._num_buffers = len(widths)
        self._num_caching_steps = num_caching_steps
        final_kernels = {type(step.kernel) for step in steps[num_caching_steps:]}
        self.ends_in_kv_sharing = mixers.AttentionKernel in final_kernels
        # Other replicas expect a row for each token in a dispatch.
        self._can_skip_tokens = collectives.DispatchKernel not in final_kernels
        last_use = {buffer: step for step in steps for buffer in step.outputs}
        last_use |= {view.buffer: step for step in steps for view in step.inputs}
        last_use.pop(result.buffer, None)
        for buffer, step in last_use.items():
            step.releases.append(buffer)
        self.peak_width = 0  # The most values that one token has in buffers at once.
        live = widths[_HIDDEN_BUFFER]
        for step in steps:
            live += sum(widths[buffer] for buffer in step.outputs)
            self.peak_width = max(self.peak_width, live)
            live -= sum(widths[buffer] for buffer in step.releases)

    def __call__(self, hidden: Tensor | None, batch: ForwardBatch | None) -> Tensor:
        buffers = self._initial_buffers(hidden, batch)
        _run(self.steps, buffers, batch)
        return _read(buffers, self._result)

    def run_for_sampling(self, hidden: Tensor, batch: ForwardBatch, seqs: Sequence[int]) -> Tensor:
        """Compute the result of these sequences' last tokens. Its other rows are undefined.

        After the last write to a cache, no token depends on another's result. So the last MLP runs
        on the last tokens alone, as do final layers that only read earlier layers' caches (vLLM's
        --kv-sharing-fast-prefill).
        """
        if not self._can_skip_tokens:
            return self(hidden, batch)
        buffers = self._initial_buffers(hidden, batch)
        _run(self.steps[: self._num_caching_steps], buffers, batch)
        result = torch.empty_like(hidden)
        if seqs:
            rows, last_batch = batch.last_tokens(seqs)
            batch.keep_only(rows)
            buffers = [None if each is None else each[rows] for each in buffers]
            _run(self.steps[self._num_caching_steps :], buffers, last_batch)
            result[rows] = _read(buffers, self._result)
        return result

    def run_dummy_batch(self) -> None:
        """Run this rank's experts for the other replicas, when its own has no tokens."""
        buffers = self._initial_buffers(None, None)
        is_dispatched = False
        for step in self.steps:
            if isinstance(step.kernel, collectives.DispatchKernel):
                buffers[step.outputs[0]] = step.kernel.run_dummy_batch()
                is_dispatched = True
            elif is_dispatched:
                _run([step], buffers, None)
                is_dispatched = not isinstance(step.kernel, collectives.CombineKernel)

    def _initial_buffers(
        self, hidden: Tensor | None, batch: ForwardBatch | None
    ) -> list[Tensor | None]:
        buffers: list[Tensor | None] = [None] * self._num_buffers
        buffers[_HIDDEN_BUFFER] = hidden
        if batch is not None:
            for name, buffer in _BATCH_BUFFERS.items():
                if (column := getattr(batch, name)) is not None:
                    buffers[buffer] = column[:, None]
        return buffers


def _run(steps: list[Step], buffers: list[Tensor | None], batch: ForwardBatch | None) -> None:
    for kernel, inputs, outputs, releases in steps:
        arguments = [_read(buffers, view) for view in inputs]
        results = kernel(arguments, batch)  # type: ignore[arg-type]
        for buffer, result in zip(outputs, results, strict=True):
            buffers[buffer] = result
        del arguments, results, result
        for buffer in releases:
            buffers[buffer] = None


def _read(buffers: list[Tensor | None], view: View) -> Tensor:
    tensor = buffers[view.buffer]
    assert tensor is not None
    return tensor if view.columns is None else tensor[:, view.columns.start : view.columns.stop]


class _Operand(NamedTuple):
    """What a kernel needs of one input."""

    columns: Columns
    dtype: torch.dtype
    is_contiguous: bool = False  # If not, its rows may be apart in memory.


class StageCompiler:
    """Compiles the nodes between `source`, whose value the stage is given, and `result`."""

    def __init__(
        self,
        graph: Graph,
        scope: ParamScope,
        source: Node | None,
        result: Columns,
        *,
        head: nodes.Linear | None = None,
        tied_to: Weight | None = None,
    ) -> None:
        self._graph = graph
        self._scope = scope
        self._result = result
        self._head = head
        self._tied_to = tied_to
        self._activation_dtype = scope.ops.activation_dtype(scope.spec.dtype)
        self._assembler = ProgramAssembler(graph)
        self._steps: list[Step] = []
        self._widths = [source.width if source else 0] + [1] * len(_BATCH_BUFFERS)
        self._caches: dict[tuple[KVSpec, bytes, bytes], LayerCache] = {}  # By keys and values.
        self._constants: dict[Node, Constant] = {}
        self._operand_views: dict[tuple[bytes, torch.dtype], View] = {}
        self._views: dict[Node, View] = {}  # The nodes whose values are in buffers.
        if source:
            self._views[source] = View(_HIDDEN_BUFFER, self._activation_dtype)
        self._nodes = graph.ancestors(graph.nodes_of(result), set(self._views))
        self._readers: dict[Node, list[Node | None]] = defaultdict(list)  # None is the result.
        self._constant_nodes: set[Node] = set()
        self._linears: dict[bytes, list[nodes.Linear]] = defaultdict(list)  # By their input.
        for node in graph.nodes_of(result):
            self._readers[node].append(None)
        for node in self._nodes:
            if node is source:
                continue
            sources = graph.sources(node)
            for each in sources:
                self._readers[each].append(node)
            is_row_op = isinstance(node, RowOp)
            if isinstance(node, nodes.Literal | nodes.Parameter) or (
                is_row_op and self._constant_nodes.issuperset(sources)
            ):
                self._constant_nodes.add(node)
            elif isinstance(node, nodes.BatchInput):
                self._views[node] = View(_BATCH_BUFFERS[node.name], torch.int32)
            elif isinstance(node, nodes.Linear):
                self._linears[node.operands[0].tobytes()].append(node)

    def compile(self) -> Stage:
        caches = self._scope.spec.caches
        num_caching_steps = 0
        for node in self._nodes:
            self._graph.module = node.module
            if not (node in self._views or node in self._constant_nodes or isinstance(node, RowOp)):
                num_caches = len(caches)
                self._compile_kernel(node)
                if len(caches) > num_caches:
                    num_caching_steps = len(self._steps)
        (result,) = self._prepare([_Operand(self._result, self._activation_dtype, True)], [None])
        return Stage(self._steps, result, self._widths, num_caching_steps)

    def _compile_kernel(self, node: Node) -> None:
        scope, graph = self._scope, self._graph
        activation = self._activation_dtype
        merged: Sequence[Node] = [node]
        result_dtype = activation
        kernel: Kernel
        operands = [_Operand(columns, activation) for columns in node.operands]
        match node:
            case nodes.Embedding():
                kernel = matmuls.EmbeddingKernel(scope, node)
                operands = [_Operand(node.operands[0], torch.int32, True)]
            case nodes.Linear() if node is self._head:
                kernel = matmuls.HeadKernel(scope, node, self._tied_to)
            case nodes.Linear():
                merged = linears = self._mergeable_with(node)
                is_router = self._is_router(node)
                kernel = matmuls.LinearKernel(scope, linears, is_router=is_router)
                operands = [_Operand(node.operands[0], activation, node.rows_per_token > 1)]
                result_dtype = torch.float32 if is_router else activation
            case nodes.FusedExperts():
                kernel = matmuls.FusedExpertsKernel(scope, node)
                operands[1] = _Operand(node.operands[1], torch.int32, True)
                operands[2] = _Operand(node.operands[2], torch.float32, True)
            case nodes.GroupedLinear():
                kernel = matmuls.GroupedLinearKernel(scope, node)
                operands[0] = _Operand(node.operands[0], activation, True)
                operands[1] = _Operand(node.operands[1], torch.int32, True)
            case nodes.Attention():
                key = node.spec, node.operands[1].tobytes(), node.operands[2].tobytes()
                kernel = mixers.AttentionKernel(scope, graph, node, self._caches.get(key))
                self._caches[key] = kernel.cache
                operands = operands[:3]
            case nodes.Indexer():
                kernel = mixers.IndexerKernel(scope, node)
                result_dtype = torch.int32
            case nodes.LatentAttention():
                kernel = mixers.LatentAttentionKernel(scope, node)
                operands[3:] = [_Operand(each, torch.int32, True) for each in node.operands[3:]]
            case nodes.CausalConv():
                kernel = mixers.CausalConvKernel(scope, graph, node)
                operands = operands[:1]
                result_dtype = torch.float32
            case nodes.LinearAttention():
                kernel = mixers.LinearAttentionKernel(scope, node)
                operands = [_Operand(columns, torch.float32) for columns in node.operands]
                result_dtype = torch.float32
            case nodes.AllReduce():
                kernel = collectives.AllReduceKernel(scope)
                result_dtype = torch.float32 if node.is_float32 else activation
                operands = [_Operand(node.operands[0], result_dtype, True)]
            case nodes.Dispatch():
                kernel = collectives.DispatchKernel(scope, node.width)
                result_dtype = torch.float32  # It includes the experts' ids and routing weights.
                operands = [_Operand(node.operands[0], result_dtype)]
            case nodes.Combine():
                kernel = collectives.CombineKernel(scope)
                operands = [_Operand(node.operands[0], activation, True)]
            case _:
                raise Unsupported("needs values from another stage of the forward pass")
        inputs = self._prepare(operands, merged)
        buffer = self._new_buffer(sum(each.width for each in merged))
        self._steps.append(Step(kernel, inputs, [buffer], []))
        first = 0
        for each in merged:
            columns = range(first, first + each.width) if len(merged) > 1 else None
            self._views[each] = View(buffer, result_dtype, columns)
            first += each.width

    def _mergeable_with(self, node: nodes.Linear) -> list[nodes.Linear]:
        """The matmuls that share this one's input and settings, such as q, k and v."""

        def settings(each: nodes.Linear) -> tuple[bool, ...]:
            return each.bias_name is None, matmuls.is_gate(each), self._is_router(each)

        def can_merge(each: nodes.Linear) -> bool:
            return each.rows_per_token == 1 and not (each.shard and each.shard.axis == 1)

        merged = {node.name: node}
        for other in self._linears[node.operands[0].tobytes()]:
            is_pending = other not in self._views and other is not self._head
            fits = can_merge(node) and can_merge(other) and settings(other) == settings(node)
            if is_pending and fits:
                merged.setdefault(other.name, other)
        return list(merged.values())

    def _is_router(self, node: Node) -> bool:
        """Whether the node's values reach a top-k within a few row operations, and no matmul."""
        if not (isinstance(node, nodes.Linear) and node.shape[0] != self._widths[_HIDDEN_BUFFER]):
            return False
        pending: list[Node] = [node]
        seen = set(pending)
        while pending:
            for reader in self._readers[pending.pop()]:
                if isinstance(reader, RowOp) and reader not in seen:
                    if reader.opcode is Opcode.TOPK:
                        return True
                    if reader.width <= node.width:
                        seen.add(reader)
                        pending.append(reader)
        return False

    def _prepare(self, operands: list[_Operand], readers: Sequence[Node | None]) -> list[View]:
        """Return a view of each operand, after a program that computes those that have none."""
        missing = {
            (operand.columns.tobytes(), operand.dtype): operand
            for operand in operands
            if self._find_view(operand) is None
        }
        if missing:
            self._add_program(list(missing.values()), readers)
        return [view for operand in operands if (view := self._find_view(operand))]

    def _find_view(self, operand: _Operand) -> View | None:
        columns = operand.columns
        if view := self._operand_views.get((columns.tobytes(), operand.dtype)):
            return view
        node = self._graph.node_of(int(columns[0]))
        view = self._views.get(node)
        first = int(columns[0]) - node.start
        fits = first + len(columns) <= node.width and is_run(columns)
        if view is None or view.dtype != operand.dtype or not fits:
            return None
        if len(columns) < node.width:
            first += view.columns.start if view.columns else 0
            view = view._replace(columns=range(first, first + len(columns)))
        return None if operand.is_contiguous and view.columns else view

    def _add_program(self, operands: list[_Operand], readers: Sequence[Node | None]) -> None:
        graph = self._graph
        computed = self._pending_row_ops(graph.nodes_of(*(each.columns for each in operands)))
        outputs = [(each.columns, each.dtype) for each in operands]
        output_nodes: dict[Node, int] = {}
        done = {*computed, *readers}
        for node in computed:
            if node not in self._constant_nodes and not done.issuperset(self._readers[node]):
                key = node.columns.tobytes(), torch.float32
                keys = [(columns.tobytes(), dtype) for columns, dtype in outputs]
                if key not in keys:
                    outputs.append((node.columns, torch.float32))
                    keys.append(key)
                output_nodes[node] = keys.index(key)

        program, input_nodes, tables = self._assembler.assemble(computed, outputs)
        constants = [None if node in self._views else self._constant(node) for node in input_nodes]
        constants += [Constant(self._scope, graph, table) for table in tables]
        inputs = [self._views[node] for node in input_nodes if node in self._views]
        views = [View(self._new_buffer(len(columns)), dtype) for columns, dtype in outputs]
        kernel = ProgramKernel(self._scope, program, constants)
        self._steps.append(Step(kernel, inputs, [view.buffer for view in views], []))
        for operand, view in zip(operands, views, strict=False):
            self._operand_views[operand.columns.tobytes(), operand.dtype] = view
        self._views |= {node: views[index] for node, index in output_nodes.items()}

    def _pending_row_ops(self, roots: list[Node]) -> list[RowOp]:
        """The row operations that the roots need and that no buffer has, in order."""
        found: set[RowOp] = set()
        pending = list(roots)
        while pending:
            node = pending.pop()
            if isinstance(node, RowOp) and node not in self._views and node not in found:
                found.add(node)
                pending += self._graph.nodes_of(*register_operands(node))
        return sorted(found, key=lambda node: node.start)

    def _constant(self, node: Node) -> Constant:
        if node not in self._constants:
            self._constants[node] = Constant(self._scope, self._graph, node.columns)
        return self._constants[node]

    def _new_buffer(self, width: int) -> int:
        self._widths.append(width)
        return len(self._widths) - 1
