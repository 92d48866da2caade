// The small operations between products, which work on one row at a time: sums, norms,
// activations, RoPE, expert routing and stores into the cache. A chain of them is one step of one
// stage.
#pragma once

#include <vector>

#include "ggml.h"
#include "rotations.h"
#include "team.h"

namespace kernels {

class RowChain : public Step {
 public:
  RowChain(Rotations& rotations, int threads) : rotations_(rotations), threads_(threads) {}

  // False if the node is not ours, or cannot follow the others in the same stage.
  bool add(const ggml::Tensor& node);
  void run(int stage, const Thread& thread) const override;

  struct Link;
  using Kernel = void (*)(const Link&, int64_t first_row, int64_t end_row);
  struct Link {
    const ggml::Tensor& node;
    Kernel kernel;
    int64_t rows;
    const float* rotations;
  };

 private:
  Rotations& rotations_;
  int threads_;
  std::vector<Link> links_;
  // Each link's rows are cut into this many slices. A slice goes through the whole chain while it
  // is in the cache.
  int64_t slices_ = 0;
  int64_t most_values_ = 0;  // of any link
};

}  // namespace kernels
