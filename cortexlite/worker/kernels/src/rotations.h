// RoPE's cosines and sines, worked out once for all the layers of a graph.
#pragma once

#include <array>
#include <map>
#include <tuple>
#include <vector>

#include "ggml.h"

namespace kernels {

class Rotations {
 public:
  // For each token, a cosine for each rotated dimension and then a signed sine for each.
  const float* of(const ggml::Tensor& rope);

 private:
  using Key = std::tuple<const void*, const void*, std::array<int32_t, 16>>;
  std::map<Key, std::vector<float>> tables_;
};

}  // namespace kernels
