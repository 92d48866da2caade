#include "product.h"

#include "panel.h"

namespace kernels {
namespace {

using ggml::Op;
using ggml::Tensor;
using ggml::Type;

// The weight types that we take. Any other stays with llama.cpp.
template <class Visit>
bool with_unpacker(Type type, Visit visit) {
  switch (type) {
    case Type::Q4_0: return visit(Q4_0());
    case Type::Q5_0: return visit(Q5_0());
    case Type::Q8_0: return visit(Q8_0());
    case Type::Q4_K: return visit(Q4_K());
    case Type::Q5_K: return visit(Q5_K());
    case Type::Q6_K: return visit(Q6_K());
    case Type::MXFP4: return visit(MXFP4());
    case Type::F16: return visit(F16());
    case Type::BF16: return visit(BF16());
    case Type::F32: return visit(F32());
    default: return false;
  }
}

// The weights are a stack of matrices, such as experts, and each column of the result is routed to
// one of them. A plain product is the case of one matrix.
template <class W>
class Products : public Step {
 public:
  explicit Products(std::span<Tensor* const> nodes)
      : nodes_(nodes.begin(), nodes.end()),
        first_(*nodes[0]),
        depth_(int(first_.src[0]->ne[0])),
        records_(ceil_div(depth_, W::SIZE)),
        matrices_(int(first_.src[0]->ne[2])),
        columns_(int(first_.rows())),
        row_bytes_(size_t(records_) * W::BYTES) {
    // Every thread quantises a lone column for itself, which is quicker than a barrier.
    quantised_ = (columns_ == 1 ? own : shared).template add<Column>(size_t(columns_) * records_);
    tiles_ = own.add<Chunk<W>>(1);
    sums_ = own.add<Sums>(columns_);
    padded_ = own.add<char>(PANEL_ROWS * row_bytes_);
    padded_column_ = own.add<float>(ragged() ? records_ * W::SIZE : 0);
    routes_ = own.add<Route>(columns_);
    groups_ = own.add<Group>(matrices_);
    used_ = own.add<int>(matrices_);
  }

  void run(Thread& thread) const override {
    const Scratch& scratch = thread.own();
    auto [routed, used] = route(thread);
    auto quantise = [&](int64_t index) {
      const Route& r = routes_.in(scratch)[index];
      const Tensor& x = *first_.src[1];
      const Group& group = groups_.in(scratch)[r.matrix];
      const float* column = x.row<float>(r.i1 % x.ne[1], r.i2);
      if (ragged()) {
        float* padded = padded_column_.in(scratch);
        std::fill(std::copy_n(column, depth_, padded), padded + records_ * W::SIZE, 0.0f);
        column = padded;
      }
      columns_of(group, thread).quantise(int(index) - group.first, column);
    };
    if (columns_ > 1) {
      thread.split(routed, quantise);
    } else if (routed) {
      quantise(0);
    }
    int64_t panels = 0;
    for (const Tensor* node : nodes_) panels += panels_in(*node) * used;
    thread.share(panels, [&](int64_t item) {
      Panel next = find(std::min(item + 1, panels - 1), used, scratch);
      compute(find(item, used, scratch), next.weights, thread);
    });
  }

 private:
  using Column = typename W::Column;
  struct Route {
    int matrix, i1, i2;
  };
  struct Group {  // the routes to one matrix
    int first, count;
  };
  struct Panel {
    const Tensor* node = nullptr;
    const char* weights = nullptr;
    int matrix = 0, first_row = 0, rows = 0;
  };

  // Rows of floats may end in mid-record, as an adapter's of rank 8 do. Zeros then fill it.
  bool ragged() const { return depth_ % W::SIZE != 0; }

  static int64_t panels_in(const Tensor& node) { return ceil_div<int64_t>(node.ne[0], PANEL_ROWS); }

  template <class Visit>
  void each_route(Visit visit) const {
    const Tensor* ids = first_.op == Op::MUL_MAT_ID ? first_.src[2] : nullptr;
    for (int i2 = 0; i2 < first_.ne[2]; i2++) {
      int in_turn = int(int64_t(i2) * matrices_ / first_.ne[2]);
      for (int i1 = 0; i1 < first_.ne[1]; i1++) {
        visit(Route{ids ? ids->row<int32_t>(i2)[i1] : in_turn, i1, i2});
      }
    }
  }

