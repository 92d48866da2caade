"""An image in a request to its pixels, with limits on its size."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import Image as Pillow
from PIL import ImageOps, UnidentifiedImageError

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput, format_size
from cortexlite.ipc.jobs import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/_\s-]*+=*+\s*")
_LONGEST_SIDE = 4096  # no projector takes more
_MAX_ASPECT_RATIO = 64  # a thinner strip is padded, or a projector would scale it to nothing

Pillow.MAX_IMAGE_PIXELS = limits.IMAGE_PIXELS
warnings.simplefilter("error", Pillow.DecompressionBombWarning)  # a GIF can grow as it is read


def read_file(image: Image) -> bytes:
    """The image file's bytes, from a data URL or from bare base64."""
    start = data_url.end() if (data_url := _DATA_URL.match(image.source)) else 0
    if (size := (len(image.source) - start) * 3 // 4) > limits.IMAGE_BYTES:
        raise _refusal(
            image, f"has {format_size(size)}, past the limit of {limits.IMAGE_BYTES} bytes"
        )
    if _BASE64.fullmatch(image.source, start):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(image.source[start:] + "==")
    if data_url:
        raise _refusal(image, "is not valid base64")
    raise _refusal(
        image,
        "is not image data. The server fetches no URL and opens no file: send a data URL, such "
        "as 'data:image/png;base64,...'",
    )


def pixel_count(image: Image, file: bytes) -> int:
    """Read from the file's header, without decoding it."""
    with _reading(image):
        width, height = Pillow.open(io.BytesIO(file), formats=_FORMATS).size
    return width * height


def decode(image: Image, file: bytes) -> Pillow.Image:
    """The image upright and in RGB, on white. An animation gives its first frame."""
    with _reading(image):
        bitmap: Pillow.Image = Pillow.open(io.BytesIO(file), formats=_FORMATS)
        if bitmap.mode.startswith("I"):  # 16-bit grey, which converting would clip
            bitmap = bitmap.convert("I").point(lambda value: value / 256)
        if bitmap.has_transparency_data or bitmap.mode != "RGB":
            bitmap = bitmap.convert("RGBA" if bitmap.has_transparency_data else "RGB")
        bitmap.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), reducing_gap=1.0)
        bitmap = ImageOps.exif_transpose(bitmap)
    least = max(bitmap.size) // _MAX_ASPECT_RATIO
    page = Pillow.new("RGB", (max(bitmap.width, least), max(bitmap.height, least)), "white")
    page.paste(bitmap, mask=bitmap if bitmap.mode == "RGBA" else None)
    return page


@contextmanager
def _reading(image: Image) -> Iterator[None]:
    try:
        yield
    except (Pillow.DecompressionBombWarning, Pillow.DecompressionBombError):
        raise _refusal(
            image, f"has more than {limits.IMAGE_PIXELS} pixels. Scale it down"
        ) from None
    except UnidentifiedImageError:
        raise _refusal(image, "is damaged, or is not a PNG, JPEG, WebP or GIF image") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise _refusal(image, f"is a damaged image: {str(error)[:200]}") from None


def _refusal(image: Image, problem: str) -> InvalidInput:
    return InvalidInput(f"'{image.where}' {problem}.", image.where, "invalid_image")
