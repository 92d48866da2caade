"""Finds a source's files as the inventory does, but first fetches, converts or replaces them.

pull.py is imported only when it is needed, because huggingface-hub is slow to import.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cortexlite.ipc.errors import NotFound
from cortexlite.models.gguf.companions import projectors_beside
from cortexlite.models.inventory import locations, scan
from cortexlite.models.model import Model
from cortexlite.models.progress import Report
from cortexlite.models.reference import HubReference
from cortexlite.models.upkeep import cleanup


@dataclass
class Installer(scan.Inventory):
    report: Report
    installs = True

    def from_hub(self, reference: HubReference) -> Model:
        """If the model is here and whole, the hub is not asked."""
        with suppress(NotFound):
            model = super().from_hub(reference)
            if not _set_aside_damaged(model):
                return model
            if cleanup.converted(model.files[0]):  # convert it to the same type again
                reference = replace(reference, quant=model.files[0].stem)
        from cortexlite.models.install.pull import pull

        path = pull(reference, self.report)
        installed = (model for repo in locations.repos() for model in scan.in_repo(repo))
        return next((m for m in installed if m.files[0] == path), Model(reference.repo, (path,)))

    def _converted_checkpoint(self, path: Path) -> list[Model]:
        models = super()._converted_checkpoint(path)
        if not models or _set_aside_damaged(models[0]):
            from cortexlite.models.install.pull import convert

            convert(
                path, HubReference(path.resolve().name), locations.converted_copy(path), self.report
            )
        return super()._converted_checkpoint(path)

    def _converted_adapter(self, path: Path, base: Model) -> Path:
        target = super()._converted_adapter(path, base)
        if not target.exists() or cleanup.set_aside_damaged([target]):
            from cortexlite.models.install.pull import convert_adapter

            convert_adapter(path, base.header, target, self.report)
        return target

    def _hub_projector(self, reference: HubReference, given: str) -> Path:
        for file in scan.cached_projectors(reference):
            if not cleanup.set_aside_damaged([file]):
                return file
        from cortexlite.models.install.pull import pull_projector

        return pull_projector(reference, self.report)

    def _hub_adapter(self, reference: HubReference) -> Path:
        for files in scan.cached_adapters(reference):
            if files[0].is_dir() or not cleanup.set_aside_damaged(files):
                return files[0]
        from cortexlite.models.install.pull import pull_adapter

        return pull_adapter(reference, self.report)


def _set_aside_damaged(model: Model) -> bool:
    return cleanup.set_aside_damaged([*model.files, *projectors_beside(model.files[0])])
