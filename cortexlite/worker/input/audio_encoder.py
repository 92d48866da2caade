"""Audio clips to placeholder tokens when a job arrives, and to embeddings during its prefill."""

import hashlib
import re
import threading
from collections.abc import Callable
from functools import partial

from cachetools import LRUCache

from cortexlite.ipc import limits
from cortexlite.ipc.jobs import Media
from cortexlite.worker.cancellation import check_cancelled
from cortexlite.worker.input.media import MediaTokens, read_file, refusal, rows_cache
from cortexlite.worker.llama.context import MediaRows
from cortexlite.worker.llama.projector import Extent, Projector, Split

# WAV, FLAC, and MP3 with and without tags. mtmd would try any other file as an image or a video.
_KNOWN_START = re.compile(rb"RIFF....WAVE|fLaC|ID3|\xff[\xe0-\xff]", re.DOTALL)
_UNREADABLE = "is damaged, or is not WAV, MP3 or FLAC audio"
_SHORTEST_SECONDS = 0.1
# Cells. Some encoders attend over a whole clip, in memory that grows with its square.
_LARGEST_SLICE = 4096


class AudioEncoder:
    def __init__(self, projector: Callable[[], Projector]) -> None:
        self._projector = projector
        self._lock = threading.Lock()
        # The caches are keyed by the digest of a clip's file. The lock guards the first two.
        self._layouts: LRUCache[str, list[list[int] | Extent]] = LRUCache(4 * limits.MEDIA)
        # Spectrograms, which take 3 MB for each minute. One that is dropped is made again.
        self._splits: LRUCache[str, Split] = LRUCache(4)
        self._encoded = rows_cache()

    def tokenize(self, clips: list[Media]) -> list[MediaTokens]:
        files, total = list(map(read_file, clips)), 0.0
        for clip, file in zip(clips, files, strict=True):
            total += self._seconds(clip, file)
            if total > limits.AUDIO_SECONDS:
                raise refusal(
                    clip,
                    f"brings the request's audio to {total:.0f} seconds, past the limit of "
                    f"{limits.AUDIO_SECONDS}. Send it in parts",
                )
        return list(map(self._tokenize_clip, clips, files))

    def _seconds(self, clip: Media, file: bytes) -> float:
        check_cancelled()
        is_known = len(file) >= 12 and _KNOWN_START.match(file)
        if (seconds := self._projector().audio_seconds(file) if is_known else None) is None:
            raise refusal(clip, _UNREADABLE)
        if seconds <= 0:
            raise refusal(clip, "is empty, or does not state its length. Save it to a file again")
        if round(seconds, 3) < _SHORTEST_SECONDS:
            raise refusal(clip, f"is shorter than {_SHORTEST_SECONDS} seconds")
        return seconds

    def _tokenize_clip(self, clip: Media, file: bytes) -> MediaTokens:
        check_cancelled()
        digest = hashlib.sha256(file).hexdigest()
        with self._lock:
            parts = self._layouts.get(digest)
        if parts is None:
            parts = self._split(clip, digest).layout()
            with self._lock:
                self._layouts[digest] = parts
        if any(isinstance(part, Extent) and part.cells > _LARGEST_SLICE for part in parts):
            raise refusal(clip, "is too long for this model to hear at once. Send it in parts")
        return MediaTokens.of(parts, f"audio {digest}", partial(self._encode_slice, clip, digest))

    def _split(self, clip: Media, digest: str) -> Split:
        with self._lock:
            split = self._splits.get(digest)
        if split is None:
            if (split := self._projector().split_audio(read_file(clip))) is None:
                raise refusal(clip, _UNREADABLE)
            with self._lock:
                self._splits[digest] = split
        return split

    def _encode_slice(self, clip: Media, digest: str, index: int) -> MediaRows:
        if (key := f"{digest}/{index}") not in self._encoded:
            self._encoded[key] = self._projector().encode(self._split(clip, digest), index)
        return self._encoded[key]
