"""Merges the catalog's files. A bad entry is left out, or keeps the table that it last had."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec import structs

from cortexlite.ipc import limits
from cortexlite.ipc.devices import shares
from cortexlite.ipc.errors import InvalidInput, did_you_mean
from cortexlite.ipc.jobs import Sampling
from cortexlite.models import added, catalog_file
from cortexlite.models.catalog import PATH_KEYS, Catalog, CatalogEntry, path_or_name
from cortexlite.models.catalog_editor import own_file
from cortexlite.models.catalog_file import CatalogFile, Table, read_text, unknown_key

_PACKAGE = Path(__file__).parent.parent


def built_in_file() -> Path:
    packaged = _PACKAGE / "models.toml"  # in a checkout it lies beside the package
    return packaged if packaged.exists() else _PACKAGE.parent / "models.toml"


def catalog_files(extra: Iterable[Path]) -> list[Path]:
    """The files whose edits change the catalog. The first two need not exist."""
    return [added.RECORD.path, own_file(), *extra]


def load_catalog(
    extra: Iterable[Path] = (),
    last_good: Catalog | None = None,
    *,
    await_saves: bool = False,
    own_text: str | None = None,
) -> Catalog:
    """Merge the built-in catalog, added files, the user's own and `extra`. A later one wins.

    An editor empties a file, or moves it away, as it saves. With `await_saves`, such a file counts
    as it did in `last_good`. `own_text` stands in for the text of the user's own file.
    """
    extra, catalog = list(extra), Catalog()
    for path in dict.fromkeys([built_in_file(), *catalog_files(extra)]):
        before = last_good.tables.get(path, {}) if last_good else {}
        try:
            if own_text and path == own_file():
                found: CatalogFile | None = catalog_file.parse(path, own_text)
            else:
                found = _read(path, must_exist=path in extra)
        except InvalidInput as error:
            if last_good is None and path in extra:  # it was named just now
                raise
            kept = "Its last good entries are in use." if before else "None of it is in use."
            catalog.unread[path] = f"{error.message} {kept}"
            found = CatalogFile(before)
        if found is None and await_saves and before:
            catalog.awaits_save, found = True, CatalogFile(before)
        _merge(catalog, path, found or CatalogFile(), before)
    _give_way_to_the_user(catalog)
    _drop_taken_aliases(catalog)
    _drop_loops(catalog)
    return catalog


def _read(path: Path, *, must_exist: bool) -> CatalogFile | None:
    """None for a models.toml that is empty or absent."""
    if path == added.RECORD.path:
        return CatalogFile({name: {"source": file} for name, file in added.read().items()})
    text = read_text(path) if must_exist or os.path.exists(path) else ""  # noqa: PTH110
    return catalog_file.parse(path, text) if text.strip() else None


def _merge(catalog: Catalog, path: Path, found: CatalogFile, before: dict[str, Table]) -> None:
    spellings = {name.lower(): name for name in (*catalog.mistakes, *catalog)}
    counts = Counter(name.lower() for name in found.tables)
    in_use = catalog.tables[path] = {}

    def take(name: str, table: Table) -> None:
        known = spellings.get(name.lower(), name)
        entry = _entry(path, name, table, catalog.get(known))
        if not entry.origin:
            raise InvalidInput(
                f"{path}: [models.{name}] needs a source: a path, or owner/repo[:QUANT]."
                + did_you_mean(name, catalog.keys())
            )
        catalog[known], catalog.defined_in[known], in_use[name] = entry, path, table

    mistakes = dict(found.mistakes)
    for name, table in found.tables.items():
        try:
            if counts[name.lower()] > 1:
                raise InvalidInput(f"{path}: two models are named '{name}', ignoring letter case.")
            take(name, _with_its_files(catalog, path, name, table))
        except InvalidInput as error:
            mistakes[name] = error.message
    for name, mistake in mistakes.items():
        known = spellings.get(name.lower(), name)
        try:
            take(name, before[name])
        except (KeyError, InvalidInput):
            catalog.drop(known, mistake)
        else:
            catalog.mistakes[known] = f"{mistake} Its last good settings are in use."


def _with_its_files(catalog: Catalog, path: Path, name: str, table: Table) -> Table:
    """The table with its paths made absolute, and the text of its template's file."""
    table = dict(table)
    for key in (*PATH_KEYS, "template"):
        if not isinstance(given := table.get(key), str):
            continue
        if "\0" in given:
            raise InvalidInput(f"{path}: [models.{name}] has a NUL character in '{key}'.")
        if key != "template":
            table[key] = path_or_name(given.strip(), path.parent)
        elif given and "{" not in given:
            file = path.parent / os.path.expanduser(given)  # noqa: PTH111
            catalog.template_files.append(file)
            try:
                table[key] = read_text(file)
            except InvalidInput as error:
                raise InvalidInput(f"{path}: [models.{name}]'s template {error.message}") from None
            if "{" not in table[key]:
                raise InvalidInput(f"{path}: [models.{name}]'s template {file} holds no Jinja.")
    return table


