// The entry point: a ggml backend that wraps llama.cpp's CPU backend.
//
// It is handed just the nodes that run on the CPU. It gives the inner backend a copy of that graph
// in which each run of nodes that we compute is one custom node. llama.cpp's own graph, its
// threads and all other operations stay as they are.
#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <new>
#include <optional>
#include <set>
#include <utility>

#include "attention.h"
#include "formats.h"
#include "product.h"
#include "recurrent.h"
#include "rows.h"
#include "untouched.h"

namespace kernels {
namespace {

using ggml::Op;
using ggml::Tensor;
using Nodes = std::span<Tensor*>;

std::atomic<int64_t> nodes_computed;
thread_local int64_t batch_dependent_nodes;

bool joins(const Tensor& product, const Tensor& node) {
  return !node.does_nothing() && is_our_product(node) && are_siblings(product, node);
}

// Consecutive steps, as one node of the inner backend's graph.
struct Run {
  struct Stage {
    const Step* step;
    int index;        // within the step
    uint32_t number;  // within the team's life
  };
  Team& team;
  std::vector<Stage> stages;
  Gate gate;
  Tensor node{};

  explicit Run(Team& team) : team(team) {
    ggml::CustomParams params{compute, ggml::N_TASKS_MAX, this};
    std::memcpy(node.op_params, &params, sizeof params);
    std::fill_n(node.ne, 4, 1);
    node.op = Op::CUSTOM;
    node.flags = ggml::TENSOR_FLAG_COMPUTE;
  }

  static void compute(Tensor*, int index, int count, void* self) {
    Run& run = *static_cast<Run*>(self);
    [[maybe_unused]] FlushDenormals flush;
    for (uint32_t open; (open = run.gate.enter()) < run.stages.size(); run.gate.leave(open)) {
      const Stage& stage = run.stages[open];
      stage.step->run(stage.index, Thread(run.team, index, count, stage.number));
    }
  }
};

// What lasts from one graph of a context to the next.
struct Wrapper : ggml::Backend {
  ggml::Backend* inner;
  Team team;
  std::map<const void*, Positions> positions;  // by the address of the first layer's cache
  std::vector<Positions::Place> early;         // of cells that were restored before the first graph
  std::vector<Positions::Place> exported;
  std::optional<ggml::Type> left_type;  // whose products llama.cpp computes faster

  explicit Wrapper(ggml::Backend* inner) : Backend(*inner), inner(inner) {}
  bool takes_product(const Tensor& node) const {
    return is_our_product(node) && node.src[0]->type != left_type;
  }
};

// One graph, divided between our steps and llama.cpp.
class Plan {
 public:
  Plan(Wrapper& backend, Nodes graph)
      : backend_(backend), graph_(graph), threads_(backend.context->n_threads) {
    if (int(backend.team.members.size()) < threads_) {
      backend.team.members = std::vector<Team::Member>(threads_);
    }
    while (!graph.empty()) graph = graph.subspan(take(graph));
  }

  std::vector<Tensor*> nodes;

 private:
  // Plans the first of these nodes, or the first few, and returns how many.
  size_t take(Nodes rest) {
    const Tensor& node = *rest[0];
    size_t count = 1;
    if (node.does_nothing()) {
      return count;
    } else if (backend_.takes_product(node)) {
      while (count < rest.size() && joins(node, *rest[count])) count++;
      add(plan_products(rest.first(count)), count);
    } else if (const KeyMap* keys = is_our_attention(node) ? keys_of(node) : nullptr) {
      add(plan_attention(node, *keys, threads_), count);
    } else if (auto found = in_place_.find(&node); found != in_place_.end()) {
      if (&node == found->second.net) add(plan_delta_net(node, &found->second), 3);
    } else if (auto state = find_state_in_place(rest)) {
      in_place_.emplace(state->net, *state), in_place_.emplace(state->store, *state);
    } else if (auto step = plan_recurrent(node)) {
      add(std::move(step), count);
    } else if (chain_ && chain_->add(node)) {
      nodes_computed++;
    } else if (auto chain = std::make_unique<RowChain>(rotations_, threads_); chain->add(node)) {
      RowChain* open = chain.get();
      add(std::move(chain), count);
      chain_ = open;
    } else {
      nodes.push_back(rest[0]);
      chain_ = nullptr;
    }
    return count;
  }

