"""The places where GGUF files lie: the Hugging Face cache, our conversions, and plain folders."""

import hashlib
from collections import defaultdict
from pathlib import Path

from cortexlite.home import home, hub_cache
from cortexlite.models.gguf.header import role_of
from cortexlite.models.reference import PEFT_FILES, Variant, variants

FilesByVariant = dict[Variant, tuple[Path, ...]]

PARTIAL_SUFFIX = ".cortexlite.incomplete"


def in_folder(folder: Path, pattern: str = "**/*") -> FilesByVariant:
    files = [
        path.relative_to(folder).as_posix()
        for path in folder.glob(pattern + ".[gG][gG][uU][fF]")
        if path.is_file()
    ]
    return {found: tuple(folder / part for part in found.parts) for found in variants(files)}


def models_only(contents: FilesByVariant) -> FilesByVariant:
    """Without the adapters, and the projectors whose names do not give them away."""
    return {variant: files for variant, files in contents.items() if role_of(files[0]) == "model"}


def converted_folder(repo: str) -> Path:
    return home() / "converted" / repo


def converted_copy(checkpoint: Path) -> Path:
    """Where a local checkpoint's conversion goes. Changing the checkpoint changes the place."""
    files = sorted(path for path in checkpoint.resolve().iterdir() if path.is_file())
    identity = repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files])
    return home() / "converted-local" / hashlib.sha256(identity.encode()).hexdigest()[:16]


def converted_adapter(adapter: Path, base_shape: object) -> Path:
    """The same, for a PEFT folder. Its rows' order depends on its base's heads."""
    statuses = [(adapter / name).stat() for name in PEFT_FILES]
    identity = ascii(
        [adapter.resolve(), [(s.st_size, s.st_mtime_ns) for s in statuses], base_shape]
    )
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return home() / "converted-local" / name / "adapter.gguf"


def cache_folder(repo: str) -> Path:
    """In any letter case, as the hub takes it."""
    name = f"models--{repo.replace('/', '--')}"
    same = (
        folder for folder in hub_cache().glob("models--*") if folder.name.lower() == name.lower()
    )
    return exact if (exact := hub_cache() / name).exists() else next(same, exact)


def cached_repos() -> list[str]:
    folders = hub_cache().glob("models--*--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)


def snapshots(repo: str) -> list[Path]:
    """A repo's revisions in the cache, newest first."""
    found = cache_folder(repo).glob("snapshots/*")
    return sorted(found, key=lambda folder: folder.stat().st_mtime, reverse=True)


def by_repo() -> dict[str, FilesByVariant]:
    """Every hub repo of which a whole model is here."""
    repos: dict[str, FilesByVariant] = defaultdict(dict)
    for folder in (home() / "converted").glob("*/*"):
        repos[f"{folder.parent.name}/{folder.name}"] |= in_folder(folder)
    for repo in cached_repos():
        for snapshot in reversed(snapshots(repo)):
            repos[repo] |= in_folder(snapshot)
    return {repo: contents for repo, contents in sorted(repos.items()) if contents}
