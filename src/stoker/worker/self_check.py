"""Runs the Transformers backend's self-check in a fork, while the weight holder loads the weights.

The weight holder itself runs no step, and has to stay without threads.
"""

import logging
import os
import signal
import time
from functools import partial

from stoker import system
from stoker.checkpoint.hf_config import Json
from stoker.errors import CheckpointError
from stoker.ipc import child
from stoker.ipc.channel import ChannelClosed
from stoker.ipc.control_messages import FatalError

log = logging.getLogger(__name__)

TIME_LIMIT_SECONDS = 300  # It takes about one.
_POLL_SECONDS = 0.01


class SelfCheckProcess:
    """A short-lived fork that checks these models' configs.

    It reports a refusal itself, on the weight holder's channel, so that the start ends at once and
    not after the weights have been loaded.
    """

    def __init__(self, hf_configs: list[Json], link: child.SupervisorLink) -> None:
        self._link = link
        self._has_passed = False
        parent_pid = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            control_fd = os.dup(link.control.fileno())
            child.run(partial(_check, hf_configs), control_fd, link.heartbeat.fd, parent_pid)

    def wait(self) -> None:
        """Return once the models have passed, and keep the heartbeat going until then."""
        if self._has_passed:
            return
        while not (exited := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._link.heartbeat.tick()
            time.sleep(_POLL_SECONDS)
        exit_code = os.waitstatus_to_exitcode(exited[1])
        if exit_code > 0:
            raise ChannelClosed  # The fork has reported the error.
        if exit_code < 0:
            is_late = exit_code == -signal.SIGALRM
            how = f"took over {TIME_LIMIT_SECONDS} s" if is_late else f"died of signal {-exit_code}"
            raise CheckpointError(
                f"The process that compares a small copy of the model with transformers {how}.",
                "Stoker serves a model on the Transformers backend only after that check.",
            )
        self._has_passed = True


def _check(hf_configs: list[Json], link: child.SupervisorLink) -> None:
    """The main function of the process."""
    # Imported here, because native families start without transformers.
    from stoker.models.transformers.self_check import check_small_copy

    system.set_process_name("stoker-check")
    signal.alarm(TIME_LIMIT_SECONDS)
    try:
        for hf_config in hf_configs:
            check_small_copy(hf_config)
            log.info(
                "A small copy of the %s model agrees with transformers.", hf_config["model_type"]
            )
    except CheckpointError as error:
        try:
            link.control.send(FatalError(str(error)))
            link.control.shutdown()
        finally:
            os._exit(1)  # Even if the channel is closed, which would otherwise count as success.
