"""Finds a source's files as the inventory does, but first fetches, converts or replaces them.

The hub's client and the converter are slow to import, so each is imported only when needed.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cortexlite.ipc.errors import NotFound, Unservable
from cortexlite.models.catalog import Catalog
from cortexlite.models.gguf.companions import projectors_beside
from cortexlite.models.inventory import scan
from cortexlite.models.model import Model
from cortexlite.models.progress import Report
from cortexlite.models.reference import PEFT_FILES, HubReference, choose, named_file, variants
from cortexlite.models.upkeep import cleanup, conversions


@dataclass
class Installer(scan.Inventory):
    report: Report
    catalog: Catalog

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
        return next((m for m in self.scan() if m.files[0] == path), Model(reference.repo, (path,)))

    def prepared(self, model: Model) -> Model:
        """A checkpoint is converted, and the conversions of its earlier states are deleted."""
        if not model.checkpoint:
            return model
        model.check_name()
        if model.problem:
            raise Unservable(model.problem)
        folder, target = model.checkpoint, model.preview.target if model.preview else model.files[0]
        conversions.record(target.parent, "checkpoint", folder)
        if model.preview or _set_aside_damaged(model):
            from cortexlite.models.install.pull import convert

            reference = HubReference(folder.resolve().name, target.stem)
            convert(folder, reference, target.parent, self.report)
            conversions.delete_outdated(folder, self.catalog)
        return replace(model, files=(target,), preview=None)

    def _converted_adapter(self, path: Path, base: Model) -> Path:
        target = super()._converted_adapter(path, base)
        conversions.record(target.parent, "adapter", path)
        if not target.exists() or cleanup.set_aside_damaged([target]):
            from cortexlite.models.gguf.convert.write import write_adapter
            from cortexlite.models.install.pull import write_once

            write_once(target, partial(write_adapter, path, base.header), self.report)
            conversions.delete_outdated(path, self.catalog)
        return target

    def _hub_projector(self, reference: HubReference) -> Path:
        for file in scan.cached_projectors(reference):
            if not cleanup.set_aside_damaged([file]):
                return file
        from cortexlite.models.install import hub

        repo, offered = hub.list_files(reference.repo)
        if (name := named_file(reference, offered)) is None:
            raise NotFound(f"{repo} has no projector {reference.quant or ''}".strip() + ".")
        return hub.download(repo, [name], self.report)[0]

    def _hub_adapter(self, reference: HubReference) -> Path:
        for files in scan.cached_adapters(reference):
            if files[0].is_dir() or not cleanup.set_aside_damaged(files):
                return files[0]
        from cortexlite.models.install import hub

        repo, offered = hub.list_files(reference.repo)
        if ggufs := variants(offered):
            return hub.download(repo, choose(ggufs, reference).parts, self.report)[0]
        if not set(PEFT_FILES) <= set(offered):
            raise NotFound(f"{repo} has no GGUF adapter, and no {' and '.join(PEFT_FILES)}.")
        return hub.download(repo, PEFT_FILES, self.report)[0].parent


def _set_aside_damaged(model: Model) -> bool:
    return cleanup.set_aside_damaged([*model.files, *projectors_beside(model.files[0])])
