"""Says where a model lies, and why."""

from cortexlite.ipc.devices import CardUse, Placement
from cortexlite.ipc.errors import format_size
from cortexlite.ipc.loading import Load
from cortexlite.worker.load.cards import unused_cards, wants_cards

_FITS, _NO_GPU = "Every layer fits the GPU.", "There is no GPU."
_CPU_ASKED = "The CPU was asked for."
EXPECTED = (_FITS, _NO_GPU, _CPU_ASKED)
"""The reasons that no user needs to be told unasked."""


def where(load: Load, placement: Placement, cards: list[CardUse]) -> str:
    if not cards:
        return f"CPU, {_count(load.threads, 'thread')}"
    names = ", ".join(f"{card.device} ({card.description})" for card in cards)
    layers = f"{placement.layers} of {len(load.sizes.layers) + 1} layers"
    if len(cards) > 1:
        layers += f" ({' + '.join(str(card.layers) for card in cards)})"
    if placement.host_tensors:
        layers += f", but {_on_host(placement)} on the CPU"
    return f"{names}, {layers}"


def reason(
    load: Load, placement: Placement, rooms: dict[str, int], context: int, affordable_context: int
) -> str:
    """`affordable_context` is the longest that the memory budget allows."""
    notes = []
    if load.most_on_cards is not None:
        notes.append("A larger plan ran out of memory.")
    if context < load.context:
        limit = "GPU" if context < affordable_context else "memory budget"
        notes.append(f"The context is {context}, to fit the {limit}.")
    return " ".join([*notes, _why(load, placement, rooms, context)])


def _why(load: Load, placement: Placement, rooms: dict[str, int], context: int) -> str:
    every = len(load.sizes.layers) + 1
    if not wants_cards(load):
        return _CPU_ASKED
    if not rooms:
        return next(iter(unused_cards()), _NO_GPU)
    room = format_size(sum(rooms.values()))
    has = f"The GPU has {room}" if len(rooms) == 1 else f"The GPUs have {room}"
    if placement.layers < every and load.gpu_layers:
        return "The GPU's layers were asked for."
    if placement.layers < every:
        held = f"{placement.layers} of {every} layers" if placement.layers else "no layer"
        return f"{has} to spare. With a context of {context}, that holds {held}."
    if placement.host_tensors and load.cpu_experts and load.sizes.experts:
        return "Experts on the CPU were asked for."
    if placement.host_tensors:
        return f"{has} to spare, so the CPU keeps {_on_host(placement)}."
    return _FITS


def _on_host(placement: Placement) -> str:
    def layers(names: list[str]) -> str:
        return _count(len({name.split(".")[1] for name in names}), "layer")

    experts = [name for name in placement.host_tensors if name.endswith("exps")]
    if experts:
        return f"experts of {layers(experts)}"
    return f"part of {layers(list(placement.host_tensors))}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
