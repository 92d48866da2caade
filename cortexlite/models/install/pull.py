"""Brings a model onto this machine: downloads its GGUF files, or converts its checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath

from cortexlite.home import check_length, commit, delete_file, home, writing
from cortexlite.ipc.errors import HubFailure, NotFound
from cortexlite.models.gguf.companions import projectors_beside
from cortexlite.models.install import hub
from cortexlite.models.install.quantise import quantise
from cortexlite.models.inventory.locations import (
    CHECKPOINT_SETTINGS,
    SHARD_INDEX,
    converted_folder,
    snapshots,
)
from cortexlite.models.model import Model
from cortexlite.models.progress import Progress, Report
from cortexlite.models.reference import (
    HubReference,
    choose,
    family,
    projectors,
    variants,
)
from cortexlite.models.weight_types import QUANTISED_TYPES


def pull(reference: HubReference, report: Report) -> Path:
    """Fetch a repo's model, and return its first file."""
    try:
        repo, files = hub.list_files(reference.repo)
    except HubFailure:
        # Offline, a checkpoint that another program has fetched can still be converted.
        if folder := fetched_checkpoint(reference.repo):
            return convert(folder, reference, converted_folder(reference.repo), report)
        raise
    if offered := variants(files):
        # The projector comes first, so that a model which is listed is whole.
        parts = choose(offered, reference).parts
        projector = projector_for(parts[0], files)
        return hub.download(repo, [*projector, *parts], report, loaded=1)[len(projector)]
    if "config.json" not in files or not {"model.safetensors", SHARD_INDEX} & set(files):
        raise NotFound(
            f"{repo} has no whole GGUF model and no safetensors checkpoint.",
            "model",
            "model_not_found",
        )
    from cortexlite.models.gguf.convert.checkpoint import HubCheckpoint
    from cortexlite.models.gguf.convert.write import loaded_share, weight_type

    wanted = ["config.json", *(name for name in CHECKPOINT_SETTINGS if name in files)]
    checkpoint = HubCheckpoint(hub.download(repo, wanted, report)[0].parent, repo)
    kind = weight_type(checkpoint, reference.quant)  # refuse before fetching the weights
    hub.download(repo, checkpoint.shards(), report, loaded_share(checkpoint, kind))
    return convert(
        checkpoint.folder, HubReference(repo, reference.quant), converted_folder(repo), report
    )


def fetched_checkpoint(repo: str) -> Path | None:
    for folder in snapshots(repo):
        if any(folder.glob("model*.safetensors")) and (folder / "tokenizer.json").exists():
            return folder
    return None


def pull_missing_projector(model: Model, report: Report) -> None:
    """Fetch an installed model's projector, if it has none and its repo has one."""
    first = model.files[0]
    if not model.repo or model.entry.projector is not None or projectors_beside(first):
        return
    with suppress(HubFailure, NotFound):  # offline, it is installed all the same
        if not first.is_relative_to(home() / "converted"):
            repo, files = hub.list_files(model.repo)
            hub.download(repo, projector_for(first.name, files), report)
        elif any(first.parent.glob("mmproj*.damaged-*")):
            pull(HubReference(model.repo, first.stem), report)


def projector_for(weights: str, files: list[str]) -> list[str]:
    name = family(PurePosixPath(weights).stem)
    own = [file for file in projectors(files) if name.startswith(family(PurePosixPath(file).stem))]
    return (own or projectors(files))[:1]


def convert(source: Path, reference: HubReference, folder: Path, report: Report) -> Path:
    # These bring in numpy, which a server that converts nothing has no use for.
    from cortexlite.models.gguf.convert import write
    from cortexlite.models.gguf.convert.checkpoint import HubCheckpoint

    checkpoint = HubCheckpoint(source, reference.repo)
    kind = write.weight_type(checkpoint, reference.quant)
    first_kind = "F16" if kind in QUANTISED_TYPES else kind
    if not (target := folder / f"{kind}.gguf").exists():
        # The tensors are written twice: once as they are made, and then after the header.
        size = 2 * write.estimated_size(checkpoint, first_kind)
        hub.check_space(folder, size, f"Converting {checkpoint.name}")
    if write.has_projector(checkpoint):
        write_once(folder / "mmproj-F16.gguf", partial(write.write_projector, checkpoint), report)
    write_first = partial(write.write_gguf, checkpoint, first_kind)

    def write_quantised(unfinished: Path, report: Report) -> None:
        with _draft_of(folder / f"{first_kind}.gguf", report) as unquantised:
            write_first(unquantised, report)
            quantise(unquantised, kind, checkpoint.name, unfinished, report)

    return write_once(target, write_first if kind == first_kind else write_quantised, report)


def write_once(target: Path, write: Callable[[Path, Report], object], report: Report) -> Path:
    """Make a file unless another process has. It appears only when it is whole."""
    with _draft_of(target, report) as unfinished:
        if not target.exists():
            write(unfinished, report)
            commit(unfinished, target)
    return target


@contextmanager
def _draft_of(target: Path, report: Report) -> Iterator[Path]:
    """Yield a path that no other process writes. What is left there is then deleted."""
    unfinished = target.with_suffix(".part")
    check_length(Path(f"{target}.lock"), "CORTEXLITE_HOME")
    with writing(target, partial(report, Progress("waiting", target.name, 0, 1))):
        try:
            yield unfinished
        finally:
            delete_file(unfinished)
