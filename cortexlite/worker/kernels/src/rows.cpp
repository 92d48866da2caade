#include "rows.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

namespace kernels {
namespace {

using ggml::Op;
using ggml::Tensor;
using ggml::Type;
using Link = RowChain::Link;

// Up to this many values, one thread is faster than several, which must wait for each other.
constexpr int64_t FEW_VALUES = 4096;

// A row's place along axes 1 to 3. A tensor that is shorter along one of them repeats.
struct Row {
  int64_t i1, i2, i3;
  template <class T = float>
  INLINE T* of(const Tensor& t) const {
    auto wrap = [](int64_t i, int64_t size) { return i < size ? i : size == 1 ? 0 : i % size; };
    return t.row<T>(wrap(i1, t.ne[1]), wrap(i2, t.ne[2]), wrap(i3, t.ne[3]));
  }
};

// The tensor whose rows a node goes through.
const Tensor& shape_of(const Tensor& node) { return node.op == Op::GET_ROWS ? node : *node.src[0]; }

template <void (*compute)(const Link&, Row)>
KERNEL void each_row(const Link& link, int64_t first, int64_t end) {
  const int64_t* ne = shape_of(link.node).ne;
  Row row{first % ne[1], first / ne[1] % ne[2], first / ne[1] / ne[2]};
  for (; first < end; first++) {
    compute(link, row);
    if (++row.i1 == ne[1] && (row.i1 = 0, ++row.i2 == ne[2])) row.i2 = 0, row.i3++;
  }
}

// Writes `f` of each vector of the inputs. A short last one is filled with zeros.
INLINE void map(float* out, int64_t size, auto f, const auto*... inputs) {
  int64_t i = 0;
  for (; i + LANES <= size; i += LANES) store(out + i, f(load(inputs + i)...));
  if (int left = int(size - i)) store_first(out + i, left, f(load_first(inputs + i, left)...));
}

float sum_of(const float* x, int64_t size) {
  Floats sum = 0.0f;
  for (int64_t i = 0; i < size; i += LANES) {
    sum = sum + load_first(x + i, int(std::min<int64_t>(size - i, LANES)));
  }
  return total(sum);
}

Floats same(Floats x) { return x; }
Floats sigmoid(Floats x) { return 1.0f / (exp2(min(126.0f, x * -LOG2_E)) + 1.0f); }
Floats silu(Floats x) { return x * sigmoid(x); }
Floats gelu(Floats x) {  // by the tanh formula, as ggml's is
  return x * sigmoid(x * fma(x * x, 0.044715f * 1.59576912f, 1.59576912f));
}

template <Floats (*f)(Floats)>
void unary(const Link& link, Row row) {
  map(row.of(link.node), link.node.ne[0], f, row.of(*link.node.src[0]));
}

// The second operand is a row, or one number for the whole row.
template <class F>
void binary(const Link& link, Row row) {
  const Tensor& node = link.node;
  const float *a = row.of(*node.src[0]), *b = row.of(*node.src[1]);
  if (node.src[1]->ne[0] > 1) return map(row.of(node), node.ne[0], F(), a, b);
  map(row.of(node), node.ne[0], [by = Floats(*b)](Floats x) { return F()(x, by); }, a);
}

// The gates and the values are two tensors, or the two halves of one.
INLINE void gate(const Tensor& node, Row row, auto f) {
  const float* gates = row.of(*node.src[0]);
  const float* values = node.src[1] ? row.of(*node.src[1]) : gates + node.ne[0];
  if (bool swapped = !node.src[1] && node.op_params[1]; swapped) std::swap(gates, values);
  map(row.of(node), node.ne[0], f, gates, values);
}

template <Floats (*f)(Floats)>
void gated(const Link& link, Row row) {
  gate(link.node, row, [](Floats gate, Floats value) { return f(gate) * value; });
}

void gpt_oss_gated(const Link& link, Row row) {
  float slope = link.node.float_param(2), limit = link.node.float_param(3);
  gate(link.node, row, [=](Floats gate, Floats value) {
    gate = min(limit, gate);
    return gate * sigmoid(gate * slope) * (max(-limit, min(limit, value)) + 1.0f);
  });
}

void scale(const Link& link, Row row) {
  const Tensor& node = link.node;
  auto f = [by = node.float_param(0), bias = node.float_param(1)](Floats x) {
    return fma(x, by, bias);
  };
  map(row.of(node), node.ne[0], f, row.of(*node.src[0]));
}

void clamp(const Link& link, Row row) {
  const Tensor& node = link.node;
  auto f = [low = node.float_param(0), high = node.float_param(1)](Floats x) {
    return max(low, min(high, x));
  };
  map(row.of(node), node.ne[0], f, row.of(*node.src[0]));
}

void softplus(const Link& link, Row row) {
  const float* x = row.of(*link.node.src[0]);
  std::transform(x, x + link.node.ne[0], row.of(link.node),
                 [](float v) { return v > 20 ? v : std::log1p(std::exp(v)); });
}

void sum_row(const Link& link, Row row) {
  *row.of(link.node) = sum_of(row.of(*link.node.src[0]), link.node.src[0]->ne[0]);
}

void softmax(const Link& link, Row row) {
  const float* x = row.of(*link.node.src[0]);
  float* out = row.of(link.node);
  int64_t size = link.node.ne[0];
  float top = *std::max_element(x, x + size), by = link.node.float_param(0) * LOG2_E;
  map(out, size, [=](Floats v) { return exp2((v - top) * by); }, x);
  map(out, size, [share = 1 / sum_of(out, size)](Floats v) { return v * share; }, out);
}

constexpr int MOST_RANKED = 1024;

// The indexes of a row's values, largest first. Of two equal ones, the earlier comes first.
void rank(const Link& link, Row row) {
  const float* x = row.of(*link.node.src[0]);
  uint64_t keys[MOST_RANKED];
  int size = int(link.node.ne[0]);
  for (int i = 0; i < size; i++) {
    uint32_t bits = std::bit_cast<uint32_t>(x[i]);  // as integers, even NaNs have an order
    keys[i] = uint64_t(std::signbit(x[i]) ? bits : bits ^ 0x7fffffff) << 32 | i;
  }
  std::sort(keys, keys + size);
  std::transform(keys, keys + size, row.of<int32_t>(link.node),
                 [](uint64_t key) { return int32_t(key); });
}

void pick_row(const Link& link, Row row) {
  const Tensor& node = link.node;
  int32_t index = node.src[1]->row<int32_t>(row.i2, row.i3)[row.i1];
  map(row.of(node), node.ne[0], same, node.src[0]->row<float>(index, row.i2, row.i3));
}

void add_expert_bias(const Link& link, Row row) {
  const Tensor& node = link.node;
  int32_t expert = node.src[2]->row<int32_t>(row.i2)[row.i1];
  const float* x = row.of(*node.src[0]);
  if (expert < 0) return map(row.of(node), node.ne[0], same, x);  // a slot that was left empty
  map(row.of(node), node.ne[0], std::plus(), x, node.src[1]->row<float>(expert));
}

// The result may have another shape.
void pack_row(const Link& link, Row row) {
  const Tensor& from = *link.node.src[0];
  int64_t index = (row.i3 * from.ne[2] + row.i2) * from.ne[1] + row.i1;
  map(link.node.row<float>(0) + index * from.ne[0], from.ne[0], same, row.of(from));
}

template <bool CENTRED>
void norm(const Link& link, Row row) {
  const float* x = row.of(*link.node.src[0]);
  float* out = row.of(link.node);
  int64_t size = link.node.ne[0];
  Floats sum = 0.0f, squares = 0.0f;
  for (int64_t i = 0; CENTRED && i < size; i += LANES) sum = sum + load(x + i);
  Floats mean = total(sum) / float(size);
  auto at = [&](int64_t i) { return CENTRED ? load(x + i) - mean : load(x + i); };
  for (int64_t i = 0; i < size; i += LANES) squares = fma(at(i), at(i), squares);
  Floats scale = 1 / std::sqrt(total(squares) / float(size) + link.node.float_param(0));
  for (int64_t i = 0; i < size; i += LANES) store(out + i, at(i) * scale);
}

// RoPE rotates each of a head's first values with a partner: its neighbour, or the one half of the
// rotated values away.
template <bool HALVES>
void rope(const Link& link, Row row) {
  int64_t size = link.node.op_params[1];
  const float *x = row.of(*link.node.src[0]), *cos = link.rotations + 2 * size * row.i2;
  float* out = row.of(link.node);
  auto turn = [&](int64_t i, Floats own, Floats partner) {
    store(out + i, fma(partner, load(cos + size + i), own * load(cos + i)));
  };
  for (int64_t i = 0; i < size / 2; i += LANES) {
    int64_t j = i + size / 2;
    Floats a = load(x + i), b = load(x + j);
    turn(i, a, HALVES ? b : swap_neighbours(a));
    turn(j, b, HALVES ? a : swap_neighbours(b));
  }
  map(out + size, link.node.ne[0] - size, same, x + size);
}

void store_in_cache(const Link& link, Row row) {
  const Tensor& node = link.node;
  const float* x = row.of(*node.src[0]);
  auto* out = node.row<uint16_t>(node.src[1]->row<int64_t>(0)[row.i1]);
  for (int64_t i = 0, size = node.ne[0]; i < size; i += LANES) store_halves(out + i, load(x + i));
}

RowChain::Kernel rope_kernel(const Tensor& node) {
  int rotated = node.op_params[1], mode = node.op_params[2], first_rotated = node.op_params[15];
  if (first_rotated || rotated % (2 * LANES)) return nullptr;
  if (!node.src[1]->given() || (node.src[2] && !node.src[2]->given())) return nullptr;
  switch (mode) {
    case ggml::ROPE_TYPE_NORMAL: return each_row<rope<false>>;
    case ggml::ROPE_TYPE_NEOX:
    case ggml::ROPE_TYPE_MROPE:
    case ggml::ROPE_TYPE_IMROPE: return each_row<rope<true>>;
    default: return nullptr;
  }
}

RowChain::Kernel unary_kernel(const Tensor& node) {
  switch (ggml::UnaryOp(node.op_params[0])) {
    case ggml::UnaryOp::SIGMOID: return each_row<unary<sigmoid>>;
    case ggml::UnaryOp::GELU: return each_row<unary<gelu>>;
    case ggml::UnaryOp::SILU: return each_row<unary<silu>>;
    case ggml::UnaryOp::SOFTPLUS: return each_row<softplus>;
    default: return nullptr;
  }
}

RowChain::Kernel gate_kernel(const Tensor& node) {
  switch (ggml::GluOp(node.op_params[0])) {
    case ggml::GluOp::GEGLU: return each_row<gated<gelu>>;
    case ggml::GluOp::SWIGLU: return each_row<gated<silu>>;
    case ggml::GluOp::SWIGLU_OAI: return each_row<gpt_oss_gated>;
    default: return nullptr;
  }
}

RowChain::Kernel kernel_of(const Tensor& node) {
  const Tensor *a = node.src[0], *b = node.src[1];
  if (!a || !a->has_float_rows()) return nullptr;
  auto only_if = [](bool wanted, RowChain::Kernel kernel) { return wanted ? kernel : nullptr; };
  bool whole_vectors = node.ne[0] % LANES == 0;
  if (node.op == Op::SET_ROWS) {
    bool flat = a->rows() == a->ne[1] && b->type == Type::I64 && b->nb[0] == sizeof(int64_t);
    return only_if(flat && whole_vectors && node.type == Type::F16, each_row<store_in_cache>);
  }
  if (node.op == Op::ARGSORT) {
    return only_if(node.op_params[0] == ggml::SORT_ORDER_DESC && node.ne[0] <= MOST_RANKED,
                   each_row<rank>);
  }
  if (!node.has_float_rows()) return nullptr;
  bool paired = b && b->has_float_rows() && (b->ne[0] == node.ne[0] || b->ne[0] == 1);
  auto has_indexes = [&](int source) { return node.src[source]->nb[0] == sizeof(int32_t); };
  switch (node.op) {
    case Op::ADD: return only_if(paired, each_row<binary<std::plus<>>>);
    case Op::MUL: return only_if(paired, each_row<binary<std::multiplies<>>>);
    case Op::DIV: return only_if(paired, each_row<binary<std::divides<>>>);
    case Op::ADD_ID: return only_if(paired && has_indexes(2), each_row<add_expert_bias>);
    case Op::GET_ROWS: return only_if(has_indexes(1), each_row<pick_row>);
    case Op::CONT: return only_if(node.has_packed_floats(), each_row<pack_row>);
    case Op::SCALE: return each_row<scale>;
    case Op::CLAMP: return each_row<clamp>;
    case Op::SUM_ROWS: return each_row<sum_row>;
    case Op::SOFT_MAX:
      return only_if(!b && !node.src[2] && node.float_param(0) > 0, each_row<softmax>);
    case Op::NORM: return only_if(whole_vectors, each_row<norm<true>>);
    case Op::RMS_NORM: return only_if(whole_vectors, each_row<norm<false>>);
    case Op::ROPE: return rope_kernel(node);
    case Op::UNARY: return unary_kernel(node);
    case Op::GLU: return only_if(!b || paired, gate_kernel(node));
    default: return nullptr;
  }
}

// The memory that a link reads or writes through one tensor.
struct Access {
  const char *start, *end;
  bool sliced;  // whether each slice keeps to its own equal share of it

