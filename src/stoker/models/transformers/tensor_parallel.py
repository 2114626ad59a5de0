"""Shards a traced graph for tensor parallelism, with no knowledge of the model's family.

A matmul that writes to the residual stream is made row-parallel: each rank multiplies a slice of
its input, and the ranks sum. Going backwards from there, a rank keeps only the columns that its
slice needs, which gives it some heads of attention and some rows of the matrices before them.
A norm over several ranks' heads would need all of those, so the ranks share its sum instead.
Anything else that needs all columns is computed whole on every rank.
"""

from copy import copy
from dataclasses import replace
from itertools import groupby

import numpy as np

from stoker.config import RankInfo
from stoker.errors import UsageError
from stoker.intmath import ceil_div
from stoker.models.transformers import graph as nodes
from stoker.models.transformers.graph import Columns, Graph, Node, RowOp
from stoker.models.transformers.tracer import Trace
from stoker.ops.interface.program import Opcode
from stoker.weights.sharding import ParallelState, ShardSpec, column_shard, row_shard

Mask = np.ndarray  # Of booleans: which of a node's columns this rank computes.

_NODES_WITHOUT_HEADS = (RowOp, nodes.MatrixNode, nodes.Literal, nodes.Parameter, nodes.BatchInput)


def shard_trace(trace: Trace, parallel: ParallelState) -> Trace:
    """Return this rank's part of a trace."""
    graph = trace.graph
    live = graph.ancestors(graph.nodes_of(trace.logits))
    # The ranks must have the same collectives, so each shares the sums that the first does.
    first_rank = copy(parallel)
    first_rank.rank_info = RankInfo(parallel.rank_info.parallel_config)
    sharder = _Sharder(trace, live, first_rank)
    local, needed = sharder.shard_all(None)
    shared_sums = sharder.shared_sums
    if parallel.rank_info.tp_rank > 0:
        local, needed = _Sharder(trace, live, parallel).shard_all(shared_sums)

    sharded = Graph()
    numbers: dict[Node, Columns] = {}  # The new number of each of a node's columns.

    def renumber(columns: Columns) -> Columns:
        result = np.empty_like(columns)
        for source, own in graph.split(columns):
            result[own] = numbers[source][columns[own] - source.start]
        return result

    for node in live:
        new = local[node]
        new.operands = tuple(map(renumber, new.operands))
        new.width = int(needed[node].sum())
        if node in shared_sums:
            new = _share_sum(sharded, new, parallel.rank_info)
        numbers[node] = sharded.add(new).start + needed[node].cumsum(dtype=np.int32) - 1
    logits = renumber(trace.logits)
    _require_all_kernels(sharded, logits)
    boundaries = [local[each] for each in (trace.embeddings, *trace.layer_inputs) if each in local]
    embeddings, *layer_inputs = (each for each in boundaries if isinstance(each, nodes.Boundary))
    return replace(
        trace,
        graph=sharded,
        logits=logits,
        hidden_states=None if trace.hidden_states is None else renumber(trace.hidden_states),
        embeddings=embeddings,
        layer_inputs=layer_inputs,
    )


def _share_sum(sharded: Graph, node: Node, rank_info: RankInfo) -> nodes.AllReduce:
    """Add this rank's part of a reduction, and return the node that sums each group's parts."""
    (terms,) = node.operands
    part = RowOp(width=1, operands=(terms,), opcode=Opcode.REDUCE_SUM, group_size=len(terms))
    part.module = node.module
    parts = sharded.literal(np.zeros(node.width))
    group = rank_info.tp_rank * node.width // rank_info.parallel_config.tensor_parallel_size
    parts[group] = sharded.add(part).start
    return nodes.AllReduce(width=node.width, operands=(parts,), module=node.module, is_float32=True)


def _require_all_kernels(sharded: Graph, logits: Columns) -> None:
    """Refuse if this rank would skip a kernel: all must have the same collectives and caches."""
    used = set(sharded.ancestors(sharded.nodes_of(logits)))
    for node in sharded.nodes:
        if node not in used and not isinstance(node, RowOp | nodes.Literal | nodes.Parameter):
            raise UsageError(
                f"--tensor-parallel-size cannot divide this model: only some ranks would run "
                f"{node.module}.",
                "Use --pipeline-parallel-size.",
            )


