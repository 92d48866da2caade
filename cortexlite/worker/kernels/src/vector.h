// The vector operations that the kernels are written in. x86.h and neon.h each define them, and no
// other file names an instruction. `Floats` and `Ints` have LANES lanes of 32 bits, and a scalar
// stands for itself in every lane. These are the operations whose names do not say all:
//
//   pin               keeps a sum in its register. gcc would reorder integer sums, and spill them.
//   start_of          marks an address as one to keep in a register, and to add offsets to
//   max, min          give NaN where their second operand is NaN
//   select            a lane of `x` where its bit is set, and else of `other`
//   load_first        the first `count` floats, and then zeros. No other memory is touched.
//   split_halves      the half-precision numbers in each lane's low word, and in its high word
//   widen_halves      all of a vector's words as half-precision numbers, in order
//   transposed        reads sixteen bytes at `row(i)` for LANES rows. Vector i has the i-th four
//                     bytes of them all. `store_transposed` is the reverse.
//   transposed_words  the same for twice as many rows. Vector i has the i-th word of them all.
//   look_up           replaces each byte, from 0 to 15, by its entry in a table
//   high_bits         shifts each byte right
//   first_halves      the half-precision number at `row(i)`, for LANES rows
//   load_weights      `transposed`, in the order that a tile keeps its weights in
//   spread_bits       for the weights of one step, each one's bit of its row's lane, at bit 4
//   four_bytes        a step's four activations, which `add_dot_bytes` multiplies into every lane
//   one_float         one of an array's floats, for `fma`. The array holds a multiple of four.
//   factor_of         a small integer in each lane, in the form that `add_weighed` takes
//   narrow            copies words to bytes. Of each four, it returns the sum of the first two
//                     and the sum of the last two.
//
// And these say how bytes are multiplied:
//
//   SUMS_IN_WORDS     products are summed in 16 bits, as on x86 without VNNI
//   WORD_FACTORS      `add_weighed` takes only a sum that fits 16 bits
//   SIGNED_WEIGHTS    a weight's byte is signed. Activations always are.
//   KERNELS_I8MM      rows and columns go in pairs: see pairs.h
#pragma once

#if defined(KERNELS_DOTPROD) || defined(KERNELS_I8MM)
#include "neon.h"
#else
#include "x86.h"
#endif

namespace kernels {

// Keeps gcc from working out many addresses ahead of a loop, and then spilling them.
INLINE void pin([[maybe_unused]] const char*& address) {
#ifdef GNU_SYNTAX
  asm volatile("" : "+r"(address));
#endif
}

// Stops the compiler from shadowing an array in registers that it does not have.
INLINE void keep_in_memory([[maybe_unused]] void* array) {
#ifdef GNU_SYNTAX
  asm volatile("" : : "r"(array) : "memory");
#endif
}

// Replaces each lane of some vectors by its entry in `table`. x86's gather instruction would be
// several times slower on Zen 2, and on Intel's cores from Skylake to Tiger Lake.
template <int COUNT>
INLINE void gather(const int32_t* table, Ints (&indexes)[COUNT]) {
  keep_in_memory(indexes);
  NO_UNROLL
  for (Ints& vector : indexes) {
    auto* lanes = reinterpret_cast<char*>(&vector);
    UNROLL
    for (int lane = 0; lane < LANES; lane++) {
      uint32_t index;
      std::memcpy(&index, lanes + 4 * lane, 4);
      std::memcpy(lanes + 4 * lane, table + index, 4);
      keep_in_memory(lanes);
    }
  }
}

// Adding this to a small float rounds it, and leaves the integer in its low bits.
constexpr float ROUNDER = 0x1.8p23f;

// Within 2e-7 of the truth. It is exactly 1 at 0, and exactly 0 from -127 down. NaN stays NaN.
INLINE Floats exp2(Floats x) {
  x = max(-127.0f, x);
  Floats shifted = x + (ROUNDER + 127), f = x - (shifted - (ROUNDER + 127));
  Floats p = fma(f, 1.3264727e-3f, 9.6715126e-3f);
  p = fma(f, fma(f, fma(f, fma(f, p, 5.5507337e-2f), 2.4022242e-1f), 6.9314698e-1f), 1.0f);
  return p * as_floats(as_ints(shifted) << 23);
}

constexpr float LOG2_E = 1.44269504f;

constexpr int CACHE_LINE = 64;

}  // namespace kernels
