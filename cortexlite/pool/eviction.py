"""Who must leave so that another model fits. It is a pure function of sizes."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")


class Occupant(NamedTuple):
    """What eviction needs to know of a resident model."""

    memory: int
    leaving: bool  # it is already on its way out
    busy: bool
    last_used: float


def choose_victims(occupants: Mapping[Key, Occupant], allowance: int) -> list[Key]:
    """Who leaves, in order, so that the rest fill no more than `allowance` bytes.

    First go those that are leaving anyway, then idle ones, then busy ones. Within each group,
    the least recently used goes first.
    """
    ranks = {key: (not one.leaving, one.busy, one.last_used) for key, one in occupants.items()}
    excess = sum(occupant.memory for occupant in occupants.values()) - allowance
    victims = []
    for key in sorted(occupants, key=ranks.__getitem__):
        if excess > 0:
            victims.append(key)
            excess -= occupants[key].memory
    return victims
