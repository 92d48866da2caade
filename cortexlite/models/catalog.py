"""models.toml: names for models, with their settings."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from cortexlite.ipc import limits
from cortexlite.ipc.jobs import Sampling, Stop, StopList
from cortexlite.ipc.loading import KVType
from cortexlite.models.catalog_file import Table
from cortexlite.models.reference import HubReference, untagged

LOADING_KEYS = (
    *("context", "gpu_layers", "device", "tensor_split", "cpu_experts", "slots"),
    *("kv_cache", "idle_timeout", "projector", "draft"),
)
"""These decide how a model loads. An entry that sets none shares its source's worker."""
OWN_KEYS = ("source", "base", "description", "aliases", "download_gb", "good_for", "created")
"""These are never inherited."""
PATH_KEYS = ("source", "base", "adapter", "projector", "draft")
Purpose = Literal["chat", "code", "images", "embeddings"]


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
    good_for: list[Purpose] = []
    created: bool = False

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
            if key not in OWN_KEYS and getattr(self, key) is None
        }
        return structs.replace(self, **taken, sampling=self.sampling.over(other.sampling))


class Catalog(dict[str, CatalogEntry]):
    """The entries that are in use, by name."""

    def __init__(self, entries: Mapping[str, CatalogEntry] | None = None) -> None:
        super().__init__(entries or {})
        self.defined_in: dict[str, Path] = {}  # the last file to have each entry
        self.tables: dict[Path, dict[str, Table]] = {}  # what each file gave, for a later reload
        self.built_in: set[str] = set()  # the entries that no file of the user's mentions
        self.template_files: list[Path] = []
        self.mistakes: dict[str, str] = {}  # what is wrong with each bad entry
        self.unread: dict[Path, str] = {}  # what is wrong with each file that is bad as a whole
        self.awaits_save = False  # a file is empty, and its earlier entries stand in for now

    @property
    def problems(self) -> list[str]:
        return [*self.unread.values(), *self.mistakes.values()]

    def drop(self, name: str, mistake: str) -> None:
        self.pop(name, None)
        self.mistakes[name] = mistake
        vars(self).pop("names", None)  # so that it is worked out again

    def mistake_in(self, given: str) -> str | None:
        """Why the entry of this name was left out."""
        if self.name_of(given):
            return None
        mistakes = {name.lower(): mistake for name, mistake in self.mistakes.items()}
        return mistakes.get(given.lower()) or mistakes.get(untagged(given.lower()))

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


def path_or_name(given: str, folder: Path) -> str:
    """`given` as a path from `folder`, unless nothing is there and it could be a name or a repo."""
    # os.path, because pathlib raises for an unknown ~user, and for a name that is too long.
    local = folder.absolute() / os.path.expanduser(given)  # noqa: PTH111
    untyped = re.sub(r":\w+$", "", str(local))  # a checkpoint's folder, as in ./tune:F16
    present = os.path.exists(local) or os.path.isfile(f"{untyped}/config.json")  # noqa: PTH110, PTH113
    named = HubReference.parse(given) or not re.search(r"[/\\]|\.gguf$", given, re.IGNORECASE)
    return given if not given or (named and not present) else str(local)
