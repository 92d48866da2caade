"""Deals a model's layers to cards. It is a pure function of sizes.

llama.cpp gives each card a run of consecutive layers, and fills from the end of the model, where
the output counts as the last layer. A layer's cache goes with it. Its experts or its feed-forward
tensors may stay in host memory.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple

from cortexlite.ipc.devices import Placement
from cortexlite.ipc.loading import Layer


class Spill(IntEnum):
    """What may stay in host memory. Each allows the one before it too."""

    NOTHING = 0
    EXPERTS = 1
    LAYERS = 2


class Space(NamedTuple):
    """The bytes that a card has for layers."""

    card: str
    plain: int
    with_output: int  # the logits and the companions take some
    fills_first: bool = False  # our own card, beside lent ones that take only what it leaves


class Arrangement:
    def __init__(
        self, layers: Sequence[Layer], caches: Sequence[int], host_experts: int | None = None
    ) -> None:
        """`layers` ends with the output. `host_experts` fixes how many layers' experts stay."""
        self._layers = layers
        self._caches = caches
        mixtures = [layer for layer in layers if layer.experts]
        self._kept = {name for layer in mixtures[: host_experts or 0] for name in layer.experts}
        self._experts_move = host_experts is None
        self._whole = [self._weights(n, self._kept) + cache for n, cache in enumerate(caches)]

    def best(
        self,
        rooms: Sequence[Space],
        spill: Spill,
        count: int | None = None,
        split: Sequence[float] | None = None,
    ) -> Placement | None:
        """The placement that puts most on the cards. None if it would spill more than is allowed.

        `count` fixes how many layers they take, and `split` in what proportions.
        """
        every = len(self._layers)
        if split:
            totals = range(every, 0, -1) if spill is Spill.LAYERS else [every]
            deals = (apportion(total, split) for total in ([count] if count else totals))
            return next(filter(None, (self._trim(rooms, deal, spill) for deal in deals)), None)
        found = []
        for order in _orders(rooms):
            if deal := self._spread(order, count or every):
                found.append(self._trim(order, deal, min(spill, Spill.EXPERTS)))
            if spill is Spill.LAYERS and not count:
                found.append(self._trim(order, self._fill(_sizes(order)), spill))
        return max(filter(None, found), key=self._amount_placed, default=None)

    def use(self, placement: Placement) -> Iterator[tuple[int, int]]:
        """The bytes of weights and of cache on each card."""
        on_host = set(placement.host_tensors)
        for run in self._runs([count for _, count in placement.cards]):
            yield sum(self._weights(n, on_host) for n in run), sum(self._caches[n] for n in run)

    def _amount_placed(self, placement: Placement) -> tuple[bool, int]:
        weights = sum(weights for weights, _ in self.use(placement))
        mixture = any(layer.experts for layer in self._layers)
        return mixture and placement.layers == len(self._layers), weights

    def _weights(self, number: int, on_host: set[str]) -> int:
        layer = self._layers[number]
        movable = layer.experts | layer.feed_forward
        return layer.size - sum(size for name, size in movable.items() if name in on_host)

    def _runs(self, deal: Sequence[int]) -> list[range]:
        edges = accumulate(deal, initial=len(self._layers) - sum(deal))
        return [range(start, end) for start, end in pairwise(edges)]

    def _spread(self, cards: Sequence[Space], count: int) -> list[int] | None:
        """Deal the last `count` layers so that the fullest card is as empty as it can be."""
        costs, rooms = self._whole[-count:], _sizes(cards)

        def deal(scale: float) -> list[int] | None:
            pairs = zip(cards, rooms, strict=True)
            counts = _greedy(costs, [n if card.fills_first else n * scale for card, n in pairs])
            return counts if sum(counts) == count and counts[-1] else None

        low, high = 0.0, float(sum(costs) + 1)
        for _ in range(80):
            middle = (low + high) / 2
            low, high = (low, middle) if deal(middle) else (middle, high)
        return deal(high)

    def _fill(self, rooms: Sequence[int]) -> list[int]:
        """As many layers as fit without their experts. A card's first may lack its feed-forward."""
        costs = [cost - sum(self._experts(n).values()) for n, cost in enumerate(self._whole)]
        deal: list[int] = []
        for room in reversed(rooms):
            (count,) = _greedy(costs, [room])
            if count < len(costs):
                feed_forward = sum(self._layers[len(costs) - count - 1].feed_forward.values())
                if sum(costs[-count - 1 :]) - feed_forward <= room:
                    count += 1
            deal.insert(0, count)
            costs = costs[: len(costs) - count]
        return deal

    def _experts(self, number: int) -> dict[str, int]:
        return self._layers[number].experts if self._experts_move else {}

    def _trim(self, rooms: Sequence[Space], deal: Sequence[int], spill: Spill) -> Placement | None:
        """Move tensors to host memory until each card's layers fit it. None if they cannot."""
        taken = [(room, count) for room, count in zip(rooms, deal, strict=True) if count]
        if not taken:
            return None
        runs = self._runs([count for _, count in taken])
        on_host = [name for run in runs for n in run for name in self._layers[n].experts]
        on_host = [name for name in on_host if name in self._kept]
        for room, run in zip(_sizes([room for room, _ in taken]), runs, strict=True):
            movable: dict[str, int] = {}
            if spill >= Spill.EXPERTS:
                movable = {name: size for n in run for name, size in self._experts(n).items()}
            if spill is Spill.LAYERS:
                movable |= self._layers[run[0]].feed_forward
            moved = _enough(movable, sum(self._whole[n] for n in run) - room)
            if moved is None:
                return None
            on_host += moved
        return Placement(tuple((room.card, count) for room, count in taken), tuple(on_host))


def apportion(total: int, shares: Sequence[float]) -> list[int]:
    edges = [round(total * edge / sum(shares)) for edge in accumulate(shares, initial=0.0)]
    return [end - start for start, end in pairwise(edges)]


def _orders(rooms: Sequence[Space]) -> Iterator[list[Space]]:
    """Each card as the last, which takes the output. The given order comes first, and wins ties."""
    for last in reversed(rooms):
        yield [*(room for room in rooms if room is not last), last]


def _sizes(rooms: Sequence[Space]) -> list[int]:
    return [*(room.plain for room in rooms[:-1]), rooms[-1].with_output]


def _greedy(costs: Sequence[int], rooms: Sequence[float]) -> list[int]:
    """How many layers each card takes, when the last card takes the last layers that fit it."""
    deal: list[int] = []
    for room in reversed(rooms):
        left = costs[: len(costs) - sum(deal)]
        deal.insert(0, len([total for total in accumulate(reversed(left)) if total <= room]))
    return deal


def _enough(tensors: dict[str, int], excess: int) -> list[str] | None:
    """The first of these that free `excess` bytes, less any that then turn out not to be needed."""
    moved = []
    for name, size in tensors.items():
        if excess > 0:
            moved.append(name)
            excess -= size
    if excess > 0:
        return None
    for name in sorted(moved, key=tensors.__getitem__, reverse=True):
        if excess + tensors[name] <= 0:
            moved.remove(name)
            excess += tensors[name]
    return moved
