"""Typed wrappers of llama.cpp: the only importers of llama_cpp.

llama.cpp aborts the process on many bad arguments, so each wrapper checks them first.

    backend.py         the library itself: its log, and raw calls into ggml
    devices.py         ggml's devices: GPUs, and those that other machines lend
    model.py           llama_model: the weights
    vocabulary.py      llama_vocab: the tokenizer
    context.py         llama_context: decoding, pooling and the KV cache
    dry_run.py         what a context would take, from llama.cpp's log
    adapter.py         LoRA adapters
    projector.py       mtmd: images to embeddings
    control_tokens.py  keeps a client's text from becoming control tokens
    token_types.py     a workaround for BERT rerankers
    graph.py           small ggml graphs, for checking our kernels
"""

from cortexlite.graphics import rebuild_command
from cortexlite.ipc.errors import ModelFailure

try:
    import llama_cpp  # noqa: F401
except RuntimeError as error:  # as when it was built for a card whose driver is gone
    raise ModelFailure(
        f"llama.cpp cannot be loaded: {error.__context__ or error}. If it was built "
        f"for a GPU, install that GPU's driver. To run on the CPU: {rebuild_command('cpu')}"
    ) from None
