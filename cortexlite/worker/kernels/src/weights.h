// One unpacker for each weight type. ../__init__.py lists the steps to add a type.
//
// A record is what ggml calls a block: BYTES bytes that hold SIZE weights. `unpack` turns one
// record from each of LANES rows into a tile. The unpacker's base, from arithmetic.h, defines that
// tile and multiplies it. A type with several parts calls `ready(part)` as it finishes each one.
#pragma once

#include <type_traits>

#include "arithmetic.h"

namespace kernels {

struct Records {
  const char* first;
  size_t stride;

  // Sixteen bytes of each record, from `offset`. Vector i has the i-th four bytes of them all.
  INLINE std::array<Ints, 4> at(int offset) const {
    return transposed([&](int row) { return first + row * stride + offset; });
  }
  INLINE Floats leading_half() const { return split_halves(at(0)[0])[0]; }
};

INLINE Ints nibbles(Ints bytes, int which) { return bytes >> 4 * which & 0x0f0f0f0f; }

// Bits `from` and up of each byte, moved to bit 4 and up.
INLINE Ints above_nibbles(Ints bytes, int from, int bits) {
  return (from < 4 ? bytes << (4 - from) : bytes >> (from - 4)) & ((1 << bits) - 1) * 0x10101010;
}

struct Q4_0 : Bytes<8> {
  static constexpr int BYTES = 18;
  INLINE static void unpack(Records records, Tile& tile) {
    auto bytes = records.at(2);
    UNROLL
    for (int i = 0; i < 8; i++) tile.q[i] = nibbles(bytes[i % 4], i / 4);
    tile.scale = records.leading_half();
  }
};

struct Q5_0 : Bytes<16> {
  static constexpr int BYTES = 22;
  INLINE static void unpack(Records records, Tile& tile) {
    auto head = records.at(0), bytes = records.at(6);
    Ints fifth_bits = head[0] >> 16 | head[1] << 16;
    UNROLL
    for (int i = 0; i < 8; i++) {
      Ints spread = dot_words(fifth_bits >> 4 * i & 15, 0x0810);  // at bit 4, and again at bit 11
      tile.q[i] = nibbles(bytes[i % 4], i / 4) | ((spread | spread << 14) & 0x10101010);
    }
    tile.scale = split_halves(head[0])[0];
  }
};

struct MXFP4 : Bytes<12> {
  static constexpr int BYTES = 17;
  // Twice each E2M1 value, plus 12.
  static constexpr uint8_t VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  INLINE static void unpack(Records records, Tile& tile) {
    auto bytes = records.at(1);
    UNROLL
    for (int i = 0; i < 8; i++) tile.q[i] = look_up(VALUES, nibbles(bytes[i % 4], i / 4));
    tile.scale = as_floats((records.at(0)[0] & 255) << 23) * 0.5f;
  }
};

// With VNNI, bytes are twice as fast as words. Without it, two products would overflow a word.
struct Q8_0AsBytes : Bytes<VNNI ? 128 : 0> {
  static constexpr int BYTES = 34;
  INLINE static void unpack(Records records, Tile& tile) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      auto bytes = records.at(2 + 16 * half);
      UNROLL
      for (int i = 0; i < 4; i++) tile.q[4 * half + i] = bytes[i] ^ int32_t(0x80808080);
    }
    tile.scale = records.leading_half();
  }
};

struct Q8_0AsWords : Words<128 * 256> {
  static constexpr int BYTES = 34;
  INLINE static void unpack(Records records, Tile& tile) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      auto bytes = records.at(2 + 16 * half);
      UNROLL
      for (int i = 0; i < 4; i++) {
        tile.q[8 * half + 2 * i] = shift_words_left(bytes[i], 8);
        tile.q[8 * half + 2 * i + 1] = bytes[i] & int32_t(0xff00ff00);
      }
    }
    tile.scale = records.leading_half() * (1.0f / 256);
  }
};

using Q8_0 = std::conditional_t<VNNI, Q8_0AsBytes, Q8_0AsWords>;

