// The unpackers of the IQ2 and IQ3 types, whose weights are entries of a codebook, with signs.
//
// An entry is eight weights in IQ2 and four in IQ3. The codebooks are ggml's, and are learnt by
// having it decode a record for each entry.
#pragma once

#include <algorithm>
#include <cmath>

#include "ggml.h"
#include "weights.h"

namespace kernels {

// What each weight's nibble stands for: its low bit is the sign, and the others pick a magnitude.
template <int ZERO, int... MAGNITUDES>
struct Levels {
  static constexpr int LARGEST = ZERO;
  static constexpr auto VALUES = [] {
    struct {
      uint8_t of[16];
    } values{};
    int next = 0;
    ((values.of[next++] = ZERO + MAGNITUDES, values.of[next++] = ZERO - MAGNITUDES), ...);
    return values;
  }();
};

// Eight sign bits, moved to the low bits of their weights' nibbles.
INLINE Ints eight_signs(Ints lane, int from) {
  return ((lane >> from & 127) * 0x00204081 & 0x01111111) | (lane >> from & 128) << 21;
}

// The same from seven bits. The eighth makes the number of minus signs even.
INLINE Ints seven_signs(Ints lane, int from) {
  Ints seven = (lane >> from & 127) * 0x00204081 & 0x01111111;
  return seven | (seven * 0x11111111 & 0x10000000);
}

// A type `W` has a record that starts with an F16 scale, and is an object for half a record. For
// each of its blocks of thirty-two weights that gives each entry's `index`, each eight weights'
// `signs`, and each sixteen's `factor`, which stands for 2 * factor + 1. `write_index` picks a
// record's first entry.
template <class W, class Levels>
struct Coded : Quantised<FactoredBytes<16>, Levels::LARGEST> {
  INLINE static void unpack(Records records, typename Coded::Tile& tile, auto ready) {
    constexpr int ENTRIES = 32 / W::ENTRY_WEIGHTS;  // in a block
    tile.scale = records.leading_half() * W::UNIT;
    NO_UNROLL
    for (int half = 0; half < 2; half++) {
      const W blocks(records, half);
      Ints entries[4 * ENTRIES];
      UNROLL
      for (int i = 0; i < 4 * ENTRIES; i++) entries[i] = blocks.index(i / ENTRIES, i % ENTRIES);
      gather(W::codebook, entries);
      UNROLL
      for (int i = 0; i < 16; i++) {
        Ints codes = ENTRIES == 4 ? entries[i] : entries[2 * i] | entries[2 * i + 1] << 4;
        codes = codes | blocks.signs(i / 4, i % 4);
        int part = 8 * half + i / 2;
        std::array<Ints, 2> steps = {nibbles(codes, 0), nibbles(codes, 1)};
#ifdef KERNELS_I8MM
        steps = paired(steps[0], steps[1]);
#endif
        tile.q[32 * half + 2 * i] = look_up(Levels::VALUES.of, steps[0]);
        tile.q[32 * half + 2 * i + 1] = look_up(Levels::VALUES.of, steps[1]);
        if (i % 2 == 0) continue;
        tile.factor[part] = Coded::as_factor(blocks.factor(i / 4, i % 4 / 2) << 1 | 1);
        ready(part);
      }
    }
  }

  static void learn(ggml::Decode decode) {
    for (int index = 0; index < int(std::size(W::codebook)); index++) {
      alignas(2) uint8_t record[W::BYTES] = {0x00, 0x3c};  // a scale of one
      float weights[256];
      W::write_index(record, index);
      decode(record, weights, 256);
      const auto& values = Levels::VALUES.of;
      for (int i = 0; i < W::ENTRY_WEIGHTS; i++) {
        auto found = std::ranges::find(values, Levels::LARGEST + std::lround(weights[i] / W::UNIT));
        W::codebook[index] |= int32_t(found - values) << (i % 4 * 8 + i / 4 * 4);
      }
    }
  }
};

using IQ2Levels = Levels<43, 8, 25, 43>;

// A block has four indexes, and then four times seven signs and its factor.
struct IQ2_XXS : Coded<IQ2_XXS, IQ2Levels> {
  static constexpr int BYTES = 66, ENTRY_WEIGHTS = 8;
  static constexpr float UNIT = 0.125f;
  static inline int32_t codebook[256];
  static void write_index(uint8_t* record, int index) { record[2] = uint8_t(index); }

