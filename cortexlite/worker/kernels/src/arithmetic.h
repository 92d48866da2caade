// The ways to multiply a record (a ggml block) of SIZE weights by as many activations.
//
// A `Tile` is one record of LANES rows, one row in each lane. A `Column` is one token's activations
// for that record, which are broadcast a step at a time. So there are no horizontal sums, and the
// rows' scales are one vector. A record has PARTS parts of STEPS steps. Each way says how a part's
// dot product starts and goes on, and how the record's total is folded into the result.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <variant>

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

  // The largest |sum| of two neighbours.
  INLINE float largest_pair() const {
    Floats top = 0.0f;
    UNROLL
    for (int i = 0; i < SIZE; i += LANES) {
      top = max(top, abs(load(x + i) + swap_neighbours(load(x + i))));
    }
    return largest(top);
  }

  INLINE void round_to(int16_t* words, float scale) const {
    Floats by = 1 / std::max(scale, 1e-37f);
    UNROLL
    for (int i = 0; i < SIZE; i += 2 * LANES) {
      store_words(words + i, rounded(load(x + i) * by), rounded(load(x + i + LANES) * by));
    }
  }
};

template <bool WANTED, class T, int COUNT>
using ArrayIf = std::conditional_t<WANTED, std::array<T, COUNT>, std::monostate>;

// Activations are signed bytes. A weight stands for its byte less the type's zero, so if the type
// is CENTRED on such a zero, a part's sum starts from minus that zero times the activations' sum.
//
// A part may be summed IN_WORDS, as two sums of 16 bits. Those may wrap around on the way, but they
// end on the true value, which `Quantised` makes sure fits.
template <int SIZE_, int PARTS_, bool IN_WORDS_, bool CENTRED>
struct ByteSteps {
  static constexpr int SIZE = SIZE_, PARTS = PARTS_, STEPS = SIZE / PARTS / 4;
  static constexpr bool IN_WORDS = IN_WORDS_;
  using Dot = Ints;
  using Total = Ints;

  struct Column {
    int8_t q[SIZE];
    float scale;
    int32_t start[PARTS];
  };

  INLINE static int32_t start(const Column& x, int part) { return CENTRED ? x.start[part] : 0; }
  INLINE static Four step(const Column& x, int part, int step) {
    return four_bytes(x.q + 4 * STEPS * part, step);
  }
  INLINE static Dot add(Dot dot, Ints w, Four x) {
#ifdef KERNELS_X86
    if constexpr (IN_WORDS) return add_words(dot, dot_byte_pairs(w, x));
#endif
    return add_dot_bytes(dot, w, x);
  }
};

// Thirty-two weights, which stand for `scale * q`, and perhaps `+ offset`. FULL ones use all eight
// bits, and their sum is too large for a word.
template <bool OFFSETS = false, bool FULL = false>
struct Bytes : ByteSteps<32, 1, SUMS_IN_WORDS && !FULL, !(FULL && SIGNED_WEIGHTS)> {
  using Arithmetic = Bytes;
  static constexpr bool HAS_OFFSETS = OFFSETS, WEIGHS_WORDS = false;
  struct Tile {
    Ints q[8];
    Floats scale;
    MAY_BE_EMPTY ArrayIf<OFFSETS, Floats, 1> offset;
  };
  struct Column : Bytes::ByteSteps::Column {
    MAY_BE_EMPTY ArrayIf<OFFSETS, float, 1> sum;
  };
  INLINE static Floats fold(Floats sum, Ints dot, const Tile& w, const Column& x) {
#ifdef KERNELS_X86
    if constexpr (Bytes::IN_WORDS) dot = dot_words(dot, 0x00010001);
#endif
    return fma(to_floats(dot), w.scale * x.scale, sum);
  }
};

// The K types: 256 weights, which stand for `scale * factor * q + offset`, where each part has its
// own small integer factor and perhaps an offset. One instruction weighs a part's sum and adds it
// to the total.
template <int PARTS, bool OFFSETS = false, bool CENTRED = true>
struct FactoredBytes : ByteSteps<256, PARTS, SUMS_IN_WORDS, CENTRED> {
  using Arithmetic = FactoredBytes;
  static constexpr bool HAS_OFFSETS = OFFSETS, WEIGHS_WORDS = WORD_FACTORS;
  struct Tile {
    Ints q[64], factor[PARTS];
    Floats scale;
    MAY_BE_EMPTY ArrayIf<OFFSETS, Floats, PARTS> offset;
  };
  struct Column : FactoredBytes::ByteSteps::Column {
    MAY_BE_EMPTY ArrayIf<OFFSETS, float, PARTS> sum;
  };

