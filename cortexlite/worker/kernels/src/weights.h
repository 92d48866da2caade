// One unpacker for each weight type. ../__init__.py lists the steps to add a type.
//
// A record is what ggml calls a block: BYTES bytes that hold SIZE weights. `unpack` turns one
// record from each of LANES rows into a tile. The unpacker's base, from arithmetic.h, defines that
// tile and multiplies it. A type with several parts calls `ready(part)` as it finishes each one.
#pragma once

#include <type_traits>

#include "arithmetic.h"

namespace kernels {

// One record from each of LANES rows. BY_ROWS is for rows_apart.h.
template <bool BY_ROWS>
struct RecordsIn {
  const char* first;
  size_t stride;

  INLINE auto rows_at(int offset) const {
    return [=, this](int row) { return start_of(first + row * stride) + offset; };
  }
  // Sixteen bytes of each record, from `offset`. Vector i has the i-th four bytes of them all.
  INLINE std::array<Ints, 4> at(int offset) const { return transposed(rows_at(offset)); }
  // The four bytes of each record that end at `offset`.
  INLINE Ints ending_at(int offset) const { return at(offset - 16)[3]; }
  INLINE Floats leading_half() const { return first_halves(rows_at(0)); }

  // These two give weights, in the order that a tile keeps them in.
  INLINE std::array<Ints, 4> weights_at(int offset) const {
    return load_weights<BY_ROWS>(rows_at(offset));
  }
  INLINE Ints fifth_bits(Ints lanes, int step) const { return spread_bits<BY_ROWS>(lanes, step); }
};
using Records = RecordsIn<false>;

// In each byte, `count` bits from bit `from`, moved to bit `to`.
INLINE Ints bits(Ints bytes, int from, int count, int to = 0) {
  if (from + count == 8 && to == 0) return high_bits(bytes, from);
  Ints moved = from < to ? bytes << (to - from) : bytes >> (from - to);
  return moved & ((1 << count) - 1) * (0x01010101 << to);
}

INLINE Ints nibbles(Ints bytes, int which) { return bits(bytes, 4 * which, 4); }

// In each byte, one of its nibbles below `count` bits of `top`, from bit `from`.
INLINE Ints nibbles_under(Ints bytes, int which, Ints top, int from, int count) {
#ifdef KERNELS_X86
  return nibbles(bytes, which) | bits(top, from, count, 4);
#else
  Ints joined = which ? insert_high_nibbles(from < 4 ? top << (4 - from) : top >> (from - 4), bytes)
                      : insert_low_nibbles(top >> from, bytes);
  return joined & ((16 << count) - 1) * 0x01010101;
#endif
}

// Sixteen bytes that hold thirty-two weights: the first half in their low nibbles.
INLINE Ints nibbles_in_order(const std::array<Ints, 4>& bytes, int step) {
  return nibbles(bytes[step % 4], step / 4);
}

// Q4_0, Q4_1, Q5_0 and Q5_1. A record has an F16 scale, an F16 minimum (in the last kind of each),
// each weight's fifth bit (in Q5), and then each weight's low four bits.
template <bool FIFTH, bool MINIMUM, int ZERO = FIFTH ? 16 : 8>
struct Linear : Quantised<Bytes<MINIMUM>, ZERO> {
  static constexpr int BYTES = 18 + (FIFTH ? 4 : 0) + (MINIMUM ? 2 : 0);
  INLINE static void unpack(auto records, typename Linear::Tile& tile) {
    auto head = records.at(0), bytes = records.weights_at(BYTES - 16);
    Ints fifths = MINIMUM ? head[1] : head[0] >> 16 | head[1] << 16;
    UNROLL
    for (int i = 0; i < 8; i++) {
      Ints q = nibbles_in_order(bytes, i);
      tile.q[i] = FIFTH ? q | records.fifth_bits(fifths, i) : q;
    }
    if constexpr (MINIMUM) {
      auto [scale, minimum] = split_halves(head[0]);
      tile.scale = scale, tile.offset[0] = fma(scale, float(ZERO), minimum);
    } else {
      tile.scale = records.leading_half();
    }
  }
};

using Q4_0 = Linear<false, false>;
using Q4_1 = Linear<false, true>;
using Q5_0 = Linear<true, false>;
using Q5_1 = Linear<true, true>;

struct MXFP4 : Quantised<Bytes<>, 12> {
  static constexpr int BYTES = 17;
  // Twice each E2M1 value, plus 12.
  static constexpr uint8_t VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  INLINE static void unpack(auto records, Tile& tile) {
    auto bytes = records.weights_at(1);
    UNROLL
    for (int i = 0; i < 8; i++) tile.q[i] = look_up(VALUES, nibbles_in_order(bytes, i));
    tile.scale = as_floats((records.at(0)[0] & 255) << 23) * 0.5f;
  }
};

// The sixteen uneven levels of IQ4_NL and IQ4_XS, plus their zero.
constexpr int IQ4_ZERO = SIGNED_WEIGHTS ? 0 : 127;
template <int... LEVELS>
inline constexpr uint8_t SHIFTED[16] = {uint8_t(LEVELS + IQ4_ZERO)...};
inline constexpr auto& IQ4_VALUES =
    SHIFTED<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

struct IQ4_NL : Quantised<Bytes<false, true>, IQ4_ZERO, 127> {
  static constexpr int BYTES = 18;
  INLINE static void unpack(auto records, Tile& tile) {
    auto bytes = records.weights_at(2);
    UNROLL
    for (int i = 0; i < 8; i++) tile.q[i] = look_up(IQ4_VALUES, nibbles_in_order(bytes, i));
    tile.scale = records.leading_half();
  }
};

// A record has an F16 scale, the top two bits and then the low four of a factor for each thirty-two
// weights, and then the weights. To be summed in words, those are two parts that share the factor.
using IQ4Sums = std::conditional_t<
    SUMS_IN_WORDS, FactoredBytes<16>,
    std::conditional_t<WORD_FACTORS, FactoredFullBytes, FactoredBytes<8, false, IQ4_ZERO != 0>>>;
struct IQ4_XS : Quantised<IQ4Sums, IQ4_ZERO, 127> {
  static constexpr int BYTES = 136;
  INLINE static void unpack(auto records, Tile& tile, auto ready) {
    auto head = records.at(0);
    tile.scale = split_halves(head[0])[0];
    UNROLL
    for (int block = 0; block < 8; block++) {
      Ints factor = (head[1] >> 4 * block & 15) | (head[0] >> (12 + 2 * block) & 0x30);
      auto bytes = records.weights_at(8 + 16 * block);
      UNROLL
      for (int i = 0; i < 8; i++) {
        tile.q[8 * block + i] = look_up(IQ4_VALUES, nibbles_in_order(bytes, i));
      }
      UNROLL
      for (int part = block * PARTS / 8; part < (block + 1) * PARTS / 8; part++) {
        tile.factor[part] = as_factor(factor + -32);
        ready(part);
      }
    }
  }
};

struct Q8_0 : Quantised<Bytes<false, true>, SIGNED_WEIGHTS ? 0 : 128, 128> {
  static constexpr int BYTES = 34;
  INLINE static void unpack(auto records, Tile& tile) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      auto bytes = records.weights_at(2 + 16 * half);
      UNROLL
      for (int i = 0; i < 4; i++) {
        tile.q[4 * half + i] = SIGNED_WEIGHTS ? bytes[i] : bytes[i] ^ int32_t(0x80808080);
      }
    }
    tile.scale = records.leading_half();
  }
};

