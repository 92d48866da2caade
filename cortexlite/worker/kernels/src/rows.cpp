#include "rows.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kernels {
namespace {

using ggml::Op;
using ggml::Tensor;
using ggml::Type;
using Link = RowChain::Link;

// Up to this many values, one thread is faster than several, which must meet at a barrier.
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

template <void (*compute)(const Link&, Row)>
KERNEL void each_row(const Link& link, int64_t first, int64_t end) {
  const int64_t* ne = link.node.src[0]->ne;
  Row row{first % ne[1], first / ne[1] % ne[2], first / ne[1] / ne[2]};
  for (; first < end; first++) {
    compute(link, row);
    if (++row.i1 == ne[1] && (row.i1 = 0, ++row.i2 == ne[2])) row.i2 = 0, row.i3++;
  }
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (exp2(min(126.0f, x * -LOG2_E)) + 1.0f); }

Floats plus(Floats a, Floats b) { return a + b; }
Floats times(Floats a, Floats b) { return a * b; }
Floats swiglu(Floats gate, Floats up) { return gate * sigmoid(gate) * up; }
Floats gelu(Floats x, Floats) {  // by the tanh formula, as ggml's is
  return x * sigmoid(x * fma(x * x, 0.044715f * 1.59576912f, 1.59576912f));
}
Floats geglu(Floats gate, Floats up) { return gelu(gate, up) * up; }

template <Floats (*f)(Floats, Floats)>
void elementwise(const Link& link, Row row) {
  const Tensor& node = link.node;
  const float *a = row.of(*node.src[0]), *b = node.src[1] ? row.of(*node.src[1]) : a;
  float* out = row.of(node);
  for (int64_t i = 0, size = node.ne[0]; i < size; i += LANES) {
    store(out + i, f(load(a + i), load(b + i)));
  }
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

// RoPE rotates each value with a partner: its neighbour, or the one half a head away.
template <bool HALVES>
void rope(const Link& link, Row row) {
  int64_t size = link.node.ne[0];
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
}

void store_in_cache(const Link& link, Row row) {
  const Tensor& node = link.node;
  const float* x = row.of(*node.src[0]);
  auto* out = node.row<uint16_t>(node.src[1]->row<int64_t>(0)[row.i1]);
  for (int64_t i = 0, size = node.ne[0]; i < size; i += LANES) store_halves(out + i, load(x + i));
}

RowChain::Kernel rope_kernel(const Tensor& node) {
  int rotated = node.op_params[1], mode = node.op_params[2];
  bool yarn = node.float_param(7) != 0;
  if (yarn || rotated != node.ne[0] || rotated % (2 * LANES)) return nullptr;
  if (!node.src[1]->given() || (node.src[2] && !node.src[2]->given())) return nullptr;
  if (mode == ggml::ROPE_TYPE_NORMAL) return each_row<rope<false>>;
  return mode == ggml::ROPE_TYPE_NEOX ? each_row<rope<true>> : nullptr;
}

RowChain::Kernel kernel_of(const Tensor& node) {
  const Tensor *a = node.src[0], *b = node.src[1];
  if (!a || !a->has_float_rows() || node.ne[0] % LANES) return nullptr;
  if (node.op == Op::SET_ROWS) {
    bool flat = a->rows() == a->ne[1] && b->type == Type::I64 && b->nb[0] == sizeof(int64_t);
    return flat && node.type == Type::F16 ? each_row<store_in_cache> : nullptr;
  }
  if (!node.has_float_rows()) return nullptr;
  bool paired = b && b->has_float_rows() && b->ne[0] == node.ne[0];
  auto is = [&](auto kind) { return node.op_params[0] == int32_t(kind); };
  switch (node.op) {
    case Op::ADD: return paired ? each_row<elementwise<plus>> : nullptr;
    case Op::MUL: return paired ? each_row<elementwise<times>> : nullptr;
    case Op::NORM: return each_row<norm<true>>;
    case Op::RMS_NORM: return each_row<norm<false>>;
    case Op::ROPE: return rope_kernel(node);
    case Op::UNARY: return is(ggml::UnaryOp::GELU) ? each_row<elementwise<gelu>> : nullptr;
    case Op::GLU:
      if (paired && is(ggml::GluOp::SWIGLU)) return each_row<elementwise<swiglu>>;
      return paired && is(ggml::GluOp::GEGLU) ? each_row<elementwise<geglu>> : nullptr;
    default: return nullptr;
  }
}

// The memory that a link reads or writes through one tensor.
struct Access {
  const char *start, *end;
  bool sliced;  // whether each slice keeps to its own equal share of it

  Access(const Link& link, const Tensor& t) : start(t.row(0)) {
    size_t row_bytes = t.ne[0] * t.nb[0];
    end = t.row(t.ne[1] - 1, t.ne[2] - 1, t.ne[3] - 1) + row_bytes;
    sliced = t.has_float_rows() && t.rows() == link.rows && t.nb[1] == row_bytes &&
             t.nb[2] == t.ne[1] * t.nb[1] && t.nb[3] == t.ne[2] * t.nb[2];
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
  return std::ranges::any_of(
      std::array<const Tensor*, 3>{&user.node, user.node.src[0], user.node.src[1]},
      [&](auto* t) { return t && written.clashes({user, *t}); });
}

}  // namespace

// The angles are worked out in ggml's order, since its rounding shows at far positions.
const float* Rotations::of(const Tensor& rope) {
  const Tensor &positions = *rope.src[1], *divisors = rope.src[2];
  auto [entry, fresh] = tables_.try_emplace(
      {&positions, divisors ? divisors->data : nullptr, std::to_array(rope.op_params)});
  std::vector<float>& table = entry->second;
  if (!fresh) return table.data();
  int size = int(rope.ne[0]);
  bool halves = rope.op_params[2] == ggml::ROPE_TYPE_NEOX;
  float ratio = std::pow(rope.float_param(5), -2.0f / float(size));
  float stretch = rope.float_param(6), gain = rope.float_param(8);
  table.resize(2 * size * positions.ne[0]);
  for (int64_t token = 0; token < positions.ne[0]; token++) {
    float *cos = &table[2 * size * token], *sin = cos + size;
    float theta = float(positions.row<int32_t>(0)[token]);
    for (int pair = 0; pair < size / 2; pair++, theta *= ratio) {
      float angle = stretch * (divisors ? theta / divisors->row<float>(0)[pair] : theta);
      int i = halves ? pair : 2 * pair, j = i + (halves ? size / 2 : 1);
      cos[i] = cos[j] = gain * std::cos(angle);
      sin[j] = gain * std::sin(angle), sin[i] = -sin[j];
    }
  }
  return table.data();
}

bool RowChain::add(const Tensor& node) {
  Kernel kernel = kernel_of(node);
  if (!kernel) return false;
  Link link{node, kernel, node.src[0]->rows(), nullptr};
  int64_t wanted = link.rows * node.ne[0] <= FEW_VALUES ? 1 : link.rows;
  int64_t slices = std::gcd(slices_, slices_ > 1 ? link.rows : wanted);
  if (slices < std::min<int64_t>(std::max(slices_, wanted), 2 * threads_)) return false;
  for (const Link& earlier : links_) {
    if (slices > 1 && (disturbs(earlier, link) || disturbs(link, earlier))) return false;
  }
  if (node.op == Op::ROPE) link.rotations = rotations_.of(node);
  links_.push_back(link);
  slices_ = slices;
  return true;
}

void RowChain::run(Thread& thread) const {
  const Link& first = links_[0];
  int64_t most = ceil_div(first.rows * first.node.ne[0], FEW_VALUES / 2);
  int64_t items = std::min(slices_, most);
  thread.share(items, [&](int64_t item) {
    for (const Link& link : links_) {
      int64_t rows = link.rows / slices_;
      link.kernel(link, item * slices_ / items * rows, (item + 1) * slices_ / items * rows);
    }
  });
}

}  // namespace kernels
