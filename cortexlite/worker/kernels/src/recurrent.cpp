#include "recurrent.h"

#include <cmath>

namespace kernels {
namespace {

using ggml::Op;
using ggml::Tensor;
using ggml::Type;

// The convolution's input has a short row for each channel. It is built, and its end is stored, by
// copies that go across the channels.
class WindowCopy : public Step {
 public:
  explicit WindowCopy(const Tensor& node) : node_(node) {}

  static bool takes(const Tensor& node) {
    if (node.op != Op::CONCAT && node.op != Op::CPY) return false;
    const Tensor& first = *node.src[0];
    bool joins_rows =
        node.op == Op::CPY || (node.op_params[0] == 0 && node.src[1]->type == Type::F32);
    return joins_rows && node.has_packed_floats() && first.has_float_rows() && first.ne[0] < 8 &&
           first.ne[3] == 1;
  }

  void run(int, const Thread& thread) const override {
    const Tensor& first = *node_.src[0];
    const Tensor* second = node_.op == Op::CONCAT ? node_.src[1] : nullptr;
    int64_t width = first.ne[0] + (second ? second->ne[0] : 0), channels = first.ne[1];
    int64_t bands = ceil_div(channels, BAND);
    thread.share(bands * first.ne[2], [&](int64_t item) {
      int64_t sequence = item / bands, channel = item % bands * BAND;
      int64_t count = std::min(BAND, channels - channel);
      float* to = node_.row<float>(0) + (sequence * channels + channel) * width;
      copy(first, channel, sequence, count, to, width);
      if (second) copy(*second, channel, sequence, count, to + first.ne[0], width);
    });
  }

 private:
  static constexpr int64_t BAND = 128;

  static void copy(const Tensor& from, int64_t channel, int64_t sequence, int64_t count, float* to,
                   int64_t width) {
    size_t stride = from.nb[1] / sizeof(float);
    for (int64_t column = 0; column < from.ne[0]; column++) {
      auto* x = reinterpret_cast<float*>(from.row(channel, sequence) + column * from.nb[0]);
      for (int64_t i = 0; i < count; i++) to[i * width + column] = x[i * stride];
    }
  }

  const Tensor& node_;
};

// Four taps, with a channel in each lane.
class Convolution : public Step {
 public:
  explicit Convolution(const Tensor& node) : node_(node) {}

  static bool takes(const Tensor& node) {
    return node.op == Op::SSM_CONV && node.src[0]->has_float_rows() &&
           node.src[1]->has_float_rows() && node.src[1]->ne[0] == 4 && node.ne[0] % LANES == 0;
  }

  void run(int, const Thread& thread) const override {
    int64_t groups = node_.ne[0] / LANES;
    thread.share(groups * node_.ne[2],
                 [&](int64_t item) { convolve(item % groups * LANES, item / groups); });
  }

 private:
  KERNEL void convolve(int64_t channel, int64_t sequence) const {
    const Tensor &input = *node_.src[0], &weights = *node_.src[1];
    auto taps = transposed([&](int lane) { return weights.row(channel + lane); });
    const float* first = input.row<float>(channel, sequence);
    size_t stride = input.nb[1] / sizeof(float);
    for (int64_t token = 0; token < node_.ne[1]; token++) {
      auto window = transposed([&](int lane) { return first + lane * stride + token; });
      Floats sum = 0.0f;
      for (int i = 0; i < 4; i++) sum = fma(as_floats(window[i]), as_floats(taps[i]), sum);
      store(node_.row<float>(token, sequence) + channel, sum);
    }
  }

