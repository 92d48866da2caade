import numpy as np
import pytest
from PIL import Image as Pillow

from cortexlite.ipc.jobs import Image
from cortexlite.worker.input.images import decode, read_file
from tests.kit.images import encoded, plain, saved, word

UPRIGHT = word("Up", size=(160, 96))
TURNED = Pillow.Exif()
TURNED[0x0112] = 6
INK = Pillow.merge(
    "LA", [plain(0, UPRIGHT.size, "L"), UPRIGHT.convert("L").point(lambda v: 255 - v)]
)


@pytest.mark.parametrize(
    "file",
    [
        saved(UPRIGHT.rotate(90, expand=True), "JPEG", exif=TURNED, quality=95),
        saved(UPRIGHT.convert("CMYK"), "JPEG", quality=95),
        saved(UPRIGHT.convert("L")),
        saved(Pillow.fromarray(np.asarray(UPRIGHT.convert("L"), np.uint16) * 257)),
        saved(INK),
        saved(INK.convert("RGBA"), "WEBP", lossless=True),
        saved(UPRIGHT, "GIF", save_all=True, append_images=[plain("red", UPRIGHT.size)]),
    ],
    ids=["turned", "CMYK", "grey", "16 bits", "clear", "clear WebP", "animated"],
)
def test_however_a_picture_is_stored_it_looks_the_same(file):
    image = Image(encoded(file), "image")
    assert np.abs(np.asarray(decode(image, read_file(image)), int) - UPRIGHT).mean() < 1
