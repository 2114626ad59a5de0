"""How long a context a traced model takes, from its config, its position tables and its code."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

from transformers import PreTrainedConfig

from stoker.models.interfaces import ContextLimit
from stoker.models.transformers.graph import BatchInput, Graph, Literal, Node, RowOp
from stoker.models.transformers.symbolic import MixesTokens
from stoker.ops.interface.program import Opcode

DEFAULT_MAX_MODEL_LEN = 2048  # As in vLLM, for a config that names no length.
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")


@dataclass(frozen=True, eq=False)
class LastPosition:
    """The largest position in the sequence plus `offset`, from which a model gets the length.

    The model may only test whether it exceeds a number. The trace follows the branch for short
    sequences, and the context ends where the other would be taken.
    """

    limits: list[ContextLimit]
    offset: int = 0

    def __add__(self, term: int) -> "LastPosition":
        return replace(self, offset=self.offset + term)

    def __gt__(self, threshold: int) -> bool:
        length = threshold - self.offset + 1
        if length <= 0:
            return True
        self.limits.append(
            ContextLimit(length, "the model's code takes a branch that Stoker lacks")
        )
        return False

    def __bool__(self) -> bool:
        if self.offset <= 0:
            raise MixesTokens
        return True

    def __eq__(self, other: object) -> NoReturn:
        raise MixesTokens

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise MixesTokens


def configured_length(config: PreTrainedConfig) -> int:
    """The context length that the config states, with any RoPE scaling."""
    lengths = [getattr(config, key, None) for key in _LENGTH_KEYS]
    length = next((each for each in lengths if isinstance(each, int) and each > 0), None)
    length = length or DEFAULT_MAX_MODEL_LEN
    rope = getattr(config, "rope_parameters", None) or {}
    if rope_of_full_layers := rope.get("full_attention"):
        is_yarn = rope_of_full_layers.get("rope_type") == "yarn"
        return max(length, _scaled_length(length, rope_of_full_layers)) if is_yarn else length
    return _scaled_length(length, rope)


def _scaled_length(length: int, rope: dict[str, Any]) -> int:
    factor = rope.get("factor") or 1
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return round(float(rope.get("original_max_position_embeddings", length) * factor))
    if rope.get("rope_type") == "linear":
        return int(length * factor)
    return length


def table_limits(graph: Graph, config: PreTrainedConfig) -> list[ContextLimit]:
    """The length at which each table that is indexed by position ends.

    If the index is anything but the position plus a constant, that is the config's length.
    """
    from_ids, from_positions = (_dependents(graph, name) for name in ("input_ids", "positions"))
    lengths = []
    for indices, table_size in graph.lookups:
        sources = graph.nodes_of(indices)
        if from_ids.isdisjoint(sources) and not from_positions.isdisjoint(sources):
            for column in set(indices.tolist()):
                offset = _offset_from_position(graph, column)
                lengths.append(configured_length(config) if offset is None else table_size - offset)
    return [ContextLimit(length, "the model has no position embeddings") for length in lengths]


def _dependents(graph: Graph, input_name: str) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        is_input = isinstance(node, BatchInput) and node.name == input_name
        if is_input or not found.isdisjoint(graph.sources(node)):
            found.add(node)
    return found


def _offset_from_position(graph: Graph, column: int) -> int | None:
    """The constant by which a column exceeds the token's position, if there is one."""
    node = graph.node_of(column)
    if isinstance(node, BatchInput):
        return 0
    if not (isinstance(node, RowOp) and node.opcode in (Opcode.ADD, Opcode.SUB)):
        return None
    first, second = (int(operand[column - node.start]) for operand in node.operands)
    term, offset = graph.node_of(second), _offset_from_position(graph, first)
    if offset is None or not isinstance(term, Literal):
        return None
    constant = int(term.values[second - term.start])
    return offset + constant if node.opcode is Opcode.ADD else offset - constant
