"""Limits the memory that an API server's live requests hold in image files and pixels."""

from stoker.errors import RequestError, Unavailable

MAX_TOTAL_BYTES = 1 << 30
MAX_REQUEST_BYTES = 512 << 20


class MediaBudget:
    """The bytes that all live requests have reserved. Use it only on the event loop."""

    def __init__(self) -> None:
        self.reserved_bytes = 0


class Reservation:
    """One request's reservation in the media budget. Close it when the request ends."""

    def __init__(self, budget: MediaBudget) -> None:
        self._budget = budget
        self._reserved_bytes = 0

    def reserve(self, num_bytes: int) -> None:
        """Reserve more bytes, or raise if the request or the server would exceed its limit."""
        if self._reserved_bytes + num_bytes > MAX_REQUEST_BYTES:
            raise RequestError(
                f"The images take more than the limit of {MAX_REQUEST_BYTES >> 20} MiB.",
                "Send fewer.",
                param="messages",
            )
        if self._budget.reserved_bytes + num_bytes > MAX_TOTAL_BYTES:
            raise Unavailable(
                f"The server holds its limit of {MAX_TOTAL_BYTES >> 20:,} MiB of images.",
                "Try again later.",
            )
        self._reserved_bytes += num_bytes
        self._budget.reserved_bytes += num_bytes

    def release(self, num_bytes: int) -> None:
        self._reserved_bytes -= num_bytes
        self._budget.reserved_bytes -= num_bytes

    def close(self) -> None:
        self.release(self._reserved_bytes)
