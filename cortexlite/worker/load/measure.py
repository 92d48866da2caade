"""Measures a model by a dry run, which reads no weights, and has `fit.py` place it."""

from contextlib import closing
from functools import cache
from itertools import zip_longest

from msgspec.structs import replace

from cortexlite.ipc.devices import Placement
from cortexlite.ipc.errors import Unservable
from cortexlite.ipc.loading import Load, Profile
from cortexlite.worker.engine.speculation import draft_model
from cortexlite.worker.kernels.choice import choose
from cortexlite.worker.llama.context import ContextShape
from cortexlite.worker.llama.devices import borrowing
from cortexlite.worker.llama.dry_run import ContextMemory, measure
from cortexlite.worker.llama.model import ON_THE_CPU, LlamaModel
from cortexlite.worker.load.cards import cards_for, wants_cards
from cortexlite.worker.load.fit import Fit

_ENCODER_BYTES = 2**28  # for a projector's graph


class Measurer:
    """Plans one model, as often as the room on the cards changes. No dry run is repeated."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._kernels = choose(load.kernels)
        self._on_cpu = LlamaModel(load.path, repack=False, dry_run=True)
        if load.task == "generation" and not self._on_cpu.autoregressive:
            raise Unservable(
                f"{load.path} is not a decoder-only model, and no other kind generates."
            )
        projector_bytes = load.projector.size + _ENCODER_BYTES if load.projector else 0
        self._companion_bytes = projector_bytes + _draft_bytes(load, self._on_cpu)
        self._measure = cache(self._dry_run)

    def profile(self, load: Load) -> Profile:
        with borrowing(load.lenders if wants_cards(load) else []):
            profile = Fit(
                load,
                cards_for(load),
                self._measure,
                recurrent=self._on_cpu.recurrent,
                window=self._on_cpu.window,
                companion_bytes=self._companion_bytes,
            ).profile()
        return replace(profile, seed_caveat=self._seed_caveat(profile))

    def close(self) -> None:
        self._on_cpu.close()

    def _seed_caveat(self, profile: Profile) -> str | None:
        if profile.cards:
            return "a GPU's sums depend on the batch"
        if not self._kernels.library:
            return "llama.cpp's CPU kernels run, whose sums depend on the batch"
        if self._kernels.library.batch_dependent_nodes:
            return "some of its weights or its attention run on llama.cpp's kernels"
        return None

    def _dry_run(self, placement: Placement, shape: ContextShape) -> ContextMemory:
        if placement == ON_THE_CPU:
            with self._kernels.in_use():  # which count the operations that they leave to llama.cpp
                return measure(self._on_cpu, self._load, shape)
        with closing(self._on_cpu.dry_run_on(placement)) as placed:
            return measure(placed, self._load, shape)


def draft_load(load: Load) -> Load:
    """The settings for the draft model's context."""
    context = min(load.context, draft_model.CELLS)
    return replace(load, context=context, cells=0, kv_type="f16", profile=None)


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
                raise Unservable(
                    f"{draft.path} cannot draft for {load.name}, because their vocabularies "
                    f"differ: token {token} is {own.decode(errors='replace')!r} in one and "
                    f"{other.decode(errors='replace')!r} in the other."
                )
        settings = draft_load(load)
        return load.draft.size + measure(draft, settings, ContextShape(settings.context, 1)).total
