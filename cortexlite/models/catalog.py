"""models.toml: names for models, with their settings."""

import os
import re
import tomllib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field, structs

from cortexlite.home import home
from cortexlite.ipc import limits
from cortexlite.ipc.devices import shares
from cortexlite.ipc.errors import InvalidInput, did_you_mean
from cortexlite.ipc.jobs import Sampling, Stop, StopList
from cortexlite.ipc.loading import KVType
from cortexlite.models import added
from cortexlite.models.reference import HubReference, untagged

VERSION = 1
_PACKAGE = Path(__file__).parent.parent


LOADING_KEYS = (
    *("context", "gpu_layers", "device", "tensor_split", "cpu_experts", "slots"),
    *("kv_cache", "idle_timeout", "projector", "draft"),
)
"""These decide how a model loads. An entry that sets none shares its source's worker."""
_OWN_KEYS = ("source", "base", "description", "aliases", "download_gb")  # never inherited


class CatalogEntry(Struct):
    source: str = ""
    description: str = ""
    context: Annotated[int, Meta(ge=2)] | None = None
    sampling: Sampling = field(default_factory=Sampling)
    template: str | None = None
    tiktoken: str | None = None
    system: str | None = None
    stop: Stop | StopList | None = None
    aliases: list[str] = []
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    truncate: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    gpu_layers: Annotated[int, Meta(ge=0)] | Literal["auto"] | None = None
    device: str | list[str] | None = None
    tensor_split: str | list[float] | None = None
    cpu_experts: Annotated[int, Meta(ge=0)] | Literal["auto", "all"] | None = None
    slots: Annotated[int, Meta(ge=1, le=limits.SLOTS)] | None = None
    kv_cache: KVType | None = None
    idle_timeout: Annotated[float, Meta(ge=0)] | None = None
    projector: str | None = None
    draft: str | None = None
    base: str | None = None
    adapter: str | None = None
    scale: Annotated[float, Meta(ge=-100, le=100)] | None = None
    download_gb: Annotated[float, Meta(gt=0, le=10**6)] | None = None

    @property
    def origin(self) -> str:
        return self.base or self.source

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def loading(self) -> dict[str, Any]:
        return {key: value for key in LOADING_KEYS if (value := getattr(self, key)) is not None}

    @property
    def settings(self) -> "CatalogEntry":
        """All that changes how the model loads or answers."""
        return CatalogEntry().over(self)

    def over(self, other: "CatalogEntry") -> "CatalogEntry":
        """This entry, with the settings that it leaves out taken from `other`."""
        taken = {
            key: getattr(other, key)
            for key in self.__struct_fields__
            if key not in _OWN_KEYS and getattr(self, key) is None
        }
        return structs.replace(self, **taken, sampling=self.sampling.over(other.sampling))


class Catalog(dict[str, CatalogEntry]):
    """The entries, by name."""

    @cached_property
    def names(self) -> dict[str, str]:
        """From each name and alias, in lower case, to the entry's own name."""
        return {n.lower(): name for name, entry in self.items() for n in (name, *entry.aliases)}

    def name_of(self, given: str) -> str | None:
        return self.names.get(given.lower()) or self.names.get(untagged(given.lower()))

    def parent_of(self, name: str) -> str | None:
        """The entry that this one is made from. A `source` that could be a repo means the repo."""
        entry = self[name]
        parent = None if HubReference.parse(entry.source) else self.names.get(entry.origin.lower())
        return None if parent == name else parent


def catalog_files(extra: Iterable[Path]) -> list[Path]:
    """The files whose edits change the catalog. The first two need not exist."""
    return [added.RECORD.path, home() / "models.toml", *extra]


def load_catalog(extra: Iterable[Path] = ()) -> Catalog:
    """Merge the built-in catalog, added files, the user's own and `extra`. A later one wins."""
    packaged = _PACKAGE / "models.toml"  # in a checkout it lies beside the package
    built_in = packaged if packaged.exists() else _PACKAGE.parent / "models.toml"
    added_file, own, *extra = catalog_files(extra)
    sources = [
        (built_in, _tables(built_in)),
        (added_file, {name: {"source": file} for name, file in added.read().items()}),
        (own, _tables(own) if own.exists() else {}),
        *((path, _tables(path)) for path in extra),
    ]
    catalog = Catalog()
    spellings: dict[str, str] = {}
    defined: dict[str, Path] = {}
    for path, tables in sources:
        seen = set()
        for name, table in tables.items():
            if name.lower() in seen:
                raise InvalidInput(f"{path}: two models are named '{name}', ignoring letter case.")
            seen.add(name.lower())
            known = spellings.setdefault(name.lower(), name)
            catalog[known], defined[known] = _entry(path, name, table, catalog.get(known)), path
            if not catalog[known].origin:
                raise InvalidInput(
                    f"{path}: [models.{name}] needs a source: a path, or owner/repo[:QUANT]."
                    + did_you_mean(name, catalog.keys() - {known})
                )
    for name, entry in catalog.items():
        for alias in entry.aliases:
            if (owner := spellings.setdefault(alias.lower(), name)) != name:
                raise InvalidInput(
                    f"{defined[name]}: {name}'s alias '{alias}' already means {owner}."
                )
    for name in catalog:
        chain = [name]
        while named := catalog.parent_of(chain[-1]):
            if named in chain or len(chain) == limits.CATALOG_DEPTH:
                route = " -> ".join([*chain, named])
                raise InvalidInput(f"{defined[name]}: these sources never reach a file: {route}.")
            chain.append(named)
    return catalog


