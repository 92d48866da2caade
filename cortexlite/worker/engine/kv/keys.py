"""Cache keys: one number for each KV cell. Two prompts share the cells whose leading keys match.

A token's key is its id. An image's cells get a negative hash of the image. Under M-RoPE some of
those cells take no position of their own ("unplaced"), and their keys are odd. An adapter changes
every cell, so it replaces the first key with a hash, and then no prefix matches another adapter's.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cortexlite.worker.llama.context import MediaRows

Keys = NDArray[np.int64]


class Slice(NamedTuple):
    """A part of an image or of a clip that is encoded in one piece."""

    start: int
    cells: int
    positions: int  # under M-RoPE, fewer than its cells
    name: str  # no other slice has it
    rows: Callable[[], MediaRows]

    @property
    def end(self) -> int:
        return self.start + self.cells


def keys_of(
    tokens: NDArray[np.int32], slices: Iterable[Slice] = (), namespace: str | None = None
) -> Keys:
    keys = tokens.astype(np.int64)
    for part in slices:
        keys[part.start : part.end] = _hashed(part.name)
        keys[part.start + part.positions : part.end] += 1
    if namespace:
        keys[0] = _hashed(f"{namespace}/{keys[0]}")
    return keys


def unplaced(keys: Keys) -> int:
    """How many of these cells take no position."""
    return int((keys[keys < 0] & 1).sum())


def common_length(a: Keys, b: Keys) -> int:
    shorter = min(len(a), len(b))
    differs = a[:shorter] != b[:shorter]
    return int(differs.argmax()) if differs.any() else shorter


def _hashed(name: str) -> int:
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return -2 - 2 * (int.from_bytes(digest) >> 3)  # negative and even
