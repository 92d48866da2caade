// The ways to multiply a record (a ggml block) of SIZE weights by as many activations.
//
// A `Tile` is one record of LANES rows, one row in each lane. A `Column` is one token's activations
// for that record, which are broadcast a step at a time. So there are no horizontal sums, and the
// rows' scales are one vector. A record has PARTS parts of STEPS steps. Each way says how a part's
// dot product starts and goes on, and how the record's total is folded into the result.
#pragma once

#include <algorithm>

#include "vector.h"

namespace kernels {

template <int SIZE>
struct Activations {
  const float* x;
  float peak, mass;  // the largest |x|, and the sum of all |x|. Only `mass` always keeps a NaN.

  INLINE explicit Activations(const float* x) : x(x) {
    Floats top = abs(load(x)), sum = top;
    UNROLL
    for (int i = LANES; i < SIZE; i += LANES) {
      top = max(top, abs(load(x + i)));
      sum = sum + abs(load(x + i));
    }
    peak = largest(top), mass = total(sum);
  }

  INLINE void round_to(int16_t* words, float scale) const {
    Floats by = 1 / std::max(scale, 1e-37f);
    UNROLL
    for (int i = 0; i < SIZE; i += 2 * LANES) {
      store_words(words + i, rounded(load(x + i) * by), rounded(load(x + i + LANES) * by));
    }
  }
};

INLINE Ints broadcast(const void* values, int step) {
  int32_t lane;
  std::memcpy(&lane, static_cast<const char*>(values) + 4 * step, 4);
  return lane;
}

// Weights are unsigned bytes that stand for `q - ZERO`, and activations are signed bytes.
//
// Without VNNI a part is summed in 16 bits. That may wrap around on the way, but it starts from
// -ZERO times the activations' sum, so it ends on the true value, which fits.
template <int SIZE_, int PARTS_, int ZERO>
struct ByteSteps {
  static constexpr int SIZE = SIZE_, PARTS = PARTS_, STEPS = SIZE / PARTS / 4;
  static_assert(VNNI || 2 * STEPS * std::max(ZERO, 15) * 127 <= INT16_MAX);
  using Dot = Ints;

  struct Column {
    int8_t q[SIZE];
    float scale;
    int32_t start[PARTS];
  };

  // `sums` gets each part's sum of activations, if it is given.
  INLINE static void quantise(const float* x, Column& out, float* sums = nullptr) {
    Activations<SIZE> record(x);
    int16_t words[SIZE];
    out.scale = record.peak / 127 + record.mass * 0;
    record.round_to(words, out.scale);
    for (int part = 0; part < PARTS; part++) {
      auto [low, high] = narrow<4 * STEPS>(words + 4 * STEPS * part, out.q + 4 * STEPS * part);
      out.start[part] = VNNI ? -ZERO * (low + high) : uint16_t(-ZERO * low) | -ZERO * high << 16;
      if (sums) sums[part] = out.scale * float(low + high);
    }
  }

  INLINE static Dot start(const Column& x, int part) { return ZERO ? x.start[part] : 0; }
  INLINE static Ints step(const Column& x, int index) { return broadcast(x.q, index); }
  INLINE static Dot add(Dot dot, Ints w, Ints x) {
    if constexpr (VNNI) return add_dot_bytes(dot, w, x);
    return add_words(dot, dot_byte_pairs(w, x));
  }
};

// Thirty-two weights under one scale.
template <int ZERO>
struct Bytes : ByteSteps<32, 1, ZERO> {
  struct Tile {
    Ints q[8];
    Floats scale;
  };
  INLINE static Floats fold(Floats sum, Ints dot, const Tile& w, const auto& x) {
    return fma(to_floats(VNNI ? dot : dot_words(dot, 0x00010001)), w.scale * x.scale, sum);
  }
};

// The K types: 256 weights, which stand for `scale * factor * (q - ZERO) + offset`, where each part
// has its own small integer factor and perhaps an offset. The total stays an integer throughout.
template <int PARTS, int ZERO, bool OFFSETS>
struct FactoredBytes : ByteSteps<256, PARTS, ZERO> {
  static constexpr bool HAS_OFFSETS = OFFSETS;
  using Steps = ByteSteps<256, PARTS, ZERO>;
  struct Tile {
    Ints q[64], factor[PARTS];
    Floats scale, offset[OFFSETS ? PARTS : 1];
  };
  struct Column : Steps::Column {
    float sum[PARTS];
  };

  INLINE static void quantise(const float* x, Column& out) { Steps::quantise(x, out, out.sum); }
  INLINE static Ints as_factor(Ints value) { return VNNI ? value : join_words(value, value); }
  INLINE static Ints weigh(Ints dot, const Tile& w, int part) {
    return VNNI ? dot * w.factor[part] : dot_words(dot, w.factor[part]);
  }
  INLINE static Floats fold(Floats sum, Ints total, const Tile& w, const Column& x) {
    return fma(to_floats(total), w.scale * x.scale, sum);
  }
};

// Weights and activations are 16-bit integers, and no weight is larger than PEAK. Activations are
// scaled by the sum of their magnitudes, as finely as a 32-bit dot product allows.
template <int PEAK>
struct Words {
  static constexpr int SIZE = 32, PARTS = 1, STEPS = SIZE / 2;
  using Dot = Ints;

  struct Tile {
    Ints q[STEPS];  // of each four weights, the even two and then the odd two
    Floats scale;
  };
  struct Column {
    int16_t q[SIZE];
    float scale;
  };

  INLINE static void quantise(const float* x, Column& out) {
    constexpr float MASS = INT32_MAX / PEAK - SIZE;  // less what rounding may add
    Activations<SIZE> record(x);
    out.scale = std::max(record.mass * (1 / MASS), record.peak * (1.0f / INT16_MAX));
    record.round_to(out.q, out.scale);
    UNROLL
    for (int i = 0; i < SIZE; i += 2 * LANES) swap_middle_words(out.q + i);
  }

  INLINE static Dot start(const Column&, int) { return 0; }
  INLINE static Ints step(const Column& x, int index) { return broadcast(x.q, index); }
  INLINE static Dot add(Dot dot, Ints w, Ints x) { return add_dot_words(dot, w, x); }
  INLINE static Floats fold(Floats sum, Dot dot, const Tile& w, const Column& x) {
    return fma(to_floats(dot), w.scale * x.scale, sum);
  }
};

struct Singles {
  static constexpr int SIZE = 32, PARTS = 1, STEPS = SIZE;
  using Dot = Floats;

  struct Tile {
    Floats q[STEPS];
  };
  struct Column {
    float q[SIZE];
  };

  INLINE static void quantise(const float* x, Column& out) { std::copy_n(x, SIZE, out.q); }
  INLINE static Dot start(const Column&, int) { return 0.0f; }
  INLINE static Floats step(const Column& x, int index) { return x.q[index]; }
  INLINE static Dot add(Dot dot, Floats w, Floats x) { return fma(w, x, dot); }
  INLINE static Floats fold(Floats sum, Dot dot, const Tile&, const Column&) { return sum + dot; }
};

}  // namespace kernels