  const Tensor& node_;
};

// A head's state has a row for each value, and rows do not affect each other. So a strip of them
// is turned to have a row in each lane, and stays in the first-level cache for all of the tokens.
// Tokens go one at a time, which gives the same bits however a prompt is cut.
class DeltaNet : public Step {
 public:
  DeltaNet(const Tensor& node, const StateInPlace* in_place)
      : node_(node),
        size_(int(node.src[2]->ne[0])),
        heads_(int(node.src[2]->ne[1])),
        tokens_(int(node.src[2]->ne[2])),
        snapshots_(node.op_params[0]) {
    int64_t sequences = node.src[2]->ne[3], state = int64_t(size_) * size_ * heads_;
    snapshot_stride_ = in_place ? in_place->store->nb[2] / sizeof(float) : state * sequences;
    for (int64_t s = 0; s < sequences; s++) {
      if (in_place) {
        states_.push_back({source_of(*in_place->gather, s), in_place->store->row<float>(s)});
      } else {
        states_.push_back(
            {node.src[5]->row<float>(0, 0, s), node.row<float>(tokens_ * sequences) + s * state});
      }
    }
    strip_ = own.add<Pair>(size_);
  }

  static bool takes(const Tensor& node) {
    return node.op == Op::GATED_DELTA_NET && node.src[2]->ne[0] % STRIP_ROWS == 0 &&
           node.src[3]->ne[0] == 1;  // one gate for a head, and not one for each key
  }

  static float* source_of(const Tensor& gather, int64_t sequence) {
    return gather.src[0]->row<float>(gather.src[1]->row<int32_t>(0)[sequence]);
  }

  void run(int, const Thread& thread) const override {
    int strips = size_ / STRIP_ROWS;
    thread.share(std::ssize(states_) * heads_ * strips, [&](int64_t item) {
      advance(int(item / strips / heads_), int(item / strips % heads_),
              int(item % strips) * STRIP_ROWS, strip_.in(thread.own()));
    });
  }

 private:
  static constexpr int STRIP_ROWS = 2 * LANES;
  using Pair = Floats[2];
  struct State {
    const float* before;
    float* after;
  };

  KERNEL void advance(int sequence, int head, int first_row, Pair* __restrict strip) const {
    auto input = [&](int index, int token) {
      const Tensor& t = *node_.src[index];
      return t.row<float>(head % t.ne[1], token, sequence / (std::ssize(states_) / t.ne[3]));
    };
    int size = size_;
    int64_t offset = (int64_t(head) * size + first_row) * size;
    Pair recalled = {0.0f, 0.0f};  // what the state holds for the coming token's key
    read(states_[sequence].before + offset, strip);
    const float* key = input(1, 0);
    for (int i = 0; i < size; i++) {
      for (int v = 0; v < 2; v++) recalled[v] = fma(strip[i][v], key[i], recalled[v]);
    }
    for (int token = 0; token < tokens_; token++) {
      const float *query = input(0, token), *next_key = input(1, std::min(token + 1, tokens_ - 1));
      Floats decay = std::exp(*input(3, token)), rate = *input(4, token);
      Pair change, out = {0.0f, 0.0f};
      for (int v = 0; v < 2; v++) {
        change[v] = (load(input(2, token) + first_row + v * LANES) - decay * recalled[v]) * rate;
        recalled[v] = 0.0f;
      }
      for (int i = 0; i < size; i++) {
        UNROLL
        for (int v = 0; v < 2; v++) {
          Floats now = strip[i][v] = fma(strip[i][v], decay, change[v] * key[i]);
          out[v] = fma(now, query[i], out[v]);
          recalled[v] = fma(now, next_key[i], recalled[v]);
        }
      }
      key = next_key;
      float* to = node_.row<float>(int64_t(sequence) * tokens_ + token) + head * size + first_row;
      for (int v = 0; v < 2; v++) store(to + v * LANES, out[v] * (1 / std::sqrt(float(size))));
      if (int back = tokens_ - 1 - token; back < snapshots_) {
        write(strip, states_[sequence].after + back * snapshot_stride_ + offset);
      }
    }
  }

