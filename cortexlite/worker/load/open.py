"""Puts a model on its devices and builds the runner that serves it."""

from functools import partial
from itertools import zip_longest

from msgspec.structs import replace

from cortexlite.ipc.errors import ModelFailure
from cortexlite.ipc.loading import Build, Load, Probe, Profile, Ready
from cortexlite.worker.engine.speculation import draft_model
from cortexlite.worker.engine.speculation.draft_model import DraftModel
from cortexlite.worker.engine.step_budget import GPU, LLAMA_CPU, OUR_CPU, Pace
from cortexlite.worker.input.image_encoder import Sight
from cortexlite.worker.input.prompts import Prompter
from cortexlite.worker.kernels.choice import KernelChoice, choose
from cortexlite.worker.llama.backend import features, gpus
from cortexlite.worker.llama.context import Context, measure
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.llama.projector import Projector
from cortexlite.worker.load.fit import Fit, usable
from cortexlite.worker.tasks.embed import Embedding, Reranking
from cortexlite.worker.tasks.generate import Generation
from cortexlite.worker.tasks.runner import Emit, Runner

_ENCODER_BYTES = 2**28  # for a projector's graph
_EVERY_LAYER = 999


def describe_build(probe: Probe) -> Build:
    kernels = choose(probe.kernels)
    return Build(features(), usable(gpus()), kernels.name, kernels.fallback)


def profile(load: Load) -> Profile:
    """Measure a model without loading its weights, and fit it to this machine."""
    hollow = LlamaModel(load.path, repack=False, hollow=True)
    try:
        if load.task == "generation" and not hollow.autoregressive:
            raise ModelFailure(
                f"{load.path} is not a decoder-only model, and no other kind generates."
            )
        sizes = partial(measure, hollow, load)
        companions = load.projector.size + _ENCODER_BYTES if load.projector else 0
        companions += _measure_draft(load, hollow)
        return Fit(
            load,
            gpus(),
            sizes,
            recurrent=hollow.recurrent,
            window=hollow.window,
            companions=companions,
        ).profile()
    finally:
        hollow.free()


def load_runner(load: Load, emit: Emit) -> tuple[Runner, Prompter, Ready]:
    plan = load.profile
    assert plan
    load.context, load.cells = plan.max_length, plan.cells
    kernels, layers = choose(load.kernels), plan.gpu_layers
    repack = kernels.repacks(load.weights)
    model = LlamaModel(load.path, layers, cpu_experts=plan.cpu_experts, repack=repack)
    prompter = Prompter(model, load, _sight(load, model, kernels))
    pace = GPU if layers else OUR_CPU if kernels.library else LLAMA_CPU
    runner: Runner
    with kernels.in_use():
        if load.task == "generation":
            draft = _draft(load, model, kernels, pace)
            runner = Generation(model, load, prompter, emit, pace, kernels, draft)
        else:
            runner = (Embedding if load.task == "embedding" else Reranking)(model, load, emit, pace)
    where = f"CPU, {load.threads} thread{'s' * (load.threads > 1)}"
    if layers:
        names = ", ".join(f"{device.name} ({device.description})" for device in usable(gpus()))
        where = f"{names}, {layers} of {len(load.sizes.layers) + 1} layers"
    ready = Ready(
        where, load.context, prompter.describe(), kernels.name, kernels.fallback, runner.slots
    )
    return runner, prompter, ready


def _sight(load: Load, model: LlamaModel, kernels: KernelChoice) -> Sight | None:
    def open_projector() -> Projector:
        assert load.projector and load.profile
        with kernels.in_use():
            gpu = bool(load.profile.gpu_layers)
            return Projector(load.projector.path, model, load.threads, gpu=gpu)

    sight = Sight(open_projector) if load.projector else None
    if sight and load.needs_projector:
        _ = sight.projector
    return sight


def _draft_load(load: Load) -> Load:
    return replace(load, context=min(load.context, draft_model.CELLS), cells=0, kv_type="f16")


def _measure_draft(load: Load, target: LlamaModel) -> int:
    if not load.draft:
        return 0
    hollow = LlamaModel(load.draft.path, repack=False, hollow=True)
    try:
        pieces = zip_longest(hollow.vocabulary.all_pieces(), target.vocabulary.all_pieces())
        for token, pair in enumerate(pieces):
            # Models of one family pad their vocabularies to different sizes.
            own, other = (b"" if not p or p.startswith(b"[PAD") else p for p in pair)
            if own != other:
                raise ModelFailure(
                    f"{hollow.path} cannot draft for {load.name}, because their vocabularies "
                    f"differ: token {token} is {own.decode(errors='replace')!r} in one and "
                    f"{other.decode(errors='replace')!r} in the other."
                )
        own_load = _draft_load(load)
        return load.draft.size + sum(measure(hollow, own_load, own_load.context, 1))
    finally:
        hollow.free()


def _draft(load: Load, target: LlamaModel, kernels: KernelChoice, pace: Pace) -> DraftModel | None:
    if not load.draft:
        return None
    assert load.profile
    layers = _EVERY_LAYER if load.profile.gpu_layers else 0
    model = LlamaModel(load.draft.path, layers, repack=not kernels.library)
    # A step reads its weights once. Of a mixture's experts it reads about an eighth.
    read = load.sizes.total - sum(load.sizes.experts) * 7 // 8
    return DraftModel(
        Context(model, _draft_load(load), 1),
        min(model.vocabulary.size, target.vocabulary.size),
        load.draft.size / read + pace.draft_overhead,
        recurrent=model.recurrent,
    )
