"""Our CPU kernels, which run inside llama.cpp's graph. docs/kernels.md says how they work.

    choice.py   decides whether a model runs on our kernels or on llama.cpp's
    library.py  finds and loads the compiled library for this processor
    check.py    compares our results with llama.cpp's at each load, and lists the types we take
    race.py     times our products against llama.cpp's, at a machine's first load

    src/backend.cpp    the entry point: it takes the nodes that we compute out of each graph
    src/product.cpp    matrix products: it routes columns and shares out rows, with
        formats.cpp        the weight types that we take
        weights.h          an unpacker for each type
        codebooks.h        those of the IQ2 and IQ3 types
        halves.h           those of F16 and BF16
        arithmetic.h       the dot products that unpacked weights go into
        pairs.h            the same in pairs of rows and columns, for Arm's i8mm
        rows_apart.h       the same for a lone column on Arm
        panel.h            the tiled loop around those
    src/attention.cpp  flash attention, with
        keys.cpp           which keys each token sees, in pages
        page.h             the inner loop, and a reader for each KV cache type
    src/recurrent.cpp  the gated delta net, and the convolution before it
    src/rows.cpp       norms, RoPE, activations, routing and other operations on one row, with
        rotations.cpp      RoPE's angles
    src/vector.h       SIMD operations, which x86.h and neon.h define
    src/team.h         threads, stages and scratch memory
    src/untouched.h    leaves a new cache out of memory until it is written
    src/ggml.h         what we rely on of ggml's private layout
    src/compiler.h     what compilers spell differently
    src/processor.cpp  which instruction sets this processor has
    src/peak.cpp       peak rates, for the benchmark

To add a weight type:

1. src/ggml.h: add it to `enum class Type`, with ggml's name and number.
2. src/weights.h: write its unpacker, a struct with `BYTES` and `unpack`, on a base from
   arithmetic.h. Copy the nearest: `Linear` for blocks of 32 weights, `Q6_K` for blocks of 256, or
   `MXFP4` for a lookup table. Give `Quantised` the weights' range, and it keeps sums from
   overflowing.
3. src/formats.cpp: add its case to `format_of`.
4. check.py: add its name to `WEIGHT_TYPES`, which the self-check, the tests and the benchmark
   follow. Add it to the table in docs/kernels.md.
5. Run `python scripts/build_kernels.py`, and then `pytest tests/worker/kernels`.
"""
