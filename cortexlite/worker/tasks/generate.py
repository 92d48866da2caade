"""Turns a generation job into sequences for the engine."""

import secrets

import numpy as np

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.events import Accepted, Echo
from cortexlite.ipc.jobs import Chat, Generate, Job, ModelSettings
from cortexlite.ipc.loading import Load
from cortexlite.worker.cancellation import check_cancelled
from cortexlite.worker.constraints.matcher import GrammarCompiler
from cortexlite.worker.engine.kv.checkpoints import CheckpointStore
from cortexlite.worker.engine.kv.disk import CacheFolder
from cortexlite.worker.engine.kv.keys import keys_of
from cortexlite.worker.engine.sampling.sampler import BAN, Sampler, split_seed
from cortexlite.worker.engine.sequence import PromptScoring, PromptTokens, SamplingState, Sequence
from cortexlite.worker.engine.speculation.drafter import Predictor
from cortexlite.worker.engine.step import Engine
from cortexlite.worker.engine.step_budget import StepBudget
from cortexlite.worker.input.chat import Prompt
from cortexlite.worker.input.prompts import PromptBuilder
from cortexlite.worker.llama.adapter import Adapters
from cortexlite.worker.llama.context import Context
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.output.stops import IndentStops, Stops
from cortexlite.worker.tasks.choice import Choice, PromptText
from cortexlite.worker.tasks.runner import Countdown, Emit, Start, failure


