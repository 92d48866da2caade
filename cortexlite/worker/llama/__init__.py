"""Typed wrappers of llama.cpp: the only importers of llama_cpp.

llama.cpp aborts the process on many bad arguments, so each wrapper checks them first.

    backend.py         the library itself: its log, its devices, and raw calls into ggml
    model.py           llama_model: the weights
    vocabulary.py      llama_vocab: the tokenizer
    context.py         llama_context: decoding, pooling and the KV cache
    adapter.py         LoRA adapters
    projector.py       mtmd: images to embeddings
    control_tokens.py  keeps a client's text from becoming control tokens
    token_types.py     a workaround for BERT rerankers
    graph.py           small ggml graphs, for checking our kernels
"""
