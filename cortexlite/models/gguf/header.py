"""Reads a GGUF file's header, and caches it until the file changes.

We parse it ourselves, since the gguf package takes seconds over a large vocabulary, and listing
models must be instant.
"""

import math
import mmap
import re
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from cortexlite.ipc.errors import Unservable
from cortexlite.ipc.jobs import Sampling
from cortexlite.ipc.loading import Task

# GGUF's value types. Each type of number has its `struct` code.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT_ARRAY = 1024  # enough for a value for each layer
_RANK_POOLING, _UNSPECIFIED_POOLING = 4, 2**32 - 1
_MAX_DIMENSIONS = 4
# The bits that a weight takes, by ggml's number for its type.
BITS = {
    0: 32,  # F32
    1: 16,  # F16
    2: 4.5,  # Q4_0
    3: 5,  # Q4_1
    6: 5.5,  # Q5_0
    7: 6,  # Q5_1
    8: 8.5,  # Q8_0
    10: 2.625,  # Q2_K
    11: 3.4375,  # Q3_K
    12: 4.5,  # Q4_K
    13: 5.5,  # Q5_K
    14: 6.5625,  # Q6_K
    16: 2.0625,  # IQ2_XXS
    17: 2.3125,  # IQ2_XS
    18: 3.0625,  # IQ3_XXS
    19: 1.5625,  # IQ1_S
    20: 4.5,  # IQ4_NL
    21: 3.4375,  # IQ3_S
    22: 2.5625,  # IQ2_S
    23: 4.25,  # IQ4_XS
    26: 32,  # I32
    29: 1.75,  # IQ1_M
    30: 16,  # BF16
    34: 1.6875,  # TQ1_0
    35: 2.0625,  # TQ2_0
    39: 4.25,  # MXFP4
}
_DOWNLOAD_AGAIN = "Download it again."
_FIM_TOKEN = re.compile(r"<(?:\|?fim[_-]prefix|｜fim▁begin|PRE>|\|code_prefix)".encode())
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


class Damaged(Unservable):
    """A file that is not a whole GGUF. `problem` is the message without its advice."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}" if advice else problem)
        self.problem = problem


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # an array of strings, or a long one of numbers, is None
    tensors: dict[str, int]  # their sizes in bytes
    weights: dict[int, int]  # how many have each ggml type
    fills_middle: bool  # it has fill-in-the-middle tokens
    shapes: dict[str, tuple[int, ...]]  # with the length of a row first
    types: dict[str, int] = field(default_factory=dict)  # each tensor's ggml type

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
        pooling = self.number("pooling_type")
        pools = pooling > 0 and pooling != _UNSPECIFIED_POOLING
        causal = self.number("attention.causal", default=True)
        has_head = not self.tensors.keys().isdisjoint(("cls.weight", "cls.output.weight"))
        if pooling == _RANK_POOLING or (has_head and not causal and not pools):
            return "rerank"
        return "embedding" if pools or not causal else "generation"

    @property
    def layers(self) -> int:
        """As llama.cpp counts them for offloading: the output layer too."""
        return self.number("block_count") + 1

    @property
    def quantisation(self) -> str:
        from gguf import LlamaFileType

        names: dict[Any, str] = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
        file_type = self.metadata.get("general.file_type")
        return names.get(file_type, "unknown") if isinstance(file_type, int) else "unknown"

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


def read_header(path: Path, *, general_only: bool = False) -> Header:
    """With `general_only`, read just the `general.*` entries that open the file.

    That does not walk the vocabulary, and it works on a file that is cut short.
    """
    try:
        status = path.stat()
        return _read(path, status.st_size, status.st_mtime_ns, general_only)
    except OSError as error:
        raise Unservable(f"{path} cannot be read: {error.strerror}.") from None


def whole_metadata(path: Path) -> dict[str, Any]:
    """A file's metadata with its long arrays, such as the vocabulary. It is not cached."""
    read_header(path)  # raises if the file is damaged
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Parser(data, long_arrays=True).header(path, general_only=False).metadata


def role_of(path: Path) -> Literal["model", "projector", "adapter"]:
    """What a file is for. One that cannot be read counts as a model, whose load then says why."""
    with suppress(Unservable):
        header = read_header(path, general_only=True)
        if header.architecture == "clip":
            return "projector"
        if header.metadata.get("general.type") == "adapter":
            return "adapter"
    return "model"


