"""Local folders of safetensors. Each is a model before it is converted, so that it is listed."""

import os
import re
from functools import lru_cache
from pathlib import Path

from cortexlite.ipc.errors import InvalidInput
from cortexlite.models.inventory import locations
from cortexlite.models.model import Model, Preview
from cortexlite.models.weight_types import WEIGHT_TYPES


def is_checkpoint(folder: Path) -> bool:
    def has(name: str) -> bool:
        return os.path.isfile(folder / name)  # noqa: PTH113  (pathlib raises for a long name)

    return has("config.json") and (has("model.safetensors") or has(locations.SHARD_INDEX))


def split_type(path: Path) -> tuple[Path, str | None]:
    """The folder and the weight type in ./tune:F16. Any other path has no type."""
    typed = re.fullmatch(r"(.+):(\w+)", str(path), re.DOTALL)
    if typed and not os.path.lexists(path) and is_checkpoint(Path(typed[1])):
        return Path(typed[1]), typed[2]
    return path, None


def below(folder: Path) -> list[Path]:
    """The checkpoints in a folder, or under it. One with a GGUF file of its own needs no other."""
    found = sorted(config.parent for config in folder.absolute().glob("**/config.json"))
    return [f for f in found if is_checkpoint(f) and not locations.in_folder(f, "*")]


def model_of(folder: Path, name: str, wanted: str | None = None) -> Model:
    """Its conversion to the `wanted` type, or to its default one, whether or not that is made."""
    folder = folder.absolute()
    try:
        preview = _preview(folder, wanted, locations.converted_copy(folder))
    except (InvalidInput, OSError) as error:
        return Model(name, (folder / "config.json",), checkpoint=folder, problem=str(error))
    aliases = (f"{name}:{preview.target.stem}",)
    if preview.target.exists():
        return Model(name, (preview.target,), aliases=aliases, checkpoint=folder)
    return Model(name, preview.shards, aliases=aliases, checkpoint=folder, preview=preview)


def models_of(folder: Path, name: str) -> list[Model]:
    """It in its default type, and in each other one that it has been converted to."""
    default = model_of(folder, name)
    if default.problem:
        return [default]
    made = sorted(file.stem for file in locations.converted_copy(folder).glob("*.gguf"))
    others = (kind for kind in made if kind in WEIGHT_TYPES)
    return [
        default,
        *(
            Model(f"{name}:{kind}", model_of(folder, name, kind).files, checkpoint=folder)
            for kind in others
            if f"{name}:{kind}" not in default.aliases
        ),
    ]


@lru_cache(maxsize=1024)
def _preview(folder: Path, wanted: str | None, copy: Path) -> Preview:
    """`copy` changes with the checkpoint's files, so it keys the cache."""
    # These bring in numpy, which only those who have a checkpoint should wait for.
    from cortexlite.models.gguf.convert import write
    from cortexlite.models.gguf.convert.checkpoint import HubCheckpoint

    checkpoint = HubCheckpoint(folder, str(folder))
    with checkpoint.refusing_odd_settings():
        kind = write.weight_type(checkpoint, wanted)
        return Preview(
            write.expected_header(checkpoint, kind),
            tuple(folder / shard for shard in checkpoint.shards()),
            copy / f"{kind}.gguf",
            write.estimated_size(checkpoint, kind),
            write.has_projector(checkpoint),
        )
