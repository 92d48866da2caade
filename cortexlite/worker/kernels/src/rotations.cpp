// The angles are worked out in ggml's order, since its rounding shows at far positions.
#include "rotations.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace kernels {
namespace {

using ggml::Tensor;

// With M-RoPE a token has a position on four axes, and each pair of dimensions turns by one of
// them. The pairs are dealt to the axes in runs, or in turn.
int axis_of(const Tensor& rope, int pair) {
  int mode = rope.op_params[2];
  if (!(mode & ggml::ROPE_TYPE_MROPE)) return 0;
  const int32_t* pairs = rope.op_params + 11;  // of each axis
  int place = pair % std::accumulate(pairs, pairs + 4, 0), axis = 0;
  if (mode == ggml::ROPE_TYPE_IMROPE) return place / 3 < pairs[place % 3] ? place % 3 : 3;
  while (place >= pairs[axis]) place -= pairs[axis++];
  return axis;
}

// YaRN slows only the pairs that turn little over the trained context. This is the share of its own
// speed that a pair keeps.
float unstretched_share(const Tensor& rope, int pair) {
  float strength = rope.float_param(7), size = float(rope.op_params[1]);
  if (strength == 0) return 0;
  auto pair_that_turns = [&](float times) {
    float wavelength = float(rope.op_params[4]) / (times * 2 * std::numbers::pi_v<float>);
    return size * std::log(wavelength) / (2 * std::log(rope.float_param(5)));
  };
  float fast = pair_that_turns(rope.float_param(9)), slow = pair_that_turns(rope.float_param(10));
  if (bool whole_pairs = !rope.op_params[3]; whole_pairs)
    fast = std::floor(fast), slow = std::ceil(slow);
  fast = std::max(fast, 0.0f), slow = std::min(slow, size - 1);
  float along = (float(pair) - fast) / std::max(slow - fast, 0.001f);
  return (1 - std::clamp(along, 0.0f, 1.0f)) * strength;
}

}  // namespace

const float* Rotations::of(const Tensor& rope) {
  const Tensor &positions = *rope.src[1], *divisors = rope.src[2];
  auto [entry, fresh] = tables_.try_emplace(
      {&positions, divisors ? divisors->data : nullptr, std::to_array(rope.op_params)});
  std::vector<float>& table = entry->second;
  if (!fresh) return table.data();
  int size = rope.op_params[1];
  int64_t tokens = rope.ne[2];
  bool neighbours = rope.op_params[2] == ggml::ROPE_TYPE_NORMAL, yarn = rope.float_param(7) != 0;
  float ratio = std::pow(rope.float_param(5), -2.0f / float(size)), stretch = rope.float_param(6);
  float gain = rope.float_param(8) * (yarn ? 1 + 0.1f * std::log(1 / stretch) : 1);
  const int32_t* given = positions.row<int32_t>(0);
  std::vector<float> thetas(given, given + positions.ne[0]);
  table.resize(2 * size * tokens);
  for (int pair = 0; pair < size / 2; pair++) {
    const float* theta = &thetas[axis_of(rope, pair) * tokens];
    float kept = unstretched_share(rope, pair);
    int i = neighbours ? 2 * pair : pair, j = i + (neighbours ? 1 : size / 2);
    for (int64_t token = 0; token < tokens; token++) {
      float own = divisors ? theta[token] / divisors->row<float>(0)[pair] : theta[token];
      float angle = stretch * own * (1 - kept) + own * kept;
      float *cos = &table[2 * size * token], *sin = cos + size;
      cos[i] = cos[j] = gain * std::cos(angle);
      sin[j] = gain * std::sin(angle), sin[i] = -sin[j];
    }
    for (float& each : thetas) each *= ratio;
  }
  return table.data();
}

}  // namespace kernels
