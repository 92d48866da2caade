"""The models that Ollama and LM Studio keep on this machine. Their files are only ever read."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from cortexlite.ipc.jobs import Sampling
from cortexlite.models.catalog import CatalogEntry
from cortexlite.models.inventory import locations
from cortexlite.models.model import OLLAMA_ONLY, Model

_DAMAGED = (OSError, ValueError, RecursionError, msgspec.MsgspecError)


class _Layer(Struct, rename="camel"):
    media_type: str
    digest: str

    @property
    def kind(self) -> str:
        return self.media_type.rpartition(".")[2]


class _Manifest(Struct):
    layers: list[_Layer] | None = None


class _Settings(Struct, rename="camel"):
    downloads_folder: str


def in_other_apps() -> list[Model]:
    if os.environ.get("CORTEXLITE_OTHER_APPS", "").lower() in ("0", "off", "false", "no"):
        return []
    found: list[Model] = []
    for search, folders in ((_in_ollama, _ollama_folders()), (_in_lm_studio, _lm_studio_folders())):
        for folder in folders:
            with suppress(OSError):
                found += search(folder.absolute())
    return found


def _ollama_folders() -> Iterator[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        yield Path(chosen)
    else:
        yield Path("~/.ollama/models").expanduser()
        yield Path("/usr/share/ollama/.ollama/models")  # when it runs as a Linux service


def _in_ollama(folder: Path) -> Iterator[Model]:
    for path in sorted((folder / "manifests").glob("*/*/*/*")):
        host, owner, name, tag = path.parts[-4:]
        name = f"{host}/{owner}/{name}".removeprefix("registry.ollama.ai/").removeprefix("library/")
        with suppress(*_DAMAGED):
            layers = msgspec.json.decode(path.read_bytes(), type=_Manifest).layers or []
            blobs = {
                layer.kind: folder / "blobs" / layer.digest.replace(":", "-")
                for layer in layers
                if re.fullmatch("sha256[:-][0-9a-f]{64}", layer.digest)
            }
            weights = blobs.get("model") or blobs.get("tensor")  # a cloud model has neither
            if weights and weights.is_file():
                yield Model(
                    f"{name}:{tag}",
                    (weights,),
                    _modelfile(blobs),
                    aliases=(name,) if tag == "latest" else (),
                    app="Ollama",
                    problem=OLLAMA_ONLY if "model" not in blobs else None,
                    adapter=blobs.get("adapter"),
                    named_projector=blobs.get("projector"),
                )


def _modelfile(blobs: dict[str, Path]) -> CatalogEntry:
    """A Modelfile's settings. Its template is Go, not Jinja, so the GGUF file's own is used."""
    entry = CatalogEntry(system=blobs["system"].read_text("utf-8") if "system" in blobs else None)
    settings: dict[str, Any] = {}
    if "params" in blobs:
        settings = msgspec.json.decode(blobs["params"].read_bytes(), type=dict[str, Any])
    entry.sampling = Sampling.valid_part(settings)
    with suppress(msgspec.ValidationError):
        own = msgspec.convert(
            {"stop": settings.get("stop"), "context": settings.get("num_ctx")}, CatalogEntry
        )
        entry.stop, entry.context = own.stop, own.context
    return entry


def _lm_studio_folders() -> Iterator[Path]:
    homes = [Path("~/.lmstudio"), Path("~/.cache/lm-studio")]
    with suppress(*_DAMAGED):
        homes.append(Path(Path("~/.lmstudio-home-pointer").expanduser().read_text("utf-8").strip()))
    for home in dict.fromkeys(home.expanduser() for home in homes):
        yield home / "models"
        with suppress(*_DAMAGED):
            settings = msgspec.json.decode((home / "settings.json").read_bytes(), type=_Settings)
            if Path(settings.downloads_folder).is_absolute():
                yield Path(settings.downloads_folder)


def _in_lm_studio(folder: Path) -> Iterator[Model]:
    """LM Studio names a model after its repo, and adds @QUANT if the repo has several."""
    contents = locations.models_only(locations.in_folder(folder, "*/*/**/*"))
    keys = {v: v.stem.split("/")[1].lower().removesuffix("-gguf") for v in contents}
    counts = Counter(keys.values())
    for variant, files in contents.items():
        key, publisher = keys[variant], variant.stem.split("/")[0].lower()
        exact = f"{key}@{(variant.quant or variant.name).lower()}"
        aliases = (key, exact, f"{publisher}/{key}", f"{publisher}/{exact}", variant.name)
        yield Model(key if counts[key] == 1 else exact, files, aliases=aliases, app="LM Studio")
