"""The largest image of each kind that the limits allow takes a worker less than 500 MB."""

import math
from pathlib import Path

import pytest

from cortexlite.ipc import limits
from tests.kit import tiny
from tests.kit.images import blank_png, parts, plain, saved
from tests.kit.server import Running, user


def square(bytes_per_pixel, file_bytes=0):
    """Nearly the largest size that is allowed at this cost."""
    pixels = (0.99 * limits.IMAGE_MEMORY - 5 * file_bytes) / bytes_per_pixel
    return (math.isqrt(int(min(pixels, limits.IMAGE_PIXELS))),) * 2


def padded(file):
    return file + bytes(limits.MEDIA_BYTES - 4 - len(file))


def jpeg(size, mode="RGB", **options):
    return saved(plain(0, size, mode), "JPEG", quality=1, **options)


LARGEST = {
    "PNG": lambda: blank_png(*square(4.1)),
    "PNG of 16 bits with alpha": lambda: blank_png(*square(4.2), depth=16, colour_type=6),
    "PNG of 16-bit grey": lambda: blank_png(*square(2), depth=16, colour_type=0),
    "widest PNG": lambda: blank_png(limits.IMAGE_SIDE, 1450, colour_type=6),
    "tallest PNG": lambda: blank_png(1450, limits.IMAGE_SIDE, colour_type=6),
    "heaviest PNG": lambda: padded(blank_png(*square(4, limits.MEDIA_BYTES))),
    "JPEG": lambda: jpeg(square(1)),
    "heaviest JPEG that is decoded whole": lambda: padded(jpeg((6143, 6143))),
    "progressive JPEG": lambda: jpeg(square(7.1), progressive=True, subsampling=0),
    "progressive CMYK": lambda: jpeg(square(9.1), "CMYK", progressive=True, subsampling=0),
    "WebP": lambda: saved(plain(0, square(16), "RGBA"), "WEBP", method=0),
    "lossless WebP": lambda: saved(plain(0, square(16)), "WEBP", lossless=True, method=0),
    "GIF": lambda: saved(plain(0, square(2), "P"), "GIF", transparency=0, disposal=2),
}


def megabytes(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


@pytest.mark.parametrize("kind", LARGEST)
def test_no_image_takes_500_mb(kind, tmp_path):
    def look(picture):
        messages = user(parts(picture, "?"))
        server.ask("chat/completions", model=model.stem, messages=messages, max_tokens=1)

    with Running(model := tiny.seeing(tmp_path / "seeing")) as server:
        look(plain("red"))
        before = megabytes(worker := server.worker(model.stem), "VmRSS")
        look(LARGEST[kind]())
        taken = megabytes(worker, "VmHWM") - before
    print(f"{kind}: {taken:.0f} MB")
    assert taken < 500