// Q4_K and Q5_K. A record has two F16 scales, twelve bytes of 6-bit factors and minimums, each
// weight's fifth bit (in Q5_K only), and then each weight's low four bits.
template <bool FIFTH, int ZERO = FIFTH ? 16 : 0>
struct Affine : FactoredBytes<8, ZERO, true> {
  static constexpr int BYTES = FIFTH ? 176 : 144;
  INLINE static void unpack(Records records, typename Affine::Tile& tile, auto ready) {
    auto [halves, a, b, c] = records.at(0);
    auto [scale, unit] = split_halves(halves);
    Ints factors[2] = {a & 0x3f3f3f3f, nibbles(c, 0) | above_nibbles(a, 6, 2)};
    Ints minimums[2] = {b & 0x3f3f3f3f, nibbles(c, 1) | above_nibbles(b, 6, 2)};
    tile.scale = scale;
    UNROLL
    for (int part = 0; part < 8; part++) {
      Ints factor = byte(factors[part / 4], part % 4);
      Floats offset = (0.0f - unit) * to_floats(byte(minimums[part / 4], part % 4));
      tile.factor[part] = Affine::as_factor(factor);
      tile.offset[part] = ZERO ? fma(scale * float(ZERO), to_floats(factor), offset) : offset;
      UNROLL
      for (int half = 0; half < 2; half++) {
        auto bytes = records.at(BYTES - 128 + part / 2 * 32 + 16 * half);
        auto fifth_bits = records.at(16 + 16 * half);
        UNROLL
        for (int i = 0; i < 4; i++) {
          Ints q = nibbles(bytes[i], part % 2);
          tile.q[8 * part + 4 * half + i] = FIFTH ? q | above_nibbles(fifth_bits[i], part, 1) : q;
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
struct Q6_K : FactoredBytes<16, 32, false> {
  static constexpr int BYTES = 210;
  INLINE static void unpack(Records records, Tile& tile, auto ready) {
    auto factors = records.at(192);
    tile.scale = split_halves(records.at(194)[3])[1];
    UNROLL
    for (int quarter = 0; quarter < 4; quarter++) {
      int side = quarter / 2, half = quarter % 2;
      auto top_bits = records.at(128 + 16 * quarter);
      UNROLL
      for (int odd = 0; odd < 2; odd++) {
        auto bytes = records.at(64 * side + 32 * odd + 16 * half);
        UNROLL
        for (int upper = 0; upper < 2; upper++) {
          int pair = odd + 2 * upper, part = 8 * side + 2 * pair + half;
          tile.factor[part] = as_factor(signed_byte(factors[part / 4], part % 4));
          UNROLL
          for (int i = 0; i < 4; i++) {
            tile.q[4 * part + i] =
                nibbles(bytes[i], upper) | above_nibbles(top_bits[i], 2 * pair, 2);
          }
          ready(part);
        }
      }
    }
  }
};

// F16 and BF16 become 15-bit integers, scaled by each record's largest weight. Those multiply twice
// as fast as floats, and lose less than llama.cpp's rounding of the activations to 16-bit floats.
template <bool BRAIN, int PEAK = 1 << 14>
struct Halves : Words<PEAK> {
  static constexpr int BYTES = 64;
  INLINE static std::array<Floats, 2> split(Ints pair) {
    if constexpr (BRAIN) return {as_floats(pair << 16), as_floats(pair & int32_t(0xffff0000))};
    return split_halves(pair);
  }
  INLINE static void unpack(Records records, typename Halves::Tile& tile) {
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
    tile.scale = split(max_words(sizes, sizes >> 16))[0] * (1.0f / PEAK);
    Floats by = 1.0f / max(tile.scale, 1e-37f);
    UNROLL
    for (int i = 0; i < 16; i += 2) {
      auto first = split(tile.q[i]), second = split(tile.q[i + 1]);
      UNROLL
      for (int odd = 0; odd < 2; odd++) {
        tile.q[i + odd] = join_words(as_ints(fma(first[odd], by, ROUNDER)),
                                     as_ints(fma(second[odd], by, ROUNDER)));
      }
    }
  }
};

using F16 = Halves<false>;
using BF16 = Halves<true>;

// We take F32 because a mixture's router is F32, and its choices must not depend on the batch.
struct F32 : Singles {
  static constexpr int BYTES = 128;
  INLINE static void unpack(Records records, Tile& tile) {
    UNROLL
    for (int eighth = 0; eighth < 8; eighth++) {
      auto values = records.at(16 * eighth);
      UNROLL
      for (int i = 0; i < 4; i++) tile.q[4 * eighth + i] = as_floats(values[i]);
    }
  }
};

}  // namespace kernels
