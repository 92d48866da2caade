"""Images to placeholder tokens when a job arrives, and to embeddings during its prefill."""

import hashlib
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Media
from cortexlite.worker.cancellation import check_cancelled
from cortexlite.worker.input.media import MediaTokens, read_file, rows_cache
from cortexlite.worker.llama.context import MediaRows
from cortexlite.worker.llama.projector import Extent, Projector, Split

_PIXEL_CACHE_BYTES = 2**28


class _Layout(NamedTuple):
    size: tuple[int, int]  # that the image is scaled to
    parts: list[list[int] | Extent]  # runs of text tokens, and the slices between them
    name: str  # a digest of its pixels, since another release may decode a file differently


class ImageEncoder:
    def __init__(self, projector: Callable[[], Projector]) -> None:
        self._projector = projector
        self._lock = threading.Lock()
        # The caches are keyed by the digest of an image's file. The lock guards the first two.
        self._layouts: LRUCache[str, _Layout] = LRUCache(4 * limits.MEDIA)
        # Decoded on arrival, so that the encoder seldom has to.
        self._pixels: LRUCache[str, bytes] = LRUCache(_PIXEL_CACHE_BYTES, len)
        # Only the thread that encodes uses these two.
        self._encoded = rows_cache()
        self._splits: LRUCache[str, Split] = LRUCache(8)

    def tokenize(self, images: list[Media]) -> list[MediaTokens]:
        # Pillow is slow to import, so this module imports images.py only where it is used.
        from cortexlite.worker.input.images import pixel_count

        files = list(map(read_file, images))
        if sum(map(pixel_count, images, files)) > limits.REQUEST_PIXELS:
            raise InvalidInput(
                f"The images have more than {limits.REQUEST_PIXELS} pixels in all. "
                "Scale them down.",
                images[-1].where,
            )
        return list(map(self._tokenize_image, images, files))

    def _tokenize_image(self, image: Media, file: bytes) -> MediaTokens:
        from cortexlite.worker.input.images import decode

        check_cancelled()
        digest = hashlib.sha256(file).hexdigest()
        with self._lock:
            layout = self._layouts.get(digest)
        if layout is None:
            bitmap = decode(image, file)
            size, parts = self._lay_out(bitmap.size)
            pixels = bitmap.resize(size).tobytes()
            layout = _Layout(size, parts, f"{size}{hashlib.sha256(pixels).hexdigest()}")
            with self._lock:
                self._layouts[digest], self._pixels[digest] = layout, pixels
        encode = partial(self._encode_slice, image, digest, layout)
        return MediaTokens.of(layout.parts, layout.name, encode)

    def _lay_out(self, size: tuple[int, int]) -> tuple[tuple[int, int], list[list[int] | Extent]]:
        """This size, or a smaller one if a slice would not fit in a batch, with its parts."""
        while True:
            parts = self._projector().split(size).layout()
            largest = max(part.cells for part in parts if isinstance(part, Extent))
            if largest <= self._projector().largest_slice:
                return size, parts
            if max(size) == 1:
                raise InvalidInput(f"This model's images take {largest} cells at once: too many.")
            scale = min((self._projector().largest_slice / largest) ** 0.5, 0.97)
            size = max(1, int(size[0] * scale)), max(1, int(size[1] * scale))

    def _encode_slice(self, image: Media, digest: str, layout: _Layout, index: int) -> MediaRows:
        """The embeddings of one slice. The image's pixels are freed after its last slice."""
        from cortexlite.worker.input.images import decode

        if (key := f"{digest}/{index}") not in self._encoded:
            if digest not in self._splits:
                with self._lock:
                    pixels = self._pixels.get(digest)
                if pixels is None:
                    pixels = decode(image, read_file(image)).resize(layout.size).tobytes()
                self._splits[digest] = self._projector().split(layout.size, pixels)
            self._encoded[key] = self._projector().encode(self._splits[digest], index)
            if not any(isinstance(part, Extent) for part in layout.parts[index + 1 :]):
                del self._splits[digest]
                with self._lock:
                    self._pixels.pop(digest, None)
        return self._encoded[key]
