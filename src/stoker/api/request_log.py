"""Writes the log lines of --enable-log-requests and --enable-log-outputs."""

import logging
from collections import defaultdict

import msgspec

from stoker.config import LogConfig
from stoker.engine.pooling.request import ProcessedPoolingRequest
from stoker.engine.request import ChoiceDelta, ProcessedRequest
from stoker.logs import escape_control_chars
from stoker.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class RequestLog:
    """Logs one request's parameters, prompts and outputs, as far as the flags ask for them."""

    def __init__(self, config: LogConfig, request_id: str) -> None:
        self._config = config
        self._request_id = request_id
        self._printable_id = escape_control_chars(request_id)
        self._texts: dict[int, list[str]] = defaultdict(list)

    @property
    def shows_prompts(self) -> bool:
        """Whether prompts are logged. As in vLLM, that is only at debug level."""
        return self._config.enable_log_requests and log.isEnabledFor(logging.DEBUG)

    def log_request(self, request: ProcessedRequest) -> None:
        """Log the request's prompt length, seeds and sampling parameters."""
        if self._config.enable_log_requests:
            tokens = sum(map(len, request.prompts))
            sampling = msgspec.to_builtins(request.sampling_per_prompt[0])
            sampling.pop("seed", None)
            # The seeds are never clipped, as they are needed to reproduce the request.
            seeds = [each.seed for each in request.sampling_per_prompt]
            log.info(
                "%s has %d prompt tokens, seed %s and %s",
                self._printable_id,
                tokens,
                ", ".join(map(str, seeds)),
                self._clip(str(sampling)),
                extra={"fields": {"request_id": self._request_id, "seeds": seeds}},
            )

    def log_pooling_request(self, request: ProcessedPoolingRequest) -> None:
        """Log the number of a pooling request's inputs and tokens, and its parameters."""
        if self._config.enable_log_requests:
            log.info(
                "%s has %d prompt tokens in %d inputs, and %s",
                self._printable_id,
                request.num_tokens,
                len(request.prompts),
                self._clip(str(msgspec.to_builtins(request.pooling_per_prompt[0]))),
                extra={"fields": {"request_id": self._request_id}},
            )

    def log_prompts(self, prompts: list[list[int]], tokenizer: Tokenizer | None) -> None:
        """Log each prompt as the model is given it, after the chat template and any truncation."""
        for prompt in prompts:
            ids = prompt[: self._config.max_log_len]
            text = self._clip(tokenizer.decode(ids)) if tokenizer else ""
            extra = {"fields": {"request_id": self._request_id}}
            log.debug(
                "%s has the prompt: %s; token ids: %s", self._printable_id, text, ids, extra=extra
            )

    def log_outputs(self, deltas: list[ChoiceDelta]) -> None:
        """Collect each choice's text, and log it when the choice finishes."""
        if not self._config.enable_log_outputs:
            return
        for delta in deltas:
            self._texts[delta.index].append(delta.text)
            if delta.finish_reason:
                text = self._clip("".join(self._texts.pop(delta.index)))
                extra = {"fields": {"request_id": self._request_id}}
                log.info(
                    "%s ended with %s: %s",
                    self._printable_id,
                    delta.finish_reason,
                    text,
                    extra=extra,
                )

    def _clip(self, text: str) -> str:
        return escape_control_chars(text[: self._config.max_log_len])