def path_or_name(given: str, folder: Path) -> str:
    """`given` as a path from `folder`, unless nothing is there and it could be a name or a repo."""
    local = folder.absolute() / Path(given).expanduser()
    named = HubReference.parse(given) or not re.search(r"[/\\]|\.gguf$", given, re.IGNORECASE)
    return given if not given or (named and not os.path.exists(local)) else str(local)  # noqa: PTH110


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > limits.CATALOG_BYTES:
            raise InvalidInput(f"{path} is larger than {limits.CATALOG_BYTES} bytes.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _tables(path: Path) -> dict[str, Any]:
    text = _text(path)
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = " Put a Windows path in 'single quotes'." if "\\" in text else ""
        hint += " Use straight quotes, not curly ones." if set(text) & set("“”‘’") else ""
        if at := re.search(r"at line (\d+)", str(error)):  # ascii() shows invisible characters
            hint += " The line is " + ascii(text.split("\n")[int(at[1]) - 1][:200])
        raise InvalidInput(f"{path} is not valid TOML: {error}.{hint}") from None
    _check_keys(path, "the top level", document, ("version", "models"))
    if document.get("version", VERSION) != VERSION:
        raise InvalidInput(
            f"{path} has version {document['version']!r}, and this cortexlite reads "
            f"version = {VERSION}."
        )
    models = document.get("models", {})
    if not isinstance(models, dict) or not all(isinstance(t, dict) for t in models.values()):
        raise InvalidInput(f"{path}: write each model as a table, [models.NAME].")
    return models


def _entry(
    path: Path, name: str, table: dict[str, Any], earlier: CatalogEntry | None
) -> CatalogEntry:
    where = f"[models.{name}]"
    for key, value in table.items():
        if (
            isinstance(value, dict)
            and ("source" in value or "base" in value or key[:1].isdigit())
            and key not in CatalogEntry.__struct_fields__
        ):
            raise InvalidInput(f'{path}: a name with a dot needs quotes: [models."{name}.{key}"].')
    _check_keys(path, where, table, CatalogEntry.__struct_fields__)
    if isinstance(table.get("sampling"), dict):
        _check_keys(path, f"{where}'s sampling", table["sampling"], Sampling.__struct_fields__)
    inherited = structs.asdict(earlier) if earlier and not table.keys() & {"source", "base"} else {}
    try:
        entry = msgspec.convert(inherited | table, CatalogEntry)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{path}: in {where}: {str(error).replace('$.', '')}.") from None
    shares(entry.tensor_split, f"{path}: in {where}, 'tensor_split'")
    if inherited:
        entry.sampling = entry.sampling.over(inherited["sampling"])
    for key in table.keys() & {"source", "base", "adapter", "projector", "draft"}:
        setattr(entry, key, path_or_name(table[key].strip(), path.parent))
    if entry.source and entry.base:
        raise InvalidInput(f"{path}: {where} has both 'source' and 'base'. An adapter has 'base'.")
    if bool(entry.base) != bool(entry.adapter) or (entry.scale is not None and not entry.adapter):
        raise InvalidInput(f"{path}: {where} needs both 'base' and 'adapter', to be an adapter.")
    if entry.base and entry.loading:
        raise InvalidInput(
            f"{path}: {where} shares its base's worker, so set '{min(entry.loading)}' on the base."
        )
    if "template" in table and entry.template and "{" not in entry.template:
        entry.template = _text(path.parent / Path(entry.template).expanduser())
    return entry


def _check_keys(path: Path, where: str, table: dict[str, Any], valid: tuple[str, ...]) -> None:
    for key in table:
        if key not in valid:
            near = did_you_mean(key, valid)
            if key in Sampling.__struct_fields__:
                near = f" Did you mean 'sampling.{key}'?"
            raise InvalidInput(
                f"{path}: {where} has the unknown key '{key}'.{near} The keys are: "
                f"{', '.join(valid)}."
            )
