"""Where a model would run on this machine, judged from its download's size alone."""

from typing import Literal, NamedTuple, get_args

from cortexlite.ipc.devices import RESERVE
from cortexlite.ipc.loading import Build, LoadOptions, Probe
from cortexlite.models.catalog import Catalog, Purpose
from cortexlite.pool.machine import total_memory
from cortexlite.pool.sizing import MEMORY_SHARE
from cortexlite.pool.worker import ask_once

Place = Literal["GPU", "GPU and CPU", "CPU", "no"]

_BESIDE_WEIGHTS = 800 * 10**6  # bytes for a short context and a batch, which grow with the model
_GROWTH = 1.05
_QUICK_ON_A_CPU = 5 * 10**9  # bytes. A larger model is not suggested, unless a card holds it.


class Capacity(NamedTuple):
    gpu: int  # bytes of its cards, less their reserves
    total: int  # of its cards and its memory budget together

    def place(self, size: float) -> Place:
        needs = _GROWTH * size + min(size, _BESIDE_WEIGHTS)
        if needs > self.total:
            return "no"
        if not self.gpu:
            return "CPU"
        return "GPU" if needs <= self.gpu else "GPU and CPU"

    def places(self, catalog: Catalog) -> dict[str, Place]:
        return {name: self.place(size) for name, size in _sizes(catalog).items()}

    def suggestions(self, catalog: Catalog) -> dict[Purpose, str]:
        """For each purpose, the largest model that is good for it and that runs briskly."""
        brisk = {
            name: size
            for name, size in _sizes(catalog).items()
            if self.place(size) == "GPU" or (self.place(size) != "no" and size <= _QUICK_ON_A_CPU)
        }
        return {
            purpose: max(names, key=brisk.__getitem__)
            for purpose in get_args(Purpose)
            if (names := [name for name in brisk if purpose in catalog[name].good_for])
        }


async def measure_capacity(options: LoadOptions, budget: int | None = None) -> Capacity:
    """A card counts whole, since the models that are on it now would give way."""
    build = await ask_once(Probe("llama", options.lenders), Build)
    names = build.usable if options.devices is None else options.devices
    wanted = [] if options.gpu_layers == 0 else [name.lower() for name in names]
    cards = [card for card in build.gpus if card.name.lower() in wanted]
    gpu = sum(max(card.total - RESERVE, 0) for card in cards)
    if budget is None:
        own = sum(max(card.total - RESERVE, 0) for card in cards if card.own_memory)
        budget = int(MEMORY_SHARE * total_memory()) + own
    return Capacity(min(gpu, budget), budget)


def _sizes(catalog: Catalog) -> dict[str, float]:
    return {name: 1e9 * entry.download_gb for name, entry in catalog.items() if entry.download_gb}
