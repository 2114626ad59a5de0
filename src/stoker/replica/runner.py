"""From a step's spans to hidden states and logits, on every rank of a replica."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from msgspec import structs
from torch import Tensor

from stoker.messages import MemoryPlan
from stoker.models.interfaces import Model
from stoker.pulse import Phase
from stoker.replica.inputs import Inputs, Shape
from stoker.replica.orders import Bid, Embed, Forward, Lend, Logits, Order
from stoker.replica.peers import Peers
from stoker.scheduler.sequence import Span

Features = Sequence[tuple[int, Tensor]]


class Runner:
    """The leader calls it, and the other ranks `follow`."""

    def __init__(
        self,
        model: Model,
        plan: MemoryPlan,
        max_rows: int,
        eager: bool,
        peers: Peers | None = None,
    ) -> None:
        """`max_rows` are those of a decode step."""
        share, max_rows = model.share, min(max_rows, plan.step_tokens)
        self.model, self._peers, self._card = model, peers, model.ops.card
        self._inputs = Inputs(plan, max_rows, self._card)
        self._eager = eager or share.lockstep or bool(share.team and not share.team.recordable)
        self._sizes = recorded_sizes(max_rows) if model.ops.pads and not self._eager else []
        self.unrecorded = list(self._sizes)
        self.depth = share.place.layout.pipeline  # Steps that may be in flight.
        self._handed = model.blank(plan.step_tokens * (self.depth > 1))
        self._replays: dict[Shape, Callable[[], Tensor]] = {}
        self._followed = torch.empty(0)

    def launch(
        self,
        spans: list[Span],
        features: Features = (),
        *,
        decode: bool = False,
        alone: bool = False,
        fed: Tensor | None = None,
    ) -> Callable[[], Tensor]:
        """Start a step, and return what finishes it. Steps are finished in order.

        That gives a row for every token of the spans: its logits if `decode`, or its hidden state.
        `fed` are the tokens for which some of theirs stand in.
        """
        vision, pictures = self.model.vision, [range(r, r + len(f)) for r, f in features]
        rows, size = sum(span.stop - span.start for span in spans), 0
        if decode and self._sizes:
            size = self._sizes[bisect_left(self._sizes, rows)] if spans else self.unrecorded[-1]
            self.unrecorded = [other for other in self.unrecorded if other != size]
        whole = bool(vision and vision.whole)
        columns = self._inputs.columns(spans, pictures, whole=whole, size=size)
        order, peers = Forward(columns, decode, fed=0 if fed is None else len(fed)), self._peers
        if peers and self.depth > 1:
            order.hidden = self._bytes(self._embed(Embed(columns), features))
            peers.pass_on(order)
            return partial(self._finish, peers, rows)
        if peers and self.model.share.lockstep:
            while not (order_round := peers.bid(Bid(rows, alone)))[peers.place.replica]:
                with peers.pulse.aside():
                    self._lend(Lend(order_round))
            order.round = order_round
        result = self._forward(order, features, fed)
        return lambda: result[:rows] if size else result

    def rehearse(self) -> None:
        """Record the largest size that is left, on rows that write nowhere."""
        self.launch([], decode=True)()

    def hidden(self, spans: list[Span]) -> Tensor:
        return self.launch(spans)()

    def logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        self._tell(Logits(rows))
        return self.model.logits(self.take(hidden, rows))

    def take(self, x: Tensor, rows: list[int]) -> Tensor:
        return self.model.ops.take(x, self._card.upload(torch.tensor(rows, dtype=torch.int32)))

    def last_logits(self, spans: list[Span]) -> Tensor:
        """A row for each span."""
        stops = list(accumulate(span.stop - span.start for span in spans))
        if stops[-1] == len(spans):
            return self.launch(spans, decode=True)()
        return self.logits(self.hidden(spans), [stop - 1 for stop in stops])

    def lend(self) -> None:
        """For a leader with no step of its own: join any that the other replicas wait to take."""
        if self._peers and self._peers.has_bids:
            self._peers.pulse.enter(Phase.DECODE)
            self._lend(Lend(self._peers.bid(Bid(0, alone=False))))

    def follow(self, order: Order, peers: Peers) -> None:
        decode = isinstance(order, Forward) and order.decode
        peers.pulse.enter(Phase.DECODE if decode else Phase.PREFILL)
        if isinstance(order, Forward):
            self._followed = torch.empty(0)  # Its buffer is free for this step.
            self._followed = self._forward(order)
            if not peers.place.shard:
                peers.pass_on(structs.replace(order, hidden=self._bytes(self._followed)))
        elif isinstance(order, Logits):
            self.logits(self._followed, order.rows)
        elif isinstance(order, Embed):
            self._embed(order)
        else:
            assert isinstance(order, Lend), order
            self._lend(order)

    def _finish(self, peers: Peers, rows: int) -> Tensor:
        order = peers.come_round()
        assert isinstance(order, Forward), order
        return self._forward(order)[:rows]

    def _embed(self, order: Embed, features: Features = ()) -> Tensor:
        self._tell(order)
        batch = self._inputs.batch(self._inputs.write(order.columns))
        batch.features = features
        return self.model.embed(batch)

    def _lend(self, order: Lend) -> None:
        self._tell(order)
        self.model.share.round = order.round
        self.model.lend_experts()

    def _forward(
        self, order: Forward, features: Features = (), fed: Tensor | None = None
    ) -> Tensor:
        self._tell(order)
        model, shape = self.model, self._inputs.write(order.columns)
        model.share.round = order.round
        if order.fed:
            self._inputs.feed(shape, self._leaders(fed, order.fed))
        if order.hidden:
            hidden = torch.frombuffer(bytearray(order.hidden), dtype=self._handed.dtype)
            self._card.upload(hidden, self._handed.view(-1)[: len(hidden)])
        if order.decode and (replay := self._replays.get(shape)):
            return replay()
        recorded = order.decode and not self._eager

        def step() -> Tensor:
            batch = self._inputs.batch(shape, replayed=recorded)
            batch.features = features
            x = model(self._handed[: shape.tokens] if order.hidden else model.embed(batch), batch)
            return model.logits(x) if order.decode and not model.share.place.stage else x

        if not recorded:
            return step()
        result, self._replays[shape] = model.ops.record(step)
        return result

    def _leaders(self, tokens: Tensor | None, count: int) -> Tensor:
        """Only it has them. Groups move floats, which hold any id exactly."""
        if tokens is None:
            tokens = torch.zeros(count, dtype=torch.int32, device=self._card.device)
        if team := self.model.share.team:
            return team.gather(tokens.float()[None], count * len(team.ranks), self)[0, :count].int()
        return tokens

    def _tell(self, order: Forward | Embed | Logits | Lend) -> None:
        if self._peers:
            self._peers.tell_team(order)

    def _bytes(self, x: Tensor) -> bytes:
        return self._card.download(x).wait().view(torch.uint8).numpy().tobytes()


def recorded_sizes(most: int) -> list[int]:
    """A few spare rows cost little, since the weights are read once for all."""
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 512, 64), *range(512, most, 256)]
    return [size for size in sizes if size < most] + [most]
