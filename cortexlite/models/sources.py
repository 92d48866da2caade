"""A path or a repo to the files that it means.

With a `report`, what is missing is fetched or converted, and what is damaged is made again.
Without one, nothing is changed.
"""

import glob
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cortexlite.ipc.errors import CortexliteError, InvalidInput, ModelFailure, NotFound
from cortexlite.models.gguf.companions import projectors_beside
from cortexlite.models.inventory import locations
from cortexlite.models.model import Model
from cortexlite.models.progress import Report
from cortexlite.models.reference import PEFT_FILES, HubReference, choose, named_file, unsplit
from cortexlite.models.upkeep import cleanup


def in_repos() -> list[Model]:
    return [
        model
        for repo, contents in locations.by_repo().items()
        for model in _in_repo(repo, locations.models_only(contents))
    ]


def in_folder(folder: Path, pattern: str = "**/*") -> list[Model]:
    contents = locations.models_only(locations.in_folder(folder.absolute(), pattern))
    names = [variant.name for variant in contents]
    return [
        Model(v.name if names.count(v.name) == 1 else v.stem, files)
        for v, files in contents.items()
    ]


def only(models: list[Model], name: str) -> Model:
    if len(models) > 1:
        raise InvalidInput(f"'{name}' can name one model, and its folder holds {len(models)}.")
    return models[0]


def from_hub(reference: HubReference, here: list[Model], report: Report | None) -> Model:
    """A repo's model. If it is `here` and whole, the hub is not asked."""
    spelled = (f"{reference.repo}:{reference.quant}" if reference.quant else reference.repo).lower()
    model = next(
        (m for m in here if m.repo and spelled in map(str.lower, (m.name, *m.aliases))), None
    )
    if model and not (report and _set_aside_damaged(model)):
        return model
    if not report:
        raise NotFound(f"{reference.repo} has not been pulled.", "model", "model_not_found")
    from cortexlite.models.install.pull import pull  # huggingface-hub is slow to import

    if model and cleanup.converted(model.files[0]):
        reference = replace(reference, quant=model.files[0].stem)
    path = pull(reference, report)
    return next((m for m in in_repos() if m.files[0] == path), Model(reference.repo, (path,)))


def at_path(path: Path, report: Report | None) -> list[Model]:
    if not path.exists():
        raise NotFound(f"There is no file or folder {path}.")
    if path.is_file():
        stem = unsplit(path.stem)
        if stem == path.stem:
            return [Model(stem, (path.absolute(),))]
        if whole := in_folder(path.parent, f"{glob.escape(stem)}-?????-of-{path.stem[-5:]}"):
            return whole
        raise ModelFailure(f"{path} is one part of a split model, and other parts are missing.")
    if models := in_folder(path):
        return models
    if (path / "config.json").exists():
        name, folder = path.resolve().name, locations.converted_copy(path)
        if report and (not in_folder(folder) or _set_aside_damaged(in_folder(folder)[0])):
            from cortexlite.models.install.pull import convert

            convert(path, HubReference(name), folder, report)
        if converted := in_folder(folder):
            return [replace(converted[0], name=name)]
    raise NotFound(f"{path} holds no GGUF model and no safetensors checkpoint.")


def projector(given: str, report: Report | None) -> Path:
    if (reference := HubReference.parse(given)) is None:
        return Path(given)
    for snapshot in locations.snapshots(reference.repo):
        files = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*.gguf")]
        name = named_file(reference, files)
        if name and not (report and cleanup.set_aside_damaged([snapshot / name])):
            return snapshot / name
    if not report:
        raise NotFound(f"The projector {given} has not been pulled.")
    from cortexlite.models.install.pull import pull_projector

    return pull_projector(reference, report)


def adapter(given: str, base: Model, report: Report | None) -> Path:
    reference = HubReference.parse(given)
    path = _adapter_in_cache(reference, report) if reference else Path(given)
    if path.is_file():
        return path
    if not all((path / name).is_file() for name in PEFT_FILES):
        raise NotFound(f"{given} is no GGUF file, and no folder with {' and '.join(PEFT_FILES)}.")
    header = base.header
    heads = header.number("attention.head_count"), header.number("attention.key_length")
    target = locations.converted_adapter(path, (header.architecture, header.width, heads))
    if target.exists() and not (report and cleanup.set_aside_damaged([target])):
        return target
    if not report:
        raise NotFound(f"The adapter {given} has not been converted. Pull its entry.")
    from cortexlite.models.install.pull import convert_adapter

    return convert_adapter(path, header, target, report)


def _adapter_in_cache(reference: HubReference, report: Report | None) -> Path:
    for snapshot in locations.snapshots(reference.repo):
        with suppress(CortexliteError):
            if contents := locations.in_folder(snapshot):
                files = contents[choose(list(contents), reference)]
                if not (report and cleanup.set_aside_damaged(files)):
                    return files[0]
        if all((snapshot / name).exists() for name in PEFT_FILES):
            return snapshot
    if not report:
        raise NotFound(f"The adapter {reference.repo} has not been pulled.")
    from cortexlite.models.install.pull import pull_adapter

    return pull_adapter(reference, report)


def _set_aside_damaged(model: Model) -> bool:
    return cleanup.set_aside_damaged([*model.files, *projectors_beside(model.files[0])])


def _in_repo(repo: str, contents: locations.FilesByVariant) -> list[Model]:
    def chosen_by(quant: str | None) -> object:
        with suppress(CortexliteError):
            return choose(list(contents), HubReference(repo, quant))
        return None

    models = []
    for variant, files in contents.items():
        tags = [variant.name, f"{variant.name}.gguf", variant.parts[0]]
        if variant.quant and chosen_by(variant.quant) == variant:
            tags.insert(0, variant.quant)
        names = [f"{repo}:{tag}" for tag in tags]
        if chosen_by(None) == variant:
            names.insert(0, repo)
        models.append(Model(names[0], files, aliases=tuple(names[1:]), repo=repo))
    return models