@lru_cache(maxsize=8192)  # 4096 files, each read both ways
def _read(path: Path, size: int, _modified: int, general_only: bool) -> Header:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise Damaged(
                f"{path} is not a GGUF file: it does not start with 'GGUF'.", _DOWNLOAD_AGAIN
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Parser(data).header(path, general_only)
            except (struct.error, EOFError, OverflowError):
                raise Damaged(f"{path} is cut short, at {size} bytes.", _DOWNLOAD_AGAIN) from None
            except KeyError:
                raise Damaged(f"{path} has a damaged header.", _DOWNLOAD_AGAIN) from None


class _Parser:
    """It raises KeyError on a value that GGUF does not allow, and EOFError past the file's end."""

    def __init__(self, data: mmap.mmap, *, long_arrays: bool = False) -> None:
        self._long_arrays = long_arrays
        self._data = data
        self._at = len(b"GGUF")

    def header(self, path: Path, general_only: bool) -> Header:
        version, tensor_count, entries = self._unpack("IQQ")
        if version not in (2, 3):
            raise Unservable(f"{path} is GGUF version {version}, and only 2 and 3 can be read.")

        metadata: dict[str, Any] = {}
        fills_middle = False
        for _ in range(self._count(entries)):
            key, start = self._string(), self._at
            if general_only and not key.startswith("general."):
                return Header(metadata, tensors={}, weights={}, fills_middle=False, shapes={})
            metadata[key] = self._value()
            if key.endswith((".fim_pre_token_id", ".prefix_token_id")) or (
                key == "tokenizer.ggml.tokens" and _FIM_TOKEN.search(self._data, start, self._at)
            ):
                fills_middle = True

        offsets, shapes, types, needed_bytes = {}, {}, {}, 0
        weights: Counter[int] = Counter()
        for _ in range(self._count(tensor_count)):
            name = self._string()
            (dimensions,) = self._unpack("I")
            if dimensions > _MAX_DIMENSIONS:
                raise KeyError(dimensions)
            *shape, kind, offsets[name] = self._unpack(f"{dimensions}QIQ")
            weights[kind] += math.prod(shape)
            shapes[name], types[name] = tuple(shape), kind
            size = int(math.prod(shape) * BITS.get(kind, 0) // 8)
            needed_bytes = max(needed_bytes, offsets[name] + size)

        data_bytes = len(self._data) - self._at
        alignment = metadata.get("general.alignment", 32)
        padding = -self._at % alignment if isinstance(alignment, int) and alignment > 0 else 0
        # A type that `BITS` lacks has no known size, but its tensor must start inside the file.
        if data_bytes < 0 or (
            offsets and (padding + needed_bytes > data_bytes or max(offsets.values()) >= data_bytes)
        ):
            raise EOFError
        # A tensor's size is the distance to the next one, which holds for unknown types too.
        starts = sorted(offsets.items(), key=lambda item: item[1])
        ends = [*(start for _, start in starts[1:]), data_bytes]
        tensors = {name: end - start for (name, start), end in zip(starts, ends, strict=False)}
        return Header(metadata, tensors, dict(weights), fills_middle, shapes, types)

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self._at)
        self._at += struct.calcsize("<" + layout)
        return values

    def _count(self, count: int) -> int:
        """Check a count of items against the bytes left. Each takes at least eight."""
        if count > min((len(self._data) - self._at) // 8, 2**22):
            raise EOFError
        return count

    def _string(self) -> str:
        text: bytes = self._unpack(f"{self._unpack('Q')[0]}s")[0]
        return text.decode(errors="replace")

    def _value(self) -> Any:
        (kind,) = self._unpack("I")
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._unpack(_NUMBERS[kind])[0]
        kind, count = self._unpack("IQ")
        if kind == _STRING and self._long_arrays:
            return [self._string() for _ in range(self._count(count))]
        if kind == _STRING:
            # This loop skips a whole vocabulary, so it uses only local names.
            length_at, data, at = struct.Struct("<Q").unpack_from, self._data, self._at
            for _ in range(self._count(count)):
                at += 8 + length_at(data, at)[0]
            self._at = at
        elif count <= _LONGEST_KEPT_ARRAY or self._long_arrays:
            return list(self._unpack(f"{count}{_NUMBERS[kind]}"))
        else:
            self._at += count * struct.calcsize(_NUMBERS[kind])
        return None
