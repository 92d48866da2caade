"""The images that a typed message names by their paths. None is passed over without a word."""

import base64
import io
import os
import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from cortexlite.cli.output import say
from cortexlite.ipc.errors import InvalidInput, did_you_mean

_SENT_AS_THEY_ARE = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif")
_OTHERS = (
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".ico",
    ".ppm",
    ".tga",
    ".heic",
    ".heif",
    ".jxl",
    ".svg",
)
_ENDING = "{1,999}(?:" + "|".join(map(re.escape, (*_SENT_AS_THEY_ARE, *_OTHERS))) + ")"
# Code in backticks, which is only text. Then a path, bare or as a terminal writes a dropped file.
_MENTION = re.compile(
    r"(?s:```.*?```)|`[^`\n]*`"
    rf"|(?<!\w)'(?P<single>[^'\n]{_ENDING})'"
    rf'|"(?P<double>[^"\n]{_ENDING})"'
    rf"|(?<![^\s(\[<])(?![(\[<])(?P<bare>(?:\\ |\S){_ENDING})(?!\.?\w)",
    re.IGNORECASE,
)
_URL = re.compile(r"\w{2,}://")


class Mention(NamedTuple):
    spelling: str  # in the message
    path: str


def mentions(text: str) -> list[Mention]:
    found = []
    for match in _MENTION.finditer(text):
        if path := match["single"] or match["double"] or (match["bare"] or "").replace("\\ ", " "):
            if path.startswith("file://"):
                path = url2pathname(urlsplit(path).path)
            found.append(Mention(match[0], os.path.expanduser(path)))  # noqa: PTH111
    return list(dict.fromkeys(found))


def take_images(text: str, model: str, *, sees: bool) -> tuple[str, list[dict[str, Any]]]:
    """The message without its images' paths, and those images as content parts."""
    parts, notices, attached = [], [], []
    for spelling, path in mentions(text):
        exists = os.path.isfile(path)  # noqa: PTH113  (pathlib raises for a name that is too long)
        if not sees:
            if exists:
                notices.append(f"{model} cannot see images, so only the name of {path} was sent.")
        elif exists:
            parts.append(content_part(Path(path)))
            notices.append(f"Added the image {path}")
            attached.append(spelling)
        elif _URL.match(path):
            notices.append(f"{path} was sent as text. To attach it, download it first.")
        elif re.search(r"[/\\]", path):
            raise InvalidInput(
                f"There is no image {path}, so nothing was sent.{_nearest(Path(path))} Put a path "
                "with spaces in quotes, or one that is only text in `backticks`."
            )
        else:
            notices.append(f"There is no file {path} here, so only its name was sent.")
    for notice in notices:
        say(notice)
    for spelling in sorted(attached, key=len, reverse=True):  # a.png is also the end of b/a.png
        text = text.replace(spelling, "").strip()
    return text, parts


def content_part(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
    if path.suffix.lower() in _OTHERS:
        data = _as_png(path, data)
    url = f"data:;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _as_png(path: Path, data: bytes) -> bytes:
    """The server takes only the web's formats."""
    from PIL import Image, ImageOps

    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        if not image.mode.startswith("I"):  # PNG holds 16-bit grey, which converting would clip
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.save(png := io.BytesIO(), "PNG")
    except (OSError, ValueError, Image.DecompressionBombError):
        raise InvalidInput(
            f"{path} cannot be read as an image, so nothing was sent. Save it as PNG or JPEG."
        ) from None
    return png.getvalue()


def _nearest(path: Path) -> str:
    try:
        return did_you_mean(path.name, [other.name for other in path.parent.iterdir()])
    except (OSError, ValueError):
        return ""
