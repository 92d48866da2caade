"""Pictures that the tests draw."""

import base64
import io
import struct
import zlib

from PIL import Image, ImageDraw, ImageFont


def plain(colour, size=(112, 84), mode="RGB"):
    return Image.new(mode, size, colour)


def word(text, colour="white", size=(512, 128)):
    picture = plain(colour, size)
    centre, font = (size[0] / 2, size[1] / 2), ImageFont.load_default(size[1] // 2)
    ImageDraw.Draw(picture).text(centre, text, "black", font, "mm")
    return picture


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chunk(kind, data):
    """One of a PNG's."""
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def blank_png(width, height, depth=8, colour_type=2):
    """A black one. Pillow would need all its pixels in memory."""
    channels = {0: 1, 2: 3, 4: 2, 6: 4}[colour_type]
    rows, packer = bytes(1 + width * channels * depth // 8), zlib.compressobj(1)
    data = b"".join(packer.compress(rows) for _ in range(height)) + packer.flush()
    return png_of(width, height, data, depth, colour_type)


def png_of(width, height, data=b"", depth=8, colour_type=2):
    """Without `data`, it only claims that size."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    )


def encoded(picture):
    return base64.b64encode(picture if isinstance(picture, bytes) else saved(picture)).decode()


def url(picture):
    return picture if isinstance(picture, str) else f"data:image/png;base64,{encoded(picture)}"


def parts(*given):
    """Chat's parts, for pictures and, last, a text."""
    images = [{"type": "image_url", "image_url": {"url": url(picture)}} for picture in given[:-1]]
    return [*images, {"type": "text", "text": given[-1]}]
