// The heart of attention: some query rows against one page of keys and values.
//
// Scores have one key in each lane, and outputs one dimension. So any number of rows fills the
// vectors, and each sum runs in one order whichever rows stand beside it.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "keys.h"
#include "team.h"

namespace kernels {

// Keys and values are converted to floats in strips this wide, which `outer` keeps in registers.
constexpr int STRIP = 32, STRIP_VECTORS = STRIP / LANES;
constexpr int OUTER_ROWS = REGISTERS * 3 / 4 / STRIP_VECTORS;
using Strip = Floats[STRIP_VECTORS];

// The rows of one page of one head, in the cache.
using PageRows = std::array<const char*, PAGE>;

// Fetches the next page's rows from inside the arithmetic.
class RowsAhead {
 public:
  RowsAhead(const PageRows& rows, int row_bytes)
      : rows_(rows.data()),
        shift_(std::bit_width((row_bytes - 1u) / PIECE)),
        end_(PAGE << shift_) {}

  INLINE void fetch() {
    if (at_ == end_) return;
    const char* piece = rows_[at_ >> shift_] + (at_ & ((1 << shift_) - 1)) * PIECE;
    prefetch(piece), prefetch(piece + CACHE_LINE), at_++;
  }

 private:
  static constexpr int PIECE = 2 * CACHE_LINE;
  const char* const* rows_;
  int shift_, at_ = 0, end_;
};

// A cache type has `keys`, which turns STEP dimensions of 2 * LANES keys into vectors v and v + 1
// of each dimension's strip, and `value`, which reads one vector of a value's strip.
struct CacheF16 {
  static constexpr int STEP = 8;
  // Up to this many rows read values straight from the cache. More share one conversion.
  static constexpr int DIRECT_ROWS = 3 * OUTER_ROWS;
  static constexpr int bytes(int size) { return 2 * size; }
  INLINE static void keys(const char* const* rows, int offset, Strip* out, int v) {
    auto dimensions = transposed_words([&](int key) { return rows[key] + offset; });
    UNROLL
    for (int d = 0; d < STEP; d++) {
      auto [first, second] = widen_halves(dimensions[d]);
      out[d][v] = first, out[d][v + 1] = second;
    }
  }
  INLINE static Floats value(const char* strip, int v) {
    return load_halves(strip + 2 * LANES * v);
  }
};

struct CacheQ8_0 {
  static constexpr int STEP = 32, DIRECT_ROWS = OUTER_ROWS;
  static constexpr int bytes(int size) { return size / 32 * 34; }
  INLINE static void keys(const char* const* rows, int offset, Strip* out, int v) {
    for (int end = v + 2; v < end; v++, rows += LANES) {
      auto at = [&](int byte) {
        return transposed([&](int key) { return rows[key] + offset + byte; });
      };
      Floats scale = split_halves(at(0)[0])[0];
      UNROLL
      for (int half = 0; half < 2; half++) {
        auto quads = at(2 + 16 * half);
        UNROLL
        for (int d = 0; d < 16; d++) {
          out[16 * half + d][v] = scale * to_floats(signed_byte(quads[d / 4], d % 4));
        }
      }
    }
  }
  INLINE static Floats value(const char* strip, int v) {
    return from_half(strip) * to_floats(load_bytes(strip + 2 + LANES * v));
  }
};

// One strip of keys, as out[dimension].
template <class Cache>
KERNEL void convert_keys(const char* const* rows, int size, Strip* __restrict out,
                         RowsAhead& next) {
  constexpr int FETCHES = ceil_div(Cache::STEP * LANES, 64);
  RowsAhead ahead = next;
  for (int v = 0; v < STRIP_VECTORS; v += 2) {
    for (int d = 0; d < size; d += Cache::STEP) {
      UNROLL
      for (int i = 0; i < FETCHES; i++) ahead.fetch();
      Cache::keys(rows + v * LANES, Cache::bytes(d), out + d, v);
    }
  }
  next = ahead;
}

// Two sources of the strips that `outer` multiplies by.
struct Converted {
  const Strip* strips;
  INLINE Floats operator()(ptrdiff_t j, int v) const { return strips[j][v]; }
};

template <class Cache>
struct InCache {
  const char* const* rows;
  int offset;
  INLINE Floats operator()(ptrdiff_t j, int v) const { return Cache::value(rows[j] + offset, v); }
};

// For each row, a bit for each key of the page that it sees.
using Seen = std::span<const uint64_t>;

INLINE uint64_t any_of(Seen seen) {
  return std::reduce(seen.begin(), seen.end(), uint64_t(0), std::bit_or());
}

struct Range {
  int first, end;
  // The lanes of a page from the first of these keys to the last.
  static Range of(uint64_t keys) { return {std::countr_zero(keys), PAGE - std::countl_zero(keys)}; }
};

// One strip of a page's values, as out[key]. It has `size` dimensions, and then zeros.
template <class Cache>
KERNEL void convert_values(InCache<Cache> from, Range keys, int size, Strip* __restrict out) {
  char padded[Cache::bytes(STRIP)] = {};
  for (int key = keys.first; key < keys.end; key++) {
    const char* strip = from.rows[key] + from.offset;
    if (size < STRIP) strip = static_cast<char*>(std::memcpy(padded, strip, Cache::bytes(size)));
    UNROLL
    for (int v = 0; v < STRIP_VECTORS; v++) out[key][v] = Cache::value(strip, v);
  }
}

struct Matrix {
  float* data;
  ptrdiff_t stride;
  float* operator[](int row) const { return data + row * stride; }
  Matrix from(int row, int column = 0) const { return {(*this)[row] + column, stride}; }
};

// The micro-kernel: c[r] = c[r] * keep[r] + the sum of a[r][j] * b[j]. Without `keep`, c is unread.
template <int R, class Source>
INLINE void outer_rows(Matrix a, Source b, Range range, Matrix c, const float* keep,
                       RowsAhead& ahead) {
  Strip sums[R];
  UNROLL
  for (int r = 0; r < R; r++) {
    UNROLL
    for (int v = 0; v < STRIP_VECTORS; v++) {
      sums[r][v] = keep ? load(c[r] + v * LANES) * keep[r] : 0.0f;
    }
  }
  auto step = [&](ptrdiff_t j) {
    // The operand that takes fewer registers stays in them, and the other is streamed.
    constexpr bool HOLD_A = R < STRIP_VECTORS;
    constexpr int HELD = HOLD_A ? R : STRIP_VECTORS;
    Floats held[HELD];
    UNROLL
    for (int i = 0; i < HELD; i++) held[i] = HOLD_A ? a[i][j] : b(j, i);
    UNROLL
    for (int k = 0; k < (HOLD_A ? STRIP_VECTORS : R); k++) {
      Floats passing = HOLD_A ? b(j, k) : a[k][j];
      pin(passing);
      UNROLL
      for (int i = 0; i < HELD; i++) {
        Floats& sum = HOLD_A ? sums[i][k] : sums[k][i];
        sum = fma(held[i], passing, sum);
        pin(sum);
      }
    }
  };
  ptrdiff_t j = range.first;
  for (; j + 4 <= range.end; j += 4) ahead.fetch(), step(j), step(j + 1), step(j + 2), step(j + 3);
  NO_UNROLL
  for (; j < range.end; j++) step(j);
  UNROLL
  for (int r = 0; r < R; r++) {
    UNROLL
    for (int v = 0; v < STRIP_VECTORS; v++) store(c[r] + v * LANES, sums[r][v]);
  }
}

// `outer_rows`, for any number of rows.
// `range_of` gives the j that matter to rows that see the given keys.
template <class Source, int R = OUTER_ROWS>
KERNEL void outer(Matrix a, Source b, Matrix c, const float* keep, Seen seen, auto range_of,
                  RowsAhead& next) {
  RowsAhead ahead = next;
  int r = 0;
  for (; r + R <= std::ssize(seen); r += R) {
    Range range = range_of(any_of(seen.subspan(r, R)));
    outer_rows<R>(a.from(r), b, range, c.from(r), keep ? keep + r : nullptr, ahead);
  }
  next = ahead;
  if constexpr (R > 1) {
    if (r == std::ssize(seen)) return;
    constexpr int FEWER = R > 4 ? std::bit_floor(R - 1u) : R - 1;
    outer<Source, FEWER>(a.from(r), b, c.from(r), keep ? keep + r : nullptr, seen.subspan(r),
                         range_of, next);
  }
}

// A row's softmax so far. Scores are base-2 logarithms, so that weights are powers of two.
struct Softmax {
  Floats sum = 0.0f;  // of the weights, which are relative to `top`
  float top = -1e30f;
};

INLINE Floats tanh(Floats x) {
  Floats power = exp2(min(60.0f, x * (2 * LOG2_E)));
  return (power - 1.0f) / (power + 1.0f);
}

// Turns each row's scores into weights. `keep` gets the factor that rescales its earlier weights.
// With a `cap`, a score s stands for cap * tanh(s).
KERNEL inline void weigh(Matrix scores, Seen keys, float cap, Softmax* softmax, float* keep) {
  constexpr int VECTORS = PAGE / LANES;
  int rows = int(keys.size());
  for (int r = 0; r < rows; r++) {
    Floats s[VECTORS], top = softmax[r].top;
    UNROLL
    for (int v = 0; v < VECTORS; v++) s[v] = load(scores[r] + v * LANES);
    if (cap || ~keys[r]) {
      UNROLL
      for (int v = 0; v < VECTORS; v++) {
        s[v] = select(keys[r] >> v * LANES, cap ? cap * tanh(s[v]) : s[v], -INFINITY);
        store(scores[r] + v * LANES, s[v]);
      }
    }
    UNROLL
    for (int v = 0; v < VECTORS; v++) top = max(top, s[v]);
    float highest = largest(top);
    keep[r] = std::exchange(softmax[r].top, highest) - highest;
  }
  for (int r = 0; r < rows; r += LANES) store(keep + r, exp2(load(keep + r)));
  for (int r = 0; r < rows; r++) {
    Floats sum = softmax[r].sum * keep[r], top = softmax[r].top;
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
      Floats weight = exp2(load(scores[r] + v * LANES) - top);
      store(scores[r] + v * LANES, weight);
      sum = sum + weight;
    }
    softmax[r].sum = sum;
  }
}

}  // namespace kernels
