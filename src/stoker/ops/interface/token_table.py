"""Per-request tables with a value for every token id, and their copies on a device."""

import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stoker.ops.interface.device import Device

NO_TABLE = -1
UNSEEN = -1  # In a count table: a token of neither the prompt nor the output.


class TokenTable:
    """A float32 for each token id. It lasts across steps, so that a device can keep a copy."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.changed_ids = array("i")  # A log of the changed ids, from which a copy is updated.

    def set(self, token: int, value: float) -> None:
        self.values[token] = value
        self.changed_ids.append(token)


@dataclass(slots=True)
class _DeviceCopy:
    """Where a table is on the device, and how up to date it is."""

    row: int
    num_applied: int  # Entries of the table's log of changes that it has.


class DeviceTokenTables:
    """Device copies of token tables, as the rows of one tensor.

    A step uploads only the entries that have changed. A row is freed when its table is garbage
    collected.
    """

    def __init__(self, device: Device, vocab_size: int) -> None:
        self._device = device
        self._vocab_size = vocab_size
        self.values = self._allocate(0)
        self._copies = weakref.WeakKeyDictionary[TokenTable, _DeviceCopy]()
        self._free_rows: list[int] = []

    def sync(self, tables: Sequence[TokenTable | None]) -> list[int]:
        """Update these tables' copies, and return the row of each. It is safe to retry."""
        copies = {table: self._get_or_upload(table) for table in tables if table}
        flat_indices: list[int] = []
        values: list[float] = []
        for table, copy in copies.items():
            for token in set(table.changed_ids[copy.num_applied :]):
                flat_indices.append(copy.row * self._vocab_size + token)
                values.append(table.values[token])
        if flat_indices:
            index = self._device.upload(torch.from_numpy(np.array(flat_indices, np.int64)))
            update = self._device.upload(torch.from_numpy(np.array(values, np.float32)))
            self.values.view(-1).index_copy_(0, index, update)
        for table, copy in copies.items():
            copy.num_applied = len(table.changed_ids)
        return [copies[table].row if table else NO_TABLE for table in tables]

    def _get_or_upload(self, table: TokenTable) -> _DeviceCopy:
        if table not in self._copies:
            if not self._free_rows:
                self._grow()
            row = self._free_rows.pop()
            weakref.finalize(table, self._free_rows.append, row)
            self._device.upload(torch.from_numpy(table.values), self.values[row])
            self._copies[table] = _DeviceCopy(row, len(table.changed_ids))
        return self._copies[table]

    def _grow(self) -> None:
        count = len(self.values)
        larger = self._allocate(max(1, 2 * count))
        larger[:count] = self.values
        self.values = larger
        self._free_rows += range(count, len(larger))

    def _allocate(self, rows: int) -> Tensor:
        return torch.empty(
            rows, self._vocab_size, dtype=torch.float32, device=self._device.torch_device
        )
