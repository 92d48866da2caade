from contextlib import suppress
from pathlib import PurePosixPath

import pytest
from huggingface_hub.utils import validate_repo_id
from hypothesis import given, settings
from hypothesis import strategies as st

from cortexlite.ipc.errors import CortexliteError, InvalidInput
from cortexlite.models.reference import HubReference, choose, variants


def assembled(*fragments):
    return st.lists(st.sampled_from(fragments), max_size=7).map("".join)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/b", HubReference("a/b")),
        ("a/b-1.5:Q4_K_M", HubReference("a/b-1.5", "Q4_K_M")),
        ("https://huggingface.co/a/b/", HubReference("a/b")),
        ("hf.co/a/b:sub/x.gguf", HubReference("a/b", "sub/x.gguf")),
        *[
            (text, None)
            for text in ("a", "../a", "a/..", "/a/b", "a/b/c", "a/b\n", "a/b.gguf", "a/b.git")
        ],
    ],
)
def test_references_parse(text, expected):
    assert HubReference.parse(text) == expected


@settings(max_examples=1000)
@given(assembled("a", "a/b", ".git", "hf.co/", "é", *"./-_:\\\n\0 "))
def test_whatever_parses_is_a_repo_id_that_stays_in_its_folder(text):
    if reference := HubReference.parse(text):
        validate_repo_id(reference.repo)
        assert len(PurePosixPath(reference.repo).parts) == 2
        assert ".." not in text


@pytest.mark.parametrize(
    ("files", "quant", "expected"),
    [
        ("m-Q8_0 m-Q4_K_M m-Q2_K m-f16", None, "m-Q4_K_M"),
        ("m.q4_k_m m.q4_k_s m.q4_k", "Q4_K", "m.q4_k"),
        ("m-UD-Q4_K_XL m-Q8_0", "ud-q4_k_xl", "m-UD-Q4_K_XL"),
        ("mmproj-F16 m-BF16", None, "m-BF16"),
        ("m-Q4_K_M mtp-m-Q4_K_M", None, "m-Q4_K_M"),
        ("m-Q4_K_M-00001-of-00002 m-Q8_0", None, "m-Q8_0"),
        ("m-Q4_0-00002-of-00002 m-Q4_0-00001-of-00002", None, "m-Q4_0-00001-of-00002"),
        ("model", None, "model"),
    ],
)
def test_the_right_file_is_chosen(files, quant, expected):
    offered = variants(f"{stem}.gguf" for stem in files.split())
    assert choose(offered, HubReference("a/b", quant)).parts[0] == f"{expected}.gguf"


def test_an_ambiguous_repo_asks_which():
    with pytest.raises(InvalidInput, match=r"7b-Q4_0\.gguf"):
        choose(variants(["3b-Q4_0.gguf", "7b-Q4_0.gguf"]), HubReference("a/b"))


@given(st.lists(assembled("m", "mmproj", "-Q4_0", "-00001-of-00002", "-00002-of-00002", "/", "\n")))
def test_any_listing_gives_whole_models_or_a_clear_error(stems):
    files = [f"{stem}.gguf" for stem in stems]
    with suppress(CortexliteError):
        parts = choose(variants(files), HubReference("a/b")).parts
        assert set(parts) <= set(files)
        assert "mmproj" not in PurePosixPath(parts[0]).name
        assert len(parts) == 1 + parts[0].endswith("-of-00002.gguf")