  void add(std::unique_ptr<Step> step, size_t count) {
    chain_ = nullptr;
    Team& team = backend_.team;
    team.scratch.reserve(step->shared.bytes);
    for (auto& member : team.members) member.scratch.reserve(step->own.bytes);
    if (runs_.empty() || nodes.back() != &runs_.back().node) {
      nodes.push_back(&runs_.emplace_back(team).node);
    }
    for (int stage = 0; stage < step->stages; stage++) {
      runs_.back().stages.push_back({step.get(), stage, ++team.stages});
    }
    steps_.push_back(std::move(step));
    nodes_computed.fetch_add(count, std::memory_order_relaxed);
  }

  // Layers that share a mask share its map.
  const KeyMap* keys_of(const Tensor& node) {
    const Tensor &keys = *node.src[1], *mask = node.src[3], *cell_lists = node.src[5];
    if (!mask) {
      unmasked_.emplace_back().see_all(*node.src[0], int(keys.ne[1]));
      return &unmasked_.back();
    }
    auto [entry, fresh] = maps_.try_emplace({mask, cell_lists}, std::in_place);
    if (fresh) {
      Positions uncached(keys.given() ? 0 : keys.ne[1]);
      Positions& positions = keys.given() ? positions_in(keys) : uncached;
      if (!entry->second->read(*mask, cell_lists, positions)) entry->second.reset();
    }
    return entry->second ? &*entry->second : nullptr;
  }

  // The positions of a cache's cells, less those that this graph overwrites. Layers that store into
  // the same cells share them, and so do layers that read another's cache, as Gemma 4's last do.
  Positions& positions_in(const Tensor& keys) {
    const Tensor& cache = keys.root();
    const Tensor* written = cells_written_in(cache);
    auto stores = [&](const Tensor* node) { return is_store(*node) && node->src[1] == written; };
    const Tensor *first = &cache, *last = &cache;
    if (written) {
      first = (*std::find_if(graph_.begin(), graph_.end(), stores))->view_src;
      last = (*std::find_if(graph_.rbegin(), graph_.rend(), stores))->view_src;
    }
    int64_t cells = std::max(cache.ne[1], keys.ne[1]);
    Positions& positions = backend_.positions.try_emplace(first->data, 0).first->second;
    if (positions.size() < cells) {
      positions = Positions(cells, *first, *last);
      positions.adopt(backend_.early);
    }
    if (written && refreshed_.insert(&positions).second) {
      for (int64_t cell : std::span(written->row<int64_t>(0), written->ne[0])) {
        if (cell < cells) positions.forget(cell);
      }
    }
    return positions;
  }

  static bool is_store(const Tensor& node) {
    return node.op == Op::SET_ROWS && node.view_src && node.src[1]->op == Op::NONE &&
           node.src[1]->type == ggml::Type::I64;
  }

  // The list of the cells that this graph stores into, if it does.
  const Tensor* cells_written_in(const Tensor& cache) const {
    for (const Tensor* node : graph_) {
      if (is_store(*node) && node->view_src == &cache) return node->src[1];
    }
    return nullptr;
  }