class _Sharder:
    """Cuts single nodes down to the columns that this rank needs of them."""

    def __init__(self, trace: Trace, live: list[Node], parallel: ParallelState) -> None:
        self._parallel = parallel
        self._live = live
        self._logits = trace.logits
        self.shared_sums: set[Node] = set()  # The reductions of which each rank adds up a part.
        self._tp_size = parallel.rank_info.parallel_config.tensor_parallel_size
        self._hidden_size = trace.embeddings.width
        self._head = [node for node in live if isinstance(node, nodes.Linear)][-1]
        self._residual: set[Node] = set()  # What follows from it by row operations alone.
        self._graph = trace.graph
        self._follows_heads: set[Node] = set()  # Likewise, from attention or a recurrence.
        for node in live:
            from_heads = not self._follows_heads.isdisjoint(trace.graph.sources(node))
            has_heads = not isinstance(node, _NODES_WITHOUT_HEADS)
            if has_heads or (isinstance(node, RowOp) and from_heads):
                self._follows_heads.add(node)
            from_residual = not self._residual.isdisjoint(trace.graph.sources(node))
            if isinstance(node, nodes.Boundary) or (isinstance(node, RowOp) and from_residual):
                self._residual.add(node)
        self._row_parallel = {
            node
            for node in live
            if isinstance(node, nodes.Linear)
            and node is not self._head
            and node.shape[0] == node.width == self._hidden_size
            and node.shape[1] % (2 * self._tp_size) == 0
            and self._residual.isdisjoint(trace.graph.sources(node))
        }
        for node in live:
            self._check_heads(node)
        parallel.validate()

    def shard_all(self, shared_sums: set[Node] | None) -> tuple[dict[Node, Node], dict[Node, Mask]]:
        """This rank's copy of each node, and its columns. With None, it chooses `shared_sums`."""
        needed = {node: np.zeros(node.width, bool) for node in self._live}

        def require(columns: Columns) -> None:
            for source, own in self._graph.split(columns):
                needed[source][columns[own] - source.start] = True

        require(self._logits)
        local: dict[Node, Node] = {}
        for node in reversed(self._live):
            if self._spans_ranks(node, needed) if shared_sums is None else node in shared_sums:
                self.shared_sums.add(node)
            # No node may be empty. One that this rank has no use for stays whole, and is not run.
            mask = needed[node] if needed[node].any() else np.ones(node.width, bool)
            local[node], needed[node] = self._shard(node, mask)
            for columns in local[node].operands:
                require(columns)
        return local, needed

    def _spans_ranks(self, node: Node, needed: dict[Node, Mask]) -> bool:
        """Whether a node sums values, or their squares, of which the first rank needs a slice."""
        if not (isinstance(node, RowOp) and node.opcode is Opcode.REDUCE_SUM):
            return False
        (terms,) = node.operands
        if node.width >= self._tp_size or self._tp_size % node.width or len(terms) % self._tp_size:
            return False
        columns = terms[: node.group_size]
        source = self._graph.node_of(int(columns[0]))
        if _is_square(source) and self._graph.nodes_of(columns) == [source]:
            columns = source.operands[0][columns - source.start]
        is_needed = np.empty(len(columns), bool)
        for source, own in self._graph.split(columns):
            is_needed[own] = needed[source][columns[own] - source.start]
        return bool(is_needed[: len(terms) // self._tp_size].all() and not is_needed.all())

    def _shard(self, node: Node, mask: Mask) -> tuple[Node, Mask]:
        """A copy of the node, and the columns that it computes, which include those of `mask`."""
        whole = np.ones(node.width, bool)
        tp_rank = self._parallel.rank_info.tp_rank
        operands: tuple[Columns, ...]
        match node:
            case nodes.Boundary():
                return replace(node), whole
            case nodes.ExpertsOutput():
                total = nodes.AllReduce(
                    width=node.width, operands=node.operands, module=node.module
                )
                return total, whole
            case nodes.ExpertsBias() if tp_rank > 0:
                zeros = replace(node, opcode=Opcode.SUB, operands=node.operands * 2)
                return _shard_row_op(zeros, mask)
            case RowOp() if node in self.shared_sums:
                terms = node.operands[0].reshape(self._tp_size, -1)[tp_rank]
                return replace(node, operands=(terms,)), whole
            case RowOp():
                return _shard_row_op(node, mask)
            case nodes.Embedding():
                return replace(node, shard=self._vocabulary_shard(node)), whole
            case nodes.Linear() if node is self._head:
                return replace(node, shard=self._vocabulary_shard(node)), whole
            case nodes.Linear() if node in self._row_parallel:
                inputs = self._partition_inputs(node)
                operand = node.operands[0][inputs.start : inputs.stop]
                return replace(node, operands=(operand,), shard=column_shard(inputs)), whole
            case nodes.Linear() if node.rows_per_token == 1 and not mask.all():
                return replace(node, shard=ShardSpec(0, _runs(mask))), mask
            case nodes.CausalConv():
                x, taps = node.operands
                operands = x[mask], taps.reshape(-1, node.width)[:, mask].reshape(-1)
                return replace(node, operands=operands), mask
            case nodes.Attention():
                num_heads = node.width // node.spec.head_dim
                heads, kv_heads, mask = _needed_heads(mask, num_heads, node.spec.num_kv_heads)
                q, k, v, *sinks = node.operands
                operands = (
                    _of_heads(q, heads, num_heads),
                    *(_of_heads(each, kv_heads, node.spec.num_kv_heads) for each in (k, v)),
                    *(_of_heads(each, heads, num_heads) for each in sinks),
                )
                kv_spec = node.spec._replace(num_kv_heads=len(kv_heads))
                return replace(node, operands=operands, spec=kv_spec), mask
            case nodes.LatentAttention():
                heads, _, mask = _needed_heads(mask, node.num_heads, 1)
                operands = _of_heads(node.operands[0], heads, node.num_heads), *node.operands[1:]
                return replace(node, operands=operands, local_heads=heads), mask
            case nodes.LinearAttention():
                num_k_heads, num_heads = node.spec.num_k_heads, node.spec.num_v_heads
                heads, k_heads, mask = _needed_heads(mask, num_heads, num_k_heads)
                operands = (
                    *(_of_heads(each, k_heads, num_k_heads) for each in node.operands[:2]),
                    *(_of_heads(each, heads, num_heads) for each in node.operands[2:]),
                )
                spec = node.spec._replace(num_k_heads=len(k_heads), num_v_heads=len(heads))
                return replace(node, operands=operands, spec=spec), mask
        return replace(node), whole

    def _partition_inputs(self, node: nodes.Linear) -> range:
        """This rank's inputs. Only an MLP's may be uneven: heads have caches of one size."""
        if self._follows_heads.isdisjoint(self._graph.sources(node)):
            return self._parallel.partition_channels(node.shape[1], "input channels")
        return self._parallel.partition(node.shape[1], "input channels")

    def _check_heads(self, node: Node) -> None:
        """Require that heads divide evenly, since all ranks must have caches of the same size."""
        partition = self._parallel.partition
        if isinstance(node, nodes.Attention):
            partition(node.width // node.spec.head_dim, "attention heads")
            partition(node.spec.num_kv_heads, "key-value heads", can_replicate=True)
        elif isinstance(node, nodes.LatentAttention):
            partition(node.num_heads, "attention heads")
        elif isinstance(node, nodes.LinearAttention):
            partition(node.spec.num_v_heads, "linear value heads")
            partition(node.spec.num_k_heads, "linear key heads", can_replicate=True)

    def _vocabulary_shard(self, node: nodes.MatrixNode) -> ShardSpec | None:
        num_rows = node.shape[0]
        rows_per_rank = ceil_div(num_rows, self._tp_size)
        if rows_per_rank * (self._tp_size - 1) >= num_rows:
            return None
        first = rows_per_rank * self._parallel.rank_info.tp_rank
        return row_shard(range(first, min(num_rows, first + rows_per_rank)))


def _is_square(node: Node) -> bool:
    is_product = isinstance(node, RowOp) and node.opcode is Opcode.MUL
    return is_product and np.array_equal(node.operands[0], node.operands[1])


def _shard_row_op(node: RowOp, mask: Mask) -> tuple[Node, Mask]:
    if node.opcode in (Opcode.TAKE, Opcode.LOOKUP):
        return replace(node, operands=(node.operands[0][mask], node.operands[1])), mask
    if not node.group_size:
        return replace(node, operands=tuple(each[mask] for each in node.operands)), mask
    results_per_group = node.top_k or 1
    groups = mask.reshape(-1, results_per_group).any(axis=1)
    operand = node.operands[0][groups.repeat(node.group_size)]
    return replace(node, operands=(operand,)), groups.repeat(results_per_group)


def _needed_heads(mask: Mask, num_heads: int, num_shared_heads: int) -> tuple[range, range, Mask]:
    """The heads that cover `mask`, the key heads that they share, and the heads' columns."""
    head_size, group_size = len(mask) // num_heads, num_heads // num_shared_heads
    used = np.flatnonzero(mask) // head_size
    heads = range(int(used[0]), int(used[-1]) + 1)
    shared = range(heads.start // group_size, ceil_div(heads.stop, group_size))
    if len(shared) > 1:
        heads = range(shared.start * group_size, shared.stop * group_size)
    covered = np.zeros_like(mask)
    covered[heads.start * head_size : heads.stop * head_size] = True
    return heads, shared, covered


def _of_heads(columns: Columns, heads: range, num_heads: int) -> Columns:
    return columns.reshape(num_heads, -1)[heads.start : heads.stop].reshape(-1)


def _runs(mask: Mask) -> tuple[range, ...]:
    """The ranges in which a mask is true."""
    runs = []
    start = 0
    for is_needed, entries in groupby(mask.tolist()):
        stop = start + len(list(entries))
        if is_needed:
            runs.append(range(start, stop))
        start = stop
    return tuple(runs)