  INLINE void read(const float* rows, Pair* strip) const {
    auto* ahead = reinterpret_cast<const char*>(rows + STRIP_ROWS * size_);
    for (int v = 0, size = size_; v < 2; v++, rows += LANES * size) {
      for (int i = 0; i < size; i += 4) {
        for (int line = 0; line < LANES / 4; line++, ahead += CACHE_LINE) prefetch(ahead);
        auto four = transposed([&](int lane) { return rows + lane * size + i; });
        for (int j = 0; j < 4; j++) strip[i + j][v] = as_floats(four[j]);
      }
    }
  }

  INLINE void write(const Pair* strip, float* rows) const {
    for (int v = 0, size = size_; v < 2; v++, rows += LANES * size) {
      for (int i = 0; i < size; i += 4) {
        store_transposed([&](int lane) { return rows + lane * size + i; },
                         {strip[i][v], strip[i + 1][v], strip[i + 2][v], strip[i + 3][v]});
      }
    }
  }

  const Tensor& node_;
  int size_, heads_, tokens_;
  int snapshots_;  // states that are kept: after the last token, the one before it, and so on
  int64_t snapshot_stride_;
  std::vector<State> states_;
  Slot<Pair> strip_;
};

// The first of these nodes that reads the tensor, within a layer's reach.
std::span<Tensor* const> from_reader(std::span<Tensor* const> nodes, const Tensor& tensor) {
  constexpr size_t REACH = 96;
  for (size_t i = 0; i < std::min(REACH, nodes.size()); i++) {
    auto reads = [&](const Tensor* source) { return source && &source->root() == &tensor; };
    if (!nodes[i]->does_nothing() && std::ranges::any_of(nodes[i]->src, reads)) {
      return nodes.subspan(i);
    }
  }
  return {};
}

bool overwrites_another(const Tensor& gather, const Tensor& store) {
  for (int64_t reader = 0; reader < gather.ne[1]; reader++) {
    const float* source = DeltaNet::source_of(gather, reader);
    for (int64_t i = 0; i < store.rows(); i++) {
      int64_t writer = i % store.ne[1];
      if (writer != reader && store.row<float>(writer, i / store.ne[1]) == source) return true;
    }
  }
  return false;
}

}  // namespace

std::optional<StateInPlace> find_state_in_place(std::span<Tensor* const> nodes) {
  const Tensor& gather = *nodes[0];
  if (gather.op != Op::GET_ROWS || !gather.src[0]->has_float_rows()) return {};
  if (!gather.src[0]->given() || !gather.src[1]->given() || gather.rows() != gather.ne[1])
    return {};
  nodes = from_reader(nodes.subspan(1), gather);
  if (nodes.empty() || !DeltaNet::takes(*nodes[0])) return {};
  const Tensor &net = *nodes[0], &values = *net.src[2];
  nodes = from_reader(nodes.subspan(1), net);
  if (nodes.empty() || nodes[0]->op != Op::CPY) return {};
  const Tensor& store = *nodes[0];
  bool whole = net.src[5]->data == gather.data && gather.ne[1] == values.ne[3] &&
               store.src[0]->data == net.row(values.ne[2] * values.ne[3]) &&
               store.ne[0] == gather.ne[0] && store.ne[1] == gather.ne[1] &&
               store.ne[2] == std::min<int64_t>(values.ne[2], net.op_params[0]);
  if (!whole || &store.root() != &gather.src[0]->root()) return {};
  if (overwrites_another(gather, store)) return {};
  return StateInPlace{&gather, &net, &store};
}

std::unique_ptr<Step> plan_delta_net(const Tensor& node, const StateInPlace* in_place) {
  return std::make_unique<DeltaNet>(node, in_place);
}

std::unique_ptr<Step> plan_recurrent(const Tensor& node) {
  if (WindowCopy::takes(node)) return std::make_unique<WindowCopy>(node);
  if (Convolution::takes(node)) return std::make_unique<Convolution>(node);
  return DeltaNet::takes(node) ? plan_delta_net(node, nullptr) : nullptr;
}

}  // namespace kernels