class GenerationRunner(Engine):
    def __init__(
        self,
        model: LlamaModel,
        context: Context,
        load: Load,
        prompt_builder: PromptBuilder,
        emit: Emit,
        step_budget: StepBudget,
        disk: CacheFolder | None,
        predictor: Predictor | None,
    ) -> None:
        plan = load.profile
        assert plan
        super().__init__(
            context,
            plan,
            step_budget,
            CheckpointStore(load.cache_memory, needs_checkpoints=plan.needs_checkpoints, disk=disk),
            speculate=load.speculate,
            fail=lambda job_id, error: emit(job_id, failure(error)),
            predictor=predictor,
        )
        self._vocabulary = model.vocabulary
        self._load = load
        self._prompt_builder = prompt_builder
        self._grammars = GrammarCompiler(model.vocabulary)
        self._emit = emit
        self._adapters = Adapters(model)
        self._ends = model.vocabulary.ends  # found now, so that the first reply does not wait

    def prepare(self, job_id: int, job: Job, settings: ModelSettings) -> tuple[Accepted, Start]:
        assert isinstance(job, Generate)
        self._apply_defaults(job, settings)
        adapter = self._adapters.get(settings.adapter, settings.scale) if settings.adapter else None
        prompts = self._prompt_builder.prompts(job, settings)
        prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        _check_prompt_scores(job, prompt_tokens, has_media=bool(prompts[0].slices))
        report = Countdown(job_id, len(prompts) * job.choices, self._emit)
        stops = IndentStops(job.stops, job.min_indent) if job.min_indent else Stops(job.stops)
        prediction = self._vocabulary.encode(job.prediction[: limits.UNBROKEN_CHARS])
        texts = [
            PromptText(index, given, prompt.tokens, self._vocabulary)
            for index, (given, prompt) in enumerate(zip(job.prompts, prompts, strict=True))
        ]
        namespace = repr((settings.adapter, settings.scale)) if adapter else None
        scored = _prompt_scores(job).values()
        sequences = []
        for prompt, text in zip(prompts, texts, strict=True):
            check_cancelled()
            tokens = self._prompt_tokens(prompt, namespace, is_chat=isinstance(text.given, Chat))
            first = text.index * job.choices
            for index, sampling in enumerate(self._choices(job, prompt, first, prediction), first):
                sequences.append(
                    Sequence(
                        job=job_id,
                        prompt=tokens,
                        sampling=sampling,
                        reader=Choice(index, job, prompt, text, stops, report),
                        adapter=adapter,
                        scoring=PromptScoring(max(scored)) if scored and index == first else None,
                    )
                )
        echoes = [
            Echo(text.index, text.text) for text in texts if job.echo and job.logprobs is None
        ]

        def start() -> None:
            for echo in echoes:
                report.emit(echo)
            self.add(sequences)

        return Accepted(prompt_tokens, list(prompts[0].warnings)), start

    def _apply_defaults(self, job: Generate, settings: ModelSettings) -> None:
        """Check the job's token ids, and fill in what it leaves to the model."""
        named = {
            "logit_bias": list(job.logit_bias),
            "stop_token_ids": job.stop_tokens,
            "context": job.earlier,
        }
        for param, tokens in named.items():
            self._vocabulary.check(tokens or (), f"'{param}'", param)
        if job.ignore_eos:
            job.logit_bias |= dict.fromkeys(self._ends, BAN)
        job.logit_bias |= dict.fromkeys(self._vocabulary.suppressed, 2 * BAN)
        if job.seed is None:
            job.seed = secrets.randbits(64)
        job.sampling = job.sampling.over(settings.sampling).over(job.defaults)
        job.stops = job.stops or settings.stops
        if job.max_tokens is None:
            job.max_tokens = settings.max_tokens
        if isinstance(job.prompts[0], Chat) and job.prompts[0].must_call:
            job.stops = []  # a stop string in the text before the call must not end the reply

    def _prompt_tokens(
        self, prompt: Prompt, namespace: str | None, *, is_chat: bool
    ) -> PromptTokens:
        tokens = np.array(prompt.tokens, np.int32)
        keys = keys_of(tokens, prompt.slices, namespace)
        turn_start = self._last_control_token(prompt.tokens) if is_chat else None
        return PromptTokens(
            tokens, keys, list(prompt.slices), list(prompt.branch_points), turn_start
        )

    def _last_control_token(self, tokens: list[int]) -> int | None:
        """The index at which a chat's generation prompt starts."""
        controls = self._vocabulary.controls
        return next((i for i in reversed(range(len(tokens))) if tokens[i] in controls), None)

    def _choices(
        self, job: Generate, prompt: Prompt, first: int, prediction: list[int]
    ) -> list[SamplingState]:
        """How each of a prompt's choices samples. `first` is the index of the first in the job."""
        assert job.seed is not None
        param = job.constraint.param if job.constraint else "tools"
        grammar = self._grammars.compile(prompt.grammar, param) if prompt.grammar else None
        room = self._load.context - len(prompt.tokens)
        end_tokens = [*self._ends, *job.stop_tokens]
        return [
            SamplingState(
                sampler=Sampler(
                    job.sampling,
                    split_seed(job.seed, index),
                    job.logit_bias,
                    prompt.tokens,
                    self._vocabulary.piece,
                    temperature_last=job.temperature_last,
                ),
                max_tokens=room if job.max_tokens is None else min(job.max_tokens, room),
                min_tokens=job.min_tokens,
                end_tokens=end_tokens,
                grammar=grammar.fresh() if grammar else None,
                logprobs=job.logprobs,
                prediction=prediction,
            )
            for index in range(first, first + job.choices)
        ]


def _prompt_scores(job: Generate) -> dict[str, int]:
    """The fields that ask for the prompt's own log-probabilities, and each one's alternatives."""
    asked = {"echo": job.logprobs if job.echo else None, "prompt_logprobs": job.prompt_logprobs}
    return {param: top for param, top in asked.items() if top is not None}


def _check_prompt_scores(job: Generate, prompt_tokens: int, *, has_media: bool) -> None:
    listed = ({"echo": 0} if job.echo else {}) | _prompt_scores(job)
    for param, top in listed.items():
        if has_media:
            raise InvalidInput(f"'{param}' cannot score a prompt that has images or audio.", param)
        if prompt_tokens * job.choices * (1 + top) > limits.ECHOED:
            raise InvalidInput(
                f"'{param}' would return more than {limits.ECHOED} tokens and alternatives. "
                "Send fewer prompts, or lower 'n' or 'logprobs'.",
                param,
            )
