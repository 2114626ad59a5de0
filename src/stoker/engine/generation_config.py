"""What becomes of each field of transformers' GenerationConfig, apart from sampling defaults."""

from typing import Annotated, Any

import msgspec

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
TokenIds = Annotated[tuple[TokenId, ...], msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Bias = Annotated[float, msgspec.Meta(le=1e30)]


class Processors(msgspec.Struct, frozen=True, omit_defaults=True):
    """The logits processors and stopping criteria that Stoker applies as transformers does."""

    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[TokenIds, ...] = ()
    sequence_bias: tuple[tuple[TokenIds, Bias], ...] = ()
    no_repeat_ngram_size: Count = 0
    min_new_tokens: Count | None = None
    min_length: Count = 0  # With the prompt. min_new_tokens overrules it.
    stop_strings: str | tuple[str, ...] = ()


# In both tables, a field has the value with which it changes nothing.

# These change even a greedy reply, and no request could ask for them or against them.
REFUSED: dict[str, object] = {
    "constraints": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "token_healing": False,
    "watermarking_config": None,
}
# These choose a way to search or sample, or where to cut a reply. As in vLLM, the request does
# that. Published checkpoints set them, so they are named in the log and do not stop the start.
NOT_APPLIED: dict[str, object] = {
    "do_sample": True,
    "dola_layers": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,  # Acts only after a prompt of one token.
    "forced_eos_token_id": None,  # Would pass off a reply that was cut short as complete.
    "max_length": None,
    "max_time": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,  # Logits that are not finite are an error.
    "top_h": None,
    "typical_p": 1,
}


def in_effect(settings: dict[str, Any], neutral: dict[str, object]) -> list[str]:
    """Those of the fields in `neutral` to which the settings give another value."""
    return [name for name, value in neutral.items() if settings.get(name) not in (None, value)]