  // Sorts the columns by matrix. Returns how many have one, and how many matrices they use.
  std::pair<int, int> route(const Thread& thread) const {
    Group* groups = groups_.in(thread.own());
    std::fill_n(groups, matrices_, Group());
    each_route([&](Route r) {
      if (r.matrix >= 0) {
        groups[r.matrix].count++;
      } else if (thread.leads()) {  // an expert's slot that is left empty
        for (const Tensor* node : nodes_) std::fill_n(node->row<float>(r.i1, r.i2), node->ne[0], 0);
      }
    });
    int routed = 0, used = 0;
    for (int matrix = 0; matrix < matrices_; matrix++) {
      if (groups[matrix].count) used_.in(thread.own())[used++] = matrix;
      groups[matrix].first = routed;
      routed += std::exchange(groups[matrix].count, 0);
    }
    each_route([&](Route r) {
      if (r.matrix < 0) return;
      Group& group = groups[r.matrix];
      routes_.in(thread.own())[group.first + group.count++] = r;
    });
    return {routed, used};
  }

  Columns<W> columns_of(const Group& group, const Thread& thread) const {
    Column* all = quantised_.in(columns_ == 1 ? thread.own() : thread.shared());
    return {all + size_t(group.first) * records_, group.count, records_};
  }

  // Panels are numbered by node, then matrix, then row.
  Panel find(int64_t item, int used, const Scratch& scratch) const {
    auto node = nodes_.begin();
    while (item >= panels_in(**node) * used) item -= panels_in(**node++) * used;
    const Tensor& weights = *(*node)->src[0];
    int matrix = used_.in(scratch)[item / panels_in(**node)];
    int row = int(item % panels_in(**node)) * PANEL_ROWS;
    int rows = std::min(PANEL_ROWS, int(weights.ne[1]) - row);
    return {*node, weights.row(row, matrix), matrix, row, rows};
  }

  void compute(Panel panel, const char* next, const Thread& thread) const {
    const Scratch& scratch = thread.own();
    if (panel.rows < PANEL_ROWS || ragged()) {
      char* padded = padded_.in(scratch);
      size_t stored = first_.src[0]->nb[1];
      std::fill_n(padded, PANEL_ROWS * row_bytes_, 0);
      for (int row = 0; row < panel.rows; row++) {
        std::copy_n(panel.weights + row * stored, stored, padded + row * row_bytes_);
      }
      panel.weights = padded;
    }
    const Group& group = groups_.in(scratch)[panel.matrix];
    const Route* routes = routes_.in(scratch) + group.first;
    auto write = [&](int column, const Sums& sums) {
      float* to = panel.node->template row<float>(routes[column].i1, routes[column].i2);
      if (panel.rows == PANEL_ROWS) {
        for (int t = 0; t < PANEL_TILES; t++) store(to + panel.first_row + t * LANES, sums[t]);
      } else {
        std::memcpy(to + panel.first_row, sums, panel.rows * sizeof(float));
      }
    };
    multiply_panel<W>({panel.weights, row_bytes_}, columns_of(group, thread), next,
                      *tiles_.in(scratch), sums_.in(scratch), write);
  }

  std::vector<const Tensor*> nodes_;
  const Tensor& first_;
  int depth_, records_, matrices_, columns_;
  size_t row_bytes_;
  Slot<Column> quantised_;
  Slot<Chunk<W>> tiles_;
  Slot<Sums> sums_;
  Slot<char> padded_;
  Slot<float> padded_column_;
  Slot<Route> routes_;
  Slot<Group> groups_;
  Slot<int> used_;
};

}  // namespace

bool is_our_product(const Tensor& node) {
  if (node.op != Op::MUL_MAT && node.op != Op::MUL_MAT_ID) return false;
  const Tensor &weights = *node.src[0], &x = *node.src[1];
  int hint = node.op_params[1], precision = node.op_params[3];
  if (hint || (precision && precision < ggml::PREC_Q8)) return false;
  if (!weights.given() || weights.root().extra || !x.has_float_rows() || x.ne[3] > 1) return false;
  if (node.op == Op::MUL_MAT_ID && node.src[2]->nb[0] != sizeof(int32_t)) return false;
  return with_unpacker(weights.type, [&]<class W>(W) {
    return weights.nb[1] == size_t(weights.ne[0] * W::BYTES / W::SIZE);
  });
}

bool are_siblings(const Tensor& a, const Tensor& b) {
  return a.op == b.op && a.src[1] == b.src[1] && a.src[2] == b.src[2] &&
         a.src[0]->type == b.src[0]->type && a.src[0]->ne[2] == b.src[0]->ne[2];
}

std::unique_ptr<Step> plan_products(std::span<Tensor* const> siblings) {
  std::unique_ptr<Step> step;
  with_unpacker(siblings[0]->src[0]->type, [&]<class W>(W) {
    step = std::make_unique<Products<W>>(siblings);
    return true;
  });
  return step;
}

}  // namespace kernels
