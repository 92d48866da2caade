"""Measures a model by a dry run, which reads no weights, and has `fit.py` place it."""

from functools import partial
from itertools import zip_longest

from msgspec.structs import replace

from cortexlite.ipc.errors import ModelFailure
from cortexlite.ipc.loading import Load, Profile
from cortexlite.worker.engine.speculation import draft_model
from cortexlite.worker.llama.backend import gpus
from cortexlite.worker.llama.context import measure
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.load.fit import Fit

_ENCODER_BYTES = 2**28  # for a projector's graph


def profile(load: Load) -> Profile:
    """Measure a model without loading its weights, and fit it to this machine."""
    dry_run = LlamaModel(load.path, repack=False, dry_run=True)
    try:
        if load.task == "generation" and not dry_run.autoregressive:
            raise ModelFailure(
                f"{load.path} is not a decoder-only model, and no other kind generates."
            )
        sizes = partial(measure, dry_run, load)
        companion_bytes = load.projector.size + _ENCODER_BYTES if load.projector else 0
        companion_bytes += _measure_draft(load, dry_run)
        return Fit(
            load,
            gpus(),
            sizes,
            recurrent=dry_run.recurrent,
            window=dry_run.window,
            companion_bytes=companion_bytes,
        ).profile()
    finally:
        dry_run.free()


def draft_load(load: Load) -> Load:
    return replace(load, context=min(load.context, draft_model.CELLS), cells=0, kv_type="f16")


def _measure_draft(load: Load, target: LlamaModel) -> int:
    if not load.draft:
        return 0
    dry_run = LlamaModel(load.draft.path, repack=False, dry_run=True)
    try:
        pieces = zip_longest(dry_run.vocabulary.all_pieces(), target.vocabulary.all_pieces())
        for token, pair in enumerate(pieces):
            # Models of one family pad their vocabularies to different sizes.
            own, other = (b"" if not p or p.startswith(b"[PAD") else p for p in pair)
            if own != other:
                raise ModelFailure(
                    f"{dry_run.path} cannot draft for {load.name}, because their vocabularies "
                    f"differ: token {token} is {own.decode(errors='replace')!r} in one and "
                    f"{other.decode(errors='replace')!r} in the other."
                )
        own_load = draft_load(load)
        return load.draft.size + sum(measure(dry_run, own_load, own_load.context, 1))
    finally:
        dry_run.free()
