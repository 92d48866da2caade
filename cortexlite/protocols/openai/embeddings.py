"""POST /v1/embeddings: the request and its reply."""

import struct
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.events import Vector
from cortexlite.ipc.jobs import Embed
from cortexlite.protocols.decoding import split_inputs
from cortexlite.protocols.openai.options import TokenCount
from cortexlite.protocols.reply import Accumulator, pre_encoded


class EmbeddingRequest(Struct):
    model: str
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: TokenCount | None = None
    truncate: bool | None = None

    def to_job(self, decode_foreign_ids: Callable[[list[int]], str] | None = None) -> Embed:
        """`decode_foreign_ids` is given when token ids are tiktoken's, not the model's own."""
        inputs = split_inputs(self.input, "input")
        if len(inputs) > limits.INPUTS:
            raise InvalidInput(
                f"'input' has {len(inputs)} entries, and the limit is {limits.INPUTS}.", "input"
            )
        for index, given in enumerate(inputs):
            if given == "":
                raise InvalidInput(f"'input[{index}]' is empty.", "input")
            if decode_foreign_ids and isinstance(given, list):
                try:
                    inputs[index] = decode_foreign_ids(given)
                except (KeyError, OverflowError) as error:
                    raise InvalidInput(
                        f"'input[{index}]' has an id that tiktoken does not know: {error}", "input"
                    ) from None
        return Embed(inputs, self.dimensions, bool(self.truncate))


class Embedding(Struct):
    index: int
    embedding: tuple[float, ...] | bytes
    object: str = "embedding"


class InputUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct):
    model: str
    data: list[Embedding]
    usage: InputUsage
    object: str = "list"


def vectors(accumulator: Accumulator) -> list[bytes]:
    found = sorted((v.index, v.data) for v in accumulator.others if isinstance(v, Vector))
    return [data for _, data in found]


def floats(vector: bytes) -> tuple[float, ...]:
    return pre_encoded(struct.unpack(f"<{len(vector) // 4}f", vector))


def embedding_list(
    request: EmbeddingRequest, model: str, accumulator: Accumulator
) -> EmbeddingList:
    packed = request.encoding_format == "base64"  # msgspec writes bytes as base64
    data = [
        Embedding(index, vector if packed else floats(vector))
        for index, vector in enumerate(vectors(accumulator))
    ]
    return EmbeddingList(
        model, data, InputUsage(accumulator.prompt_tokens, accumulator.prompt_tokens)
    )
