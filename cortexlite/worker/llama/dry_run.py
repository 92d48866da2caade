"""What a context would take. The sizes come from llama.cpp's log, since its C API lacks them."""

import re
from collections import Counter
from typing import NamedTuple

import llama_cpp

from cortexlite.ipc.loading import Load
from cortexlite.worker.llama.backend import capture_log
from cortexlite.worker.llama.context import ContextShape, open_context
from cortexlite.worker.llama.devices import buffer_type_name
from cortexlite.worker.llama.model import LlamaModel

_MIB = r" size = +([\d.]+) MiB"


class ContextMemory(NamedTuple):
    """In bytes."""

    cache_by_layer: Counter[int]  # the KV cache, and any recurrent states
    compute_by_card: Counter[str]
    host_compute: int
    flash_attention: bool

    @property
    def cache(self) -> int:
        return self.cache_by_layer.total()

    @property
    def total(self) -> int:
        return self.cache + self.compute_by_card.total() + self.host_compute

    def beside(self, other: "ContextMemory") -> "ContextMemory":
        return ContextMemory(
            self.cache_by_layer + other.cache_by_layer,
            self.compute_by_card + other.compute_by_card,
            self.host_compute + other.host_compute,
            self.flash_attention,
        )


def measure(dry_run: LlamaModel, load: Load, shape: ContextShape) -> ContextMemory:
    with capture_log() as log:
        llama_cpp.llama_free(open_context(dry_run, load, shape))
    cards = {buffer_type_name(name): name for name, _ in dry_run.placement.cards}
    cache: Counter[int] = Counter()
    compute: Counter[str] = Counter()
    host_compute = 0
    layers: list[int] = []  # each cache lists its layers, and then gives its size
    for line in log:
        if found := re.search(r"layer +(\d+): dev = ", line):
            layers.append(int(found[1]))
        elif found := re.search("[:,]" + _MIB, line):
            holders = layers or range(len(load.sizes.layers) or 1)
            cache.update(dict.fromkeys(holders, _bytes(found[1]) // len(holders)))
            layers = []
        elif found := re.search(r"(\S+) compute buffer" + _MIB, line):
            if card := cards.get(found[1]):
                compute[card] += _bytes(found[2])
            else:
                host_compute += _bytes(found[2])
    disabled = any("Flash Attention not supported" in line for line in log)
    return ContextMemory(cache, compute, host_compute, flash_attention=not disabled)


def _bytes(mib: str) -> int:
    return round(2**20 * float(mib))
