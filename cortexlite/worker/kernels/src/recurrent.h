// The layers of a hybrid model that keep a state: a short convolution, and the gated delta net.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "ggml.h"
#include "team.h"

namespace kernels {

// llama.cpp gathers each sequence's state from the cache, has the delta net write a new one, and
// stores that back. Where no sequence overwrites another's, the net can work in the cache instead.
struct StateInPlace {
  const ggml::Tensor *gather, *net, *store;
};

// For the first of these nodes, if it is such a gather.
std::optional<StateInPlace> find_state_in_place(std::span<ggml::Tensor* const> nodes);

std::unique_ptr<Step> plan_delta_net(const ggml::Tensor& node, const StateInPlace* in_place);

// Null if the node is not one of ours.
std::unique_ptr<Step> plan_recurrent(const ggml::Tensor& node);

}  // namespace kernels
