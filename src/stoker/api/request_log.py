"""The lines of --enable-log-requests and --enable-log-outputs."""

import logging
from collections import defaultdict

import msgspec

from stoker.config import LogConfig
from stoker.engine.request import Delta, Job
from stoker.logs import printable

log = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, config: LogConfig, name: str) -> None:
        self._config, self._name = config, printable(name)
        self._texts: dict[int, list[str]] = defaultdict(list)

    def request(self, job: Job) -> None:
        if self._config.requests:
            tokens = sum(map(len, job.prompts))
            sampling = msgspec.to_builtins(job.samplings[0])
            log.info(
                "%s has %d prompt tokens and %s", self._name, tokens, self._clip(str(sampling))
            )

    def outputs(self, deltas: list[Delta]) -> None:
        for delta in deltas if self._config.outputs else ():
            self._texts[delta.index].append(delta.text)
            if delta.finish_reason:
                text = self._clip("".join(self._texts.pop(delta.index)))
                log.info("%s ended with %s: %s", self._name, delta.finish_reason, text)

    def _clip(self, text: str) -> str:
        return printable(text[: self._config.max_text])
