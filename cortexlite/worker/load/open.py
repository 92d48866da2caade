"""Puts a model on its devices and builds the runner that serves it."""

from cortexlite.ipc.loading import Build, Load, Probe, Ready
from cortexlite.worker.engine.speculation.draft_model import DraftModel
from cortexlite.worker.engine.step_budget import GPU, LLAMA_CPU, OUR_CPU, StepBudget
from cortexlite.worker.input.image_encoder import ImageEncoder
from cortexlite.worker.input.prompts import PromptBuilder
from cortexlite.worker.kernels.choice import KernelChoice, choose
from cortexlite.worker.llama.backend import features, gpus
from cortexlite.worker.llama.context import Context
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.llama.projector import Projector
from cortexlite.worker.load.fit import usable
from cortexlite.worker.load.measure import draft_load
from cortexlite.worker.tasks.embed import EmbeddingRunner, RerankRunner
from cortexlite.worker.tasks.generate import GenerationRunner
from cortexlite.worker.tasks.runner import Emit, Runner

_EVERY_LAYER = 999


def describe_build(probe: Probe) -> Build:
    kernels = choose(probe.kernels)
    return Build(features(), usable(gpus()), kernels.name, kernels.fallback)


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
        Context(model, draft_load(load), 1),
        min(model.vocabulary.size, target.vocabulary.size),
        load.draft.size / read + step_budget.draft_overhead,
        recurrent=model.recurrent,
    )
