"""The reply of /completion and /infill."""

from collections.abc import Iterator
from typing import Any

from msgspec import structs

from cortexlite.ipc.events import Candidate, Delta, Event, Finished, TokenLogprob
from cortexlite.ipc.jobs import Generate, Sampling
from cortexlite.protocols.llama_server.request import LlamaRequest
from cortexlite.protocols.reply import Accumulator, Reply, pre_encoded, sse, timings

_STOP_TYPES = {"length": "limit"}


class LlamaReply(Reply):
    def __init__(self, request: LlamaRequest, job: Generate, model: str, usual: Sampling) -> None:
        """`usual` is the model's own sampling."""
        self._request = request
        self._prompts = job.prompts
        self._model = model
        self._settings = job.sampling.over(usual).over(job.defaults).given | {
            "n_predict": -1 if request.limit is None else request.limit,
            "seed": -1 if job.seed is None else job.seed,
            "stop": job.stops,
            "stream": bool(request.stream),
        }

    def body(self, accumulator: Accumulator) -> object:
        results = []
        for index, end in sorted(accumulator.finished.items()):
            (whole,) = accumulator.deltas(index) or [Delta(index, "content", "")]
            results.append(self._result(accumulator, end, whole))
        return results if len(results) > 1 else results[0]

    def chunks(self, event: Event, accumulator: Accumulator) -> Iterator[bytes]:
        if isinstance(event, Delta):
            yield sse(self._piece(event) | {"stop": False})

    def closing(self, accumulator: Accumulator) -> Iterator[bytes]:
        for index, end in sorted(accumulator.finished.items()):
            yield sse(self._result(accumulator, end, Delta(index, "content", "")))

    def _piece(self, delta: Delta) -> dict[str, Any]:
        piece: dict[str, Any] = {"index": delta.choice, "content": delta.text, "tokens": []}
        if self._request.stream or self._request.return_tokens:
            piece["tokens"] = [token.token for token in delta.logprobs]
        if self._request.n_probs and delta.logprobs:
            piece["completion_probabilities"] = [
                pre_encoded(_scored(token) | {"top_logprobs": list(map(_scored, token.top))})
                for token in delta.logprobs
            ]
        return piece

    def _result(self, accumulator: Accumulator, end: Finished, delta: Delta) -> dict[str, Any]:
        result: dict[str, Any] = self._piece(delta) | {
            "model": self._model,
            "stop": True,
            "stop_type": "word" if end.stop else _STOP_TYPES.get(end.reason, "eos"),
            "stopping_word": end.stop or "",
            "truncated": False,
            "tokens_evaluated": end.prompt_tokens,
            "tokens_predicted": end.tokens,
            # llama-server reports what the KV cache holds after the request, not the cache hit.
            "tokens_cached": end.prompt_tokens + max(end.tokens - 1, 0),
            "timings": structs.asdict(timings(accumulator)),
            "generation_settings": self._settings,
            "prompt": self._prompts[end.choice // self._request.choices],
        }
        if not (wanted := self._request.response_fields):
            return result
        for group in ("timings", "generation_settings"):
            result |= {f"{group}/{name}": value for name, value in result[group].items()}
        return {name: result[name] for name in wanted if name in result}


def _scored(token: TokenLogprob | Candidate) -> dict[str, Any]:
    return {
        "id": token.token,
        "token": token.piece.decode(errors="ignore"),
        "bytes": list(token.piece),
        "logprob": token.logprob,
    }