// A record has a 4-bit factor and minimum for each sixteen weights, two bits for each weight, and
// then two F16 scales.
struct Q2_K : Quantised<FactoredBytes<16, true, false>, 0, 3> {
  static constexpr int BYTES = 84;
  INLINE static void unpack(auto records, Tile& tile, auto ready) {
    auto pairs = records.at(0);
    auto [scale, unit] = split_halves(records.ending_at(BYTES));
    tile.scale = scale;
    UNROLL
    for (int quarter = 0; quarter < 4; quarter++) {
      auto bytes = records.weights_at(16 + 16 * quarter);
      UNROLL
      for (int field = 0; field < 4; field++) {
        int part = quarter / 2 * 8 + 2 * field + quarter % 2;
        Ints pair = pairs[part / 4] >> 8 * (part % 4);
        tile.factor[part] = as_factor(pair & 15);
        tile.offset[part] = (0.0f - unit) * to_floats(pair >> 4 & 15);
        UNROLL
        for (int i = 0; i < 4; i++) tile.q[4 * part + i] = bits(bytes[i], 2 * field, 2);
        ready(part);
      }
    }
  }
};

// A record has each weight's top bit, each weight's low two bits, twelve bytes with a 6-bit factor
// for each sixteen weights, and then an F16 scale.
struct Q3_K : Quantised<FactoredBytes<16>, 4> {
  static constexpr int BYTES = 110;
  INLINE static void unpack(auto records, Tile& tile, auto ready) {
    auto tail = records.at(92);
    tile.scale = split_halves(records.ending_at(BYTES))[1];
    UNROLL
    for (int half = 0; half < 2; half++) {
      auto top_bits = records.weights_at(16 * half);
      UNROLL
      for (int side = 0; side < 2; side++) {
        auto bytes = records.weights_at(32 + 32 * side + 16 * half);
        UNROLL
        for (int field = 0; field < 4; field++) {
          int part = 8 * side + 2 * field + half, four = part / 4;
          Ints factors = nibbles(tail[1 + four % 2], side) | bits(tail[3], 2 * four, 2, 4);
          tile.factor[part] = as_factor(byte(factors, part % 4) + -32);
          UNROLL
          for (int i = 0; i < 4; i++) {
            tile.q[4 * part + i] =
                bits(bytes[i], 2 * field, 2) | bits(top_bits[i], 4 * side + field, 1, 2);
          }
          ready(part);
        }
      }
    }
  }
};

