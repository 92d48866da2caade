// The operations of vector.h in AVX2 and AVX-512.
#pragma once

#if defined(__GNUC__) && __GNUC__ == 12  // it warns about its own AVX-512 header (bug 105593)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include <array>
#include <cstdint>
#include <cstring>

#include "compiler.h"

#if defined(KERNELS_AVX512) || defined(KERNELS_AVX512BW)
#define KERNELS_WIDE
#endif

#define KERNELS_X86

namespace kernels {

#ifdef KERNELS_WIDE
constexpr int LANES = 16, REGISTERS = 32;
using RawFloats = __m512;
using RawInts = __m512i;
#define MM(name) _mm512_##name
#define MM_BITS(name) _mm512_##name##si512
#define MM_AS_FLOATS _mm512_castsi512_ps
#else
constexpr int LANES = 8, REGISTERS = 16;
using RawFloats = __m256;
using RawInts = __m256i;
#define MM(name) _mm256_##name
#define MM_BITS(name) _mm256_##name##si256
#define MM_AS_FLOATS _mm256_castsi256_ps
#endif

#if defined(KERNELS_AVX512) || defined(KERNELS_AVXVNNI)
constexpr bool SUMS_IN_WORDS = false;
#else
constexpr bool SUMS_IN_WORDS = true;
#endif
constexpr bool WORD_FACTORS = true, SIGNED_WEIGHTS = false;

struct Floats {
  RawFloats raw;
  Floats() = default;
  INLINE Floats(RawFloats value) : raw(value) {}
  INLINE Floats(float value) : raw(MM(set1_ps)(value)) {}
};

struct Ints {
  RawInts raw;
  Ints() = default;
  INLINE Ints(RawInts value) : raw(value) {}
  INLINE Ints(int32_t value) : raw(MM(set1_epi32)(value)) {}
};

template <class Vector>
INLINE void pin([[maybe_unused]] Vector& x) {
#if defined(GNU_SYNTAX) && !defined(KERNELS_EMULATED)
  asm volatile("" : "+v"(x.raw));
#endif
}

INLINE const char* start_of(const char* row) { return row; }

INLINE Floats load(const float* from) { return MM(loadu_ps)(from); }
INLINE void store(float* to, Floats x) { MM(storeu_ps)(to, x.raw); }
INLINE Floats operator+(Floats a, Floats b) { return MM(add_ps)(a.raw, b.raw); }
INLINE Floats operator-(Floats a, Floats b) { return MM(sub_ps)(a.raw, b.raw); }
INLINE Floats operator*(Floats a, Floats b) { return MM(mul_ps)(a.raw, b.raw); }
INLINE Floats operator/(Floats a, Floats b) { return MM(div_ps)(a.raw, b.raw); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return MM(fmadd_ps)(a.raw, b.raw, c.raw); }
INLINE Floats max(Floats a, Floats b) { return MM(max_ps)(a.raw, b.raw); }
INLINE Floats min(Floats a, Floats b) { return MM(min_ps)(a.raw, b.raw); }

INLINE Ints operator+(Ints a, Ints b) { return MM(add_epi32)(a.raw, b.raw); }
INLINE Ints operator*(Ints a, Ints b) {
  pin(b);  // else gcc turns a constant into many shifts and sums
  return MM(mullo_epi32)(a.raw, b.raw);
}
INLINE Ints operator&(Ints a, Ints b) { return MM_BITS(and_)(a.raw, b.raw); }
INLINE Ints operator|(Ints a, Ints b) { return MM_BITS(or_)(a.raw, b.raw); }
INLINE Ints operator^(Ints a, Ints b) { return MM_BITS(xor_)(a.raw, b.raw); }
INLINE Ints operator<<(Ints a, int n) { return n ? MM(slli_epi32)(a.raw, n) : a.raw; }
INLINE Ints operator>>(Ints a, int n) { return n ? MM(srli_epi32)(a.raw, n) : a.raw; }
INLINE Ints high_bits(Ints bytes, int from) { return bytes >> from & (255 >> from) * 0x01010101; }
INLINE Ints byte(Ints a, int i) { return i == 3 ? a >> 24 : a >> 8 * i & 255; }
INLINE Ints signed_byte(Ints a, int i) { return MM(srai_epi32)((a << (24 - 8 * i)).raw, 24); }

INLINE Floats to_floats(Ints a) { return MM(cvtepi32_ps)(a.raw); }
INLINE Ints rounded(Floats a) { return MM(cvtps_epi32)(a.raw); }
INLINE Floats as_floats(Ints a) { return MM_AS_FLOATS(a.raw); }
INLINE Ints as_ints(Floats a) { return MM_BITS(castps_)(a.raw); }
INLINE Floats abs(Floats a) { return as_floats(as_ints(a) & 0x7fffffff); }

INLINE Floats swap_neighbours(Floats a) { return MM(permute_ps)(a.raw, 0xb1); }

// These see a lane as two 16-bit words, or as four bytes.
INLINE Ints add_words(Ints a, Ints b) { return MM(add_epi16)(a.raw, b.raw); }
INLINE Ints max_words(Ints a, Ints b) { return MM(max_epu16)(a.raw, b.raw); }
INLINE Ints dot_words(Ints a, Ints b) { return MM(madd_epi16)(a.raw, b.raw); }
// Unsigned bytes by signed ones, with neighbouring products added into a word.
INLINE Ints dot_byte_pairs(Ints a, Ints b) { return MM(maddubs_epi16)(a.raw, b.raw); }

#if defined(KERNELS_AVX2) || defined(KERNELS_AVX512BW)
INLINE Ints add_dot_words(Ints sum, Ints a, Ints b) { return sum + dot_words(a, b); }
// Unlike VNNI's, this saturates where two neighbouring products overflow a word.
INLINE Ints add_dot_bytes(Ints sum, Ints a, Ints b) {
  return sum + dot_words(dot_byte_pairs(a, b), 0x00010001);
}
#elif defined(KERNELS_AVXVNNI)
INLINE Ints add_dot_words(Ints sum, Ints a, Ints b) {
  return _mm256_dpwssd_avx_epi32(sum.raw, a.raw, b.raw);
}
INLINE Ints add_dot_bytes(Ints sum, Ints a, Ints b) {
  return _mm256_dpbusd_avx_epi32(sum.raw, a.raw, b.raw);
}
#else
INLINE Ints add_dot_words(Ints sum, Ints a, Ints b) {
  return _mm512_dpwssd_epi32(sum.raw, a.raw, b.raw);
}
INLINE Ints add_dot_bytes(Ints sum, Ints a, Ints b) {
  return _mm512_dpbusd_epi32(sum.raw, a.raw, b.raw);
}
#endif

INLINE Ints add_weighed(Ints total, Ints dot, Ints factor) {
  return add_dot_words(total, dot, factor);
}

using One = Floats;
INLINE One one_float(const float* values, int index) { return values[index]; }

using Four = Ints;
INLINE Four four_bytes(const void* values, int step) {
  int32_t lane;
  std::memcpy(&lane, static_cast<const char*>(values) + 4 * step, 4);
  return lane;
}

template <bool BY_ROWS>
INLINE Ints spread_bits(Ints lanes, int step) {
  Ints spread = dot_words(lanes >> 4 * step & 15, 0x0810);  // at bit 4, and again at bit 11
  return (spread | spread << 14) & 0x10101010;
}

INLINE __m128i load16(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

INLINE void store16(void* to, __m128i x) { _mm_storeu_si128(static_cast<__m128i*>(to), x); }

#ifdef KERNELS_WIDE

// Sixteen bytes from each of the rows `first`, `first + step` and so on.
template <class Row>
INLINE RawInts load_quarters(Row row, int first, int step = 4) {
  RawInts x = _mm512_castsi128_si512(load16(row(first)));
  // From memory, a masked broadcast is one micro-operation, where an insert is two.
  x = _mm512_mask_broadcast_i32x4(x, 0x00f0, load16(row(first + step)));
  x = _mm512_mask_broadcast_i32x4(x, 0x0f00, load16(row(first + 2 * step)));
  return _mm512_mask_broadcast_i32x4(x, 0xf000, load16(row(first + 3 * step)));
}
template <class Row>
INLINE void store_quarters(Row row, int first, RawInts x) {
  store16(row(first), _mm512_castsi512_si128(x));
  store16(row(first + 4), _mm512_extracti32x4_epi32(x, 1));
  store16(row(first + 8), _mm512_extracti32x4_epi32(x, 2));
  store16(row(first + 12), _mm512_extracti32x4_epi32(x, 3));
}
INLINE RawInts in_each_quarter(__m128i x) { return _mm512_broadcast_i32x4(x); }
INLINE Floats load_halves(const void* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
INLINE void store_halves(void* to, Floats x) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtps_ph(x.raw, _MM_FROUND_TO_NEAREST_INT));
}
INLINE Ints load_bytes(const void* from) { return _mm512_cvtepi8_epi32(load16(from)); }
INLINE std::array<Floats, 2> split_halves(Ints a) {
  return {_mm512_cvtph_ps(_mm512_cvtepi32_epi16(a.raw)),
          _mm512_cvtph_ps(_mm512_cvtepi32_epi16((a >> 16).raw))};
}
INLINE std::array<Floats, 2> widen_halves(Ints a) {
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(a.raw)),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(a.raw, 1))};
}
INLINE Ints join_words(Ints low, Ints high) {
  return _mm512_mask_blend_epi16(0xaaaaaaaa, low.raw, (high << 16).raw);
}
INLINE Floats select(uint64_t bits, Floats x, Floats other) {
  return _mm512_mask_blend_ps(__mmask16(bits), other.raw, x.raw);
}
INLINE void store_words(void* to, Ints a, Ints b) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi32_epi16(a.raw));
  _mm256_storeu_si256(static_cast<__m256i*>(to) + 1, _mm512_cvtepi32_epi16(b.raw));
}
INLINE Floats load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps(__mmask16((1 << count) - 1), from);
}
INLINE void store_first(float* to, int count, Floats x) {
  _mm512_mask_storeu_ps(to, __mmask16((1 << count) - 1), x.raw);
}
INLINE __m256 low_half(Floats x) { return _mm512_castps512_ps256(x.raw); }
INLINE __m256 high_half(Floats x) { return _mm512_extractf32x8_ps(x.raw, 1); }
INLINE __m256 fold_sum(Floats x) { return _mm256_add_ps(low_half(x), high_half(x)); }
INLINE __m256 fold_max(Floats x) { return _mm256_max_ps(low_half(x), high_half(x)); }

