import shutil
from collections import Counter

import pytest

from cortexlite.models.gguf import header
from cortexlite.models.inventory import locations
from cortexlite.models.library import Library
from cortexlite.models.selection import Selection
from tests.kit import tiny
from tests.kit.hub import COMMIT


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty hub cache and home."""
    monkeypatch.setenv("CORTEXLITE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(locations, "hub_cache", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def snapshot(cache, repo):
    folder = cache / f"models--{repo.replace('/', '--')}/snapshots/{COMMIT}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def counted(monkeypatch, owner, name, key):
    calls, original = Counter(), getattr(owner, name)

    def count(*arguments):
        calls[key(*arguments)] += 1
        return original(*arguments)

    monkeypatch.setattr(owner, name, count)
    return calls


def test_listing_200_models_parses_each_header_once_and_scans_each_repo_once(
    cache, llama, tmp_path, monkeypatch
):
    (folder := tmp_path / "folder").mkdir()
    for number in range(100):
        (snapshot(cache, f"acme/m{number}") / "m.gguf").hardlink_to(llama)
        (folder / f"f{number}.gguf").hardlink_to(llama)
    parsed = counted(monkeypatch, header._Parser, "header", lambda _, path, part: (path, part))
    scanned = counted(monkeypatch, locations, "in_repo", lambda repo: repo)
    selection = Selection(Library(folders=[folder]), [])
    for _ in range(3):
        listed = [
            (model.capabilities, model.sampling, model.sizes) for model in selection.offered()
        ]
        assert len(listed) == 200
    # Once for the few entries that say whether a file is a model, and once for all of them.
    assert (len(parsed), set(parsed.values())) == (400, {1})
    assert (len(scanned), set(scanned.values())) == (100, {1})


@pytest.mark.parametrize("place", ["hub cache", "folder"])
def test_the_next_listing_sees_a_file_added_replaced_or_removed(cache, llama, tmp_path, place):
    folder = snapshot(cache, "acme/m") if place == "hub cache" else tmp_path
    library = Library(folders=[] if place == "hub cache" else [folder])

    def files():
        return [model.files[0] for model in library.installed()]

    assert files() == []
    (folder / "deep").mkdir()
    path = shutil.copy(llama, folder / "deep/m.GGUF")
    assert files() == [path]
    tiny.adapter(path)
    assert files() == []
    shutil.copy(llama, path)
    assert files() == [path]
    path.unlink()
    assert files() == []
