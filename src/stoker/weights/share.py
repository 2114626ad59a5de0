"""One rank's share of a model: its cuts of the tensors, and the groups that make it whole."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from stoker.config import Place
from stoker.errors import UsageError
from stoker.ops.interface.groups import Group

Shape = tuple[int, ...]
MOST_SUGGESTED = 64


class Cut(NamedTuple):
    """Runs of a stored tensor's rows, or one run of its columns."""

    axis: int
    runs: tuple[range, ...]

    def shape(self, stored: Shape) -> Shape:
        return (*stored[: self.axis], sum(map(len, self.runs)), *stored[self.axis + 1 :])


def rows(part: range, *sizes: int, of: int = 0) -> Cut:
    """The rows of some heads. With several sizes, the tensor has a section of each for all `of`."""
    runs, start = [], 0
    for size in sizes or (1,):
        runs.append(range(start + part.start * size, start + part.stop * size))
        start += of * size
    return Cut(0, tuple(runs))


def columns(part: range, size: int = 1) -> Cut:
    return Cut(1, rows(part, size).runs)


class _Division(NamedTuple):
    what: str
    total: int
    unit: int
    copies: bool  # If there are too few, several ranks may hold each.
    replicas: int

    def allows(self, tensor: int) -> bool:
        ranks = tensor * self.replicas
        return not self.total % (ranks * self.unit) or (self.copies and not ranks % self.total)


class Share:
    def __init__(self, place: Place | None = None) -> None:
        self.place = place or Place()
        self.team: Group | None = None  # The ranks of this stage, once they have met.
        self.everyone: Group | None = None  # Only in lockstep.
        self.lockstep = False  # Whether experts lie in other replicas.
        self.round: list[int] = []  # In lockstep, each replica's rows in this step.
        self._divisions: set[_Division] = set()

    def part(self, count: int, what: str, *, unit: int = 1, copies: bool = False) -> range:
        """This rank's among its stage. A count that does not divide is refused by `check`."""
        return self._part(_Division(what, count, unit, copies, 1), self.place.shard)

    def experts(self, count: int) -> range:
        layout = self.place.layout
        self.lockstep = layout.data > 1
        index = self.place.replica * layout.tensor + self.place.shard
        return self._part(_Division("experts", count, 1, False, layout.data), index)

    def check(self) -> None:
        layout = self.place.layout
        if self.lockstep and layout.pipeline > 1:
            raise UsageError(
                "Replicas that share their experts cannot also be pipelines.",
                "Leave out --pipeline-parallel-size, and raise --data-parallel-size.",
            )
        if failed := sorted(each for each in self._divisions if not each.allows(layout.tensor)):
            sizes = range(1, MOST_SUGGESTED + 1)
            working = [n for n in sizes if all(each.allows(n) for each in self._divisions)]
            spread = f" with --data-parallel-size {layout.data}" * any(
                each.replicas > 1 for each in failed
            )
            raise UsageError(
                f"--tensor-parallel-size {layout.tensor}{spread} does not divide the model's "
                f"{_listed((f'{each.total} {each.what}' for each in failed), 'and')}.",
                f"It can be {_listed(map(str, working), 'or')}. "
                "--pipeline-parallel-size divides any model."
                if working
                else "Choose a --data-parallel-size that divides the experts.",
            )

    def sum(self, x: Tensor, site: object) -> Tensor:
        return self.team.sum(x, site) if self.team else x

    def _part(self, division: _Division, index: int) -> range:
        ranks = self.place.layout.tensor * division.replicas
        if ranks > 1:
            self._divisions.add(division)
        first = index * division.total // ranks
        return range(first, first + max(1, division.total // ranks))


def _listed(words: Iterable[str], last: str) -> str:
    *others, final = words
    return f"{', '.join(others)} {last} {final}" if others else final
