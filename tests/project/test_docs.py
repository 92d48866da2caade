import json
import re
import subprocess
import sys

import pytest

from cortexlite.models.catalog import CatalogEntry
from cortexlite.models.catalog_loader import load_catalog
from cortexlite.server.app import ROUTES
from tests.kit.examples import examples
from tests.kit.server import ROOT, cortexlite

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_command_line_page_is_what_the_code_says():
    made = subprocess.check_output([sys.executable, ROOT / "scripts/make_cli_page.py"], text=True)
    assert (ROOT / "docs/cli.md").read_text("utf-8") == made


def test_the_api_pages_name_every_route_and_every_field():
    pages = ("api", "routes", "dialects")
    page = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in pages)
    names = [f"{route.method} {route.path}" for route in ROUTES]
    names += [name for r in ROUTES if r.body for name in r.body.__struct_encode_fields__]
    assert {name for name in names if f"`{name}`" not in page} == set()


@pytest.mark.skipif(sys.platform == "win32", reason="they are for a POSIX shell")
@pytest.mark.parametrize("page", ["api", "routes"])
def test_the_api_pages_commands_work(server, page):
    for command in examples(f"docs/{page}.md", "sh", server.url):
        assert "error" not in json.loads(subprocess.check_output(["bash", "-c", command]))


def test_the_catalog_example_loads(tmp_path):
    (tmp_path / "models.toml").write_text(examples("docs/catalog.md", "toml")[0])
    assert load_catalog([tmp_path / "models.toml"])["coder"].context == 16384
    page = (ROOT / "docs/catalog.md").read_text("utf-8")
    assert [key for key in CatalogEntry.__struct_fields__ if f"`{key}`" not in page] == []


def test_the_batch_example_runs(server, tmp_path):
    (source := tmp_path / "in.jsonl").write_text(examples("docs/batch.md", "json")[0])
    result = cortexlite("batch", source, "-o", tmp_path / "out.jsonl", env=server.env)
    assert "2 results, and 0 of them" in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page_and_each_is_ten_minutes_of_reading():
    readme = PAGES[0].read_text("utf-8")
    assert [page for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme] == []
    assert [p for p in PAGES if len(re.findall(r"\S*\w\S*", p.read_text("utf-8"))) > 2000] == []


@pytest.mark.parametrize("page", ["architecture", "contributing"])
def test_the_paths_on_the_pages_about_the_code_exist(page):
    text = (ROOT / f"docs/{page}.md").read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w/]*\.\w+|worker/\w+/)`", text)
    assert paths
    assert [
        p for p in paths if not any((ROOT / top / p).exists() for top in ("cortexlite", ""))
    ] == []
