"""GPUs, and what lies on them. A card is any device that takes layers, even a lender's CPU."""

import math
import re
from contextlib import suppress

from msgspec import Struct

from cortexlite.ipc.errors import InvalidInput

MOST_DEVICES = 15  # llama.cpp schedules 16 backends, and one is the CPU
RESERVE = 2**30
"""Bytes left free on each card, for the display and for what a backend allocates as it runs."""
OUT_OF_MEMORY = re.compile(
    r"(?i)(failed|unable) to allocate|out of memory|OutOf\w*Memory|bad_alloc|mmap failed"
    "|allocation failed|ALLOC_FAILED|Insufficient Memory"
)
"""How llama.cpp and its backends say it."""


class Device(Struct):
    name: str
    description: str
    free: int
    total: int
    own_memory: bool  # False if it shares this machine's
    integrated: bool = False
    lender: str | None = None  # HOST:PORT, if it is another machine's


class Placement(Struct, frozen=True):
    """Where a model's weights go. The default is the CPU alone."""

    # Each card's name and its count of layers. They are the model's last, and the output is one.
    cards: tuple[tuple[str, int], ...] = ()
    host_tensors: tuple[str, ...] = ()  # of those layers, such as blk.3.ffn_down_exps
    companions: str | None = None  # the card of the projector and the draft model

    @property
    def layers(self) -> int:
        return sum(count for _, count in self.cards)


class CardUse(Struct):
    """What one model takes of one card."""

    device: str
    description: str
    layers: int
    weights: int
    memory: int  # the weights, their cache and the compute buffer


class Neighbours(Struct):
    """What the server's other models leave of the cards. The amounts are bytes, by card."""

    staying: dict[str, int] = {}
    leaving: dict[str, int] = {}  # counted as free
    share: float = 1.0  # of the room, when other named models have yet to load


def device_names(given: str | list[str] | None) -> list[str] | None:
    """From NAME,NAME or a list. "none" and "cpu" give an empty one, and "auto" gives None."""
    parts = given.split(",") if isinstance(given, str) else given or []
    names = [name.strip() for name in parts if name.strip()]
    lowered = [name.lower() for name in names]
    if lowered in (["none"], ["cpu"]) or given == []:
        return []
    return None if lowered in ([], ["auto"]) else names


def shares(given: str | list[float] | None, what: str) -> list[float] | None:
    """A tensor split, from a list or from text like 3,1."""
    if given in (None, "", "auto"):
        return None
    with suppress(ValueError):
        found = list(map(float, re.split("[,/]", given) if isinstance(given, str) else given or []))
        if 0 < sum(found) < math.inf and min(found) >= 0:
            return found
    raise InvalidInput(f"{what} is {given!r}. Give each device's share, such as 3,1.")


def endpoints(text: str) -> list[str]:
    """The lenders in a list like HOST:PORT,HOST:PORT."""
    found = list(dict.fromkeys(part.strip() for part in text.split(",") if part.strip()))
    for part in found:
        address = re.fullmatch(r"[\w.-]+:(\d{1,5})", part, re.ASCII)
        if not address or not 0 < int(address[1]) < 65536:
            raise InvalidInput(
                f"--rpc has '{part}'. Give HOST:PORT, with a name or an IPv4 address as the host."
            )
    return found
