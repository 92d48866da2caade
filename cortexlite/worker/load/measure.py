"""Measures a model by a dry run, which reads no weights, and has `fit.py` place it."""

from collections.abc import Callable
from contextlib import closing
from functools import cache

from msgspec.structs import replace

from cortexlite.ipc.devices import Placement
from cortexlite.ipc.errors import NoSpace, Unservable
from cortexlite.ipc.loading import Load, Profile, Race
from cortexlite.worker.kernels.choice import choose
from cortexlite.worker.kernels.race import race_for
from cortexlite.worker.llama.context import ContextShape
from cortexlite.worker.llama.devices import backends, borrowing
from cortexlite.worker.llama.dry_run import ContextMemory, measure
from cortexlite.worker.llama.graph import repacked_layouts
from cortexlite.worker.llama.model import ON_THE_CPU, LlamaModel
from cortexlite.worker.load import predictors
from cortexlite.worker.load.cards import cards_for, free_for, wants_cards
from cortexlite.worker.load.fit import Fit

_ENCODER_BYTES = 2**28  # for a projector's graph
_SHARE_FOR_REPACKED = 0.6  # of the machine's memory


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
        self._companion_bytes = projector_bytes + predictors.draft_model_bytes(load, self._on_cpu)
        self._measure = cache(self._dry_run)
        self._head_memory = cache(self._dry_run_head)
        self._race = cache(self._find_race)
        self._head_refusal = None
        if predictors.wants_head(load):
            self._head_refusal = predictors.head_refusal(load, self._on_cpu)

    def profile(self, load: Load) -> Profile:
        with borrowing(load.lenders if wants_cards(load) else []):
            profile = self._best_fit(load)
        if not profile.cards and (race := self._race()):
            profile = self._after_race(replace(profile, race=race), race)
        return replace(profile, seed_caveat=self._seed_caveat(profile))

    def close(self) -> None:
        self._on_cpu.close()

    def _best_fit(self, load: Load) -> Profile:
        """With the model's head, unless that costs it context, or a place on its cards."""
        if not predictors.wants_head(load) or self._head_refusal:
            return replace(self._fit(load, self._measure), why_no_head=self._head_refusal)
        no_room = "there is no memory to spare for it"
        loaded = replace(load, sizes=predictors.with_head(load.sizes))
        try:
            headed = replace(self._fit(loaded, self._measure_with_head), head=True)
        except NoSpace:
            return replace(self._fit(load, self._measure), why_no_head=no_room)
        # --gpu-layers is obeyed even past a card's room, which the head must not be the cause of.
        free = {card.name: free_for(load, card) for card in cards_for(load)}
        if any(card.memory > free[card.device] for card in headed.cards):
            return replace(self._fit(load, self._measure), why_no_head=no_room)
        if headed.surprising:
            plain = self._fit(load, self._measure)
            spills = (
                bool(plain.cards)
                and not plain.streams_weights
                and (headed.streams_weights or not headed.cards)
            )
            if spills or plain.max_length > headed.max_length:
                return replace(plain, why_no_head=no_room)
        return headed

    def _fit(
        self, load: Load, dry_run: Callable[[Placement, ContextShape], ContextMemory]
    ) -> Profile:
        return Fit(
            load,
            cards_for(load),
            dry_run,
            recurrent=self._on_cpu.recurrent,
            window=self._on_cpu.window,
            companion_bytes=self._companion_bytes,
        ).profile()

    def _measure_with_head(self, placement: Placement, shape: ContextShape) -> ContextMemory:
        return self._measure(placement, shape).beside(self._head_memory(placement))

    def _dry_run_head(self, placement: Placement) -> ContextMemory:
        with closing(self._on_cpu.dry_run_on(placement, head=True)) as placed:
            return predictors.head_memory(self._load, placed)

    def _find_race(self) -> Race | None:
        library = self._kernels.library
        return race_for(library, self._load) if library and self._load.kernels == "auto" else None

    def _after_race(self, profile: Profile, race: Race) -> Profile:
        load = self._load
        if not race.lost(load.task):
            return profile
        if not race.layout:
            return replace(profile, llama_products=True)
        import psutil

        # llama.cpp repacks every type that it can, into memory that cannot be paged from the file.
        copied_output = load.sizes.output if load.sizes.tied else 0
        needs = profile.charged + copied_output
        if needs > min(load.budget, _SHARE_FOR_REPACKED * psutil.virtual_memory().total):
            return profile
        if "AMX" in repacked_layouts() and not self._suits_amx():
            return profile
        memory = profile.memory + copied_output
        return replace(profile, llama_products=True, memory=memory, charged=needs)

    def _suits_amx(self) -> bool:
        """llama.cpp's AMX products take no experts, and misread recurrent and MLA layers."""
        architecture = self._on_cpu.metadata("general.architecture")
        latent = self._on_cpu.metadata(f"{architecture}.attention.kv_lora_rank")
        return not (self._load.sizes.experts or self._on_cpu.recurrent or latent)

    def _seed_caveat(self, profile: Profile) -> str | None:
        if profile.cards:
            return "a GPU's sums depend on the batch"
        if not self._kernels.library:
            return "llama.cpp's CPU kernels run, whose sums depend on the batch"
        if profile.llama_products:
            return (
                "llama.cpp's products are faster here, and their sums depend on the batch. "
                f"--kernels {self._kernels.name} keeps ours"
            )
        if "BLAS" in backends():
            return "this build of llama.cpp gives large batches to BLAS, whose sums differ"
        if self._kernels.library.batch_dependent_nodes:
            return "some of its weights or its attention run on llama.cpp's kernels"
        return None

    def _dry_run(self, placement: Placement, shape: ContextShape) -> ContextMemory:
        if placement == ON_THE_CPU:
            with self._kernels.in_use():  # which count the operations that they leave to llama.cpp
                return measure(self._on_cpu, self._load, shape)
        with closing(self._on_cpu.dry_run_on(placement)) as placed:
            return measure(placed, self._load, shape)
