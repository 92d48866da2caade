"""Turns embedding and reranking jobs into inputs for the packer."""

import re
import unicodedata
from functools import cached_property, partial

import numpy as np

from cortexlite.ipc.errors import InvalidInput, ModelFailure
from cortexlite.ipc.events import Accepted, Failed, Score, Vector
from cortexlite.ipc.jobs import Embed, Job, ModelSettings, Rerank
from cortexlite.ipc.loading import Load
from cortexlite.worker.cancellation import check_cancelled
from cortexlite.worker.engine.packer import SLOTS, Input, Packer
from cortexlite.worker.llama.context import Context, Floats
from cortexlite.worker.llama.control_tokens import ControlGuard
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.tasks.runner import Countdown, Emit, Start

_TIKTOKEN_HINT = (
    " If these are tiktoken ids, as LangChain's OpenAIEmbeddings sends by default, pass it "
    "check_embedding_ctx_length=False, or set 'tiktoken' for this model in a catalog."
)
_NOT_FINITE = Failed.of(ModelFailure("The model gave NaN. Its weights may be damaged."))
_LARGEST_IN_16_BITS = 32760
_OVERLONG_WORD = re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9]{101,}")


class _PoolingRunner(Packer):
    """What embedding and reranking share: the model pools each input into one vector."""

    def __init__(self, model: LlamaModel, load: Load, emit: Emit, pack: int) -> None:
        self._context = Context(model, load, SLOTS)
        super().__init__(self._vectors, min(pack, load.context))
        self._model = model
        self._vocabulary = model.vocabulary
        self._length = load.context
        self._emit = emit
        self._strips_accents = model.metadata("tokenizer.ggml.normalizer.strip_accents") != "false"

    def _vectors(self, pack: list[Input]) -> Floats:
        return self._context.pool([item.tokens for item in pack], self._model.dimensions)

    def _encode(self, text: str, where: str, *, truncate: bool, special: bool) -> list[int]:
        check_cancelled()
        vocabulary = self._vocabulary
        if floor := vocabulary.too_many_tokens(text, self._length):
            if not truncate:
                raise self._too_long(where, f"at least {floor}")
            # Drop what is surely past the limit, so that a huge text is not tokenized whole.
            while vocabulary.too_many_tokens(text[: len(text) // 2], self._length):
                text = text[: len(text) // 2]
        if vocabulary.wordpiece:
            # BERT's tokenizer decomposes accents, and makes a word of over 100 characters [UNK].
            # llama.cpp's does neither.
            text = unicodedata.normalize("NFD", text) if self._strips_accents else text
            if special:
                text = _OVERLONG_WORD.sub("[UNK]", text)
        return vocabulary.encode(text, special=special)

    def _too_long(self, where: str, tokens: str) -> InvalidInput:
        return InvalidInput(
            f"'{where}' is too long: it has {tokens} tokens, and this model takes {self._length}. "
            "Split it, or set 'truncate' to true.",
            where.partition("[")[0],
            "context_length_exceeded",
        )


class EmbeddingRunner(_PoolingRunner):
    def prepare(self, job_id: int, job: Job, settings: ModelSettings) -> tuple[Accepted, Start]:
        assert isinstance(job, Embed)
        if job.dimensions and job.dimensions > self._model.dimensions:
            raise InvalidInput(
                f"'dimensions' is {job.dimensions}, and this model has {self._model.dimensions}.",
                "dimensions",
            )
        report = Countdown(job_id, len(job.inputs), self._emit)

        def deliver(index: int, vector: Floats) -> None:
            vector = vector[: job.dimensions]
            if not np.isfinite(vector).all():
                return report.emit(_NOT_FINITE)
            scaled = vector / (_length(vector, job.norm) or 1)
            report.part_done(Vector(index, scaled.astype("<f4").tobytes()))

        inputs = [
            Input(job_id, self._tokens(given, f"input[{i}]", job.truncate), partial(deliver, i))
            for i, given in enumerate(job.inputs)
        ]
        return Accepted(sum(len(item.tokens) for item in inputs)), partial(self.add, inputs)

    def _tokens(self, given: str | list[int], where: str, truncate: bool) -> list[int]:
        if isinstance(given, str):
            given = self._encode(given, where, truncate=truncate, special=True)
        else:
            self._vocabulary.check(given, f"'{where}'", "input", _TIKTOKEN_HINT)
        tokens = self._vocabulary.with_special_tokens(given)
        if not tokens:
            raise InvalidInput(f"'{where}' has no tokens.", "input")
        if len(tokens) <= self._length:
            return tokens
        if not truncate:
            raise self._too_long(where, str(len(tokens)))
        _, after = self._vocabulary.special_tokens_around
        return tokens[: self._length - len(after)] + after


def _length(vector: Floats, norm: int) -> float:
    if norm < 0:
        return 1
    if norm == 0:
        return float(np.abs(vector).max()) / _LARGEST_IN_16_BITS
    return float(np.linalg.norm(vector if norm == 2 else vector.astype(np.float64), norm))


class RerankRunner(_PoolingRunner):
    def __init__(self, model: LlamaModel, load: Load, emit: Emit, pack: int) -> None:
        from cortexlite.worker.llama.token_types import PairEmbeddings  # gguf is slow to import

        super().__init__(model, load, emit, pack)
        self._template = model.template("rerank")
        # A space before the document in the template is tokenized with the document.
        self._lead = " " if " {document}" in (self._template or "") else ""
        self._pairs = PairEmbeddings.of(model)

    def prepare(self, job_id: int, job: Job, settings: ModelSettings) -> tuple[Accepted, Start]:
        assert isinstance(job, Rerank)
        report = Countdown(job_id, len(job.documents), self._emit)

        def deliver(index: int, outputs: Floats) -> None:
            if not np.isfinite(outputs).all():
                return report.emit(_NOT_FINITE)
            logit = float(outputs[0])
            if len(outputs) > 1:  # Qwen's rerankers give the chances of "yes" and "no"
                logit = float(np.log(max(outputs[0], 1e-30)) - np.log(max(outputs[1], 1e-30)))
            report.part_done(Score(index, logit))

        before, after = self._around_document(job.query)
        cut = job.truncate or job.document_tokens is not None
        room = self._length - len(before) - len(after)
        if room < 1:
            raise self._too_long("query", str(len(before) + len(after)))
        inputs = []
        for index, document in enumerate(job.documents):
            where = f"documents[{index}]"
            tokens = self._encode(self._lead + document, where, truncate=cut, special=False)
            tokens = tokens[: job.document_tokens]
            if len(tokens) > room and not cut:
                raise self._too_long(where, f"with the query {self._length - room + len(tokens)}")
            pair = before + tokens[:room] + after
            inputs.append(Input(job_id, pair, partial(deliver, index), len(before)))
        return Accepted(sum(len(item.tokens) for item in inputs)), partial(self.add, inputs)

    def _around_document(self, query: str) -> tuple[list[int], list[int]]:
        """The tokens before and after a document."""
        vocabulary = self._vocabulary
        tokens = self._encode(query, "query", truncate=False, special=False)
        if self._template:
            head, _, tail = self._template.partition(self._lead + "{document}")
            head = head.replace("{query}", self._guard.hide(query))
            return self._guard.encode(head), self._guard.encode(tail)
        before, after = vocabulary.special_tokens_around
        # RoBERTa has two separators between the parts of a pair, and BERT has one.
        doubled = vocabulary.adds_sep and vocabulary.adds_eos and not vocabulary.wordpiece
        separator = [vocabulary.sep] if doubled and vocabulary.sep is not None else []
        return before + tokens + after + separator, after

    @cached_property
    def _guard(self) -> ControlGuard:
        return ControlGuard(self._vocabulary)

    def _vectors(self, pack: list[Input]) -> Floats:
        rows = None
        if self._pairs:
            rows = np.concatenate([self._pairs.rows(i.tokens, i.second_part) for i in pack])
        return self._context.pool([item.tokens for item in pack], self._model.labels, rows)
