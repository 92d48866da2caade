// The byte products of Arm's i8mm, whose instruction multiplies eight weights of two rows by eight
// activations of two columns. Its sums are the same integers that arithmetic.h's steps give.
//
// A tile keeps each eight weights as two vectors: of its first two rows, and of its last two. Two
// neighbouring columns share their bytes out between them: the first holds the first half of each
// part of both, eight of one and then eight of the other, and the second holds the second half.
#pragma once

#include "arithmetic.h"

namespace kernels {

#ifdef KERNELS_I8MM

template <class W>
constexpr bool IN_PAIRS = std::is_same_v<typename W::Dot, Ints>;

// Where a pair keeps the `index`th eight activations of a part, for both of its columns.
template <class W>
INLINE auto* eights(auto* pair, int part, int index) {
  constexpr int PART = 4 * W::STEPS;
  return pair[16 * index / PART].q + part * PART + 16 * index % PART;
}

// `out` is column `place` of `width`. Another thread may be writing its partner.
template <class W>
INLINE void quantise_in_pairs(const float* x, typename W::Column* out, int place, int width) {
  if (bool alone = (place | 1) == width; alone) return W::quantise(x, *out);
  typename W::Column own;
  W::quantise(x, own);
  constexpr size_t BYTES = sizeof own.q;  // which come first, before the scales
  std::memcpy(reinterpret_cast<char*>(out) + BYTES, reinterpret_cast<char*>(&own) + BYTES,
              sizeof own - BYTES);
  int side = place % 2;
  UNROLL
  for (int i = 0; i < W::SIZE / 8; i++) {
    constexpr int EIGHTS = W::STEPS / 2;  // in a part
    std::memcpy(eights<W>(out - side, i / EIGHTS, i % EIGHTS) + 8 * side, own.q + 8 * i, 8);
  }
}

// One part's dot products, for T tiles that are STRIDE apart. An odd last column has no partner.
template <class W, int STRIDE, int N, int T>
INLINE void multiply_pairs(Ints (&dots)[N][T], const typename W::Tile* tiles,
                           const typename W::Column* x, int part) {
  constexpr int PAIRS = (N + 1) / 2;
  Ints squares[PAIRS][2 * T];
  UNROLL
  for (int index = 0; index < W::STEPS / 2; index++) {
    Ints values[PAIRS], starts[PAIRS];
    UNROLL
    for (int p = 0; p < PAIRS; p++) {
      const auto* pair = x + 2 * p;
      if (2 * p + 1 < N) {
        values[p] = load_sixteen(eights<W>(pair, part, index));
        starts[p] = two_of_each(W::start(pair[0], part), W::start(pair[1], part));
      } else {
        values[p] = load_eight(pair->q + 4 * W::STEPS * part + 8 * index);
        starts[p] = W::start(*pair, part);
      }
    }
    UNROLL
    for (int r = 0; r < 2 * T; r++) {
      Ints w = tiles[r / 2 * STRIDE].q[part * W::STEPS + 2 * index + r % 2];
      UNROLL
      for (int p = 0; p < PAIRS; p++) {
        squares[p][r] = add_square(index ? squares[p][r] : starts[p], values[p], w);
        pin(squares[p][r]);
      }
    }
  }
  UNROLL
  for (int i = 0; i < N * T; i++) {
    int c = i / T, t = i % T;
    dots[c][t] = join_halves(squares[c / 2][2 * t], squares[c / 2][2 * t + 1], c % 2);
  }
}

#else

template <class W>
constexpr bool IN_PAIRS = false;
template <class W>
void quantise_in_pairs(auto&&...) = delete;
template <class W, int STRIDE>
void multiply_pairs(auto&&...) = delete;

#endif

}  // namespace kernels
