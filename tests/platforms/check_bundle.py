"""The bundle that scripts/bundle has made. `scripts/platforms bundle` runs this."""

import shutil

import pytest

from scripts.installer.basics import ROOT
from tests.kit.server import EMBEDDER, Running, cortexlite
from tests.platforms.shipped import (  # noqa: F401
    BARE,
    TestOnOtherMachines,
    test_no_library_of_ours_names_a_folder_of_the_build,
    without_libraries,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    moved = tmp_path_factory.mktemp("bundle") / "Mein Büro"
    return shutil.copytree(ROOT / "dist/cortexlite", moved, symlinks=True)


@pytest.fixture(scope="module")
def command(folder):
    return [folder / "cortexlite"]


def test_it_converts_embeds_and_shows_its_page_with_no_other_python(command, folder, tmp_path):
    home = {"CORTEXLITE_HOME": str(tmp_path)}
    pulled = cortexlite("pull", EMBEDDER, command=command, env=BARE | home, cwd="/")
    assert pulled.returncode == 0, pulled.stderr
    with Running(EMBEDDER, command=command, env=BARE | home, cwd="/") as server:
        (vector,) = server.ask("embeddings", model=EMBEDDER, input="Hi")["data"]
        assert len(vector["embedding"]) == 384
        assert all(server.http.get(path).is_success for path in ("/", "/docs", "/static/api.js"))
        assert "strong" in server.http.post("/v1/markdown", json={"text": "**Hi**"}).text
        mapped = [region.path for region in server.worker(EMBEDDER).memory_maps()]
    pythons = [path for path in mapped if "libpython" in path or ".cpython-" in path]
    assert pythons and all(path.startswith(str(folder)) for path in pythons)


def test_it_carries_the_licences_of_what_it_holds(folder):
    for name in ("cortexlite", "Python", "llama.cpp", "llama.cpp/libgomp", "numpy"):
        assert any((folder / "licences" / name).rglob("LICENSE*")), name


def test_it_carries_the_troubleshooting_page(command):
    assert "--kv-cache" in cortexlite("help", "memory", command=command, env=BARE, cwd="/").stdout
