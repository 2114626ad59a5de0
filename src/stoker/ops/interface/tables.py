"""Values for every token id that last from step to step, and their copies on a device."""

import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stoker.ops.interface.card import Card

NO_TABLE = -1
UNSEEN = -1  # In a table of counts: a token of neither the prompt nor the output.


class TokenTable:
    """A float32 for each token id. It outlives a step, so that a device can keep a copy."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.changed = array("i")  # The id of every change so far, for such a copy to catch up.

    def set(self, token: int, value: float) -> None:
        self.values[token] = value
        self.changed.append(token)


@dataclass(slots=True)
class _Copy:
    row: int
    changes: int  # How many of the table's it has.


class DeviceTables:
    """Copies in the rows of one tensor. A step uploads only the entries that have changed.

    A row is free again once its table has been dropped.
    """

    def __init__(self, card: Card, vocab: int) -> None:
        self._card, self._vocab = card, vocab
        self.values = self._allocate(0)
        self._copies = weakref.WeakKeyDictionary[TokenTable, _Copy]()
        self._free: list[int] = []

    def rows(self, tables: Sequence[TokenTable | None]) -> list[int]:
        """Bring these up to date, and give the row of each. After a failure, call it again."""
        copies = {table: self._copy(table) for table in tables if table}
        places, values = list[int](), list[float]()
        for table, copy in copies.items():
            for token in set(table.changed[copy.changes :]):
                places.append(copy.row * self._vocab + token)
                values.append(table.values[token])
        if places:
            index = self._card.upload(torch.from_numpy(np.array(places, np.int64)))
            update = self._card.upload(torch.from_numpy(np.array(values, np.float32)))
            self.values.view(-1).index_copy_(0, index, update)
        for table, copy in copies.items():
            copy.changes = len(table.changed)
        return [copies[table].row if table else NO_TABLE for table in tables]

    def _copy(self, table: TokenTable) -> _Copy:
        if table not in self._copies:
            if not self._free:
                self._grow()
            row = self._free.pop()
            weakref.finalize(table, self._free.append, row)
            self._card.upload(torch.from_numpy(table.values), self.values[row])
            self._copies[table] = _Copy(row, len(table.changed))
        return self._copies[table]

    def _grow(self) -> None:
        count = len(self.values)
        larger = self._allocate(max(1, 2 * count))
        larger[:count] = self.values
        self.values = larger
        self._free += range(count, len(larger))

    def _allocate(self, rows: int) -> Tensor:
        return torch.empty(rows, self._vocab, dtype=torch.float32, device=self._card.device)
