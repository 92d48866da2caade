// The unpackers of F16 and BF16.
#pragma once

#include "weights.h"

namespace kernels {

template <bool BRAIN>
INLINE std::array<Floats, 2> split(Ints pair) {
  if constexpr (BRAIN) return {as_floats(pair << 16), as_floats(pair & int32_t(0xffff0000))};
  return split_halves(pair);
}

#ifdef KERNELS_X86

// Weights and activations are 16-bit integers, and no weight is larger than PEAK. Activations are
// scaled by the sum of their magnitudes, as finely as a 32-bit dot product allows.
struct Words {
  static constexpr int PEAK = 1 << 14;
  static constexpr int SIZE = 32, PARTS = 1, STEPS = SIZE / 2;
  static constexpr bool HAS_OFFSETS = false;
  using Arithmetic = Words;
  using Dot = Ints;
  using Total = Ints;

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
  INLINE static Ints step(const Column& x, int, int step) { return four_bytes(x.q, step); }
  INLINE static Dot add(Dot dot, Ints w, Ints x) { return add_dot_words(dot, w, x); }
  INLINE static Floats fold(Floats sum, Dot dot, const Tile& w, const Column& x) {
    return fma(to_floats(dot), w.scale * x.scale, sum);
  }
};

// F16 and BF16 become 15-bit integers, scaled by each record's largest weight. Those multiply twice
// as fast as floats, and lose less than llama.cpp's rounding of the activations to 16-bit floats.
template <bool BRAIN>
struct Halves : Words {
  static constexpr int BYTES = 64;
  INLINE static void unpack(Records records, Tile& tile) {
    Ints sizes = 0;  // magnitudes, as bit patterns: those sort like the numbers, with NaN largest
    UNROLL
    for (int quarter = 0; quarter < 4; quarter++) {
      auto pairs = records.at(16 * quarter);
      UNROLL
      for (int i = 0; i < 4; i++) {
        tile.q[4 * quarter + i] = pairs[i];
        sizes = max_words(sizes, pairs[i] & 0x7fff7fff);
      }
    }
    tile.scale = split<BRAIN>(max_words(sizes, sizes >> 16))[0] * (1.0f / PEAK);
    Floats by = 1.0f / max(tile.scale, 1e-37f);
    UNROLL
    for (int i = 0; i < 16; i += 2) {
      auto first = split<BRAIN>(tile.q[i]), second = split<BRAIN>(tile.q[i + 1]);
      UNROLL
      for (int odd = 0; odd < 2; odd++) {
        tile.q[i + odd] = join_words(as_ints(fma(first[odd], by, ROUNDER)),
                                     as_ints(fma(second[odd], by, ROUNDER)));
      }
    }
  }
};

#else

// Arm multiplies 16-bit integers no faster than floats. It could sum in F16 at twice the rate, but
// that keeps only three digits.
template <bool BRAIN>
struct Halves : Singles {
  static constexpr int BYTES = 64;
  INLINE static void unpack(Records records, Tile& tile) {
    UNROLL
    for (int quarter = 0; quarter < 4; quarter++) {
      auto pairs = records.at(16 * quarter);
      UNROLL
      for (int i = 0; i < 4; i++) {
        auto [even, odd] = split<BRAIN>(pairs[i]);
        tile.q[8 * quarter + 2 * i] = even, tile.q[8 * quarter + 2 * i + 1] = odd;
      }
    }
  }
};

#endif

using F16 = Halves<false>;
using BF16 = Halves<true>;

}  // namespace kernels
