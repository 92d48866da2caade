import base64
import struct
import zlib
from random import Random

import numpy as np
import pytest
from PIL import Image as Pillow
from PIL import ImageOps

from cortexlite.ipc.errors import InvalidInput, NoSpace
from cortexlite.ipc.jobs import Media
from cortexlite.worker.input import images
from cortexlite.worker.input.media import read_file
from tests.kit.images import chunk, encoded, plain, saved, word

UPRIGHT = word("Up", size=(160, 96))
SIDEWAYS = UPRIGHT.rotate(90, expand=True)
GREY = np.asarray(UPRIGHT.convert("L"))
INK = Pillow.merge("LA", [plain(0, UPRIGHT.size, "L"), Pillow.fromarray(255 - GREY)])
# The paper is a dark shade here, which the file then declares transparent.
KEYED = np.where(GREY == 255, 1, np.where(GREY == 1, 0, GREY)).astype(np.uint8)


def exif(orientation):
    tags = Pillow.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def decoded(file):
    image = Media(encoded(file), "image")
    assert images.pixel_count(image, file)
    return np.asarray(images.decode(image, read_file(image)), int)


def with_chunk(png, kind, data):
    return png[:33] + chunk(kind, data) + png[33:]


def with_segment(jpeg, marker, data):
    return jpeg[:2] + struct.pack(">BBH", 255, marker, len(data) + 2) + data + jpeg[2:]


STORED = {
    "CMYK": saved(UPRIGHT.convert("CMYK"), "JPEG", quality=95),
    "RGB JPEG": saved(UPRIGHT, "JPEG", quality=95, keep_rgb=True),
    "progressive": saved(UPRIGHT, "JPEG", quality=95, progressive=True),
    "grey": saved(UPRIGHT.convert("L")),
    "16 bits": saved(Pillow.fromarray(GREY.astype(np.uint16) * 257)),
    "clear": saved(INK),
    "clear WebP": saved(INK.convert("RGBA"), "WEBP", lossless=True),
    "keyed grey": saved(Pillow.fromarray(KEYED), transparency=1),
    "keyed 16 bits": saved(Pillow.fromarray(KEYED.astype(np.uint16) * 257), transparency=257),
    "keyed colour": saved(Pillow.fromarray(KEYED).convert("RGB"), transparency=(1, 1, 1)),
    "keyed palette": saved(Pillow.fromarray(KEYED).convert("P"), transparency=1),
    "animated": saved(UPRIGHT, "GIF", save_all=True, append_images=[plain("red", UPRIGHT.size)]),
    "animated PNG": saved(UPRIGHT, save_all=True, append_images=[plain("red", UPRIGHT.size)]),
    "2 MB of XMP": with_chunk(
        saved(UPRIGHT), b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * 2**21)
    ),
    "turned by XMP": saved(SIDEWAYS, "JPEG", quality=95, xmp=b'<x tiff:Orientation="6"/>'),
    "turned by ImageMagick's text": with_chunk(
        saved(SIDEWAYS), b"tEXt", b"Raw profile type exif\0\nexif\n32\n" + exif(6).hex().encode()
    ),
    # The second tag, a resolution, is typed as text.
    "turned, with a mistyped tag": saved(
        SIDEWAYS,
        "JPEG",
        quality=95,
        exif=b"Exif\0\0II*\0"
        + struct.pack("<IH HHII HHI4s I", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0),
    ),
}


@pytest.mark.parametrize("how", STORED)
def test_however_a_picture_is_stored_it_looks_the_same(how):
    assert np.abs(decoded(STORED[how]) - UPRIGHT).mean() < 1


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(kind, orientation, tmp_path):
    (file := tmp_path / "picture").write_bytes(saved(UPRIGHT, kind, exif=exif(orientation)))
    with Pillow.open(file) as stored:
        assert np.array_equal(decoded(file.read_bytes()), ImageOps.exif_transpose(stored))


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, of damaged EXIF
def test_no_damage_to_its_metadata_costs_a_picture():
    random, png, jpeg = Random(0), saved(UPRIGHT), saved(UPRIGHT, "JPEG")
    chunks = [b"eXIf", b"iCCP", b"iTXt", b"zTXt", b"tEXt", b"pHYs", b"gAMA", b"sRGB", b"acTL"]
    segments = [(0xE0, b"JFIF"), (0xE1, b"Exif\0\0"), (0xE1, exif(1)[:16]), (0xE2, b"MPF\0")]
    segments += [(0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\08BIM"), (0xFE, b"")]
    for _ in range(40):
        junk = random.randbytes(random.choice([0, 1, 2, 9, 300]))
        for kind in chunks:
            assert np.array_equal(decoded(with_chunk(png, kind, junk)), UPRIGHT), (kind, junk)
        for marker, start in segments:
            assert np.array_equal(decoded(with_segment(jpeg, marker, start + junk)), decoded(jpeg))
        webp = saved(UPRIGHT, "WEBP", lossless=True, exif=b"II*\0" + junk, xmp=junk)
        assert np.array_equal(decoded(webp), UPRIGHT)


@pytest.mark.parametrize("size", [99, 100, 101])
def test_base64_may_be_wrapped_unpadded_or_safe_for_urls(size):
    data = Random(size).randbytes(size)
    spellings = [base64.encodebytes(data).replace(b"\n", b"\r\n"), base64.urlsafe_b64encode(data)]
    for text in (*spellings, spellings[1].rstrip(b"=")):
        assert read_file(Media(text.decode(), "image")) == data


def test_scaling_in_bands_leaves_no_seam():
    noise = np.random.default_rng(0).integers(64, 192, (5000, 700, 3), np.uint8)
    whole = Pillow.fromarray(noise).resize((573, 4096))
    assert np.abs(decoded(saved(Pillow.fromarray(noise), compress_level=0)) - whole).max() <= 2


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_file_of_endless_chunks_is_refused(kind):
    file = saved(UPRIGHT, kind)
    if kind == "PNG":
        file = file[:33] + chunk(b"teXt", b"") * 200_000 + file[33:]
    else:  # frame headers
        file = with_segment(with_segment(file, 0xC0, bytes(60_000)), 0xC0, bytes(60_000))
    with pytest.raises(InvalidInput, match="more chunks than any encoder writes"):
        decoded(file)


def test_running_out_of_memory_is_not_blamed_on_the_picture(monkeypatch):
    monkeypatch.setattr(images, "_scaled", lambda source: bytearray(2**60))
    with pytest.raises(NoSpace, match="too little memory to read 'image'"):
        decoded(saved(UPRIGHT))
