import re

import pytest

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Sampling
from cortexlite.models.catalog import CatalogEntry
from cortexlite.models.catalog_loader import load_catalog
from cortexlite.models.reference import HubReference
from tests.kit.server import ROOT

CLEAN = '[models.mine]\nsource = "acme/Café"\ntemplate = """{{ a }}\n{{ b }}"""\ncontext = 512\n'


@pytest.fixture
def load(tmp_path):
    def saved(content):
        path = tmp_path / "models.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_catalog([path])

    return saved


def test_every_built_in_source_is_a_hub_reference():
    assert all(HubReference.parse(entry.source) for entry in load_catalog().values())


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace(" = ", "\t=\t").replace("512", "512  # tokens "),
    ],
)
def test_how_the_file_was_saved_makes_no_difference(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (CLEAN.replace("context", "contxt"), "'contxt'. Did you mean 'context'"),
        (CLEAN + "temperature = 1", "Did you mean 'sampling.temperature'"),
        (CLEAN + "sampling.topp = 1", "'topp'. Did you mean 'top_p'"),
        (CLEAN + "sampling.top_p = 7", "sampling.top_p"),
        (CLEAN.replace("models", "model"), "Did you mean 'models'"),
        (CLEAN.replace("512", '"512"'), "context"),
        (CLEAN.replace("mine", "qwen2.5"), "needs quotes"),
        (CLEAN + CLEAN.replace("mine", "MINE"), "ignoring letter case"),
        ("[models.a]\nsource = “x”", "straight quotes"),
        ('[models.a]\nsource = "C:\\Users\\m.gguf"', "single quotes"),
        ("[models.a]\ncontext =\xa01", r"The line is 'context =\\xa01'"),
        ("[models.smolm2-135m]", "needs a source.*Did you mean 'smollm2-135m'"),
        ("[models.a\nsource = 'x'", "The line is '.models.a'"),
        ("[models.a]\ncontext = 1 2", "at line 4,"),
        ("[models]\na = 'x'", "as a table"),
    ],
)
def test_a_mistake_costs_its_entry_and_names_the_file_and_the_cause(load, content, said):
    catalog = load(f"[models.first]\nsource = 'a/b'\n{content}\n[models.last]\nsource = 'a/c'")
    assert catalog.keys() - load("").keys() == {"first", "last"}
    assert re.search(f"models.toml.*{said}", catalog.problems[0])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        ("version = 2\n" + CLEAN, "version 2"),
        ("version = two\n" + CLEAN, "not valid TOML"),
    ],
)
def test_a_flags_file_that_is_bad_as_a_whole_is_refused(load, content, said):
    with pytest.raises(InvalidInput, match=f"models.toml.*{said}"):
        load(content)


def test_an_entry_without_a_source_amends_the_built_in_one(load):
    entry = load('[models."QWEN3.5-4b"]\nsampling.top_k = 5')["qwen3.5-4b"]
    assert entry.source == load_catalog()["qwen3.5-4b"].source
    assert (entry.sampling.top_k, entry.sampling.top_p) == (5, 0.95)


def test_no_real_template_is_taken_for_a_mistake(load, samples):
    files = sorted(samples.glob("templates/*.jinja"))
    entries = (f"[models.m{n}]\nsource = 'a/b'\ntemplate = '{f}'\n" for n, f in enumerate(files))
    assert (len(files) > 70, load("".join(entries)).problems) == (True, [])


def test_format_1_opens_whole():
    folder = ROOT / "tests/format-1"
    sampling = Sampling(
        temperature=0.5,
        top_p=0.9,
        top_k=20,
        min_p=0.1,
        presence_penalty=1,
        frequency_penalty=-1,
        repeat_penalty=1.1,
    )
    catalog = load_catalog([folder / "models.toml"])
    assert catalog["a.b"] == CatalogEntry(
        str(folder / "m.gguf"), "Mine", 512, sampling, "{{ 1 }}", "gpt2"
    )
    assert catalog["hub"] == CatalogEntry("acme/repo:Q4_0")


def test_an_entry_may_have_the_name_of_its_repo_but_entries_may_not_form_a_loop(load):
    assert load('[models."acme/m"]\nsource = "acme/m"')["acme/m"].source == "acme/m"
    assert "a -> b -> a" in load("[models.a]\nsource = 'b'\n[models.b]\nsource = 'a'").mistakes["a"]
