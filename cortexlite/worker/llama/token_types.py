"""Gives a BERT reranker the token types that llama.cpp leaves out.

llama.cpp adds the embedding of type 0 to every token, where a document's tokens need type 1. So
the input embeddings are looked up here, with the difference added, and fed in place of the ids.
"""

import numpy as np
from gguf import GGUFReader, ReaderTensor, dequantize

from cortexlite.ipc.errors import Unservable
from cortexlite.worker.llama.context import Floats
from cortexlite.worker.llama.model import LlamaModel


class PairEmbeddings:
    def __init__(self, words: ReaderTensor, types: ReaderTensor) -> None:
        self._words = words
        first, second = _rows(types, [0, 1])
        self._shift = second - first

    @classmethod
    def of(cls, model: LlamaModel) -> "PairEmbeddings | None":
        """None for a model that uses one token type, as RoBERTa does however many it has."""
        two_types = model.metadata("tokenizer.ggml.token_type_count") == "2"
        if not (two_types and model.vocabulary.wordpiece):
            return None
        tensors = {tensor.name: tensor for tensor in GGUFReader(model.path).tensors}
        if model.metadata("general.architecture") == "bert" and "cls.weight" not in tensors:
            raise Unservable(
                f"{model.path} lacks its pooler, so its scores would be wrong. "
                "Serve the safetensors repo that it was made from."
            )
        types = tensors.get("token_types.weight")
        return None if types is None else cls(tensors["token_embd.weight"], types)

    def rows(self, tokens: list[int], second_part: int) -> Floats:
        """The input embeddings of a pair, whose document starts at the index `second_part`."""
        rows = _rows(self._words, tokens)
        rows[second_part:] += self._shift
        return rows


def _rows(tensor: ReaderTensor, indexes: list[int]) -> Floats:
    return np.array(dequantize(tensor.data[indexes], tensor.tensor_type), np.float32)
