"""Which devices a load may use, and how much room each has for it."""

from collections.abc import Sequence

from cortexlite import graphics
from cortexlite.ipc.devices import MOST_DEVICES, RESERVE, Device
from cortexlite.ipc.errors import InvalidInput, did_you_mean
from cortexlite.ipc.loading import Load
from cortexlite.worker.llama import devices
from cortexlite.worker.llama.backend import has_module


def usable(found: list[Device]) -> list[Device]:
    """As in llama.cpp, an integrated GPU is used only if this machine has no other."""
    if has_module("vulkan"):  # nobody chose it, and the installer passes over Intel's graphics too
        found = [d for d in found if not (d.integrated and d.description.startswith("Intel"))]
    if any(not device.integrated and not device.lender for device in found):
        return [device for device in found if not device.integrated]
    return found


def named(asked: Sequence[str], known: Sequence[str]) -> list[str]:
    """The devices' own names for those that a user typed."""
    by_lower = {name.lower(): name for name in known}
    for name in asked:
        if name.lower() not in by_lower:
            others = f"There are: {', '.join(known)}." if known else _why_none()
            raise InvalidInput(f"There is no device '{name}'.{did_you_mean(name, known)} {others}")
    return list(dict.fromkeys(by_lower[name.lower()] for name in asked))


def wants_cards(load: Load) -> bool:
    return load.devices != [] and load.gpu_layers != 0


def cards_for(load: Load) -> list[Device]:
    if not wants_cards(load):
        return []
    if load.devices:
        cards = devices.describe(named(load.devices, devices.gpu_names()))
    else:
        cards = usable(devices.describe(devices.gpu_names()))
    if not cards and (load.gpu_layers or load.tensor_split):
        asked = f"{load.gpu_layers} GPU layers were" if load.gpu_layers else "A tensor split was"
        raise InvalidInput(f"{asked} asked for. {_why_none()}", "ngl")
    if len(cards) > MOST_DEVICES:
        raise InvalidInput(
            f"There are {len(cards)} devices, and a model can use {MOST_DEVICES}. "
            "Choose some with --device."
        )
    if load.tensor_split and len(load.tensor_split) != len(cards):
        raise InvalidInput(
            f"The tensor split has {len(load.tensor_split)} numbers, and needs one for each "
            f"device: {', '.join(card.name for card in cards)}."
        )
    return cards


def unused_cards() -> list[str]:
    return graphics.unused_cards(devices.backends(), devices.gpu_names())


def _why_none() -> str:
    return next(iter(unused_cards()), graphics.why_no_gpu(devices.backends()))


def free_for(load: Load, card: Device) -> int:
    """Metal, and a lender's CPU, report as free what other processes hold. So we count too."""
    leaving = load.neighbours.leaving.get(card.name, 0)
    return min(card.free + leaving, card.total - load.neighbours.staying.get(card.name, 0))


def rooms(load: Load, cards: Sequence[Device]) -> dict[str, int]:
    """The bytes that a load may take of each card, best first: our own, and then the roomiest.

    Its share comes from the best cards, so that named models get a card each where they can.
    """
    found = {card.name: max(free_for(load, card) - RESERVE, 0) for card in cards}
    best_first = sorted(cards, key=lambda card: (bool(card.lender), -found[card.name]))
    left = round(sum(found.values()) * load.neighbours.share)
    if load.most_on_cards is not None:
        left = min(left, load.most_on_cards)
    if load.devices or load.tensor_split or load.most_on_cards is not None:  # all give way alike
        return {c.name: found[c.name] * left // max(sum(found.values()), 1) for c in best_first}
    allowed = {}
    for card in best_first:
        allowed[card.name] = min(found[card.name], left)
        left -= allowed[card.name]
    return allowed
