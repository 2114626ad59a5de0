"""Full garbage collections, at moments of our choosing.

One walks every live request, and with a full queue would hold up /health for over 100 ms. Python
starts them just when the queue is growing, so they are put off until it is short.
"""

import gc
import time

QUIET_REQUESTS = 256
QUIET_SECONDS = 30
BUSY_SECONDS = 3600


class Collector:
    def __init__(self) -> None:
        gc.freeze()
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, 2**31 - 1)
        self._last = time.monotonic()

    def consider(self, live_requests: int) -> None:
        interval = QUIET_SECONDS if live_requests < QUIET_REQUESTS else BUSY_SECONDS
        if time.monotonic() - self._last > interval:
            gc.collect()
            self._last = time.monotonic()
