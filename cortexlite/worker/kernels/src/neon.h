// The operations of vector.h in Arm's NEON, with its dot products and perhaps i8mm.
#pragma once

#include <arm_neon.h>

#include <array>
#include <cstdint>
#include <cstring>

#include "compiler.h"

namespace kernels {

constexpr int LANES = 4, REGISTERS = 32;
constexpr bool SUMS_IN_WORDS = false, WORD_FACTORS = false, SIGNED_WEIGHTS = true;

struct Floats {
  float32x4_t raw;
  Floats() = default;
  INLINE Floats(float32x4_t value) : raw(value) {}
  INLINE Floats(float value) : raw(vdupq_n_f32(value)) {}
};

struct Ints {
  int32x4_t raw;
  Ints() = default;
  INLINE Ints(int32x4_t value) : raw(value) {}
  INLINE Ints(int32_t value) : raw(vdupq_n_s32(value)) {}

  // The same bits, in lanes of another type.
  template <class Other>
  INLINE Other as() const {
    return Other(raw);
  }
  INLINE static Ints of(auto other) { return int32x4_t(other); }
};

template <class Vector>
INLINE void pin(Vector& x) {
  asm("" : "+w"(x.raw));
}

INLINE const char* start_of(const char* row) {
  asm("" : "+r"(row));
  return row;
}

INLINE Floats load(const float* from) { return vld1q_f32(from); }
INLINE void store(float* to, Floats x) { vst1q_f32(to, x.raw); }
INLINE Floats operator+(Floats a, Floats b) { return vaddq_f32(a.raw, b.raw); }
INLINE Floats operator-(Floats a, Floats b) { return vsubq_f32(a.raw, b.raw); }
INLINE Floats operator*(Floats a, Floats b) { return vmulq_f32(a.raw, b.raw); }
INLINE Floats operator/(Floats a, Floats b) { return vdivq_f32(a.raw, b.raw); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c.raw, a.raw, b.raw); }
INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a.raw, b.raw); }
INLINE Floats min(Floats a, Floats b) { return vminq_f32(a.raw, b.raw); }
INLINE Floats abs(Floats a) { return vabsq_f32(a.raw); }
INLINE float total(Floats lanes) { return vaddvq_f32(lanes.raw); }
INLINE float largest(Floats lanes) { return vmaxvq_f32(lanes.raw); }
INLINE Floats swap_neighbours(Floats a) { return vrev64q_f32(a.raw); }

// Unsigned, since these may wrap around. The intrinsics' shifts would need constant expressions.
INLINE Ints operator+(Ints a, Ints b) { return Ints::of(a.as<uint32x4_t>() + b.as<uint32x4_t>()); }
INLINE Ints operator*(Ints a, Ints b) { return Ints::of(a.as<uint32x4_t>() * b.as<uint32x4_t>()); }
INLINE Ints operator<<(Ints a, int n) { return Ints::of(a.as<uint32x4_t>() << n); }
INLINE Ints operator>>(Ints a, int n) { return Ints::of(a.as<uint32x4_t>() >> n); }
INLINE Ints operator&(Ints a, Ints b) { return a.raw & b.raw; }
INLINE Ints operator|(Ints a, Ints b) { return a.raw | b.raw; }
INLINE Ints operator^(Ints a, Ints b) { return a.raw ^ b.raw; }
INLINE Ints high_bits(Ints bytes, int from) {
  return Ints::of(bytes.as<uint8x16_t>() >> uint8_t(from));
}
// Each byte of `places` picks one of `a`'s sixteen, or a zero if it is past those.
INLINE Ints pick_bytes(Ints a, Ints places) {
  return Ints::of(vqtbl1q_u8(a.as<uint8x16_t>(), places.as<uint8x16_t>()));
}
INLINE Ints byte(Ints a, int i) { return pick_bytes(a, Ints(int32x4_t{0, 4, 8, 12}) + (i - 256)); }
// In each byte, the low nibble of `bytes` below the low nibble of `top`, or the two high ones.
INLINE Ints insert_low_nibbles(Ints top, Ints bytes) {
  return Ints::of(vsliq_n_u8(bytes.as<uint8x16_t>(), top.as<uint8x16_t>(), 4));
}
INLINE Ints insert_high_nibbles(Ints top, Ints bytes) {
  return Ints::of(vsriq_n_u8(top.as<uint8x16_t>(), bytes.as<uint8x16_t>(), 4));
}
INLINE Ints signed_byte(Ints a, int i) { return (a << (24 - 8 * i)).raw >> 24; }

INLINE Floats to_floats(Ints a) { return vcvtq_f32_s32(a.raw); }
INLINE Ints rounded(Floats a) { return vcvtnq_s32_f32(a.raw); }
INLINE Floats as_floats(Ints a) { return a.as<float32x4_t>(); }
INLINE Ints as_ints(Floats a) { return Ints::of(a.raw); }