// Q4_K and Q5_K. A record has two F16 scales, twelve bytes of 6-bit factors and minimums, each
// weight's fifth bit (in Q5_K only), and then each weight's low four bits.
// Weights are centred where their sum would otherwise outgrow its word.
constexpr int affine_zero(bool fifth) {
  if (!WORD_FACTORS) return 0;
  if (fifth) return 16;
  return SUMS_IN_WORDS ? 0 : 8;
}
template <bool FIFTH, int ZERO = affine_zero(FIFTH)>
struct Affine : Quantised<FactoredBytes<8, true, ZERO != 0>, ZERO,
                          ZERO    ? ZERO
                          : FIFTH ? 31
                                  : 15> {
  static constexpr int BYTES = FIFTH ? 176 : 144;
  INLINE static void unpack(auto records, typename Affine::Tile& tile, auto ready) {
    auto [halves, a, b, c] = records.at(0);
    auto [scale, unit] = split_halves(halves);
    Ints factors[2] = {a & 0x3f3f3f3f, nibbles(c, 0) | bits(a, 6, 2, 4)};
    Ints minimums[2] = {b & 0x3f3f3f3f, nibbles(c, 1) | bits(b, 6, 2, 4)};
    tile.scale = scale;
    UNROLL
    for (int part = 0; part < 8; part++) {
      Ints factor = byte(factors[part / 4], part % 4);
      Floats offset = (0.0f - unit) * to_floats(byte(minimums[part / 4], part % 4));
      tile.factor[part] = Affine::as_factor(factor);
      tile.offset[part] = ZERO ? fma(scale * float(ZERO), to_floats(factor), offset) : offset;
      UNROLL
      for (int half = 0; half < 2; half++) {
        auto bytes = records.weights_at(BYTES - 128 + part / 2 * 32 + 16 * half);
        auto fifths = records.weights_at(16 + 16 * half);
        UNROLL
        for (int i = 0; i < 4; i++) {
          tile.q[8 * part + 4 * half + i] =
              FIFTH ? nibbles_under(bytes[i], part % 2, fifths[i], part, 1)
                    : nibbles(bytes[i], part % 2);
        }
      }
      ready(part);
    }
  }
};

using Q4_K = Affine<false>;
using Q5_K = Affine<true>;

// A record has each weight's low four bits, each weight's top two bits, a signed factor for each
// sixteen weights, and then an F16 scale.
struct Q6_K : Quantised<FactoredBytes<16>, 32> {
  static constexpr int BYTES = 210;
  INLINE static void unpack(auto records, Tile& tile, auto ready) {
    auto factors = records.at(192);
    tile.scale = split_halves(records.ending_at(BYTES))[1];
    UNROLL
    for (int quarter = 0; quarter < 4; quarter++) {
      int side = quarter / 2, half = quarter % 2;
      auto top_bits = records.weights_at(128 + 16 * quarter);
      UNROLL
      for (int odd = 0; odd < 2; odd++) {
        auto bytes = records.weights_at(64 * side + 32 * odd + 16 * half);
        UNROLL
        for (int upper = 0; upper < 2; upper++) {
          int pair = odd + 2 * upper, part = 8 * side + 2 * pair + half;
          tile.factor[part] = as_factor(signed_byte(factors[part / 4], part % 4));
          UNROLL
          for (int i = 0; i < 4; i++) {
            tile.q[4 * part + i] = nibbles_under(bytes[i], upper, top_bits[i], 2 * pair, 2);
          }
          ready(part);
        }
      }
    }
  }
};

// We take F32 because a mixture's router is F32, and its choices must not depend on the batch.
struct F32 : Singles {
  static constexpr int BYTES = 128;
  INLINE static void unpack(auto records, Tile& tile) {
    UNROLL
    for (int eighth = 0; eighth < 8; eighth++) {
      auto values = records.at(16 * eighth);
      UNROLL
      for (int i = 0; i < 4; i++) tile.q[4 * eighth + i] = as_floats(values[i]);
    }
  }
};

}  // namespace kernels
