"""Takes the metadata out of a PNG or a JPEG, since Pillow refuses a picture for a flaw in it.

Only the EXIF block is wanted, for the orientation. WebP and GIF need no such help.
"""

import re
import struct
from typing import NamedTuple

from cortexlite.ipc import limits

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PICTURE = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_JPEG = b"\xff\xd8"
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # those with a length
_JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE}  # the APP segments, and comments
_JPEG_COLOURS = re.compile(rb"(JFIF\0.{9}|Adobe.{7})", re.DOTALL)  # these say how they are coded
_START_OF_SCAN = 0xDA
_MOST_TABLE_BYTES = 2**16  # before the first scan. Pillow keeps a tuple for each three of some.


class TooManyParts(Exception):
    """The file has more chunks or segments than any encoder writes."""


class Stripped(NamedTuple):
    file: bytes
    exif: bytes | None = None
    first_scan: int | None = None  # of a JPEG: how many of its colour components that holds


def strip_metadata(file: bytes) -> Stripped:
    """What is cut short or of another format passes through, for Pillow to judge."""
    if file.startswith(_PNG):
        return _strip_png(memoryview(file))
    return _strip_jpeg(memoryview(file)) if file.startswith(_JPEG) else Stripped(file)


def _strip_png(file: memoryview) -> Stripped:
    kept, exif, start = bytearray(_PNG), None, len(_PNG)
    for _ in range(limits.IMAGE_PARTS):
        if start + 8 > len(file):
            return Stripped(bytes(kept), exif)
        size, kind = struct.unpack_from(">I4s", file, start)
        end = start + 8 + size + 4  # its head, its data and its checksum
        if kind in _PNG_PICTURE:
            kept += file[start:end]
        elif kind == b"eXIf":
            exif = bytes(file[start + 8 : end - 4])
        start = len(file) if kind == b"IEND" else end
    raise TooManyParts


def _strip_jpeg(file: memoryview) -> Stripped:
    kept, exif, start = bytearray(_JPEG), None, len(_JPEG)
    for _ in range(limits.IMAGE_PARTS):
        if len(kept) > _MOST_TABLE_BYTES:
            break
        if not (segment := _JPEG_SEGMENT.search(file, start)):
            return Stripped(bytes(kept))
        marker, start = ord(segment[1]), segment.start(2) + int.from_bytes(segment[2])
        data = bytes(file[segment.end() : start])
        if marker == _START_OF_SCAN:
            return Stripped(
                b"".join([kept, file[segment.start() :]]), exif, int.from_bytes(data[:1])
            )
        if marker not in _JPEG_METADATA or _JPEG_COLOURS.match(data):
            kept += file[segment.start() : start]
        elif data.startswith(b"Exif\0\0"):
            exif = exif or data
    raise TooManyParts
