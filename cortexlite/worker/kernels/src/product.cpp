#include "product.h"

#include <utility>

#include "formats.h"

namespace kernels {
namespace {

using ggml::Op;
using ggml::Tensor;

// The weights are a stack of matrices, such as experts, and each column of the result is routed to
// one of them. A plain product is the case of one matrix.
class Products : public Step {
 public:
  explicit Products(std::span<Tensor* const> nodes)
      : nodes_(nodes.begin(), nodes.end()),
        first_(*nodes[0]),
        format_(*format_of(first_.src[0]->type)),
        depth_(int(first_.src[0]->ne[0])),
        records_(ceil_div(depth_, format_.size)),
        matrices_(int(first_.src[0]->ne[2])),
        columns_(int(first_.rows())),
        row_bytes_(size_t(records_) * format_.bytes) {
    // Every thread quantises a lone column for itself, which is quicker than a stage for that.
    stages = columns_ == 1 ? 1 : 2;
    quantised_ = (stages == 1 ? own : shared).add<char>(format_.column_bytes * records_ * columns_);
    block_scratch_ = own.add<char>(block_scratch_bytes(columns_));
    results_ = own.add<float*>(columns_);
    padded_ = own.add<char>(PANEL_ROWS * row_bytes_);
    padded_results_ = own.add<float>(size_t(PANEL_ROWS) * columns_);
    padded_column_ = own.add<float>(ragged() ? records_ * format_.size : 0);
    routes_ = own.add<Route>(columns_);
    groups_ = own.add<Group>(matrices_);
    used_ = own.add<int>(matrices_);
  }

  void run(int stage, const Thread& thread) const override {
    int used = route(thread.own());
    if (stage + 1 < stages) {
      return thread.share(columns_, [&](int64_t index) { prepare(int(index), thread); });
    }
    if (stages == 1) prepare(0, thread);
    // Work is shared out in panels, or in tiles if few matrices have more than two columns.
    int height = columns_ <= 2 * used ? LANES : PANEL_ROWS;
    int64_t items = 0;
    for (const Tensor* node : nodes_) items += ceil_div<int64_t>(node->ne[0], height) * used;
    thread.share_ranges(items, [&](int64_t item, int64_t end) {
      for (Place place = find(item, height, used, thread.own()), next; item < end; place = next) {
        int64_t rows = std::min(place.rows_left, (end - item) * height);
        item += ceil_div<int64_t>(rows, height);
        next = find(std::min(item, items - 1), height, used, thread.own());
        compute(place, rows, next.weights, thread);
      }
    });
  }

 private:
  struct Route {
    int matrix, i1, i2;
  };
  struct Group {  // the routes to one matrix
    int first, count;
  };
  struct Place {  // in the weights
    const Tensor* node;
    const char* weights;
    int matrix;
    int64_t first_row, rows_left;
  };

  // Rows of floats may end in mid-record, as an adapter's of rank 8 do. Zeros then fill it.
  bool ragged() const { return depth_ % format_.size != 0; }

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

  // Sorts the columns by matrix, and returns how many matrices they use. A mixture's slots that
  // were left empty have no matrix, and come last.
  int route(const Scratch& scratch) const {
    Group* groups = groups_.in(scratch);
    std::fill_n(groups, matrices_, Group());
    each_route([&](Route r) {
      if (r.matrix >= 0) groups[r.matrix].count++;
    });
    int routed = 0, used = 0;
    for (int matrix = 0; matrix < matrices_; matrix++) {
      if (groups[matrix].count) used_.in(scratch)[used++] = matrix;
      groups[matrix].first = routed;
      routed += std::exchange(groups[matrix].count, 0);
    }
    each_route([&](Route r) {
      int index = r.matrix < 0 ? routed++ : groups[r.matrix].first + groups[r.matrix].count++;
      routes_.in(scratch)[index] = r;
    });
    return used;
  }

