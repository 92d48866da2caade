"""Chooses a model's context, slots and cards. It is given the sizes, and loads nothing.

docs/gpus.md has the order in which things give way. `arrange.py` proposes each placement, and a dry
run then confirms it, since only llama.cpp knows the size of a card's compute buffer.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from cortexlite.ipc import limits
from cortexlite.ipc.devices import CardUse, Device, Placement
from cortexlite.ipc.errors import NoSpace, format_size, see
from cortexlite.ipc.loading import Layer, Load, Profile
from cortexlite.worker.llama.context import BATCH_ROWS, MAX_OUTPUTS, OFFLOAD_ROWS, ContextShape
from cortexlite.worker.llama.dry_run import ContextMemory
from cortexlite.worker.llama.model import ON_THE_CPU
from cortexlite.worker.load import wording
from cortexlite.worker.load.arrange import Arrangement, Space, Spill
from cortexlite.worker.load.cards import free_for, rooms

_MOST_SLOTS = 64
_FEWEST_SLOTS_FOR_GPU = 4  # slots give way to layers down to this many
_NEGLIGIBLE_STATES = 2**24  # or until their states take no more than these bytes
# All slots' recurrent states or sliding windows may take this, or an eighth of the weights if more.
_STATES_BYTES = 2**29
_SPARE_FOR_STATES = 0.25  # or this share of what is left of a card that holds the whole model
_SMALLEST_FOR_GPU = 4096  # a context shrinks no further to fit the GPU: layers go to the CPU
_WORTH_LARGER_BATCHES = 2**26  # bytes of weights in host memory
_BORROWED_FOR_BATCHES = 2**28  # from each card's reserve, so that larger batches cost no weights
_FEWEST_OUTPUTS = 8
_SPARE_CELLS = 256  # so that a small request runs beside one that fills the context
_PROCESS_BYTES = 70 * 10**6  # the worker itself


class _Plan(NamedTuple):
    context: int
    shape: ContextShape
    placement: Placement
    memory: ContextMemory
    cards: list[CardUse]


class Fit:
    def __init__(
        self,
        load: Load,
        cards: list[Device],
        measure: Callable[[Placement, ContextShape], ContextMemory],
        *,
        recurrent: bool,
        window: int,
        companion_bytes: int = 0,
    ) -> None:
        """`companion_bytes` is for a projector and a draft model."""
        self._load = load
        self._cards = {card.name: card for card in cards}
        self._rooms = rooms(load, cards)
        self._measure = measure
        self._recurrent = recurrent
        self._window = window
        self._companion_bytes = companion_bytes
        self._layers = [*load.sizes.layers, Layer(load.sizes.output)]
        self._asked_layers = load.gpu_layers and min(load.gpu_layers, len(self._layers))
        self._generates = load.task == "generation"

    def profile(self) -> Profile:
        load = self._load
        for context in self._halved(load.context, limits.SMALLEST_CONTEXT):
            plan = self._on_cards(context) if self._cards else None
            profile = self._profile(plan or self._on_cpu(context), context)
            if profile.charged <= load.budget:
                return profile
        beside = " beside the GPU's" if profile.charged < profile.memory else ""
        raise NoSpace(
            f"{load.name} needs about {format_size(profile.charged)} of memory{beside} "
            f"({format_size(load.sizes.total)} of weights, and a context of {context}), "
            f"and the budget is {format_size(load.budget)}. "
            f"Lower --context, choose a smaller quantisation, or raise --memory. {see('memory')}",
            "model",
            "insufficient_memory",
        )

    # The search.

    def _on_cpu(self, context: int) -> _Plan:
        shape = self._shape(context, self._usual_slots(context))
        return _Plan(context, shape, ON_THE_CPU, self._measure(ON_THE_CPU, shape), [])

    def _on_cards(self, longest: int) -> _Plan | None:
        usual = self._shape(longest, self._usual_slots(longest))
        if self._asked_layers:
            no_reserve = {name: free_for(self._load, card) for name, card in self._cards.items()}
            if plan := self._place(longest, usual, Spill.NOTHING, no_reserve):
                return plan
        contexts = list(self._halved(longest, _SMALLEST_FOR_GPU))
        for context in contexts:
            for some in self._fewest_cards_first():
                for shape in self._shapes(context, some):
                    if plan := self._place(context, shape, Spill.NOTHING, some):
                        return plan
            if plan := self._place(context, self._leanest(context), Spill.EXPERTS, self._rooms):
                return plan
        if self._asked_layers:  # a driver may page to host memory, so let llama.cpp try
            boundless = {name: 2**20 * max(card.total, 1) for name, card in self._cards.items()}
            return self._place(longest, usual, Spill.NOTHING, boundless)
        return self._place(contexts[-1], self._leanest(contexts[-1]), Spill.LAYERS, self._rooms)

    def _halved(self, context: int, smallest: int) -> Iterator[int]:
        """The contexts to try, longest first. One that was asked for does not shrink."""
        smallest = max(smallest, self._load.least_context)
        yield context
        while context > smallest and not self._load.fixed_context:
            yield (context := max(context // 2, smallest))

    def _fewest_cards_first(self) -> Iterator[dict[str, int]]:
        """A token passes through each card in turn, so a model decodes fastest on the fewest."""
        if not self._load.devices and not self._load.tensor_split:
            own = [name for name in self._rooms if not self._cards[name].lender]
            for count in range(1, min(len(own) + 1, len(self._rooms))):
                yield {name: self._rooms[name] for name in own[:count]}
        yield self._rooms

    def _place(
        self, context: int, shape: ContextShape, spill: Spill, rooms: dict[str, int]
    ) -> _Plan | None:
        """Propose, and correct the proposal by each dry run that finds a card too full."""
        load, every = self._load, len(self._layers)
        host_layers = spill is Spill.LAYERS or (self._asked_layers or every) < every
        if host_layers and self._generates and not load.slots:
            # With more, llama.cpp stops flash attention from skipping other slots' cells.
            shape = shape._replace(slots=min(shape.slots, OFFLOAD_ROWS - 1))
        cache = self._measure(ON_THE_CPU, shape).cache_by_layer
        kept = every if load.cpu_experts == "all" else load.cpu_experts
        arrangement = Arrangement(self._layers, [cache[n] for n in range(every)], kept)
        compute: Counter[str] = Counter()
        output_compute = 0
        borrows = not load.devices and any(self._cards[name].lender for name in rooms)
        while True:
            offered = []
            for name in filter(rooms.__contains__, self._cards):
                room = rooms[name]
                for_output = max(compute[name], output_compute) + self._companions_on(name, room)
                first = borrows and not self._cards[name].lender
                offered.append(Space(name, room - compute[name], room - for_output, first))
            placement = arrangement.best(offered, spill, self._asked_layers, load.tensor_split)
            if placement is None:
                return None
            *others, last = (name for name, _ in placement.cards)
            if self._companions_on(last, rooms[last]):
                placement = replace(placement, companions=last)
            plan = self._dry_run(context, shape, placement, arrangement)
            if all(card.memory <= rooms[card.device] for card in plan.cards):
                return self._with_larger_batches(plan, arrangement)
            measured = plan.memory.compute_by_card
            compute |= Counter({name: measured[name] for name in others})  # the larger of each
            output_compute = max(output_compute, measured[last])

    def _with_larger_batches(self, plan: _Plan, arrangement: Arrangement) -> _Plan:
        """Each micro-batch uploads the weights in host memory, so prompts gain from fewer."""
        on_host = sum(layer.size for layer in self._layers) - sum(c.weights for c in plan.cards)
        uploads = any(not self._cards[card.device].lender for card in plan.cards)
        if not self._generates or not uploads or on_host < _WORTH_LARGER_BATCHES:
            return plan
        limited = self._load.most_on_cards is not None or self._load.neighbours.share < 1
        borrowed = 0 if limited else _BORROWED_FOR_BATCHES
        for rows in (BATCH_ROWS, BATCH_ROWS // 2):
            shape = plan.shape._replace(micro_batch=rows)
            larger = self._dry_run(plan.context, shape, plan.placement, arrangement)
            growth = larger.memory.cache - plan.memory.cache  # a window spans a micro-batch too
            if all(c.memory + growth <= self._rooms[c.device] + borrowed for c in larger.cards):
                return larger
        return plan

    def _companions_on(self, card: str, room: int) -> int:
        """They lie beside the output, unless they would take half of that card."""
        fits = not self._cards[card].lender and 2 * self._companion_bytes <= room
        return self._companion_bytes if fits else 0

    def _dry_run(
        self, context: int, shape: ContextShape, placement: Placement, arrangement: Arrangement
    ) -> _Plan:
        if placement.layers < len(self._layers):
            # llama.cpp turns flash attention off if a host layer's moves to a card. So we ask
            # whether the cards have it with nothing moving, and then insist on it.
            probe = self._measure(placement, shape._replace(op_offload=False))
            shape = shape._replace(force_flash_attention=probe.flash_attention)
        memory = self._measure(placement, shape)
        cards = []
        for (name, layers), use in zip(placement.cards, arrangement.use(placement), strict=True):
            weights, cache = use
            taken = weights + cache + memory.compute_by_card[name]
            if name == placement.companions:
                taken += self._companion_bytes
            cards.append(CardUse(name, self._cards[name].description, layers, weights, taken))
        return _Plan(context, shape, placement, memory, cards)

    # Slots.

    def _shape(self, context: int, slots: int) -> ContextShape:
        spare = _SPARE_CELLS if self._generates and not self._load.cells else 0
        return ContextShape(max(context + spare, self._load.cells), slots)

    def _extra_slots(self, shape: ContextShape) -> Counter[int]:
        """What the slots after the first add to each layer's cache: their states or windows."""
        if not self._generates:
            return Counter()
        many, one = (self._measure(ON_THE_CPU, shape._replace(slots=n)) for n in (shape.slots, 1))
        return many.cache_by_layer - one.cache_by_layer

    def _slots_within(self, context: int, allowed: int, fewest: int) -> int:
        if self._load.slots and self._generates:
            return self._load.slots
        slots = _MOST_SLOTS
        while slots > fewest:
            states = self._extra_slots(self._shape(context, slots)).total()
            if states <= allowed:
                break
            slots = max(fewest, min(slots * allowed // states, slots * 3 // 4))
        return slots

    def _usual_states(self) -> int:
        return max(_STATES_BYTES, self._load.sizes.total // 8)

    def _usual_slots(self, context: int) -> int:
        return self._slots_within(context, self._usual_states(), fewest=2)

    def _shapes(self, context: int, rooms: dict[str, int]) -> list[ContextShape]:
        """For a card, roomiest first. Slots give way, and the rows of logits with them."""
        usual = self._usual_slots(context)
        own = [room for name, room in rooms.items() if not self._cards[name].lender]
        spare = max(own or rooms.values()) - self._whole_bytes(context, usual)
        copies = 2 if self._can_undo_on_card() else 1
        allowed = max(self._usual_states(), int(spare * _SPARE_FOR_STATES / copies))
        choices = [self._slots_within(context, allowed, fewest=usual)]
        fewest = self._slots_within(context, _NEGLIGIBLE_STATES, min(usual, _FEWEST_SLOTS_FOR_GPU))
        while choices[-1] > fewest:
            choices.append(max(choices[-1] * 2 // 3, fewest))
        shapes = [self._shape(context, choices[0])]
        for slots in choices:
            outputs = min(max(2 * slots, _FEWEST_OUTPUTS), MAX_OUTPUTS)
            shapes.append(self._shape(context, slots)._replace(outputs=outputs))
        return list(dict.fromkeys(shapes))

    def _leanest(self, context: int) -> ContextShape:
        return self._shapes(context, self._rooms)[-1]

    def _whole_bytes(self, context: int, slots: int) -> int:
        """About what the cards would need to hold all of it."""
        weights = sum(layer.size for layer in self._layers) + self._companion_bytes
        return weights + self._measure(ON_THE_CPU, self._shape(context, slots)).total

    def _can_undo_on_card(self) -> bool:
        return self._recurrent and not self._window and self._load.speculate and self._generates

    # The result.

    def _with_undo_copies(self, plan: _Plan) -> list[CardUse] | None:
        """The cards' use with a copy of each slot's state, if they hold every layer and those."""
        if not self._can_undo_on_card() or plan.placement.layers < len(self._layers):
            return None
        per_slot = self._extra_slots(plan.shape._replace(slots=2))
        cards, start = [], 0
        for card in plan.cards:
            states = sum(per_slot[layer] for layer in range(start, start + card.layers))
            cards.append(replace(card, memory=card.memory + states * plan.shape.slots))
            start += card.layers
        return cards if all(card.memory <= self._rooms[card.device] for card in cards) else None

    def _profile(self, plan: _Plan, affordable_context: int) -> Profile:
        load, shape, placement = self._load, plan.shape, plan.placement
        with_undo = self._with_undo_copies(plan)
        cards = with_undo or plan.cards
        copied_output = load.sizes.output if load.sizes.tied and cards else 0
        memory = load.sizes.total + copied_output + self._companion_bytes + plan.memory.total
        memory += _PROCESS_BYTES + sum(c.memory for c in cards) - sum(c.memory for c in plan.cards)
        apart = sum(card.memory for card in cards if self._cards[card.device].own_memory)
        measured_slots = max(shape.slots, 2)
        states = self._extra_slots(shape._replace(slots=measured_slots)).total()
        shortest = min(self._halved(load.context, _SMALLEST_FOR_GPU))
        reason = wording.reason(load, placement, self._rooms, plan.context, affordable_context)
        spilled = placement.layers < len(self._layers) or bool(placement.host_tensors)
        return Profile(
            max_length=plan.context,
            cells=shape.cells,
            slots=shape.slots,
            recurrent=self._recurrent or (states > 0 and not self._window),
            window=self._window,
            own_windows=0 < self._window * shape.slots < shape.cells - shape.micro_batch,
            state_bytes=states // (measured_slots - 1),
            undo_on_card=with_undo is not None,
            checkpoint_rows=shape.micro_batch if cards else 1,
            placement=placement,
            cards=cards,
            micro_batch=shape.micro_batch,
            outputs=shape.outputs,
            force_flash_attention=shape.force_flash_attention,
            streams_weights=bool(cards) and spilled,
            memory=memory,
            charged=memory - apart if load.budget_adds_gpus else memory,
            usable=list(self._cards),
            whole_bytes=self._whole_bytes(shortest, 1) if cards else 0,
            where=wording.where(load, placement, cards),
            reason=reason,
            surprising=reason not in wording.EXPECTED,
        )
