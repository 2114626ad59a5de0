"""The outputs that the Python API returns, with vLLM's fields."""

from dataclasses import KW_ONLY, dataclass

from stoker.logprobs import PromptLogprobs, SampleLogprobs

__all__ = ["CompletionOutput", "RequestOutput"]


@dataclass
class CompletionOutput:
    """One of the `n` completions of a prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: SampleLogprobs | None
    _: KW_ONLY
    finish_reason: str | None = None  # "stop", "length", "abort" or "error".
    stop_reason: int | str | None = None
    lora_request: None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    _: KW_ONLY
    num_cached_tokens: int = 0
    metrics: None = None
    lora_request: None = None
    kv_transfer_params: None = None
