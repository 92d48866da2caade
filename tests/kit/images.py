"""Pictures that the tests draw."""

import base64
import io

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


def encoded(picture):
    return base64.b64encode(picture if isinstance(picture, bytes) else saved(picture)).decode()


def url(picture):
    return picture if isinstance(picture, str) else f"data:image/png;base64,{encoded(picture)}"


def parts(*given):
    """Chat's parts, for pictures and, last, a text."""
    images = [{"type": "image_url", "image_url": {"url": url(picture)}} for picture in given[:-1]]
    return [*images, {"type": "text", "text": given[-1]}]
