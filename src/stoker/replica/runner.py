"""From a step's spans to hidden states and logits, on every rank of a replica."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from msgspec import structs
from torch import Tensor

from stoker.messages import MemoryPlan
from stoker.models.decoder import Decoder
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
        model: Decoder,
        plan: MemoryPlan,
        max_seqs: int,
        eager: bool,
        peers: Peers | None = None,
    ) -> None:
        share = model.share
        self._model, self._peers, self._inputs = model, peers, Inputs(plan, max_seqs)
        self._eager = eager or share.lockstep or bool(share.team and not share.team.recordable)
        self.depth = share.place.layout.pipeline  # Steps that may be in flight.
        self._handed = torch.empty(plan.step_tokens * (self.depth > 1), model.width)
        self._replays: dict[Shape, Callable[[], Tensor]] = {}
        self._followed = torch.empty(0)

    def launch(
        self,
        spans: list[Span],
        features: Features = (),
        *,
        decode: bool = False,
        alone: bool = False,
    ) -> Callable[[], Tensor]:
        """Start a step, and return what finishes it. Steps are finished in order.

        That gives a row for every token of the spans: its logits if `decode`, or its hidden state.
        """
        vision, pictures = self._model.vision, [range(r, r + len(f)) for r, f in features]
        columns = self._inputs.columns(spans, pictures, whole=bool(vision and vision.whole))
        order, peers = Forward(columns, decode), self._peers
        if peers and self.depth > 1:
            order.hidden = _bytes(self._embed(Embed(columns), features))
            peers.pass_on(order)
            return partial(self._finish, peers)
        if peers and self._model.share.lockstep:
            bid = Bid(sum(span.stop - span.start for span in spans), alone)
            while not (order_round := peers.bid(bid))[peers.place.replica]:
                with peers.pulse.aside():
                    self._lend(Lend(order_round))
            order.round = order_round
        return partial(self._forward, order, features)

    def hidden(self, spans: list[Span]) -> Tensor:
        return self.launch(spans)()

    def logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        self._tell(Logits(rows))
        chosen = self._model.ops.take(hidden, torch.tensor(rows, dtype=torch.int32))
        return self._model.logits(chosen)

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
                peers.pass_on(structs.replace(order, hidden=_bytes(self._followed)))
        elif isinstance(order, Logits):
            self.logits(self._followed, order.rows)
        elif isinstance(order, Embed):
            self._embed(order)
        else:
            assert isinstance(order, Lend), order
            self._lend(order)

    def _finish(self, peers: Peers) -> Tensor:
        order = peers.come_round()
        assert isinstance(order, Forward), order
        return self._forward(order)

    def _embed(self, order: Embed, features: Features = ()) -> Tensor:
        self._tell(order)
        batch = self._inputs.batch(self._inputs.write(order.columns))
        batch.features = features
        return self._model.embed(batch)

    def _lend(self, order: Lend) -> None:
        self._tell(order)
        self._model.share.round = order.round
        self._model.lend_experts()

    def _forward(self, order: Forward, features: Features = ()) -> Tensor:
        self._tell(order)
        model, shape = self._model, self._inputs.write(order.columns)
        model.share.round = order.round
        if order.hidden:
            self._handed.numpy().data.cast("B")[: len(order.hidden)] = order.hidden
        if order.decode and (replay := self._replays.get(shape)):
            return replay()

        def step() -> Tensor:
            batch = self._inputs.batch(shape)
            batch.features = features
            x = model(self._handed[: shape.tokens] if order.hidden else model.embed(batch), batch)
            return model.logits(x) if order.decode and not model.share.place.stage else x

        if self._eager or not order.decode:
            return step()
        result, self._replays[shape] = model.ops.record(step)
        return result

    def _tell(self, order: Forward | Embed | Logits | Lend) -> None:
        if self._peers:
            self._peers.tell_team(order)


def _bytes(x: Tensor) -> bytes:
    return x.numpy().tobytes()