  Wrapper& backend_;
  Nodes graph_;
  int threads_;
  std::vector<std::unique_ptr<Step>> steps_;
  std::deque<Run> runs_;
  RowChain* chain_ = nullptr;                       // the last step, if more nodes may join it
  std::map<const Tensor*, StateInPlace> in_place_;  // by its delta net, and by its store
  Rotations rotations_;
  std::set<const Positions*> refreshed_;
  std::deque<KeyMap> unmasked_;
  std::map<std::pair<const Tensor*, const Tensor*>, std::optional<KeyMap>> maps_;
};

int32_t compute_graph(ggml::Backend* backend, ggml::Graph* graph) try {
  auto& wrapper = *static_cast<Wrapper*>(backend);
  Plan plan(wrapper, Nodes(graph->nodes, graph->n_nodes));
  ggml::Graph copy = *graph;
  copy.nodes = plan.nodes.data();
  copy.n_nodes = int(plan.nodes.size());
  copy.uid = 0;
  return wrapper.inner->graph_compute(wrapper.inner, &copy);
} catch (const std::bad_alloc&) {
  return ggml::STATUS_ALLOC_FAILED;
}

// llama.cpp's products and attention sum in an order that depends on the batch.
bool depends_on_batch(const Tensor* node) {
  bool product = node->op == Op::MUL_MAT || node->op == Op::MUL_MAT_ID;
  bool rotation = node->op == Op::MUL_MAT && node->op_params[1];  // hinted, and done row by row
  if (product) return !rotation && !is_our_product(*node);
  return node->op == Op::FLASH_ATTN_EXT && !is_our_attention(*node);
}

// Moves sibling products together. This comes before memory is assigned, and a sibling needs only
// its weights and what the first one needs.
void order_graph(ggml::Backend*, ggml::Graph* graph, void*) {
  constexpr ptrdiff_t REACH = 24;  // nodes: well within a layer
  Tensor **first = graph->nodes, **end = first + graph->n_nodes;
  batch_dependent_nodes += std::count_if(first, end, depends_on_batch);
  while (first < end) {
    const Tensor& product = **first++;
    if (product.does_nothing() || !is_our_product(product)) continue;
    first = std::stable_partition(first, first + std::min(REACH, end - first), [&](Tensor* node) {
      return joins(product, *node) && node->src[0]->op == Op::NONE;
    });
  }
}

ggml::Backend* (*init_inner)(ggml::Device*, const char*);
thread_local bool wrapping;
thread_local std::optional<ggml::Type> left_type;
thread_local Wrapper* newest;

ggml::Backend* init_backend(ggml::Device* device, const char* params) {
  ggml::Backend* inner = init_inner(device, params);
  if (!inner || !wrapping) return inner;
  Wrapper* wrapper = newest = new Wrapper(inner);
  wrapper->left_type = left_type;
  wrapper->graph_compute = compute_graph;
  wrapper->graph_optimize = order_graph;
  wrapper->free = [](ggml::Backend* backend) {
    std::unique_ptr<Wrapper> self(static_cast<Wrapper*>(backend));
    self->inner->free(self->inner);
  };
  return wrapper;
}

}  // namespace
}  // namespace kernels

// Whether the backends that this thread makes from ggml's CPU device get our kernels. If `left` is
// given, products with weights of that type stay with llama.cpp.
EXPORT void wrap_backends(ggml::Device* cpu, bool on, const ggml::Type* left) {
  using namespace kernels;
  static std::once_flag once;
  std::call_once(once, [&] {
    init_inner = std::exchange(cpu->init_backend, init_backend);
    leave_buffers_untouched(cpu);
  });
  wrapping = on;
  left_type = left ? std::optional(*left) : std::nullopt;
}

// Called before any graph. It is given `ggml_get_type_traits`.
EXPORT void learn_codebooks(const ggml::TypeTraits* (*traits_of)(ggml::Type)) {
  static std::once_flag once;
  std::call_once(once, kernels::learn_formats, traits_of);
}

EXPORT kernels::Wrapper* newest_backend() { return kernels::newest; }

// The positions of a backend's cells, as a table that is valid until the next call.
EXPORT const void* export_places(kernels::Wrapper* backend, size_t* bytes) {
  auto& places = backend->exported;
  places.clear();
  if (backend->positions.empty()) places = backend->early;
  for (const auto& [cache, positions] : backend->positions) positions.list(places);
  *bytes = std::span(places).size_bytes();
  return places.data();
}

// Tells a backend the positions of cells that have been restored from beside such a table.
EXPORT void adopt_places(kernels::Wrapper* backend, const void* table, size_t bytes) {
  using Place = kernels::Positions::Place;
  std::vector<Place> own;
  auto& places = backend->positions.empty() ? backend->early : own;
  size_t known = places.size(), added = bytes / sizeof(Place);
  places.resize(known + added);
  std::memcpy(places.data() + known, table, added * sizeof(Place));
  std::ranges::sort(places, {}, &Place::key);
  for (auto& [cache, positions] : backend->positions) positions.adopt(places);
}

// The self-check and the tests read this to make sure that our kernels ran.
EXPORT int64_t count_nodes() { return kernels::nodes_computed.load(); }

// Of the graphs that this thread has had planned, a dry run's too.
EXPORT int64_t count_batch_dependent() { return kernels::batch_dependent_nodes; }