  Access(const Link& link, const Tensor& t) : start(t.row(0)) {
    end = t.row(t.ne[1] - 1, t.ne[2] - 1, t.ne[3] - 1) + t.ne[0] * t.nb[0];
    const Tensor& node = link.node;
    bool indexed = (node.op == Op::GET_ROWS && &t == node.src[0]) ||
                   (node.op == Op::ADD_ID && &t == node.src[1]);
    bool reshaped = node.op == Op::CONT && &t == &node;
    sliced = t.has_packed_floats() && (t.rows() == link.rows || reshaped) && !indexed;
  }
  bool clashes(const Access& other) const {
    bool in_step = sliced && other.sliced && start == other.start && end == other.end;
    return start < other.end && other.start < end && !in_step;
  }
};

// Whether one slice of `writer` may touch what another slice of `user` does. ggml reuses memory as
// soon as a node has run, often for a tensor of another shape.
bool disturbs(const Link& writer, const Link& user) {
  Access written(writer, writer.node);
  return std::ranges::any_of(std::array<const Tensor*, 4>{&user.node, user.node.src[0],
                                                          user.node.src[1], user.node.src[2]},
                             [&](auto* t) { return t && written.clashes({user, *t}); });
}

}  // namespace

bool RowChain::add(const Tensor& node) {
  Kernel kernel = kernel_of(node);
  if (!kernel) return false;
  Link link{node, kernel, shape_of(node).rows(), nullptr};
  int64_t values = link.rows * shape_of(node).ne[0], wanted = values <= FEW_VALUES ? 1 : link.rows;
  int64_t slices = std::gcd(slices_, slices_ > 1 ? link.rows : wanted);
  if (slices < std::min<int64_t>(std::max(slices_, wanted), 2 * threads_)) return false;
  for (const Link& earlier : links_) {
    if (slices > 1 && (disturbs(earlier, link) || disturbs(link, earlier))) return false;
  }
  if (node.op == Op::ROPE) link.rotations = rotations_.of(node);
  links_.push_back(link);
  slices_ = slices, most_values_ = std::max(most_values_, values);
  return true;
}

void RowChain::run(int, const Thread& thread) const {
  int64_t items = std::min(slices_, ceil_div(most_values_, FEW_VALUES / 2));
  thread.share(items, [&](int64_t item) {
    for (const Link& link : links_) {
      int64_t rows = link.rows / slices_;
      link.kernel(link, item * slices_ / items * rows, (item + 1) * slices_ / items * rows);
    }
  });
}

}  // namespace kernels
