"""Our CPU kernels, which run inside llama.cpp's graph. docs/kernels.md says how they work.

    choice.py   decides whether a model runs on our kernels or on llama.cpp's
    library.py  finds and loads the compiled library for this processor
    check.py    compares our results with llama.cpp's at each load, and lists the types we take

    src/backend.cpp    the entry point: it takes the nodes that we compute out of each graph
    src/product.cpp    matrix products, with
        weights.h          an unpacker for each weight type
        arithmetic.h       the dot products that unpacked weights go into
        panel.h            the tiled loop around those
    src/attention.cpp  flash attention, with
        keys.cpp           which keys each token sees, in pages
        page.h             the inner loop, and a reader for each KV cache type
    src/rows.cpp       norms, RoPE, activations and other operations on one row
    src/vector.h       SIMD operations, with a branch for each instruction set
    src/team.h         threads, barriers and scratch memory
    src/ggml.h         what we rely on of ggml's private layout
    src/compiler.h     what compilers spell differently
    src/processor.cpp  which instruction sets this processor has
    src/peak.cpp       peak rates, for the benchmark

To add a weight type:

1. src/ggml.h: add it to `enum class Type`, with ggml's name and number.
2. src/weights.h: write its unpacker, a struct with `BYTES` and `unpack`, on a base from
   arithmetic.h. Copy the nearest: `Q4_0` for blocks of 32 weights, `Q6_K` for blocks of 256, or
   `MXFP4` for a lookup table. Without VNNI, the bases that multiply bytes overflow on values of
   over six bits. Wider ones need `Words`, as `Q8_0` does, and blocks of 256 have no such base yet.
3. src/product.cpp: add its case to `with_unpacker`.
4. check.py: add its name to `WEIGHT_TYPES`, which the self-check, the tests and the benchmark
   follow. If it is in `_FASTER_REPACKED` in choice.py, take it out of there. Add it to the table
   in docs/kernels.md.
5. Run `python scripts/build_kernels.py`, and then `pytest tests/worker/kernels`.
"""
