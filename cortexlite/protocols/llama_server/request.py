"""The requests of /completion, /infill and /apply-template."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Generate, Render, Sampling
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported, unsupported
from cortexlite.protocols.llama_server.samplers import DEFAULTS, only_samplers
from cortexlite.protocols.openai.chat import ChatRequest
from cortexlite.protocols.openai.options import Count, GenerationOptions, TokenLimit, TopCount

_BAN = -1e9  # what a bias of false stands for
_UNSUPPORTED: dict[str, Any] = {
    "dynatemp_range": [0],
    "min_keep": [0, 1],
    "post_sampling_probs": [False],
    "lora": [[]],
    "image_data": [[]],
    "grammar_lazy": [False],
    "adaptive_target": [-1],
}


class PromptObject(Struct):
    prompt_string: str
    multimodal_data: list[str] | None = None


Prompts = str | PromptObject | list[str | int | PromptObject | list[str | int]]
Parts = list[str | int]  # one prompt, of texts and token ids
Bias = float | bool


def split_prompts(given: Prompts, param: str) -> list[Parts]:
    """A list that has a token id of its own is one prompt. Any other has one in each entry."""
    entries = given if isinstance(given, list) else [given]
    if any(isinstance(entry, PromptObject) and entry.multimodal_data for entry in entries):
        raise unsupported(f"{param}.multimodal_data", "Send media to /v1/chat/completions.")
    plain = [e.prompt_string if isinstance(e, PromptObject) else e for e in entries]
    prompts = [entry if isinstance(entry, list) else [entry] for entry in plain]
    if any(isinstance(entry, int) for entry in entries):
        prompts = [[part for parts in prompts for part in parts]]
    if not prompts or [] in prompts:
        raise InvalidInput(f"'{param}' has an empty list.", param)
    return prompts


def texts_among_ids(prompts: list[Parts]) -> set[str]:
    """The texts that must be tokenized first, since a job's prompt is all text or all ids."""
    return {part for parts in prompts if parts[1:] for part in parts if isinstance(part, str)}


def joined(parts: Parts, tokens_of: Mapping[str, list[int]], bos: list[int]) -> str | list[int]:
    if isinstance(parts[0], str) and len(parts) == 1:
        return parts[0]
    ids = [id for part in parts for id in (tokens_of[part] if isinstance(part, str) else [part])]
    return bos + ids if isinstance(parts[0], str) and ids[:1] != bos else ids


class LlamaRequest(GenerationOptions, kw_only=True):
    model: str | None = None  # type: ignore[assignment]
    n_predict: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    n_cmpl: Count | None = None
    n: Count | None = None
    n_indent: Annotated[int, Meta(ge=0, le=limits.STOP_CHARS)] | None = None
    t_max_predict_ms: float | None = None
    response_fields: Annotated[list[str], Meta(max_length=limits.STOPS)] | None = None
    n_probs: TopCount | None = None
    return_tokens: bool | None = None

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.n_predict is None else self.n_predict

    @property
    def choices(self) -> int:
        return self.n_cmpl or self.n or 1

    def _job(self, prompts: list[Any], **fields: Any) -> Generate:
        refuse_unsupported(self, {"prompt_logprobs": []})
        return self.job(
            prompts,
            None,
            defaults=DEFAULTS,
            choices=self.choices,
            max_tokens=None if self.limit == -1 else self.limit,
            min_indent=self.n_indent or 0,
            line_seconds=max(self.t_max_predict_ms or 0, 0) / 1000,
            logprobs=self.n_probs or None,
            token_ids=bool(self.stream or self.return_tokens),
            **fields,
        )


class OtherFile(Struct):
    text: str
    filename: str | None = None


class InfillRequest(LlamaRequest, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[OtherFile], Meta(max_length=limits.INPUTS)] | None = None
    prompt: str | None = None

    def to_job(self) -> Generate:
        return self._job(
            [self.input_prefix + (self.prompt or "")],
            suffix=self.input_suffix,
            files=[(file.filename or "tmp", file.text) for file in self.input_extra or []],
            param="input_prefix",
        )


class LlamaCompletionRequest(LlamaRequest, kw_only=True):
    prompt: Prompts
    temperature: Annotated[float, Meta(le=1000)] | None = None
    logit_bias: dict[str, Bias] | list[tuple[int | str, Bias]] | None = None  # type: ignore[assignment]
    samplers: Annotated[list[str], Meta(max_length=64)] | None = None
    dynatemp_range: Unsupported = None
    min_keep: Unsupported = None
    post_sampling_probs: Unsupported = None
    lora: Unsupported = None
    image_data: Unsupported = None
    grammar_lazy: Unsupported = None
    adaptive_target: Unsupported = None

    @property
    def prompts(self) -> list[Parts]:
        prompts = split_prompts(self.prompt, "prompt")
        if len(prompts) * self.choices > limits.SEQUENCES:
            raise InvalidInput(
                f"There are more than {limits.SEQUENCES} replies to write.", "prompt"
            )
        return prompts

    @property
    def biases(self) -> list[tuple[int | str, Bias]]:
        """Each is for a token id, or for every token of a text."""
        if not isinstance(self.logit_bias, dict):
            return self.logit_bias or []
        pairs = self.logit_bias.items()
        return [(int(key) if key.isdecimal() and len(key) < 10 else key, by) for key, by in pairs]

    @property
    def texts(self) -> set[str]:
        """Those whose tokens `to_job` needs."""
        biased = {key for key, _ in self.biases if isinstance(key, str)}
        return texts_among_ids(self.prompts) | biased

    def to_job(self, tokens_of: Mapping[str, list[int]], bos: list[int]) -> Generate:
        if isinstance(self.adaptive_target, int | float) and self.adaptive_target < 0:
            self.adaptive_target = None  # any negative target turns it off
        refuse_unsupported(self, _UNSUPPORTED)
        prompts = [joined(parts, tokens_of, bos) for parts in self.prompts]
        job = self._job(prompts, temperature_last=True)
        job.logit_bias = {
            token: _BAN if by is False else min(max(by, _BAN), -_BAN)
            for key, by in self.biases
            for token in (tokens_of[key] if isinstance(key, str) else [key])
            if by is not True
        }
        if self.temperature is not None:  # a negative one is greedy
            job.sampling = Sampling(temperature=max(self.temperature, 0)).over(job.sampling)
        if self.samplers is not None:
            job.sampling = only_samplers(self.samplers, job.sampling)
        return job


class TemplateRequest(ChatRequest, kw_only=True):
    model: str | None = None  # type: ignore[assignment]

    def to_render(self) -> Render:
        (chat,) = self.to_job().prompts
        assert not isinstance(chat, str | list)
        if chat.media:
            raise unsupported(chat.media[0].where, "A prompt's text cannot hold media.")
        return Render(chat)


class TemplateReply(Struct):
    prompt: str
