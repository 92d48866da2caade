"""The resolver's rules, over files that do not exist."""

from pathlib import Path

import pytest

from cortexlite.ipc.errors import NotFound
from cortexlite.models.catalog import Catalog, CatalogEntry
from cortexlite.models.inventory.scan import Inventory
from cortexlite.models.model import Model
from cortexlite.models.resolve import Resolver

BIG = Model("acme/big", (Path("/none/big.gguf"),), aliases=("acme/big:Q8_0",), repo="acme/big")
LOOSE = Model("loose", (Path("/none/loose.gguf"),))
CATALOG = Catalog(
    {
        "big-7b": CatalogEntry("acme/big", context=512, aliases=["gpt-4o"]),
        "pirate": CatalogEntry("big-7b", system="Arr"),
        "drafted": CatalogEntry("big-7b", draft="acme/small"),
        "absent": CatalogEntry("acme/absent"),
    }
)


@pytest.fixture
def resolver():
    return Resolver(CATALOG, Inventory(lambda: [BIG, LOOSE]))


def test_entries_come_first_and_hide_the_files_that_they_name(resolver):
    names = [model.name for model in resolver.installed]
    assert names == ["big-7b", "pirate", "drafted", "loose"]


@pytest.mark.parametrize("given", ["BIG-7B", "gpt-4o", "big:7b", "acme/big", "hf.co/acme/big:q8_0"])
def test_each_spelling_means_the_listed_model(resolver, given):
    assert resolver.as_listed(resolver.resolve(given)).name == "big-7b"


def test_an_entry_inherits_settings_and_shares_a_worker_unless_it_loads_differently(resolver):
    pirate, drafted = resolver.resolve("pirate"), resolver.resolve("drafted")
    assert (pirate.entry.context, pirate.entry.system, pirate.host.name) == (512, "Arr", "big-7b")
    assert drafted.host is drafted
    assert "acme/small has not been pulled" in drafted.why_no_draft


@pytest.mark.parametrize(
    ("given", "said"), [("absent", "has not been pulled"), ("lose", "Did you mean 'loose'")]
)
def test_what_is_not_here_is_named(resolver, given, said):
    with pytest.raises(NotFound, match=said):
        resolver.resolve(given)