#else

template <class Row>
INLINE RawInts load_quarters(Row row, int first, int step = 4) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(load16(row(first))),
                                 load16(row(first + step)), 1);
}
template <class Row>
INLINE void store_quarters(Row row, int first, RawInts x) {
  store16(row(first), _mm256_castsi256_si128(x));
  store16(row(first + 4), _mm256_extracti128_si256(x, 1));
}
INLINE RawInts in_each_quarter(__m128i x) { return _mm256_broadcastsi128_si256(x); }
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load16(from)); }
INLINE void store_halves(void* to, Floats x) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(x.raw, _MM_FROUND_TO_NEAREST_INT));
}
INLINE Ints load_bytes(const void* from) {
  return _mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
}
INLINE std::array<Floats, 2> widen_halves(Ints a) {
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(a.raw)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(a.raw, 1))};
}
INLINE std::array<Floats, 2> split_halves(Ints a) {
  __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  RawInts x = _mm256_shuffle_epi8(a.raw, _mm256_broadcastsi128_si256(order));
  return widen_halves(_mm256_permute4x64_epi64(x, 0xd8));
}
INLINE Ints join_words(Ints low, Ints high) {
  return _mm256_blend_epi16(low.raw, (high << 16).raw, 0xaa);
}
INLINE Floats select(uint64_t bits, Floats x, Floats other) {
  RawInts to_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
  Ints chosen = _mm256_sllv_epi32(Ints(int32_t(bits)).raw, to_sign);
  return _mm256_blendv_ps(other.raw, x.raw, as_floats(chosen).raw);
}
INLINE void store_words(void* to, Ints a, Ints b) {
  _mm256_storeu_si256(static_cast<RawInts*>(to),
                      _mm256_permute4x64_epi64(_mm256_packs_epi32(a.raw, b.raw), 0xd8));
}
INLINE RawInts first_lanes(int count) {
  return _mm256_cmpgt_epi32(Ints(count).raw, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
INLINE Floats load_first(const float* from, int count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}
INLINE void store_first(float* to, int count, Floats x) {
  _mm256_maskstore_ps(to, first_lanes(count), x.raw);
}
INLINE __m256 fold_sum(Floats x) { return x.raw; }
INLINE __m256 fold_max(Floats x) { return x.raw; }

#endif

INLINE Ints factor_of(Ints value) {
  return SUMS_IN_WORDS ? join_words(value, value) : value & 0xffff;
}

INLINE float total(Floats lanes) {
  __m256 x = fold_sum(lanes);
  __m128 y = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  y = _mm_add_ps(y, _mm_movehl_ps(y, y));
  return _mm_cvtss_f32(_mm_add_ss(y, _mm_movehdup_ps(y)));
}

INLINE float largest(Floats lanes) {
  __m256 x = fold_max(lanes);
  __m128 y = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  y = _mm_max_ps(y, _mm_movehl_ps(y, y));
  return _mm_cvtss_f32(_mm_max_ss(y, _mm_movehdup_ps(y)));
}

// A 4 by 4 transpose of the lanes within each sixteen bytes.
INLINE std::array<Ints, 4> interleaved(RawInts a, RawInts b, RawInts c, RawInts d) {
  RawInts ab0 = MM(unpacklo_epi32)(a, b), ab1 = MM(unpackhi_epi32)(a, b);
  RawInts cd0 = MM(unpacklo_epi32)(c, d), cd1 = MM(unpackhi_epi32)(c, d);
  return {MM(unpacklo_epi64)(ab0, cd0), MM(unpackhi_epi64)(ab0, cd0), MM(unpacklo_epi64)(ab1, cd1),
          MM(unpackhi_epi64)(ab1, cd1)};
}

template <class Row>
INLINE std::array<Ints, 4> transposed(Row row) {
  return interleaved(load_quarters(row, 0), load_quarters(row, 1), load_quarters(row, 2),
                     load_quarters(row, 3));
}

template <bool BY_ROWS>
INLINE std::array<Ints, 4> load_weights(auto row) {
  return transposed(row);
}

INLINE Floats first_halves(auto row) { return split_halves(transposed(row)[0])[0]; }

template <class Row>
INLINE void store_transposed(Row row, const std::array<Floats, 4>& x) {
  auto rows =
      interleaved(as_ints(x[0]).raw, as_ints(x[1]).raw, as_ints(x[2]).raw, as_ints(x[3]).raw);
  UNROLL
  for (int i = 0; i < 4; i++) store_quarters(row, i, rows[i].raw);
}

template <class Row>
INLINE std::array<Ints, 8> transposed_words(Row row) {
  RawInts low[4], high[4];
  UNROLL
  for (int i = 0; i < 4; i++) {
    RawInts a = load_quarters(row, 2 * i, 8), b = load_quarters(row, 2 * i + 1, 8);
    low[i] = MM(unpacklo_epi16)(a, b), high[i] = MM(unpackhi_epi16)(a, b);
  }
  auto [a, b, c, d] = interleaved(low[0], low[1], low[2], low[3]);
  auto [e, f, g, h] = interleaved(high[0], high[1], high[2], high[3]);
  return {a, b, c, d, e, f, g, h};
}

INLINE Ints look_up(const uint8_t (&table)[16], Ints indexes) {
  return MM(shuffle_epi8)(in_each_quarter(load16(table)), indexes.raw);
}

// Four words in the order 0, 2, 1, 3, which is how a lane of bytes widens most cheaply.
INLINE void swap_middle_words(void* words) {
  RawInts x = MM_BITS(loadu_)(static_cast<RawInts*>(words));
  x = MM(shufflehi_epi16)(MM(shufflelo_epi16)(x, 0xd8), 0xd8);
  MM_BITS(storeu_)(static_cast<RawInts*>(words), x);
}

template <int COUNT>
INLINE std::array<int, 2> narrow(const int16_t* words, int8_t* bytes) {
  __m128i sums = _mm_setzero_si128();
  UNROLL
  for (int i = 0; i < COUNT; i += 16) {
    __m128i a = load16(words + i), b = load16(words + i + 8);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(bytes + i), _mm_packs_epi16(a, b));
    sums = _mm_add_epi16(sums, _mm_add_epi16(a, b));
  }
  sums = _mm_madd_epi16(_mm_add_epi16(sums, _mm_unpackhi_epi64(sums, sums)), _mm_set1_epi16(1));
  return {_mm_cvtsi128_si32(sums), _mm_extract_epi32(sums, 1)};
}

INLINE float from_half(const void* from) {
  uint16_t half;
  std::memcpy(&half, from, sizeof half);
  return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half)));
}

constexpr int MOST_STREAMS = 8;  // a core reads several a quarter faster than one
INLINE void prefetch(const char* at) { _mm_prefetch(at, _MM_HINT_T1); }
INLINE void relax() { _mm_pause(); }

// Denormals are zero while this lives. Intel's cores take a hundred cycles over each one.
class FlushDenormals {
 public:
  FlushDenormals() { _mm_setcsr(before_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
};

#undef MM
#undef MM_BITS
#undef MM_AS_FLOATS

}  // namespace kernels
