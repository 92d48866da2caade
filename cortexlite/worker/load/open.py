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
    profile = load.profile
    assert profile
    load.context, load.cells = profile.max_length, profile.cells
    kernels = choose(load.kernels)
    model = LlamaModel(
        load.path,
        profile.gpu_layers,
        cpu_experts=profile.cpu_experts,
        repack=kernels.repacks(load.weights),
    )
    gpu = bool(profile.gpu_layers)
    prompt_builder = PromptBuilder(model, load, _image_encoder(load, model, kernels, gpu=gpu))
    cpu_budget = OUR_CPU if kernels.library else LLAMA_CPU
    step_budget = GPU if gpu else cpu_budget
    with kernels.in_use():
        if load.task == "generation":
            draft = _draft(load, model, kernels, step_budget, gpu=gpu)
            runner: Runner = GenerationRunner(
                model, load, prompt_builder, emit, step_budget, kernels, draft
            )
        elif load.task == "embedding":
            runner = EmbeddingRunner(model, load, emit, step_budget)
        else:
            runner = RerankRunner(model, load, emit, step_budget)
    ready = Ready(
        device=_describe_devices(load, profile.gpu_layers),
        context=load.context,
        tokenizer=prompt_builder.describe(),
        kernels=kernels.name,
        fallback=kernels.fallback,
        slots=profile.slots,
    )
    return runner, prompt_builder, ready


def _describe_devices(load: Load, gpu_layers: int) -> str:
    if not gpu_layers:
        return f"CPU, {load.threads} {'threads' if load.threads > 1 else 'thread'}"
    names = ", ".join(f"{device.name} ({device.description})" for device in usable(gpus()))
    return f"{names}, {gpu_layers} of {len(load.sizes.layers) + 1} layers"


def _image_encoder(
    load: Load, model: LlamaModel, kernels: KernelChoice, *, gpu: bool
) -> ImageEncoder | None:
    def open_projector() -> Projector:
        assert load.projector
        with kernels.in_use():
            return Projector(load.projector.path, model, load.threads, gpu=gpu)

    image_encoder = ImageEncoder(open_projector) if load.projector else None
    if image_encoder and load.needs_projector:
        _ = image_encoder.projector  # opened now, so that a bad one fails the load
    return image_encoder


def _draft(
    load: Load, target: LlamaModel, kernels: KernelChoice, step_budget: StepBudget, *, gpu: bool
) -> DraftModel | None:
    if not load.draft:
        return None
    model = LlamaModel(load.draft.path, _EVERY_LAYER if gpu else 0, repack=not kernels.library)
    # A step costs what it reads: every weight once, but only about an eighth of any experts.
    target_bytes = load.sizes.total - sum(load.sizes.experts) * 7 // 8
    return DraftModel(
        Context(model, draft_load(load), slots=1),
        min(model.vocabulary.size, target.vocabulary.size),
        load.draft.size / target_bytes + step_budget.draft_overhead,
        recurrent=model.recurrent,
    )
