"""Puts a model on its devices and builds the runner that serves it."""

from functools import partial
from itertools import zip_longest

from msgspec.structs import replace

from cortexlite.ipc.errors import ModelFailure
from cortexlite.ipc.loading import Build, Load, Probe, Profile, Ready
from cortexlite.worker.engine.speculation import draft_model
from cortexlite.worker.engine.speculation.draft_model import DraftModel
from cortexlite.worker.engine.step_budget import GPU, LLAMA_CPU, OUR_CPU, StepBudget
from cortexlite.worker.input.image_encoder import ImageEncoder
from cortexlite.worker.input.prompts import PromptBuilder
from cortexlite.worker.kernels.choice import KernelChoice, choose
from cortexlite.worker.llama.backend import features, gpus
from cortexlite.worker.llama.context import Context, measure
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.llama.projector import Projector
from cortexlite.worker.load.fit import Fit, usable
from cortexlite.worker.tasks.embed import EmbeddingRunner, RerankRunner
from cortexlite.worker.tasks.generate import GenerationRunner
from cortexlite.worker.tasks.runner import Emit, Runner

_ENCODER_BYTES = 2**28  # for a projector's graph
_EVERY_LAYER = 999


def describe_build(probe: Probe) -> Build:
    kernels = choose(probe.kernels)
    return Build(features(), usable(gpus()), kernels.name, kernels.fallback)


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


def load_runner(load: Load, emit: Emit) -> tuple[Runner, PromptBuilder, Ready]:
    plan = load.profile
    assert plan
    load.context, load.cells = plan.max_length, plan.cells
    kernels, layers = choose(load.kernels), plan.gpu_layers
    repack = kernels.repacks(load.weights)
    model = LlamaModel(load.path, layers, cpu_experts=plan.cpu_experts, repack=repack)
    prompt_builder = PromptBuilder(model, load, _image_encoder(load, model, kernels))
    step_budget = GPU if layers else OUR_CPU if kernels.library else LLAMA_CPU
    runner: Runner
    with kernels.in_use():
        if load.task == "generation":
            draft = _draft(load, model, kernels, step_budget)
            runner = GenerationRunner(
                model, load, prompt_builder, emit, step_budget, kernels, draft
            )
        else:
            runner = (EmbeddingRunner if load.task == "embedding" else RerankRunner)(
                model, load, emit, step_budget
            )
    where = f"CPU, {load.threads} thread{'s' * (load.threads > 1)}"
    if layers:
        names = ", ".join(f"{device.name} ({device.description})" for device in usable(gpus()))
        where = f"{names}, {layers} of {len(load.sizes.layers) + 1} layers"
    ready = Ready(
        where, load.context, prompt_builder.describe(), kernels.name, kernels.fallback, runner.slots
    )
    return runner, prompt_builder, ready


def _image_encoder(load: Load, model: LlamaModel, kernels: KernelChoice) -> ImageEncoder | None:
    def open_projector() -> Projector:
        assert load.projector and load.profile
        with kernels.in_use():
            gpu = bool(load.profile.gpu_layers)
            return Projector(load.projector.path, model, load.threads, gpu=gpu)

    image_encoder = ImageEncoder(open_projector) if load.projector else None
    if image_encoder and load.needs_projector:
        _ = image_encoder.projector
    return image_encoder


def _draft_load(load: Load) -> Load:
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
        own_load = _draft_load(load)
        return load.draft.size + sum(measure(dry_run, own_load, own_load.context, 1))
    finally:
        dry_run.free()


def _draft(
    load: Load, target: LlamaModel, kernels: KernelChoice, step_budget: StepBudget
) -> DraftModel | None:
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
        load.draft.size / read + step_budget.draft_overhead,
        recurrent=model.recurrent,
    )
