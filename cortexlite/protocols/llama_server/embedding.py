"""POST /embedding: the request and its reply."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Embed
from cortexlite.protocols.llama_server.request import Parts, Prompts, joined, split_prompts
from cortexlite.protocols.openai.embeddings import floats, vectors
from cortexlite.protocols.reply import Accumulator


class LlamaEmbeddingRequest(Struct):
    model: str | None = None
    content: Prompts | None = None
    input: Prompts | None = None
    embd_normalize: Annotated[int, Meta(ge=-1, le=16)] | None = None

    @property
    def inputs(self) -> list[Parts]:
        if (given := self.content if self.input is None else self.input) is None:
            raise InvalidInput("'content' is missing.", "content")
        inputs = split_prompts(given, "content" if self.input is None else "input")
        if len(inputs) > limits.INPUTS:
            raise InvalidInput(f"There are more than {limits.INPUTS} texts.", "content")
        return inputs

    def to_job(self, tokens_of: Mapping[str, list[int]]) -> Embed:
        inputs = [joined(parts, tokens_of, bos=[]) for parts in self.inputs]  # the worker adds it
        return Embed(inputs, norm=2 if self.embd_normalize is None else self.embd_normalize)


class LlamaEmbedding(Struct):
    index: int
    embedding: list[tuple[float, ...]]  # it holds the one pooled vector


def embeddings(accumulator: Accumulator) -> list[LlamaEmbedding]:
    return [LlamaEmbedding(n, [floats(vector)]) for n, vector in enumerate(vectors(accumulator))]
