"""llama-server's own routes: POST /infill, which llama.vim and llama.vscode use, and GET /props."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from cortexlite import __version__
from cortexlite.ipc import limits
from cortexlite.ipc.events import Delta, Event, Finished
from cortexlite.ipc.jobs import Generate, Sampling
from cortexlite.ipc.loading import MediaKind, Ready
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported
from cortexlite.protocols.openai.options import Count, GenerationOptions, TokenLimit
from cortexlite.protocols.reply import Accumulator, Reply, join_deltas, sse, timings

_DEFAULTS = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
_STOP_TYPES = {"length": "limit"}


class OtherFile(Struct):
    text: str
    filename: str | None = None


class InfillRequest(GenerationOptions, kw_only=True):
    model: str | None = None  # type: ignore[assignment]
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[OtherFile], Meta(max_length=limits.INPUTS)] | None = None
    prompt: str | None = None
    n_predict: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    n_cmpl: Count | None = None
    n: Count | None = None
    n_indent: Annotated[int, Meta(ge=0, le=limits.STOP_CHARS)] | None = None
    t_max_predict_ms: float | None = None
    response_fields: Annotated[list[str], Meta(max_length=limits.STOPS)] | None = None
    n_probs: Unsupported = None

    def to_job(self) -> Generate:
        refuse_unsupported(self, {"n_probs": [0], "prompt_logprobs": []})
        limit = self.max_tokens if self.n_predict is None else self.n_predict
        return self.job(
            [self.input_prefix + (self.prompt or "")],
            None,
            defaults=_DEFAULTS,
            suffix=self.input_suffix,
            files=[(file.filename or "tmp", file.text) for file in self.input_extra or []],
            choices=self.n_cmpl or self.n or 1,
            max_tokens=None if limit == -1 else limit,
            min_indent=self.n_indent or 0,
            line_seconds=max(self.t_max_predict_ms or 0, 0) / 1000,
            param="input_prefix",
        )


class InfillReply(Reply):
    def __init__(self, request: InfillRequest, model: str) -> None:
        self._fields = request.response_fields
        self._model = model

    def body(self, accumulator: Accumulator) -> object:
        results = [
            self._result(accumulator, end, join_deltas(accumulator.deltas(index))[0])
            for index, end in sorted(accumulator.finished.items())
        ]
        return results if len(results) > 1 else results[0]

    def chunks(self, event: Event, accumulator: Accumulator) -> Iterator[bytes]:
        if isinstance(event, Delta):
            yield sse({"index": event.choice, "content": event.text, "stop": False})

    def closing(self, accumulator: Accumulator) -> Iterator[bytes]:
        return (
            sse(self._result(accumulator, end, ""))
            for _, end in sorted(accumulator.finished.items())
        )

    def _result(self, accumulator: Accumulator, end: Finished, content: str) -> dict[str, Any]:
        speeds = structs.asdict(timings(accumulator))
        result = {
            "index": end.choice,
            "content": content,
            "model": self._model,
            "stop": True,
            "stop_type": "word" if end.stop else _STOP_TYPES.get(end.reason, "eos"),
            "stopping_word": end.stop or "",
            "truncated": False,
            "tokens_evaluated": accumulator.prompt_tokens,
            "tokens_predicted": end.tokens,
            # llama-server reports what the KV cache holds after the request, not the cache hit.
            "tokens_cached": accumulator.prompt_tokens + max(end.tokens - 1, 0),
            "timings": speeds,
        }
        if not self._fields:
            return result
        result |= {f"timings/{name}": value for name, value in speeds.items()}
        return {name: result[name] for name in self._fields if name in result}


class Properties(Struct):
    model_alias: str
    model_path: str
    default_generation_settings: dict[str, Any]
    total_slots: int
    chat_template: str
    bos_token: str
    eos_token: str
    modalities: dict[str, bool]
    build_info: str = f"cortexlite {__version__}"


def properties(
    name: str, file: str, sampling: Sampling, ready: Ready, media: list[MediaKind]
) -> Properties:
    return Properties(
        model_alias=name,
        model_path=file,
        default_generation_settings={"n_ctx": ready.context, "params": sampling.given},
        total_slots=ready.slots,
        chat_template=ready.tokenizer["chat_template"] or "",
        bos_token=ready.tokenizer["bos_token"] or "",
        eos_token=ready.tokenizer["eos_token"] or "",
        modalities={"vision": "image" in media, "audio": "audio" in media},
    )
