"""Images in a prompt: counted when a job arrives, and encoded once, when a step needs them."""

import hashlib
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Image
from cortexlite.worker.cancellation import check_cancelled
from cortexlite.worker.engine.kv.keys import Slice
from cortexlite.worker.llama.context import ImageRows
from cortexlite.worker.llama.projector import Extent, Projector, Split

FILLER = 0
"""The token id that stands for an image's cell."""
_KEPT_BYTES = 2**28


class ImageTokens(NamedTuple):
    """What stands for one image in a prompt. Its slices' starts count from its own."""

    tokens: list[int]
    slices: list[Slice]


class _Layout(NamedTuple):
    size: tuple[int, int]
    parts: list[list[int] | Extent]


class ImageEncoder:
    def __init__(self, open_projector: Callable[[], Projector]) -> None:
        """The projector is loaded for the first image, so that text alone does not pay for it."""
        self._open = open_projector
        self._projector: Projector | None = None
        self._lock = threading.Lock()
        self._layouts: LRUCache[str, _Layout] = LRUCache(4 * limits.IMAGES)
        # Decoded on arrival, so that the step loop seldom has to.
        self._pixels: LRUCache[str, bytes] = LRUCache(_KEPT_BYTES, len)
        # The step loop's own.
        self._encoded: LRUCache[str, ImageRows] = LRUCache(
            _KEPT_BYTES, lambda rows: min(rows.embeddings.nbytes, _KEPT_BYTES)
        )
        self._splits: LRUCache[str, Split] = LRUCache(8)

    @property
    def projector(self) -> Projector:
        with self._lock:
            self._projector = self._projector or self._open()
            return self._projector

    def tokenize(self, images: list[Image]) -> list[ImageTokens]:
        from cortexlite.worker.input.images import (  # Pillow is slow to import
            pixel_count,
            read_file,
        )

        files = list(map(read_file, images))
        if sum(map(pixel_count, images, files)) > limits.REQUEST_PIXELS:
            raise InvalidInput(
                f"The images have more than {limits.REQUEST_PIXELS} pixels in all. "
                "Scale them down.",
                images[-1].where,
            )
        return list(map(self._tokenize_image, images, files))

    def _tokenize_image(self, image: Image, file: bytes) -> ImageTokens:
        from cortexlite.worker.input.images import decode

        check_cancelled()
        name, seen = hashlib.sha256(file).hexdigest(), ImageTokens([], [])
        with self._lock:
            layout = self._layouts.get(name)
        if layout is None:
            bitmap = decode(image, file)
            layout = self._lay_out(bitmap.size)
            pixels = bitmap.resize(layout.size).tobytes()
            with self._lock:
                self._layouts[name], self._pixels[name] = layout, pixels
        for index, part in enumerate(layout.parts):
            if isinstance(part, Extent):
                rows = partial(self._encode_slice, image, name, layout, index)
                seen.slices.append(Slice(len(seen.tokens), *part, f"{name}/{index}", rows))
            seen.tokens.extend([FILLER] * part.cells if isinstance(part, Extent) else part)
        return seen

    def _lay_out(self, size: tuple[int, int]) -> _Layout:
        """At this size, or the largest below it whose slices each fit a batch."""
        while True:
            parts = self.projector.split(size).layout()
            largest = max(part.cells for part in parts if isinstance(part, Extent))
            if largest <= self.projector.largest_slice:
                return _Layout(size, parts)
            if max(size) == 1:
                raise InvalidInput(f"This model's images take {largest} cells at once: too many.")
            scale = min((self.projector.largest_slice / largest) ** 0.5, 0.97)
            size = max(1, int(size[0] * scale)), max(1, int(size[1] * scale))

    def _encode_slice(self, image: Image, name: str, layout: _Layout, index: int) -> ImageRows:
        from cortexlite.worker.input.images import decode, read_file

        if (key := f"{name}/{index}") not in self._encoded:
            if name not in self._splits:
                with self._lock:
                    pixels = self._pixels.get(name)
                if pixels is None:
                    bitmap = decode(image, read_file(image))
                    pixels = bitmap.resize(layout.size).tobytes()
                self._splits[name] = self.projector.split(layout.size, pixels)
            self._encoded[key] = self.projector.encode(self._splits[name], index)
            if not any(isinstance(part, Extent) for part in layout.parts[index + 1 :]):
                del self._splits[name]
                with self._lock:
                    self._pixels.pop(name, None)
        return self._encoded[key]
