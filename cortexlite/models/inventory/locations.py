"""The places where GGUF files lie: the Hugging Face cache, our conversions, and plain folders."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cortexlite.home import home, hub_cache
from cortexlite.models.gguf.header import Header, role_of
from cortexlite.models.reference import PEFT_FILES, Variant, unsplit, variants

FilesByVariant = dict[Variant, tuple[Path, ...]]

PARTIAL_SUFFIX = ".cortexlite.incomplete"
SHARD_INDEX = "model.safetensors.index.json"
CHECKPOINT_SETTINGS = (
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"),
    *("modules.json", "1_Pooling/config.json", "chat_template.json", "preprocessor_config.json"),
    SHARD_INDEX,
)
"""The files that the converter reads, besides config.json and the weights."""
_GGUF = ".[gG][gG][uU][fF]"


def in_folder(folder: Path, pattern: str = "**/*") -> FilesByVariant:
    files = [
        path.relative_to(folder).as_posix()
        for path in folder.glob(pattern + _GGUF)
        if os.path.isfile(path)  # noqa: PTH113  (pathlib raises for a link that it may not follow)
    ]
    return {found: tuple(folder / part for part in found.parts) for found in variants(files)}


def strays(folder: Path, contents: FilesByVariant) -> dict[Path, str]:
    """What is wrong with each link that leads nowhere, and each split model that lacks a part."""
    whole = {file for files in contents.values() for file in files}
    found, splits = {}, set()
    for file in sorted(folder.glob(f"**/[!.]*{_GGUF}")):
        split = file.parent / unsplit(file.stem)
        if file.is_symlink() and not os.path.exists(file):  # noqa: PTH110
            found[file] = f"{file} is a link to {file.readlink()}, which is gone."
        elif file not in whole and split.name != file.stem and split not in splits:
            found[file] = f"{file} is one part of a split model, and other parts are missing."
            splits.add(split)
    return found


def models_only(contents: FilesByVariant) -> FilesByVariant:
    """Leave out adapters and projectors, which only their headers may tell from models."""
    return {variant: files for variant, files in contents.items() if role_of(files[0]) == "model"}


def converted_folder(repo: str) -> Path:
    return home() / "converted" / repo


def created_folder() -> Path:
    """It has a folder for each model that `create` has converted or quantised."""
    return home() / "created"


def converted_copy(checkpoint: Path) -> Path:
    """Where a local checkpoint's conversion goes. Changing the checkpoint changes the place."""

    def place_for(candidates: Iterable[Path]) -> Path:
        files = sorted(path for path in candidates if path.is_file())
        identity = repr([(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files])
        name = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]
        return home() / "converted-local" / name

    folder = checkpoint.resolve()
    # Earlier releases went by every file in the folder, so that even a log changed the place.
    if (earlier := place_for(folder.iterdir())).exists():
        return earlier
    settings = (folder / name for name in ("config.json", *CHECKPOINT_SETTINGS))
    return place_for([*settings, *folder.glob("*.safetensors")])


def converted_adapter(adapter: Path, base: Header) -> Path:
    """Where a PEFT folder's conversion goes. The order of its rows depends on its base's heads."""
    heads = base.number("attention.head_count"), base.number("attention.key_length")
    shape = base.architecture, base.width, heads
    identity = ascii([adapter.resolve(), adapter_stamps(adapter), shape])
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return home() / "converted-local" / name / "adapter.gguf"


def adapter_stamps(adapter: Path) -> list[tuple[int, int]]:
    statuses = [(adapter / name).stat() for name in PEFT_FILES]
    return [(status.st_size, status.st_mtime_ns) for status in statuses]


def cache_folder(repo: str) -> Path:
    """A repo's folder in the cache. The hub ignores letter case, so this does too."""
    name = f"models--{repo.replace('/', '--')}"
    if (exact := hub_cache() / name).exists():
        return exact
    return next((f for f in hub_cache().glob("models--*") if f.name.lower() == name.lower()), exact)


def cached_repos() -> list[str]:
    folders = hub_cache().glob("models--*--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)


def snapshots(repo: str) -> list[Path]:
    """A repo's revisions in the cache, newest first."""
    found = cache_folder(repo).glob("snapshots/*")
    return sorted(found, key=lambda folder: folder.stat().st_mtime, reverse=True)


def repos() -> list[str]:
    """Every hub repo that has been downloaded from, or converted."""
    converted = (home() / "converted").glob("*/*")
    return sorted({*cached_repos(), *(f"{path.parent.name}/{path.name}" for path in converted)})


def repo_folders(repo: str) -> list[Path]:
    """Where a repo's files may lie. A file in a later folder replaces one of the same name."""
    return [converted_folder(repo), *reversed(snapshots(repo))]


def in_repo(repo: str) -> FilesByVariant:
    found = (item for folder in repo_folders(repo) for item in in_folder(folder).items())
    return models_only(dict(found))


def fingerprint(folders: list[Path]) -> list[tuple[Path, int, int]]:
    """It changes when a GGUF file in these folders is added, changed or removed.

    A folder's own time would be cheaper to check, but it misses a file that is rewritten in place.
    """
    found = []
    for file in (file for folder in folders for file in folder.glob(f"**/*{_GGUF}")):
        with suppress(OSError):  # it was deleted just now
            status = file.stat() if os.path.exists(file) else file.lstat()  # noqa: PTH110
            found.append((file, status.st_size, status.st_mtime_ns))
    return found
