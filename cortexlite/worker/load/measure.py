"""Measures a model by a dry run, which reads no weights, and has `fit.py` place it."""

from contextlib import closing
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
    with closing(LlamaModel(load.path, repack=False, dry_run=True)) as dry_run:
        if load.task == "generation" and not dry_run.autoregressive:
            raise ModelFailure(
                f"{load.path} is not a decoder-only model, and no other kind generates."
            )
        projector_bytes = load.projector.size + _ENCODER_BYTES if load.projector else 0
        return Fit(
            load,
            gpus(),
            partial(measure, dry_run, load),
            recurrent=dry_run.recurrent,
            window=dry_run.window,
            companion_bytes=projector_bytes + _draft_bytes(load, dry_run),
        ).profile()


def draft_load(load: Load) -> Load:
    """The settings for the draft model's context."""
    return replace(load, context=min(load.context, draft_model.CELLS), cells=0, kv_type="f16")


def _draft_bytes(load: Load, target: LlamaModel) -> int:
    """The memory of the draft model, if there is one. It must have the target's vocabulary."""
    if not load.draft:
        return 0
    with closing(LlamaModel(load.draft.path, repack=False, dry_run=True)) as draft:
        pieces = zip_longest(draft.vocabulary.all_pieces(), target.vocabulary.all_pieces())
        for token, pair in enumerate(pieces):
            # Models of one family pad their vocabularies to different sizes.
            own, other = (b"" if not p or p.startswith(b"[PAD") else p for p in pair)
            if own != other:
                raise ModelFailure(
                    f"{draft.path} cannot draft for {load.name}, because their vocabularies "
                    f"differ: token {token} is {own.decode(errors='replace')!r} in one and "
                    f"{other.decode(errors='replace')!r} in the other."
                )
        settings = draft_load(load)
        return load.draft.size + sum(measure(draft, settings, settings.context, slots=1))