  std::array<Ints, 4> pairs[2];
  INLINE IQ2_XXS(Records r, int half) : pairs{r.at(2 + 32 * half), r.at(18 + 32 * half)} {}
  INLINE Ints index(int block, int i) const { return byte(pairs[block / 2][block % 2 * 2], i); }
  INLINE Ints signs(int block, int i) const {
    return seven_signs(pairs[block / 2][block % 2 * 2 + 1], 7 * i);
  }
  INLINE Ints factor(int block, int) const { return pairs[block / 2][block % 2 * 2 + 1] >> 28; }
};

// A word for each entry has a 9-bit index and seven signs. Then each sixteen weights have a factor.
struct IQ2_XS : Coded<IQ2_XS, IQ2Levels> {
  static constexpr int BYTES = 74, ENTRY_WEIGHTS = 8;
  static constexpr float UNIT = 0.125f;
  static inline int32_t codebook[512];
  static void write_index(uint8_t* record, int index) { std::memcpy(record + 2, &index, 2); }

  std::array<Ints, 4> words[2];
  Ints factors;
  INLINE IQ2_XS(Records r, int half)
      : words{r.at(2 + 32 * half), r.at(18 + 32 * half)}, factors(r.ending_at(70 + 4 * half)) {}
  INLINE Ints pair(int block, int i) const { return words[block / 2][block % 2 * 2 + i / 2]; }
  INLINE Ints index(int block, int i) const { return pair(block, i) >> 16 * (i % 2) & 511; }
  INLINE Ints signs(int block, int i) const {
    return seven_signs(pair(block, i), 16 * (i % 2) + 9);
  }
  INLINE Ints factor(int block, int side) const { return factors >> (8 * block + 4 * side) & 15; }
};

// The indexes' low bytes, the signs, the indexes' top two bits, and a factor for each sixteen.
struct IQ2_S : Coded<IQ2_S, IQ2Levels> {
  static constexpr int BYTES = 82, ENTRY_WEIGHTS = 8;
  static constexpr float UNIT = 0.125f;
  static inline int32_t codebook[1024];
  static void write_index(uint8_t* record, int index) {
    record[2] = uint8_t(index), record[66] = uint8_t(index >> 8);
  }

  std::array<Ints, 4> indexes, sign_bits;
  Ints top_bits, factors;
  INLINE IQ2_S(Records r, int half)
      : indexes(r.at(2 + 16 * half)),
        sign_bits(r.at(34 + 16 * half)),
        top_bits(r.ending_at(70 + 4 * half)),
        factors(r.ending_at(78 + 4 * half)) {}
  INLINE Ints index(int block, int i) const {
    return byte(indexes[block], i) | (top_bits >> (8 * block + 2 * i) & 3) << 8;
  }
  INLINE Ints signs(int block, int i) const { return eight_signs(sign_bits[block], 8 * i); }
  INLINE Ints factor(int block, int side) const { return factors >> (8 * block + 4 * side) & 15; }
};

// All the indexes, and then for each block four times seven signs and its factor.
struct IQ3_XXS : Coded<IQ3_XXS, Levels<62, 4, 12, 20, 28, 36, 44, 52, 62>> {
  static constexpr int BYTES = 98, ENTRY_WEIGHTS = 4;
  static constexpr float UNIT = 0.25f;
  static inline int32_t codebook[256];
  static void write_index(uint8_t* record, int index) { record[2] = uint8_t(index); }

  std::array<Ints, 4> indexes[2], sign_bits;
  INLINE IQ3_XXS(Records r, int half)
      : indexes{r.at(2 + 32 * half), r.at(18 + 32 * half)}, sign_bits(r.at(66 + 16 * half)) {}
  INLINE Ints index(int block, int i) const {
    return byte(indexes[block / 2][block % 2 * 2 + i / 4], i % 4);
  }
  INLINE Ints signs(int block, int i) const { return seven_signs(sign_bits[block], 7 * i); }
  INLINE Ints factor(int block, int) const { return sign_bits[block] >> 28; }
};

// The indexes' low bytes, their top bits, the signs, and a factor for each block.
struct IQ3_S : Coded<IQ3_S, Levels<15, 1, 3, 5, 7, 9, 11, 13, 15>> {
  static constexpr int BYTES = 110, ENTRY_WEIGHTS = 4;
  static constexpr float UNIT = 1;
  static inline int32_t codebook[512];
  static void write_index(uint8_t* record, int index) {
    record[2] = uint8_t(index), record[66] = uint8_t(index >> 8);
  }

  std::array<Ints, 4> indexes[2], sign_bits;
  Ints top_bits, factors;
  INLINE IQ3_S(Records r, int half)
      : indexes{r.at(2 + 32 * half), r.at(18 + 32 * half)},
        sign_bits(r.at(74 + 16 * half)),
        top_bits(r.ending_at(70 + 4 * half)),
        factors(r.ending_at(108 + 2 * half) >> 16) {}
  INLINE Ints index(int block, int i) const {
    Ints low = byte(indexes[block / 2][block % 2 * 2 + i / 4], i % 4);
    return low | (top_bits >> (8 * block + i) & 1) << 8;
  }
  INLINE Ints signs(int block, int i) const { return eight_signs(sign_bits[block], 8 * i); }
  INLINE Ints factor(int block, int) const { return factors >> 4 * block & 15; }
};

}  // namespace kernels
