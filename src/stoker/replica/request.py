"""A sequence with its sampling rules. Each choice follows from its tokens, so none keeps state."""

from array import array
from collections.abc import Iterable

from msgspec.structs import replace

from stoker.grammar.protocol import Mask
from stoker.messages import Ending, Output, Submit
from stoker.ops.interface import Draw
from stoker.replica.draws import Draws
from stoker.replica.ngrams import NgramIndex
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
        self.ngrams: NgramIndex | None = None
        self._draws: Draws | None = None
        self._settled = len(self.tokens)  # Any after these are guesses or a stand-in.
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

    def draw(self, vocab: int) -> Draw:
        if self._draws is None:
            self._draws = Draws(self.sampling, self.prompt_length, vocab)
        return self._draws.next(self.tokens, self._settled, self.masks.get(len(self.tokens), _FREE))

    def stop_running(self) -> None:
        self._draws = self.ngrams = None

    def append(self, token: int, block_size: int) -> Ending | None:
        """A stop id in the middle of a grammar is a token like any other."""
        if self.unsettled:
            self.replace_last(token, block_size)
        else:
            self.tokens.append(token)
        self._settled += 1
        self.alone = False
        mask = self.masks.pop(len(self.tokens) - 1, _FREE)
        if token in self.sampling.stop_ids and not mask.unfinished:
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


def unpack(submit: Submit) -> list[Request]:
    """Its own sequence, and its siblings'."""
    requests = [Request(submit)]
    prompt = requests[0].tokens[: submit.prompt_length]
    for each in submit.siblings:
        sampling = replace(submit.sampling, seed=each.seed)
        own = replace(submit, id=each.id, sampling=sampling, scored=each.scored, alone=each.alone)
        requests.append(Request(own, prompt + array("i", each.output)))
        requests[-1].share_keys(requests[0], submit.prompt_length)
    return requests
