"""A model's projector, with the encoders of the images and the audio that it takes."""

import threading
from collections.abc import Callable

from cortexlite.ipc.jobs import Media
from cortexlite.worker.input.audio_encoder import AudioEncoder
from cortexlite.worker.input.image_encoder import ImageEncoder
from cortexlite.worker.input.media import MediaTokens
from cortexlite.worker.llama.projector import Projector


class MediaEncoder:
    def __init__(self, open_projector: Callable[[], Projector]) -> None:
        """The projector is loaded at its first use, so that text alone does not pay for it."""
        self._open = open_projector
        self._projector: Projector | None = None
        self._lock = threading.Lock()
        self._images, self._audio = ImageEncoder(self.projector), AudioEncoder(self.projector)

    def projector(self) -> Projector:
        with self._lock:
            self._projector = self._projector or self._open()
            return self._projector

    def tokenize(self, media: list[Media]) -> list[MediaTokens]:
        images = iter(self._images.tokenize([one for one in media if one.kind == "image"]))
        clips = iter(self._audio.tokenize([one for one in media if one.kind == "audio"]))
        return [next(images if one.kind == "image" else clips) for one in media]
