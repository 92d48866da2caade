"""A local folder of safetensors is a model wherever a GGUF file is."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from cortexlite.models.library import Library
from tests.kit.checkpoints import checkpoint
from tests.kit.server import Running, cortexlite, failure_line, user


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("CORTEXLITE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return Library()


def converted(tmp_path):
    return sorted(file.stem for file in tmp_path.glob("home/converted-local/*/*.gguf"))


def obtained(library, argument):
    (model,) = library.obtain(argument, library.resolver(lambda progress: None))
    return model


def test_show_add_run_and_rm_take_a_folder_with_or_without_a_type(hub, tmp_path):
    def command(*arguments):
        return cortexlite(*arguments, env=hub.env)

    tune = checkpoint(tmp_path / "tune")
    before = json.loads(command("show", f"{tune}:f16", "--json").stdout)
    assert (before["converted"], converted(tmp_path)) == (False, [])
    assert command("run", f"{tune}:F16", "?").stdout == "Hi\n"
    after = json.loads(command("show", f"{tune}:F16", "--json").stdout)
    for key in ("name", "architecture", "quantisation", "trained_context", "capabilities"):
        assert before[key] == after[key]
    assert (after["quantisation"], after["converted"], "memory" in after) == ("F16", True, True)
    assert "but not to IQ1_S" in failure_line(command("show", f"{tune}:IQ1_S"))
    assert "Added mine" in command("add", tune, "--name=mine").stdout
    assert [row["name"] for row in json.loads(command("list", "--json").stdout)] == ["mine"]
    assert converted(tmp_path) == ["F16", "Q8_0"]
    command("rm", f"{tune}:F16")
    assert converted(tmp_path) == ["Q8_0"]
    command("rm", "mine")
    assert list((tmp_path / "home").iterdir()) == []
    assert (tune / "model.safetensors").exists()


def test_a_models_dir_lists_them_and_the_first_request_converts_one(hub, tmp_path):
    folder = tmp_path / "folder"
    for name in ("tune", "other", "old/other"):
        checkpoint(folder / name)
    checkpoint(folder / "yarn", rope_scaling={"rope_type": "yarn"})
    with Running("--models-dir", folder, env=hub.env) as server, ThreadPoolExecutor() as pool:
        names = {card.id for card in server.openai.models.list()}
        assert names == {"tune", "folder/other", "folder/old/other", "yarn"}
        card = server.card("tune")
        shown = server.http.post("/api/show", json={"model": "tune"}).json()
        assert len(server.http.get("/api/tags").json()["models"]) == 4
        assert converted(tmp_path) == []
        replies = pool.map(lambda _: server.chat("tune", "?")[0]["text"], range(3))
        assert (list(replies), server.log.count("Converting")) == (["Hi"] * 3, 1)
        for key in ("capabilities", "context_length", "digest"):
            assert server.card("tune")[key] == card[key]
        now = server.http.post("/api/show", json={"model": "tune"}).json()
        assert now["details"] == shown["details"]
        checkpoint(folder / "tune", "Retrained")
        server.openai.models.list()
        assert server.chat("tune", "?")[0]["text"] == "Retrained"
        assert converted(tmp_path) == ["Q8_0"]
        assert server.ask("models/pull", model="tune:F16", stream=False)["model"] == "tune:F16"
        assert server.openai.models.delete("tune:F16").deleted
        assert converted(tmp_path) == ["Q8_0"]
        assert (
            "yarn" in server.refused("chat/completions", model="yarn", messages=user("?")).message
        )
        assert [p["name"] for p in server.http.get("/v1/library").json()["problems"]] == ["yarn"]


@pytest.mark.parametrize("given", ["./a/tune:F16", "a/tune:F16", "x=a/tune:F16", "typed"])
def test_each_spelling_of_a_type_gives_that_type(library, tmp_path, given):
    checkpoint(tmp_path / "a/tune")
    (catalog := tmp_path / "models.toml").write_text("[models.typed]\nsource = 'a/tune:F16'")
    assert obtained(Library([catalog]), given).header.quantisation == "F16"


def test_only_a_change_to_the_model_converts_it_again_and_the_old_copy_goes(library, tmp_path):
    tune = checkpoint(tmp_path / "tune")
    first = obtained(library, "./tune").files
    (tune / "train.log").write_text("step 1")
    assert obtained(library, "./tune").files == first
    checkpoint(tune, "Changed")
    assert obtained(library, "./tune").files != first
    assert len(list(tmp_path.glob("home/converted-local/*"))) == 1


def test_a_conversion_that_was_added_by_its_own_path_is_kept(library, tmp_path):
    (file,) = obtained(library, str(checkpoint(tmp_path / "tune"))).files
    library.add(file, "kept", print)
    obtained(library, str(checkpoint(tmp_path / "tune", "Changed")))
    assert library.locate("kept").servable


def test_a_conversion_by_the_first_release_is_still_used(library, llama, tmp_path):
    (checkpoint(tmp_path / "tune") / "README.md").write_text("Mine")
    files = sorted((tmp_path / "tune").resolve().iterdir())
    identity = repr([(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files])
    place = tmp_path / "home/converted-local" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    place.mkdir(parents=True)
    shutil.copy(llama, place / "Q8_0.gguf")
    assert obtained(library, "./tune").files[0].read_bytes() == llama.read_bytes()