  // Quantises a route's column, or gives an empty slot its zeros.
  void prepare(int index, const Thread& thread) const {
    const Scratch& scratch = thread.own();
    const Route& r = routes_.in(scratch)[index];
    if (r.matrix < 0) {
      for (const Tensor* node : nodes_) std::fill_n(node->row<float>(r.i1, r.i2), node->ne[0], 0);
      return;
    }
    const Tensor& x = *first_.src[1];
    const Group& group = groups_.in(scratch)[r.matrix];
    const float* column = x.row<float>(r.i1 % x.ne[1], r.i2);
    if (ragged()) {
      float* padded = padded_column_.in(scratch);
      std::fill(std::copy_n(column, depth_, padded), padded + records_ * format_.size, 0.0f);
      column = padded;
    }
    format_.quantise(columns_of(group, thread), index - group.first, column);
  }

  Quantities columns_of(const Group& group, const Thread& thread) const {
    char* all = quantised_.in(stages == 1 ? thread.own() : thread.shared());
    return {all + format_.column_bytes * records_ * group.first, group.count, records_};
  }

  // Items of `height` rows are numbered by node, then matrix, then row.
  Place find(int64_t item, int height, int used, const Scratch& scratch) const {
    auto node = nodes_.begin();
    auto items = [&] { return ceil_div<int64_t>((*node)->ne[0], height); };  // in each matrix
    for (; item >= items() * used; ++node) item -= items() * used;
    const Tensor& weights = *(*node)->src[0];
    int matrix = used_.in(scratch)[item / items()];
    int64_t row = item % items() * height;
    return {*node, weights.row(row, matrix), matrix, row, weights.ne[1] - row};
  }

  void compute(Place place, int64_t rows, const char* next, const Thread& thread) const {
    const Scratch& scratch = thread.own();
    const Group& group = groups_.in(scratch)[place.matrix];
    const Route* routes = routes_.in(scratch) + group.first;
    auto result = [&](int c) {
      return place.node->row<float>(routes[c].i1, routes[c].i2) + place.first_row;
    };
    float** results = results_.in(scratch);
    int tiles = ragged() ? 0 : int(rows / LANES);
    Block block{place.weights,
                row_bytes_,
                tiles,
                next,
                columns_of(group, thread),
                results,
                block_scratch_.in(scratch)};
    for (int c = 0; c < group.count; c++) results[c] = result(c);
    format_.multiply(block);
    // What is left is copied into whole tiles of whole records.
    size_t stored = first_.src[0]->nb[1];
    char* padded = padded_.in(scratch);
    for (int64_t first = tiles * LANES; first < rows; first += PANEL_ROWS) {
      int count = int(std::min<int64_t>(rows - first, PANEL_ROWS));
      block.weights = padded, block.tiles = ceil_div(count, LANES);
      std::fill_n(padded, block.tiles * LANES * row_bytes_, 0);
      for (int row = 0; row < count; row++) {
        std::copy_n(place.weights + (first + row) * stored, stored, padded + row * row_bytes_);
      }
      for (int c = 0; c < group.count; c++)
        results[c] = padded_results_.in(scratch) + c * PANEL_ROWS;
      format_.multiply(block);
      for (int c = 0; c < group.count; c++) std::copy_n(results[c], count, result(c) + first);
    }
  }

  std::vector<const Tensor*> nodes_;
  const Tensor& first_;
  const Format& format_;
  int depth_, records_, matrices_, columns_;
  size_t row_bytes_;
  Slot<char> quantised_, block_scratch_, padded_;
  Slot<float*> results_;
  Slot<float> padded_column_, padded_results_;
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
  const Format* format = format_of(weights.type);
  return format && weights.nb[1] == size_t(weights.ne[0] * format->bytes / format->size);
}

bool are_siblings(const Tensor& a, const Tensor& b) {
  return a.op == b.op && a.src[1] == b.src[1] && a.src[2] == b.src[2] &&
         a.src[0]->type == b.src[0]->type && a.src[0]->ne[2] == b.src[0]->ne[2];
}

std::unique_ptr<Step> plan_products(std::span<Tensor* const> siblings) {
  return std::make_unique<Products>(siblings);
}

}  // namespace kernels
