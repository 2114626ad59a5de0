"""The traced graph: what a model computes for one token, as nodes with numbered columns.

Every value that a node produces has a column number that is unique in the graph, and an operand is
an array of such numbers. So the graph has no views, transposes, slices or concatenations.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from stoker.ops.interface import IndexSpec, KVSpec, LinearAttentionSpec, MLASpec
from stoker.ops.interface.program import Opcode
from stoker.weights.sharding import Shape, ShardSpec

Columns = np.ndarray  # Of int32 column numbers, with one dimension.
MAX_COLUMNS = 2**28
MAX_NODE_WIDTH = 2**24


class Unsupported(Exception):
    """The model does something that Stoker has no operation for. The message is a predicate."""


@dataclass(eq=False, kw_only=True)
class Node:
    """One operation, which gives `width` values for each token."""

    width: int
    operands: tuple[Columns, ...] = ()
    module: str = ""  # The transformers module that ran it.
    start: int = 0  # Its first column number.

    @property
    def columns(self) -> Columns:
        return np.arange(self.start, self.start + self.width, dtype=np.int32)


@dataclass(eq=False, kw_only=True)
class Literal(Node):
    """Constants that follow from the config, such as RoPE's frequencies."""

    values: np.ndarray


@dataclass(eq=False, kw_only=True)
class Parameter(Node):
    """A checkpoint tensor that is not used as a matrix, such as a norm's weight."""

    name: str
    shape: Shape


@dataclass(eq=False, kw_only=True)
class BatchInput(Node):
    """An integer for each token, such as its position. `name` is the field of ForwardBatch."""

    name: str


@dataclass(eq=False, kw_only=True)
class RowOp(Node):
    """One instruction of a row program. TAKE and LOOKUP have their table as a second operand."""

    opcode: Opcode
    group_size: int = 0  # For a reduction or TOPK.
    top_k: int = 0


@dataclass(eq=False, kw_only=True)
class Boundary(RowOp):
    """A copy of the hidden states, at a point where the forward pass may be cut into stages."""

    opcode: Opcode = Opcode.COPY


@dataclass(eq=False, kw_only=True)
class ExpertsOutput(RowOp):
    """A copy of a value that is linear in the experts' results, where ranks sum their parts."""

    opcode: Opcode = Opcode.COPY


@dataclass(eq=False, kw_only=True)
class ExpertsBias(RowOp):
    """A copy of a term of an `ExpertsOutput` that every rank could compute, and one must."""

    opcode: Opcode = Opcode.COPY


@dataclass(eq=False, kw_only=True)
class AllReduce(Node):
    """The sum of its operand over the tensor-parallel ranks."""

    is_float32: bool = False  # If not, it has the activations' dtype.


@dataclass(eq=False, kw_only=True)
class Dispatch(Node):
    """Its operand for the tokens of all replicas. What is computed from it ends in a `Combine`."""


@dataclass(eq=False, kw_only=True)
class Combine(Node):
    """The sum of its operand over the ranks of all replicas, for this replica's tokens."""


@dataclass(eq=False, kw_only=True)
class MatrixNode(Node):
    """A node that uses one weight matrix."""

    name: str
    shape: tuple[int, int]  # Outputs and inputs, or for an embedding its rows and their width.
    shard: ShardSpec | None = None  # A shard of columns makes the result a sum over ranks.


@dataclass(eq=False, kw_only=True)
class Embedding(MatrixNode):
    """Looks up the row that its operand names."""


@dataclass(eq=False, kw_only=True)
class Linear(MatrixNode):
    """A matmul. Its operand may hold several inputs, such as one for each head."""

    bias_name: str | None = None
    rows_per_token: int = 1


@dataclass(eq=False, kw_only=True)
class FusedExperts(Node):
    """The weighted sum of SiLU-gated experts. Operands: the input, expert ids and their weights."""

    prefix: str
    num_experts: int
    intermediate_size: int


@dataclass(eq=False, kw_only=True)
class GroupedLinear(Node):
    """One projection of each of a token's experts. Operands: the inputs, and the expert ids."""

    prefix: str
    num_experts: int
    out_features: dict[str, int]  # By the name of each part of an expert's matrix.
    in_features: int


@dataclass(eq=False, kw_only=True)
class Attention(Node):
    """Paged attention. Operands: the queries, keys and values, and then any sinks."""

    spec: KVSpec
    scale: float
    softcap: float


@dataclass(eq=False, kw_only=True)
class Indexer(Node):
    """The positions that sparse attention reads. Operands: queries, key and the heads' weights."""

    spec: IndexSpec


