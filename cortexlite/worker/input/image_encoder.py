"""Images to placeholder tokens when a job arrives, and to embeddings during its prefill."""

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

_PLACEHOLDER = 0  # the token id that stands in each of an image's cells
_CACHE_BYTES = 2**28


class ImageTokens(NamedTuple):
    """One image's part of a prompt. A slice's `start` counts from the first of these tokens."""

    tokens: list[int]
    slices: list[Slice]


class _Layout(NamedTuple):
    size: tuple[int, int]  # that the image is scaled to
    parts: list[list[int] | Extent]  # runs of text tokens, and the slices between them
    name: str  # a digest of its pixels, since another release may decode a file differently


class ImageEncoder:
    def __init__(self, open_projector: Callable[[], Projector]) -> None:
        """The projector is loaded for the first image, so that text alone does not pay for it."""
        self._open = open_projector
        self._projector: Projector | None = None
        self._lock = threading.Lock()
        # The caches are keyed by the digest of an image's file. The lock guards the first two.
        self._layouts: LRUCache[str, _Layout] = LRUCache(4 * limits.IMAGES)
        # Decoded on arrival, so that the encoder seldom has to.
        self._pixels: LRUCache[str, bytes] = LRUCache(_CACHE_BYTES, len)
        # Only the thread that encodes uses these two.
        self._encoded: LRUCache[str, ImageRows] = LRUCache(
            _CACHE_BYTES, lambda rows: min(rows.embeddings.nbytes, _CACHE_BYTES)
        )
        self._splits: LRUCache[str, Split] = LRUCache(8)

    @property
    def projector(self) -> Projector:
        with self._lock:
            self._projector = self._projector or self._open()
            return self._projector

    def tokenize(self, images: list[Image]) -> list[ImageTokens]:
        # Pillow is slow to import, so this module imports images.py only where it is used.
        from cortexlite.worker.input.images import pixel_count, read_file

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
        digest, result = hashlib.sha256(file).hexdigest(), ImageTokens([], [])
        with self._lock:
            layout = self._layouts.get(digest)
        if layout is None:
            bitmap = decode(image, file)
            size, parts = self._lay_out(bitmap.size)
            pixels = bitmap.resize(size).tobytes()
            layout = _Layout(size, parts, f"{size}{hashlib.sha256(pixels).hexdigest()}")
            with self._lock:
                self._layouts[digest], self._pixels[digest] = layout, pixels
        for index, part in enumerate(layout.parts):
            if isinstance(part, Extent):
                rows = partial(self._encode_slice, image, digest, layout, index)
                name = f"{layout.name}/{index}"
                result.slices.append(Slice(len(result.tokens), *part, name, rows))
                result.tokens.extend([_PLACEHOLDER] * part.cells)
            else:
                result.tokens.extend(part)
        return result

    def _lay_out(self, size: tuple[int, int]) -> tuple[tuple[int, int], list[list[int] | Extent]]:
        """This size, or a smaller one if a slice would not fit in a batch, with its parts."""
        while True:
            parts = self.projector.split(size).layout()
            largest = max(part.cells for part in parts if isinstance(part, Extent))
            if largest <= self.projector.largest_slice:
                return size, parts
            if max(size) == 1:
                raise InvalidInput(f"This model's images take {largest} cells at once: too many.")
            scale = min((self.projector.largest_slice / largest) ** 0.5, 0.97)
            size = max(1, int(size[0] * scale)), max(1, int(size[1] * scale))

    def _encode_slice(self, image: Image, digest: str, layout: _Layout, index: int) -> ImageRows:
        """The embeddings of one slice. The image's pixels are freed after its last slice."""
        from cortexlite.worker.input.images import decode, read_file

        if (key := f"{digest}/{index}") not in self._encoded:
            if digest not in self._splits:
                with self._lock:
                    pixels = self._pixels.get(digest)
                if pixels is None:
                    pixels = decode(image, read_file(image)).resize(layout.size).tobytes()
                self._splits[digest] = self.projector.split(layout.size, pixels)
            self._encoded[key] = self.projector.encode(self._splits[digest], index)
            if not any(isinstance(part, Extent) for part in layout.parts[index + 1 :]):
                del self._splits[digest]
                with self._lock:
                    self._pixels.pop(digest, None)
        return self._encoded[key]
