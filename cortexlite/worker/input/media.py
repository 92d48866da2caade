"""What images and audio clips share: their files' bytes, and their place in a prompt."""

import binascii
import re
import string
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput, format_size
from cortexlite.ipc.jobs import Media
from cortexlite.worker.engine.kv.keys import Slice
from cortexlite.worker.llama.context import MediaRows
from cortexlite.worker.llama.projector import Extent

_PLACEHOLDER = 0  # the token id that stands in each of a slice's cells
_ROWS_CACHE_BYTES = 2**28
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_URL_SAFE, _SPACES = bytes.maketrans(b"-_", b"+/"), string.whitespace.encode()
_HOW_TO_SEND = {"image": "a data URL, such as 'data:image/png;base64,...'", "audio": "base64"}


class MediaTokens(NamedTuple):
    """An image's or a clip's part of a prompt. A slice's `start` counts from the first token."""

    tokens: list[int]
    slices: list[Slice]

    @classmethod
    def of(
        cls, parts: list[list[int] | Extent], name: str, encode: Callable[[int], MediaRows]
    ) -> "MediaTokens":
        """`parts` are runs of text tokens and the slices between. `encode` takes one's index."""
        result = cls([], [])
        for index, part in enumerate(parts):
            if isinstance(part, Extent):
                rows = partial(encode, index)
                result.slices.append(Slice(len(result.tokens), *part, f"{name}/{index}", rows))
                result.tokens.extend([_PLACEHOLDER] * part.cells)
            else:
                result.tokens.extend(part)
        return result


def rows_cache() -> LRUCache[str, MediaRows]:
    """For encoded slices. One that is larger than the whole cache is kept alone."""
    return LRUCache(_ROWS_CACHE_BYTES, lambda rows: min(rows.embeddings.nbytes, _ROWS_CACHE_BYTES))


def read_file(media: Media) -> bytes:
    """The file's bytes, from a data URL or from bare base64."""
    start = data_url.end() if (data_url := _DATA_URL.match(media.source)) else 0
    if (size := (len(media.source) - start) * 3 // 4) > limits.MEDIA_BYTES:
        raise refusal(
            media, f"has {format_size(size)}, past the limit of {limits.MEDIA_BYTES} bytes"
        )
    with suppress(ValueError):  # each pass holds the GIL, and so the step loop: there are few
        text = media.source[start:].encode("ascii").translate(_URL_SAFE, _SPACES).rstrip(b"=")
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    if data_url:
        raise refusal(media, "is not valid base64")
    raise refusal(
        media,
        f"is not {media.kind} data. The server fetches no URL and opens no file: send "
        + _HOW_TO_SEND[media.kind],
    )


def refusal(media: Media, problem: str) -> InvalidInput:
    return InvalidInput(f"'{media.where}' {problem}.", media.where, f"invalid_{media.kind}")
