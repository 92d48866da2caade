"""Ollama's Modelfile, and the editing of a models.toml that its user has written."""

import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortexlite.ipc.errors import InvalidInput
from cortexlite.models import catalog_editor, modelfile
from cortexlite.models.catalog_editor import edited
from tests.kit import tiny

SHOWN = '''\
# As `ollama show --modelfile` prints one.
from llama3.2:1b
TEMPLATE """{{ if .System }}<|system|>
FROM inside a template
{{ end }}"""
SYSTEM """You are "Zoë".

Be brief."""
PARAMETER stop "<|eot_id|>"
parameter\tstop   ### User:\t
PARAMETER temperature 0.3
PARAMETER num_ctx 4096
PARAMETER num_predict -1
PARAMETER seed 42
MESSAGE user Hello
LICENSE "Two
lines"
'''


def read(folder, text):
    (path := folder / "Modelfile").write_bytes(text if isinstance(text, bytes) else text.encode())
    return modelfile.read(path)


@pytest.mark.parametrize(
    "saved",
    [SHOWN, SHOWN.replace("\n", "\r\n"), f"\ufeff{SHOWN}", SHOWN.rstrip()],
    ids=["plain", "CRLF", "BOM", "no last line break"],
)
def test_what_can_be_honoured_is_and_each_other_line_is_named(tmp_path, saved):
    found = read(tmp_path, saved)
    assert found.source == "llama3.2:1b"
    assert found.table == {
        "system": 'You are "Zoë".\n\nBe brief.',
        "stop": ["<|eot_id|>", "### User:"],
        "sampling": {"temperature": 0.3},
        "context": 4096,
    }
    named = [line.partition(", ")[2].partition(" is left out")[0] for line in found.left_out]
    assert named == [
        "line 3: TEMPLATE",
        "line 14: PARAMETER seed",
        "line 15: MESSAGE user",
        "line 16: LICENSE",
    ]


def test_paths_are_from_the_file_and_a_second_from_is_the_projector(tmp_path):
    model = tiny.seeing(tmp_path / "my eyes")
    text = 'FROM "my eyes/mmproj-F32.gguf"\nFROM ./my eyes/my eyes.gguf\nADAPTER ./a.gguf\n'
    found = read(tmp_path, text + "PARAMETER num_ctx 99")
    assert found.source == str(model)
    paths = {"projector": model.with_name("mmproj-F32.gguf"), "adapter": tmp_path / "a.gguf"}
    assert found.table == {key: str(path) for key, path in paths.items()}
    assert "num_ctx is left out: an adapter" in found.left_out[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("FROM a\nSYSTME Hi", "line 2: 'SYSTME' is not an instruction. Did you mean 'SYSTEM'?"),
        ("FROM a\nSYSTEM One\nand two", 'line 3: .and. is not an instruction. Put a value .* """'),
        ('SYSTEM """One\nFROM a', 'line 1: its """ is never closed'),
        ("SYSTEM “Hi”", "straight quotes"),
        ("PARAMETER top_p", "PARAMETER top_p has no value"),
        ("PARAMETER temperature 0,7", "line 1: temperature cannot be '0,7'"),
        ("FROM a\nFROM b", "line 2: There is an earlier FROM"),
        ("FROM a".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_names_its_line_and_its_cause(tmp_path, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(tmp_path, text)


BY_HAND = """\
# My models.
version = 1

[models.zebra]   # first, on purpose
source = 'z.gguf'
system = '''
[models.made]
'''

# Made by a command.
[models.made]
source = "zebra"
created = true

[models.made.sampling]
top_k = 3

# The one for work.
[models."a.1"]
source="a.gguf"
"""


def lines_of(text):
    return [line for line in text.splitlines() if line]


def test_an_edit_keeps_every_other_line_in_its_place():
    plain = BY_HAND.replace("'''\n[models.made]\n'''", "'Hi'")
    assert edited(plain, "new", {"source": "x"}) == f'{plain}\n[models.new]\nsource = "x"\n'
    before, rest = plain.split("[models.made]\n")
    after = rest[rest.index("# The one") :]
    assert lines_of(edited(plain, "made", None)) == lines_of(before + after)
    replaced = edited(plain, "made", {"source": "y", "sampling": {"top_k": 1}})
    own = '[models.made]\nsource = "y"\nsampling = {top_k = 1}\n'
    assert lines_of(replaced) == lines_of(before + own + after)


@pytest.mark.parametrize("text", [BY_HAND, "models = {made = {source = 'a'}}", "[models.a\n"])
def test_a_file_that_an_edit_would_change_otherwise_is_refused(text):
    with pytest.raises(InvalidInput, match=r"models\.toml"):
        edited(text, "made", {"source": "b"})


@given(st.from_regex(r"\w[\w.:/@+-]{0,9}", fullmatch=True), st.text())
def test_any_text_stays_text_and_can_be_taken_out_again(name, text):
    start, table = "version = 1\n\n[models.' ']\nsource = 'a'\n", {"system": text, "stop": [text]}
    added = edited(start, name, table)
    assert tomllib.loads(added)["models"] == {" ": {"source": "a"}, name: table}
    assert edited(added, name, None) == start


def test_the_file_keeps_its_line_endings_and_its_mark(tmp_path, monkeypatch):
    monkeypatch.setenv("CORTEXLITE_HOME", str(tmp_path))
    (path := tmp_path / "models.toml").write_bytes(before := "\ufeff# Zoë's\r\n".encode())
    catalog_editor.save("a", {"system": "x\ny"})
    assert path.read_bytes() == before + b'\r\n[models.a]\r\nsystem = "x\\ny"\r\n'
