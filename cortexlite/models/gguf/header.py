"""Reads a GGUF file's header.

The gguf package takes seconds over a large vocabulary, and listing models must be instant.
"""

import math
import mmap
import re
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from cortexlite.ipc.errors import ModelFailure
from cortexlite.ipc.jobs import Sampling
from cortexlite.ipc.loading import Task

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT_ARRAY = 1024  # enough for a value for each layer
_RANK_POOLING, _UNSPECIFIED = 4, 2**32 - 1
_MAX_RANK = 4
# For each weight, by ggml's number for its type.
BITS = {0: 32, 1: 16, 2: 4.5, 3: 5, 6: 5.5, 7: 6, 8: 8.5, 10: 2.625, 11: 3.4375, 12: 4.5, 13: 5.5}
BITS |= {14: 6.5625, 16: 2.0625, 17: 2.3125, 18: 3.0625, 19: 1.5625, 20: 4.5, 21: 3.4375}
BITS |= {22: 2.5625, 23: 4.25, 26: 32, 29: 1.75, 30: 16, 34: 1.6875, 35: 2.0625, 39: 4.25}
_FIM_TOKEN = re.compile(r"<(?:\|?fim[_-]prefix|｜fim▁begin|PRE>|\|code_prefix)".encode())
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


class Damaged(ModelFailure):
    pass


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, int]  # their sizes in bytes
    weights: dict[int, int]  # how many have each ggml type
    fills_middle: bool
    shapes: dict[str, tuple[int, ...]]  # with the length of a row first

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    def numbers(self, key: str) -> list[int]:
        """One of the architecture's settings, which may have a value for each layer."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return [n for n in (value if isinstance(value, list) else [value]) if isinstance(n, int)]

    def number(self, key: str, default: int = 0) -> int:
        return max(self.numbers(key), default=default)

    @property
    def width(self) -> int:
        return self.number("embedding_length")

    @property
    def task(self) -> Task:
        pooling = max(self.number("pooling_type"), 0) % _UNSPECIFIED
        causal = self.number("attention.causal", True)
        has_head = not self.tensors.keys().isdisjoint(("cls.weight", "cls.output.weight"))
        if pooling == _RANK_POOLING or (has_head and not causal and not pooling):
            return "rerank"
        return "embedding" if pooling or not causal else "generation"

    @property
    def layers(self) -> int:
        """As llama.cpp counts them for offloading: the output layer too."""
        return self.number("block_count") + 1

    @property
    def quantisation(self) -> str:
        from gguf import LlamaFileType

        names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
        return names.get(self.metadata.get("general.file_type", -1), "unknown")

    @property
    def sampling(self) -> Sampling:
        """The publisher's recommendation."""
        found = {
            name: self.metadata.get(f"general.sampling.{key}")
            for key, name in _SAMPLING_KEYS.items()
        }
        return Sampling.valid_part(
            {k: round(v, 6) if isinstance(v, float) else v for k, v in found.items()}
        )


def read_header(path: Path) -> Header:
    try:
        status = path.stat()
        return _read(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise ModelFailure(f"{path} cannot be read: {error.strerror}.") from None


def role_of(path: Path) -> Literal["model", "projector", "adapter"]:
    """By the first few entries alone, so that it is instant. What cannot be read is a model."""
    with suppress(OSError, ValueError, struct.error, EOFError, OverflowError, KeyError):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            general = _Cursor(data).general()
        if general.get("general.architecture") == "clip":
            return "projector"
        if general.get("general.type") == "adapter":
            return "adapter"
    return "model"


@lru_cache(maxsize=1024)
def _read(path: Path, size: int, _modified: int) -> Header:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise Damaged(f"{path} is not a GGUF file: it does not start with 'GGUF'.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Cursor(data).header(path)
            except (struct.error, EOFError, OverflowError):
                raise Damaged(f"{path} is cut short, at {size} bytes. Download it again.") from None
            except KeyError:
                raise Damaged(f"{path} has a damaged header. Download it again.") from None


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = 4

    def header(self, path: Path) -> Header:
        version, tensor_count, entries = self._unpack("IQQ")
        if version not in (2, 3):
            raise ModelFailure(f"{path} is GGUF version {version}, and only 2 and 3 can be read.")
        metadata, fills_middle = {}, False
        for _ in range(self._count(entries)):
            key, start = self._string(), self._at
            metadata[key] = self._value(*self._unpack("I"))
            if key == "tokenizer.ggml.tokens":
                fills_middle |= bool(_FIM_TOKEN.search(self._data, start, self._at))
            fills_middle |= key.endswith((".fim_pre_token_id", ".prefix_token_id"))
        offsets, shapes, needed = {}, {}, 0
        weights: Counter[int] = Counter()
        for _ in range(self._count(tensor_count)):
            name = self._string()
            (rank,) = self._unpack("I")
            if rank > _MAX_RANK:
                raise KeyError
            *shape, kind, offsets[name] = self._unpack(f"{rank}QIQ")
            weights[kind] += math.prod(shape)
            shapes[name] = tuple(shape)
            needed = max(needed, offsets[name] + int(math.prod(shape) * BITS.get(kind, 0) // 8))
        starts = sorted(offsets.items(), key=lambda item: item[1])
        ends = [*(start for _, start in starts[1:]), len(self._data) - self._at]
        tensors = {name: end - start for (name, start), end in zip(starts, ends, strict=False)}
        alignment = metadata.get("general.alignment", 32)
        padding = -self._at % alignment if isinstance(alignment, int) and alignment > 0 else 0
        if ends[-1] < 0 or (starts and max(starts[-1][1] + 1, padding + needed) > ends[-1]):
            raise EOFError
        return Header(metadata, tensors, dict(weights), fills_middle, shapes)

    def general(self) -> dict[str, Any]:
        found = {}
        for _ in range(min(self._unpack("IQQ")[2], 8)):
            if not (key := self._string()).startswith("general."):
                break
            found[key] = self._value(*self._unpack("I"))
        return found

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self._at)
        self._at += struct.calcsize("<" + layout)
        return values

    def _count(self, count: int) -> int:
        """A count of things that take eight bytes or more each, if the file has room for them."""
        if count > min((len(self._data) - self._at) // 8, 2**22):
            raise EOFError
        return count

    def _string(self) -> str:
        text: bytes = self._unpack(f"{self._unpack('Q')[0]}s")[0]
        return text.decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._unpack(_NUMBERS[kind])[0]
        kind, count = self._unpack("IQ")
        if kind == _STRING:
            length_at, data, at = struct.Struct("<Q").unpack_from, self._data, self._at
            for _ in range(self._count(count)):
                at += 8 + length_at(data, at)[0]
            self._at = at
        elif count <= _LONGEST_KEPT_ARRAY:
            return list(self._unpack(f"{count}{_NUMBERS[kind]}"))
        else:
            self._at += count * struct.calcsize(_NUMBERS[kind])
        return None
