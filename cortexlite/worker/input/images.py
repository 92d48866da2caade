"""An image in a request to its pixels, with limits on its size."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as Pillow
from PIL.JpegImagePlugin import JpegImageFile

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput, NoSpace, format_size
from cortexlite.ipc.jobs import Media
from cortexlite.worker.cancellation import check_cancelled
from cortexlite.worker.input.image_metadata import Stripped, TooManyParts, strip_metadata
from cortexlite.worker.input.media import refusal

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_LONGEST_SIDE, _MOST_PIXELS = 4096, 4096 * 3072  # no projector takes more
_MAX_ASPECT_RATIO = 64  # a thinner strip is padded, or a projector would scale it to nothing
_SHORTEST_DRAFT = 3072  # a JPEG's longest side, if it is scaled down as it is decoded
_BAND_PIXELS = 2**18
_FILE_COPIES = 5  # as base64 in the order and in the job, decoded, and without its metadata
_EXIF_BYTES = 2**16  # all that a JPEG's segment can hold. The orientation comes early.
_WHITE_16_BITS = 2**16 - 1
_UPRIGHT = {  # by EXIF's orientation
    2: Pillow.Transpose.FLIP_LEFT_RIGHT,
    3: Pillow.Transpose.ROTATE_180,
    4: Pillow.Transpose.FLIP_TOP_BOTTOM,
    5: Pillow.Transpose.TRANSPOSE,
    6: Pillow.Transpose.ROTATE_270,
    7: Pillow.Transpose.TRANSVERSE,
    8: Pillow.Transpose.ROTATE_90,
}

Pillow.MAX_IMAGE_PIXELS = limits.IMAGE_PIXELS
warnings.simplefilter("error", Pillow.DecompressionBombWarning)  # a GIF can grow as it is read


def pixel_count(image: Media, file: bytes) -> int:
    """Read from the file's header, without decoding it."""
    with _reading(image):
        width, height = Pillow.open(io.BytesIO(strip_metadata(file).file), formats=_FORMATS).size
    return width * height


def decode(image: Media, file: bytes) -> Pillow.Image:
    """The image upright and in RGB, on white. An animation gives its first frame."""
    with _reading(image):
        bitmap, exif = _read_scaled(image, file)
    if (turn := _upright_turn(file, exif)) is not None:
        bitmap = bitmap.transpose(turn)
    if min(bitmap.size) >= (least := max(bitmap.size) // _MAX_ASPECT_RATIO):
        return bitmap
    page = Pillow.new("RGB", (max(bitmap.width, least), max(bitmap.height, least)), "white")
    page.paste(bitmap)
    return page


def _read_scaled(image: Media, file: bytes) -> tuple[Pillow.Image, bytes | None]:
    """The picture and its EXIF block. Its pixels at full size are freed on return."""
    stripped = strip_metadata(file)
    source = Pillow.open(io.BytesIO(stripped.file), formats=_FORMATS)
    described = f"is {source.width} by {source.height} pixels"
    if max(source.size) > limits.IMAGE_SIDE:
        raise refusal(image, f"{described}, and a side may have {limits.IMAGE_SIDE}. Crop it")
    needed = _FILE_COPIES * len(file) + _coefficient_bytes(source, stripped)
    source.draft(None, _within(source.size, _SHORTEST_DRAFT))  # a JPEG decodes to a half or less
    needed += source.width * source.height * _bytes_per_pixel(source)
    if needed > limits.IMAGE_MEMORY:
        raise refusal(
            image,
            f"{described}, and reading it would take {format_size(needed)}, past the limit of "
            f"{format_size(limits.IMAGE_MEMORY)}. Scale it down",
        )
    return _scaled(source), stripped.exif or source.info.get("exif")


def _coefficient_bytes(source: Pillow.Image, stripped: Stripped) -> int:
    """libjpeg keeps every coefficient, at full size, of a picture that comes in several scans."""
    if not isinstance(source, JpegImageFile):
        return 0
    if not source.info.get("progressive") and stripped.first_scan == source.layers:
        return 0
    samples = [across * down for _, across, down, _ in source.layer]
    return 2 * source.width * source.height * sum(samples) // max(samples)


def _bytes_per_pixel(source: Pillow.Image) -> int:
    if source.format == "WEBP":
        return 16  # libwebp has two canvases, and Pillow copies the result twice
    if source.format == "GIF":
        return 2  # the frame, and the background that follows it
    return {"1": 1, "L": 1, "P": 1, "I;16": 2}.get(source.mode, 4)


def _within(size: tuple[int, int], side: int) -> tuple[int, int]:
    scale = min(side / max(size), math.sqrt(_MOST_PIXELS / math.prod(size)), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _scaled(source: Pillow.Image) -> Pillow.Image:
    """In RGB, within `_LONGEST_SIDE`. It goes band by band, so that no step copies all of it."""
    result = Pillow.new("RGB", _within(source.size, _LONGEST_SIDE))
    scale = source.height / result.height
    reach = 2 * scale  # of the bicubic filter
    rows = math.ceil(_BAND_PIXELS / source.width / scale)
    for first in range(0, result.height, rows):
        check_cancelled()
        last = min(first + rows, result.height)
        start, end = first * scale, min(last * scale, source.height)
        top, bottom = max(int(start - reach), 0), min(math.ceil(end + reach), source.height)
        band = _on_white(source.crop((0, top, source.width, bottom)))
        box = 0, start - top, source.width, end - top
        result.paste(band.resize((result.width, last - first), box=box), (0, first))
    return result


def _on_white(band: Pillow.Image) -> Pillow.Image:
    if band.mode.startswith("I"):  # 16-bit grey, which converting would clip
        levels = np.asarray(band)
        if (clear := band.info.get("transparency")) is not None:
            levels = np.where(levels == clear, _WHITE_16_BITS, levels)
        return Pillow.fromarray((levels >> 8).astype(np.uint8)).convert("RGB")
    if not band.has_transparency_data:
        return band.convert("RGB")
    page, layer = Pillow.new("RGB", band.size, "white"), band.convert("RGBA")
    page.paste(layer, mask=layer)
    return page


def _upright_turn(file: bytes, exif: bytes | None) -> Pillow.Transpose | None:
    """None if the picture is upright, or if its orientation cannot be read."""
    with suppress(Exception):  # Pillow's parsers raise many kinds
        if exif:
            tags = Pillow.Exif()
            tags.load(exif[:_EXIF_BYTES])
        else:  # it may be in XMP, or in a text chunk. A PNG's own getexif would decode its pixels.
            tags = Pillow.Image.getexif(Pillow.open(io.BytesIO(file), formats=_FORMATS))
        return _UPRIGHT[tags[ExifTags.Base.Orientation]]
    return None


@contextmanager
def _reading(image: Media) -> Iterator[None]:
    try:
        yield
    except (Pillow.DecompressionBombWarning, Pillow.DecompressionBombError):
        raise refusal(image, f"has more than {limits.IMAGE_PIXELS} pixels. Scale it down") from None
    except TooManyParts:
        raise refusal(image, "has more chunks than any encoder writes. Save it again") from None
    except MemoryError:
        raise NoSpace(f"There is too little memory to read '{image.where}'.", image.where) from None
    except InvalidInput:
        raise
    except UnidentifiedImageError:
        raise refusal(image, "is damaged, or is not a PNG, JPEG, WebP or GIF image") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise refusal(image, f"is a damaged image: {str(error)[:200]}") from None