INLINE Ints load_sixteen(const void* from) {
  return Ints::of(vld1q_u8(static_cast<const uint8_t*>(from)));
}
INLINE Ints load_bytes(const void* from) {
  uint32_t four;
  std::memcpy(&four, from, sizeof four);
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}
INLINE Floats load_first(const float* from, int count) {
  float lanes[LANES] = {};
  std::memcpy(lanes, from, count * sizeof(float));
  return load(lanes);
}
INLINE void store_first(float* to, int count, Floats x) {
  std::memcpy(to, &x, count * sizeof(float));
}
INLINE void store_words(void* to, Ints a, Ints b) {
  vst1q_s16(static_cast<int16_t*>(to), vuzp1q_s16(a.as<int16x8_t>(), b.as<int16x8_t>()));
}

INLINE Floats load_halves(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const uint8_t*>(from))));
}
INLINE void store_halves(void* to, Floats x) {
  vst1_u8(static_cast<uint8_t*>(to), vreinterpret_u8_f16(vcvt_f16_f32(x.raw)));
}
INLINE float from_half(const void* from) {
  __fp16 half;
  std::memcpy(&half, from, sizeof half);
  return half;
}
INLINE std::array<Floats, 2> widen_halves(Ints a) {
  auto halves = a.as<float16x8_t>();
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}
INLINE std::array<Floats, 2> split_halves(Ints a) {
  return {vcvt_f32_f16(vreinterpret_f16_s16(vmovn_s32(a.raw))),
          vcvt_f32_f16(vreinterpret_f16_s16(vshrn_n_s32(a.raw, 16)))};
}

// They are put together in a general register, since the vector units have more to do.
INLINE Floats first_halves(auto row) {
  uint64_t halves = 0;
  UNROLL
  for (int i = 0; i < LANES; i++) {
    uint16_t half;
    std::memcpy(&half, row(i), sizeof half);
    halves |= uint64_t(half) << 16 * i;
  }
  return load_halves(&halves);
}

INLINE Floats select(uint64_t bits, Floats x, Floats other) {
  return vbslq_f32(vtstq_u32(vdupq_n_u32(uint32_t(bits)), uint32x4_t{1, 2, 4, 8}), x.raw,
                   other.raw);
}

INLINE Ints look_up(const uint8_t (&table)[16], Ints indexes) {
  return pick_bytes(load_sixteen(table), indexes);
}

// The low eight bytes of two vectors if `side` is 0, and else the high eight.
INLINE Ints join_halves(Ints a, Ints b, int side) {
  auto x = a.as<int64x2_t>(), y = b.as<int64x2_t>();
  return Ints::of(side ? vzip2q_s64(x, y) : vzip1q_s64(x, y));
}

INLINE std::array<Ints, 4> interleaved(Ints a, Ints b, Ints c, Ints d) {
  Ints ab0 = vzip1q_s32(a.raw, b.raw), ab1 = vzip2q_s32(a.raw, b.raw);
  Ints cd0 = vzip1q_s32(c.raw, d.raw), cd1 = vzip2q_s32(c.raw, d.raw);
  return {join_halves(ab0, cd0, 0), join_halves(ab0, cd0, 1), join_halves(ab1, cd1, 0),
          join_halves(ab1, cd1, 1)};
}

template <class Row>
INLINE std::array<Ints, 4> transposed(Row row) {
  return interleaved(load_sixteen(row(0)), load_sixteen(row(1)), load_sixteen(row(2)),
                     load_sixteen(row(3)));
}

template <class Row>
INLINE void store_transposed(Row row, const std::array<Floats, 4>& x) {
  auto rows = interleaved(as_ints(x[0]), as_ints(x[1]), as_ints(x[2]), as_ints(x[3]));
  UNROLL
  for (int i = 0; i < 4; i++) store(row(i), as_floats(rows[i]));
}

template <class Row>
INLINE std::array<Ints, 8> transposed_words(Row row) {
  Ints low[4], high[4];
  UNROLL
  for (int i = 0; i < 4; i++) {
    Ints first = load_sixteen(row(2 * i)), second = load_sixteen(row(2 * i + 1));
    auto a = first.as<int16x8_t>(), b = second.as<int16x8_t>();
    low[i] = Ints::of(vzip1q_s16(a, b)), high[i] = Ints::of(vzip2q_s16(a, b));
  }
  auto [a, b, c, d] = interleaved(low[0], low[1], low[2], low[3]);
  auto [e, f, g, h] = interleaved(high[0], high[1], high[2], high[3]);
  return {a, b, c, d, e, f, g, h};
}

// One lane of sixteen bytes. The instruction picks the lane, so four steps share a load.
struct Four {
  int8x16_t sixteen;
  int lane;
};

INLINE Four four_bytes(const void* values, int step) {
  return {vld1q_s8(static_cast<const int8_t*>(values) + step / 4 * 16), step % 4};
}

INLINE Ints add_dot_bytes(Ints sum, Ints weights, Four x) {
  auto w = weights.as<int8x16_t>();
  switch (x.lane) {  // which is known once the steps are unrolled
    case 0: return vdotq_laneq_s32(sum.raw, w, x.sixteen, 0);
    case 1: return vdotq_laneq_s32(sum.raw, w, x.sixteen, 1);
    case 2: return vdotq_laneq_s32(sum.raw, w, x.sixteen, 2);
    default: return vdotq_laneq_s32(sum.raw, w, x.sixteen, 3);
  }
}