  INLINE static Ints as_factor(Ints value) { return factor_of(value); }
  INLINE static Ints weigh(Ints total, Ints dot, const Tile& w, int part) {
    return add_weighed(total, dot, w.factor[part]);
  }
  INLINE static Floats fold(Floats sum, Ints total, const Tile& w, const Column& x) {
    return fma(to_floats(total), w.scale * x.scale, sum);
  }
};

// The same with VNNI, for weights that use all eight bits. Their sums are weighed as floats.
struct FactoredFullBytes : ByteSteps<256, 8, false, true> {
  using Arithmetic = FactoredFullBytes;
  using Total = Floats;
  static constexpr bool HAS_OFFSETS = false, WEIGHS_WORDS = false;
  struct Tile {
    Ints q[64];
    Floats factor[PARTS], scale;
  };

  INLINE static Floats as_factor(Ints value) { return to_floats(value); }
  INLINE static Floats weigh(Floats total, Ints dot, const Tile& w, int part) {
    return fma(to_floats(dot), w.factor[part], total);
  }
  INLINE static Floats fold(Floats sum, Floats total, const Tile& w, const Column& x) {
    return fma(total, w.scale * x.scale, sum);
  }
};

// Rounds activations to bytes, for an arithmetic above and for weights whose bytes are within
// LARGEST of ZERO. They get 127 levels up to their peak, unless a sum might then overflow its word.
// That happens only where many are near the peak, which is where they have precision to spare.
template <class A, int ZERO, int LARGEST = ZERO>
struct Quantised : A {
  // How many activations go into one word: half of a part, or all of it.
  static constexpr int TERMS = A::IN_WORDS ? 2 * A::STEPS : A::WEIGHS_WORDS ? 4 * A::STEPS : 0;
  static constexpr int TOP_BYTE = std::min(ZERO + LARGEST, 255);

  INLINE static void quantise(const float* x, typename A::Column& out) {
    Activations<A::SIZE> record(x);
    float levels = 127;
    auto limit = [&](float sum, int most) {
      if (sum > 0) levels = std::min(levels, std::floor(record.peak / sum * float(most)));
    };
    if constexpr (TERMS * LARGEST * 127 > INT16_MAX) {
      limit(largest_word(x), INT16_MAX / LARGEST - TERMS / 2);  // less what rounding may add
    }
    if constexpr (SUMS_IN_WORDS &&
                  2 * TOP_BYTE * 127 > INT16_MAX) {  // `dot_byte_pairs` would saturate
      limit(record.largest_pair(), INT16_MAX / TOP_BYTE - 1);
    }
    int16_t words[A::SIZE];
    record.round_to(words, out.scale = record.peak / levels + record.mass * 0);
    for (int part = 0, size = 4 * A::STEPS; part < A::PARTS; part++) {
      auto [low, high] = narrow<4 * A::STEPS>(words + size * part, out.q + size * part);
      out.start[part] =
          A::IN_WORDS ? uint16_t(-ZERO * low) | -ZERO * high << 16 : -ZERO * (low + high);
      if constexpr (A::HAS_OFFSETS) out.sum[part] = out.scale * float(low + high);
    }
  }

  // The largest sum of magnitudes that goes into one word.
  INLINE static float largest_word(const float* x) {
    Floats top = 0.0f;
    for (int first = 0; first < A::PARTS; first += LANES) {
      Floats low = 0.0f, high = 0.0f;
      for (int step = 0; step < A::STEPS; step++) {
        auto [a, b, c, d] = transposed(
            [&](int lane) { return x + 4 * ((first + lane) % A::PARTS * A::STEPS + step); });
        low = low + (abs(as_floats(a)) + abs(as_floats(b)));
        high = high + (abs(as_floats(c)) + abs(as_floats(d)));
      }
      top = max(top, A::IN_WORDS ? max(low, high) : low + high);
    }
    return largest(top);
  }
};

struct Singles {
  static constexpr int SIZE = 32, PARTS = 1, STEPS = SIZE;
  static constexpr bool HAS_OFFSETS = false;
  using Arithmetic = Singles;
  using Dot = Floats;
  using Total = Floats;

  struct Tile {
    Floats q[STEPS];
  };
  struct Column {
    float q[SIZE];
  };

  INLINE static void quantise(const float* x, Column& out) { std::copy_n(x, SIZE, out.q); }
  INLINE static Dot start(const Column&, int) { return 0.0f; }
  INLINE static One step(const Column& x, int, int step) { return one_float(x.q, step); }
  INLINE static Dot add(Dot dot, Floats w, One x) { return fma(w, x, dot); }
  INLINE static Floats fold(Floats sum, Dot dot, const Tile&, const Column&) { return sum + dot; }
};

}  // namespace kernels
