"""A running server's catalog, while its files are being edited."""

import pytest

from cortexlite.ipc import limits
from cortexlite.models.library import Library

A, B = "[models.a]\nsource = 'acme/a'\nsystem = 'one'\n", "[models.b]\nsource = 'acme/b'\n"


@pytest.fixture(params=["the home's", "a flag's"])
def edited(request, tmp_path, monkeypatch):
    monkeypatch.setenv("CORTEXLITE_HOME", str(tmp_path))
    own = request.param == "the home's"
    (path := tmp_path / ("models.toml" if own else "more.toml")).write_text(A)
    return path, Library([] if own else [path])


def reloaded(library):
    assert library.stale
    library.reload()
    return library.catalog


@pytest.mark.parametrize("save", [lambda path: path.write_text(""), lambda path: path.unlink()])
def test_entries_outlast_the_moment_in_which_an_editor_saves(edited, save, monkeypatch):
    monkeypatch.setattr(limits, "CATALOG_SAVE_SECONDS", 3600)
    path, library = edited
    save(path)
    assert "a" in reloaded(library)
    library.reload()
    assert ("a" in library.catalog, library.stale) == (True, False)
    path.write_text(B)
    assert reloaded(library).keys() & {"a", "b"} == {"b"}


def test_a_file_that_stays_empty_is_then_taken_as_empty(edited, monkeypatch):
    monkeypatch.setattr(limits, "CATALOG_SAVE_SECONDS", 0)
    path, library = edited
    path.write_text("")
    assert "a" in reloaded(library)
    assert "a" not in reloaded(library)
    assert (library.stale, library.problem) == (False, None)


@pytest.mark.parametrize("mistake", ["contxt = 1", "context = “1”", "template = 'gone.jinja'"])
def test_a_broken_entry_keeps_its_last_settings_while_other_edits_apply(edited, mistake):
    path, library = edited
    path.write_text(f"{A.replace('one', 'two')}{mistake}\n{B}", "utf-8")
    assert (reloaded(library)["a"].system, "b" in library.catalog) == ("one", True)
    library.reload()
    assert "last good settings" in library.problem
    path.write_text(A.replace("one", "three"))
    assert (reloaded(library)["a"].system, library.problem) == ("three", None)


def test_a_templates_file_is_followed_too(edited):
    path, library = edited
    (template := path.with_name("t.jinja")).write_text("{{ 1 }}")
    path.write_text(A + "template = 't.jinja'")
    assert reloaded(library)["a"].template == "{{ 1 }}"
    template.write_text("")
    assert reloaded(library)["a"].template == "{{ 1 }}"
    template.write_text("{{ 22 }}")
    assert reloaded(library)["a"].template == "{{ 22 }}"