// The same for four floats.
struct One {
  float32x4_t four;
  int lane;
};

INLINE One one_float(const float* values, int index) {
  return {vld1q_f32(values + index / 4 * 4), index % 4};
}

// From the intrinsic, gcc would spend an instruction on copying the lane to a whole vector.
INLINE Floats fma(Floats a, One b, Floats c) {
  switch (b.lane) {
    case 0: asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c.raw) : "w"(a.raw), "w"(b.four)); break;
    case 1: asm("fmla %0.4s, %1.4s, %2.s[1]" : "+w"(c.raw) : "w"(a.raw), "w"(b.four)); break;
    case 2: asm("fmla %0.4s, %1.4s, %2.s[2]" : "+w"(c.raw) : "w"(a.raw), "w"(b.four)); break;
    default: asm("fmla %0.4s, %1.4s, %2.s[3]" : "+w"(c.raw) : "w"(a.raw), "w"(b.four));
  }
  return c;
}

INLINE Ints factor_of(Ints value) { return value; }
INLINE Ints add_weighed(Ints total, Ints dot, Ints factor) { return total + dot * factor; }

// Adds each lane's own four products. Then the total of each vector's lanes, in a lane each.
INLINE Ints add_own_dots(Ints sum, Ints weights, Ints x) {
  return vdotq_s32(sum.raw, weights.as<int8x16_t>(), x.as<int8x16_t>());
}
INLINE Ints totals(const Ints (&sums)[LANES]) {
  return vpaddq_s32(vpaddq_s32(sums[0].raw, sums[1].raw), vpaddq_s32(sums[2].raw, sums[3].raw));
}

#ifdef KERNELS_I8MM
constexpr int RUN = 8;  // weights of one row that lie together in a tile's vector
#else
constexpr int RUN = 4;
#endif

template <bool BY_ROWS>
INLINE std::array<Ints, 4> load_weights(auto row) {
  Ints a = load_sixteen(row(0)), b = load_sixteen(row(1));
  Ints c = load_sixteen(row(2)), d = load_sixteen(row(3));
  if (BY_ROWS) return {a, b, c, d};
  if (RUN == 4) return interleaved(a, b, c, d);
  return {join_halves(a, b, 0), join_halves(c, d, 0), join_halves(a, b, 1), join_halves(c, d, 1)};
}

template <bool BY_ROWS>
INLINE Ints spread_bits(Ints lanes, int step) {
  constexpr int run = BY_ROWS ? 16 : RUN;
  uint8_t places[16], masks[16];
  UNROLL
  for (int i = 0; i < 16; i++) {
    int at = 16 * step + i;  // in the tile
    int row = at / run % LANES, weight = at / run / LANES * run + at % run;
    places[i] = uint8_t(4 * row + weight / 8), masks[i] = uint8_t(1 << weight % 8);
  }
  Ints bytes = pick_bytes(lanes, load_sixteen(places));
  return Ints::of(vtstq_u8(bytes.as<uint8x16_t>(), vld1q_u8(masks))) & 0x10101010;
}

#ifdef KERNELS_I8MM

// Eight weights of four rows as a tile keeps them, from two vectors that have a row in each lane.
INLINE std::array<Ints, 2> paired(Ints first, Ints second) {
  return {vzip1q_s32(first.raw, second.raw), vzip2q_s32(first.raw, second.raw)};
}

INLINE Ints load_eight(const int8_t* from) {
  return Ints::of(vcombine_s8(vld1_s8(from), vdup_n_s8(0)));
}
INLINE Ints two_of_each(int32_t a, int32_t b) { return join_halves(a, b, 0); }

// Adds the first column's products with each of two rows, and then the second column's.
INLINE Ints add_square(Ints sums, Ints columns, Ints rows) {
  return vmmlaq_s32(sums.raw, columns.as<int8x16_t>(), rows.as<int8x16_t>());
}

#endif

template <int COUNT>
INLINE std::array<int, 2> narrow(const int16_t* words, int8_t* bytes) {
  int16x8_t sums = vdupq_n_s16(0);
  UNROLL
  for (int i = 0; i < COUNT; i += 16) {
    int16x8_t a = vld1q_s16(words + i), b = vld1q_s16(words + i + 8);
    vst1q_s8(bytes + i, vuzp1q_s8(vreinterpretq_s8_s16(a), vreinterpretq_s8_s16(b)));
    sums += a + b;
  }
  int32x2_t halves = vpaddl_s16(vget_low_s16(sums) + vget_high_s16(sums));
  return {halves[0], halves[1]};
}

constexpr int MOST_STREAMS = 1;  // more cost instructions, for a gain that is not measured here
INLINE void prefetch(const char* at) { __builtin_prefetch(at, 0, 2); }
INLINE void relax() { asm volatile("yield"); }

// Arm's cores compute with denormals at full speed.
struct FlushDenormals {};

}  // namespace kernels
