// A lone column's byte products on Arm. Putting a row in each lane would cost as much there as the
// products do, so each vector keeps sixteen weights of one row, and a part's lanes are added up at
// its end. The sums are the same integers that arithmetic.h's steps give.
#pragma once

#include "arithmetic.h"

namespace kernels {

#ifdef KERNELS_X86

template <class W>
constexpr bool BY_ROWS = false;
template <class W>
void dots_by_rows(auto&&...) = delete;

#else

// With parts of only sixteen weights, adding up the lanes would cost as much again.
template <class W>
constexpr bool BY_ROWS = std::is_same_v<typename W::Dot, Ints> && W::STEPS == 8;

template <class W>
INLINE Ints dots_by_rows(const typename W::Tile& tile, const typename W::Column& x, int part) {
  Ints sums[LANES] = {0, 0, 0, 0};
  UNROLL
  for (int step = 0; step < W::STEPS; step++) {
    int index = part * W::STEPS + step, row = step % LANES;
    sums[row] = add_own_dots(sums[row], tile.q[index], load_sixteen(x.q + index / LANES * 16));
  }
  return totals(sums) + W::start(x, part);
}

#endif

}  // namespace kernels
