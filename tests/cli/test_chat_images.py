"""An image's path in a typed message is attached, refused or remarked on."""

import base64
import io

import pytest
from PIL import Image

from cortexlite.cli.chat.images import take_images
from cortexlite.ipc.errors import InvalidInput
from tests.kit.images import plain


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    for name in ("red.png", "my red.png", "RED.JPG", "red.bmp", "red.tiff", "red.webp", "red.ppm"):
        plain("red").save(name)
    for name in ("photo.heic", "logo.svg"):
        (tmp_path / name).write_text("<svg/>")
    return tmp_path


@pytest.mark.parametrize(
    "spelling",
    [
        *("red.png", "./red.png", "~/red.png", "RED.JPG", "'my red.png'", '"my red.png"'),
        *(r"my\ red.png", "{}/my%20red.png", "red.bmp", "red.tiff", "red.webp", "red.ppm"),
    ],
)
@pytest.mark.parametrize("around", ["What's in {}?", "{} is what?", "See ({})."])
def test_an_image_is_attached_in_a_format_that_the_server_takes(folder, capsys, spelling, around):
    text, (part,) = take_images(around.format(spelling.format(folder.as_uri())), "m", sees=True)
    data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
    image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
    assert image.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
    assert text == around.format("").strip()
    assert "Added the image" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("What is in ./rde.png", "no image ./rde.png.*Did you mean 'red.png'"),
        ("red.png or ./gone.bmp", "no image ./gone.bmp"),
        ("~/my pictures/a.png", "spaces in quotes"),
        (r"C:\Users\me\a.png", "no image C:"),
        (f"./{'a' * 300}.png", "no image"),
        ("photo.heic", "Save it as PNG"),
        ("logo.svg", "Save it as PNG"),
    ],
)
def test_a_path_that_gives_no_image_stops_the_message(capsys, text, said):
    with pytest.raises(InvalidInput, match=said):
        take_images(text, "m", sees=True)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "sees", "said"),
    [
        ("Is typo.png a good name?", True, "no file typo.png"),
        ("https://example.com/a.png", True, "download it first"),
        ("What is in red.png", False, "m cannot see images"),
        ("Why is `./img/a.png` a 404?", True, None),
        ("```\n<img src='./a.png'>\n```", True, None),
        ("Unpack ./a.png.zip", True, None),
        ("Write code that saves ./out.png", False, None),
    ],
)
def test_any_other_mention_is_sent_as_text(capsys, text, sees, said):
    assert take_images(text, "m", sees=sees) == (text, [])
    printed = capsys.readouterr().err
    assert said in printed if said else printed == ""
