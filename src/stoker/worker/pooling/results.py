"""The check that a pooler's results are fit to send."""

import numpy as np

from stoker.ipc.engine_messages import Array


def find_not_finite(results: list[Array]) -> list[int]:
    """The indices of the results with a NaN or an infinity. One check clears a whole step."""
    if _is_finite(b"".join([result.data for result in results])):
        return []
    return [index for index, result in enumerate(results) if not _is_finite(result.data)]


def _is_finite(data: bytes) -> bool:
    return bool(np.isfinite(np.frombuffer(data, np.float32)).all())
