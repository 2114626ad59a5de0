"""A sequence with its sampling rules. Each choice follows from its tokens, so none keeps state."""

from array import array
from collections.abc import Iterable

from msgspec.structs import replace

from stoker.grammar.protocol import Mask
from stoker.messages import Ending, Output, Submit
from stoker.ops.interface import Draw
from stoker.scheduler.sequence import Sequence

PRIOR_ACCEPTANCE = 0.7
# In place of a token that is still on the device: this, less its row among those drawn.
ON_DEVICE = -2
_FREE = Mask(b"")


class Request(Sequence):
    def __init__(self, submit: Submit, tokens: Iterable[int] | None = None) -> None:
        super().__init__(
            submit.id,
            submit.tokens if tokens is None else tokens,
            priority=submit.priority,
            salt=submit.salt,
            pictures=submit.pictures,
            group=submit.group,
        )
        self.prompt_length = submit.prompt_length
        self.sampling = submit.sampling
        self.alone = submit.alone
        self.counted = self.prompt_length if self.produced else 0  # Prompt tokens, for metrics.
        self.acceptance = PRIOR_ACCEPTANCE  # The chance that a guess at its next token is right.
        self.drafted = 0  # Tokens that a draft model has computed.
        self.masks: dict[int, Mask] = {}  # By position: the next token's, and those after guesses.
        if self.sampling.prompt_logprobs is not None:
            self.scored_up_to(submit.scored)

    @property
    def produced(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unsettled(self) -> bool:
        return self.tokens[-1] <= ON_DEVICE

    def scored_up_to(self, position: int) -> None:
        self.wants_logits_from = position if position < self.prompt_length - 1 else None

    def output(self) -> Output:
        return Output(self.number, cached=self.cached or 0, loaded=self.loaded)

    def draw(self) -> Draw:
        rules, produced = self.sampling, self.produced
        banned = [word[-1] for word in rules.bad_words if self._output_ends_with(word[:-1])]
        mask = self.masks.get(len(self.tokens), _FREE)
        if produced < rules.min_tokens and not mask.complete:
            banned += rules.stop_ids
        repetition = rules.repetition_penalty != 1
        counting = repetition or rules.frequency_penalty or rules.presence_penalty
        return Draw(
            temperature=rules.temperature,
            min_p=rules.min_p,
            top_p=rules.top_p,
            top_k=rules.top_k,
            seed=rules.seed,
            position=len(self.tokens),
            allowed=rules.allowed_ids,
            banned=banned,
            bias=rules.bias,
            repetition_penalty=rules.repetition_penalty,
            frequency_penalty=rules.frequency_penalty,
            presence_penalty=rules.presence_penalty,
            prompt=self.tokens[: self.prompt_length].tolist() if repetition else (),
            output=self.tokens[self.prompt_length :].tolist() if counting else (),
            mask=mask.bits,
        )

    def append(self, token: int, block_size: int) -> Ending | None:
        if self.unsettled:
            self.replace_last(token, block_size)
        else:
            self.tokens.append(token)
        self.alone = False
        self.masks.clear()
        if token in self.sampling.stop_ids:
            return "stop"
        return "length" if self.produced >= self.sampling.max_tokens else None

    def drop_last(self, count: int) -> None:
        del self.tokens[len(self.tokens) - count :]

    def learn(self, right: int, guessed: int) -> None:
        """Follow how guesses fare. Without any, drift back, so that they are tried again."""
        for outcome in [1] * right + [0] * (right < guessed):
            self.acceptance += (outcome - self.acceptance) / 8
        if not guessed and self.acceptance < PRIOR_ACCEPTANCE:
            self.acceptance += (PRIOR_ACCEPTANCE - self.acceptance) / 256
        self.drafted = min(self.drafted, len(self.tokens) - 1)

    def _output_ends_with(self, tokens: tuple[int, ...]) -> bool:
        start = len(self.tokens) - len(tokens)
        return start >= self.prompt_length and tuple(self.tokens[start:]) == tokens


def unpack(submit: Submit) -> list[Request]:
    """Its own sequence, and its siblings'."""
    requests = [Request(submit)]
    prompt = requests[0].tokens[: submit.prompt_length]
    for each in submit.siblings:
        sampling = replace(submit.sampling, seed=each.seed)
        own = replace(submit, id=each.id, sampling=sampling, scored=each.scored, alone=each.alone)
        requests.append(Request(own, prompt + array("i", each.output)))
    return requests
