"""The lines of --enable-log-requests and --enable-log-outputs."""

import logging
from collections import defaultdict

import msgspec

from stoker.config import LogConfig
from stoker.engine.request import Delta, Job
from stoker.logs import printable
from stoker.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, config: LogConfig, name: str) -> None:
        self._config, self._id, self._name = config, name, printable(name)
        self._texts: dict[int, list[str]] = defaultdict(list)

    @property
    def shows_prompts(self) -> bool:
        """As in vLLM, only at debug level."""
        return self._config.requests and log.isEnabledFor(logging.DEBUG)

    def request(self, job: Job) -> None:
        if self._config.requests:
            tokens = sum(map(len, job.prompts))
            sampling = msgspec.to_builtins(job.samplings[0])
            sampling.pop("seed", None)
            seeds = [each.seed for each in job.samplings]  # Never clipped: they repeat a request.
            log.info(
                "%s has %d prompt tokens, seed %s and %s",
                *(self._name, tokens, ", ".join(map(str, seeds)), self._clip(str(sampling))),
                extra={"fields": {"request_id": self._id, "seeds": seeds}},
            )

    def prompts(self, job: Job, tokenizer: Tokenizer | None) -> None:
        """Each as the model is given it, after the chat template and any truncation."""
        for prompt in job.prompts:
            ids = prompt[: self._config.max_text]
            text = self._clip(tokenizer.decode(ids)) if tokenizer else ""
            extra = {"fields": {"request_id": self._id}}
            log.debug("%s has the prompt: %s; token ids: %s", self._name, text, ids, extra=extra)

    def outputs(self, deltas: list[Delta]) -> None:
        for delta in deltas if self._config.outputs else ():
            self._texts[delta.index].append(delta.text)
            if delta.finish_reason:
                text = self._clip("".join(self._texts.pop(delta.index)))
                extra = {"fields": {"request_id": self._id}}
                log.info("%s ended with %s: %s", self._name, delta.finish_reason, text, extra=extra)

    def _clip(self, text: str) -> str:
        return printable(text[: self._config.max_text])
