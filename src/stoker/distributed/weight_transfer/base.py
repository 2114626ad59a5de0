"""The requests that an engine's weight transfer methods take."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class WeightTransferInitRequest:
    """The argument of `init_weight_transfer_engine`."""

    init_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class WeightTransferUpdateRequest:
    """The argument of `update_weights`."""

    update_info: dict[str, Any] = field(default_factory=dict)