def _entry(path: Path, name: str, table: Table, earlier: CatalogEntry | None) -> CatalogEntry:
    where = f"[models.{name}]"
    if not name.strip():
        raise InvalidInput(f"{path}: an entry has no name.")
    _check_keys(path, name, table)
    inherited = structs.asdict(earlier) if earlier and not table.keys() & {"source", "base"} else {}
    try:
        entry = msgspec.convert(inherited | table, CatalogEntry)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{path}: in {where}: {str(error).replace('$.', '')}.") from None
    shares(entry.tensor_split, f"{path}: in {where}, 'tensor_split'")
    if inherited:
        entry.sampling = entry.sampling.over(inherited["sampling"])
    if entry.source and entry.base:
        raise InvalidInput(f"{path}: {where} has both 'source' and 'base'. An adapter has 'base'.")
    if bool(entry.base) != bool(entry.adapter) or (entry.scale is not None and not entry.adapter):
        raise InvalidInput(f"{path}: {where} needs both 'base' and 'adapter', to be an adapter.")
    if entry.base and entry.loading:
        raise InvalidInput(
            f"{path}: {where} shares its base's worker, so set '{min(entry.loading)}' on the base."
        )
    if entry.template and (mistake := _jinja_mistake(entry.template)):
        raise InvalidInput(f"{path}: {where}'s template is not valid Jinja: {mistake}")
    if entry.tiktoken:
        import tiktoken

        if entry.tiktoken not in (known := tiktoken.list_encoding_names()):
            raise InvalidInput(
                f"{path}: {where} has the unknown tiktoken encoding '{entry.tiktoken}'. The "
                f"encodings are: {', '.join(known)}."
            )
    return entry


@lru_cache(maxsize=256)
def _jinja_mistake(template: str) -> str | None:
    import jinja2

    # The worker's renderer also knows transformers' {% generation %}, which only marks text.
    plain = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", template)
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"], autoescape=False).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        return f"{error.message} (at its line {error.lineno})."
    except RecursionError:
        return "it is nested too deeply."
    return None


def _check_keys(path: Path, name: str, table: Table) -> None:
    keys, sampling_keys = CatalogEntry.__struct_fields__, Sampling.__struct_fields__
    for key, value in table.items():
        if key in keys:
            continue
        if isinstance(value, dict) and ("source" in value or "base" in value or key[:1].isdigit()):
            raise InvalidInput(f'{path}: a name with a dot needs quotes: [models."{name}.{key}"].')
        hint = f" Did you mean 'sampling.{key}'?" if key in sampling_keys else ""
        raise InvalidInput(f"{path}: [models.{name}] {unknown_key(key, keys, hint)}")
    for key in table["sampling"] if isinstance(table.get("sampling"), dict) else ():
        if key not in sampling_keys:
            raise InvalidInput(
                f"{path}: [models.{name}]'s sampling {unknown_key(key, sampling_keys)}"
            )


def _give_way_to_the_user(catalog: Catalog) -> None:
    """A release adds names and aliases, and must take none that the user's entries have."""
    built_in = built_in_file()
    catalog.built_in = {name for name in catalog if catalog.defined_in[name] == built_in}
    offered = {name: table.get("aliases") for name, table in catalog.tables[built_in].items()}
    # An entry that amends a built-in one has inherited its aliases.
    yielding = [entry for name, entry in catalog.items() if entry.aliases == offered.get(name)]
    own_aliases = (e.aliases for name, e in catalog.items() if e.aliases != offered.get(name))
    given = itertools.chain(catalog.keys() - catalog.built_in, catalog.mistakes, *own_aliases)
    taken = set(map(str.lower, given))
    for entry in yielding:
        entry.aliases = [alias for alias in entry.aliases if alias not in taken]
    for name in catalog.built_in & taken:
        catalog.built_in.remove(name)
        del catalog[name], catalog.defined_in[name]


def _drop_taken_aliases(catalog: Catalog) -> None:
    owners = {name.lower(): name for name in catalog}
    for name, entry in list(catalog.items()):
        for alias in entry.aliases:
            if (owner := owners.setdefault(alias.lower(), name)) != name:
                where = catalog.defined_in[name]
                catalog.drop(name, f"{where}: {name}'s alias '{alias}' already means {owner}.")


def _drop_loops(catalog: Catalog) -> None:
    routes = {}
    for name in catalog:
        chain = [name]
        while parent := catalog.parent_of(chain[-1]):
            if parent in chain or len(chain) == limits.CATALOG_DEPTH:
                routes[name] = " -> ".join([*chain, parent])
                break
            chain.append(parent)
    for name, route in routes.items():
        where = catalog.defined_in[name]
        catalog.drop(name, f"{where}: these sources never reach a file: {route}.")
