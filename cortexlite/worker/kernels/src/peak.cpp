// The most that one core can do, for the benchmark to measure each kernel against.
#include "halves.h"

using namespace kernels;

namespace {

// The micro-kernel's multiply-add and nothing else: no loads, no scales and no unpacking.
template <class W>
KERNEL int64_t spin(int64_t rounds) {
  constexpr int CHAINS = REGISTERS * 3 / 4;
  typename W::Dot dots[CHAINS], w = 1;
  typename W::Column column{};
  keep_in_memory(&column);
  auto x = W::step(column, 0, 0);
  UNROLL
  for (int c = 0; c < CHAINS; c++) dots[c] = 0;
  for (int64_t round = 0; round < rounds; round++) {
    UNROLL
    for (int c = 0; c < CHAINS; c++) {
      pin(w);
      dots[c] = W::add(dots[c], w, x);
      pin(dots[c]);
    }
  }
  return rounds * CHAINS * LANES * W::SIZE / (W::STEPS * W::PARTS);
}

}  // namespace

// Each returns how many multiply-adds it did.
EXPORT int64_t spin_bytes(int64_t rounds) { return spin<Q4_0>(rounds); }
EXPORT int64_t spin_words(int64_t rounds) { return spin<F16>(rounds); }
EXPORT int64_t spin_floats(int64_t rounds) { return spin<F32>(rounds); }

EXPORT float read_memory(const float* data, int64_t count) {
  constexpr int STREAMS = 8, LINE = CACHE_LINE / sizeof(float), AHEAD = 32 * LINE;
  int64_t part = count / STREAMS;
  Floats sum = 0.0f;
  for (int64_t at = 0; at + AHEAD < part; at += LINE) {
    UNROLL
    for (int stream = 0; stream < STREAMS; stream++) {
      prefetch(reinterpret_cast<const char*>(data + stream * part + at + AHEAD));
      sum = max(sum, load(data + stream * part + at));
    }
  }
  return total(sum);
}