@dataclass(eq=False, kw_only=True)
class LatentAttention(Node):
    """MLA with its up-projection absorbed.

    Operands: the queries, the latent and the RoPE key, and then any indexer's positions.
    """

    spec: MLASpec
    scale: float
    name: str  # Of the up-projection, which has each head's key rows and then its value rows.
    num_heads: int
    nope_dim: int
    v_dim: int
    local_heads: range


@dataclass(eq=False, kw_only=True)
class CausalConv(Node):
    """A depthwise convolution. Operands: the input, and the weight as [kernel size, channels]."""


@dataclass(eq=False, kw_only=True)
class LinearAttention(Node):
    """A recurrence. Operands: the queries, keys, values and decays, and then any betas."""

    spec: LinearAttentionSpec


class Lookup(NamedTuple):
    """Indices into a table. Torch fails on one that is past its end, and a kernel does not."""

    indices: Columns
    table_size: int


NodeT = TypeVar("NodeT", bound=Node)


@dataclass(eq=False)
class Graph:
    """The nodes of a model, each after those that it reads."""

    nodes: list[Node] = field(default_factory=list)
    module: str = ""  # The module that is being traced.
    ep_rank: int | None = None  # This rank among all replicas', if experts are spread over them.
    lookups: list[Lookup] = field(default_factory=list)
    magnitudes: dict[Node, float] = field(default_factory=dict)  # Bounds of integer results.
    _starts: list[int] = field(default_factory=list)
    _sources: dict[Node, list[Node]] = field(default_factory=dict)
    _literals: dict[bytes, Literal] = field(default_factory=dict)

    def add(self, node: NodeT) -> NodeT:
        """Append a node, and give it its column numbers."""
        node.start = self.nodes[-1].start + self.nodes[-1].width if self.nodes else 0
        node.module = node.module or self.module
        if node.width > MAX_NODE_WIDTH:
            raise Unsupported(f"has a result of more than {MAX_NODE_WIDTH:,} values for each token")
        if node.start + node.width > MAX_COLUMNS:
            raise Unsupported(f"computes more than {MAX_COLUMNS:,} values for each token")
        self.nodes.append(node)
        self._starts.append(node.start)
        return node

    def literal(self, values: np.ndarray) -> Columns:
        """The columns of these constants, in their shape. Equal values get the same column."""
        unique, inverse = np.unique(values.astype(np.float32), return_inverse=True)
        key = unique.tobytes()
        if key not in self._literals:
            self._literals[key] = self.add(Literal(width=len(unique), values=unique))
        return np.asarray(self._literals[key].start + inverse, np.int32).reshape(values.shape)

    def node_of(self, column: int) -> Node:
        return self.nodes[bisect_right(self._starts, column) - 1]

    def split(self, columns: Columns) -> Iterator[tuple[Node, np.ndarray | slice]]:
        """Yield each node that `columns` reads, with an index of the entries that are its own."""
        remaining = columns
        while len(remaining):
            node = self.node_of(int(remaining.min()))
            stop = node.start + node.width
            if remaining is columns and columns.max() < stop:
                yield node, slice(None)
                return
            yield node, (columns >= node.start) & (columns < stop)
            remaining = remaining[remaining >= stop]

    def nodes_of(self, *operands: Columns) -> list[Node]:
        """The nodes that these operands read, each once."""
        return list(dict.fromkeys(node for each in operands for node, _ in self.split(each)))

    def sources(self, node: Node) -> list[Node]:
        """The nodes that a node reads. Its operands must not change afterwards."""
        if node not in self._sources:
            self._sources[node] = self.nodes_of(*node.operands)
        return self._sources[node]

    def cut_before(self, node: Node) -> Boundary:
        """Make a node read a new boundary in place of its one operand, and return that."""
        boundary = self.add(Boundary(width=len(node.operands[0]), operands=node.operands))
        node.operands = (boundary.columns,)
        self._sources.pop(node, None)
        return boundary

    def ancestors(self, roots: Iterable[Node], stop_at: Collection[Node] = ()) -> list[Node]:
        """The roots and all that they depend on, in order, but nothing behind `stop_at`."""
        found = set(roots)
        pending = list(found)
        while pending:
            node = pending.pop()
            if node not in stop_at:
                new = [source for source in self.sources(node) if source not in found]
                found.update(new)
                pending += new
        return sorted(found, key=lambda node: node.start)


def is_run(columns: Columns) -> bool:
    """Whether the numbers are consecutive and ascending."""
    return bool((np.diff(columns) == 1).all())
