// A row is one query head of one token. Its keys are summed in segments of a few pages, and the
// segments are then folded together in order. A batch with few rows gives each segment to a
// different thread, and gets the same bits as one that does not.
#include "attention.h"

#include "page.h"

namespace kernels {
namespace {

using ggml::Tensor;
using ggml::Type;

constexpr int SEGMENT_PAGES = 4;
constexpr int MAX_HEAD = 1024;
// Rows that share one conversion of a page.
constexpr int MOST_ROWS = 192, FEWEST_ROWS = 48;
constexpr size_t MAX_SEGMENT_BYTES = 32 << 20;

alignas(CACHE_LINE) constexpr char ZEROS[CacheF16::bytes(MAX_HEAD)] = {};

// A weighted sum of values. Its weights add up to `sum`, in units of 2 to the `top`.
struct Weight {
  float top, sum;
};

INLINE void fold(Weight& into, float* values, Weight other, const float* other_values, int size) {
  if (other.sum == 0) return;
  float top = std::max(into.top, other.top);
  Floats keep = exp2(into.top - top), take = exp2(other.top - top);
  into = {top, largest(fma(other.sum, take, into.sum * keep))};
  for (int d = 0; d < size; d += LANES) {
    store(values + d, fma(load(other_values + d), take, load(values + d) * keep));
  }
}

template <class Cache>
class Attention : public Step {
 public:
  Attention(const Tensor& node, const KeyMap& map, int threads)
      : node_(node),
        map_(map),
        key_size_(int(node.src[1]->ne[0])),
        value_size_(int(node.src[2]->ne[0])),
        padded_size_(ceil_div(value_size_, STRIP) * STRIP),
        heads_(int(node.src[1]->ne[2])),
        group_(int(node.src[0]->ne[2]) / heads_),
        segments_(ceil_div(map.places, SEGMENT_PAGES)) {
    float scale = node.float_param(0), cap = node.float_param(2);
    scale_ = cap ? scale / cap : scale * LOG2_E;
    cap_ = cap * LOG2_E;

    int all_rows = int(map.queries.size()) * group_ * heads_;
    size_t partials = size_t(all_rows) * segments_;
    int wanted_items = threads > 1 ? 4 * threads : 1;
    make_tiles(std::clamp(all_rows / wanted_items, FEWEST_ROWS, MOST_ROWS));
    apart_ = int(tiles_.size()) * heads_ < wanted_items && segments_ > 1 &&
             partials * padded_size_ * sizeof(float) <= MAX_SEGMENT_BYTES;
    if (apart_) {
      stages = 2;
      segment_weights_ = shared.add<Weight>(partials);
      segment_values_ = shared.add<float>(partials * padded_size_);
    }

    size_t rows = std::max(MOST_ROWS, group_);
    converted_ = own.add<Strip>(std::max(key_size_, PAGE));
    queries_ = own.add<float>(rows * key_size_);
    scores_ = own.add<float>(rows * PAGE);
    seen_ = own.add<uint64_t>(rows);
    keep_ = own.add<float>(rows + LANES);
    softmax_ = own.add<Softmax>(rows);
    values_ = own.add<float>(rows * padded_size_);
    total_weights_ = own.add<Weight>(rows);
    total_values_ = own.add<float>(rows * padded_size_);
  }

  void run(int stage, const Thread& thread) const override {
    int64_t items = int64_t(tiles_.size()) * heads_;
    const Scratch& scratch = thread.own();
    auto unit = [&](int64_t item) { return Unit{tiles_[item / heads_], int(item % heads_)}; };
    if (!apart_) {
      return thread.share(items, [&](int64_t item) { attend(unit(item), scratch); });
    }
    if (stage == 1) return thread.share(items, [&](int64_t item) { gather(unit(item), thread); });
    thread.share(items * segments_, [&](int64_t item) {
      attend_apart(unit(item % items), int(item / items), thread);
    });
  }

 private:
  using Query = KeyMap::Query;
  using Tile = std::span<const Query>;
  struct Unit {  // the rows of a tile that read one KV head
    Tile tile;
    int head;
  };
  // The tokens of a tile that read one page.
  struct Visit {
    int place, page, first, end;
  };

  void make_tiles(int rows) {
    Tile rest = map_.queries;
    auto opening = [&](const Query& query) { return map_.sight(query, query.first).page; };
    while (!rest.empty()) {
      size_t size = 1, most = std::min<size_t>(rest.size(), rows / group_);
      while (size < most && opening(rest[size]) == opening(rest[0])) size++;
      tiles_.push_back(rest.first(size));
      rest = rest.subspan(size);
    }
  }

  int rows_in(Unit unit) const { return int(unit.tile.size()) * group_; }
  int head_of(Unit unit, int row) const { return unit.head * group_ + row % group_; }
  Matrix matrix(Slot<float> slot, const Scratch& scratch) const {
    return {slot.in(scratch), padded_size_};
  }
  size_t partial(Unit unit, int segment) const {
    size_t first = (unit.tile.data() - map_.queries.data()) * group_;
    return (size_t(segment) * heads_ + unit.head) * map_.queries.size() * group_ + first;
  }

  void attend(Unit unit, const Scratch& scratch) const {
    load_queries(unit, scratch);
    start_totals(unit, scratch);
    for (int segment = 0; segment < segments_; segment++) {
      Matrix values = matrix(values_, scratch);
      if (!sum_segment(unit, segment, values, scratch)) continue;
      for (int r = 0; r < rows_in(unit); r++)
        add_to_total(r, weight(r, scratch), values[r], scratch);
    }
    write_totals(unit, scratch);
  }

  void attend_apart(Unit unit, int segment, const Thread& thread) const {
    size_t first = partial(unit, segment);
    Matrix values{segment_values_.in(thread.shared()) + first * padded_size_, padded_size_};
    load_queries(unit, thread.own());
    bool any = sum_segment(unit, segment, values, thread.own());
    for (int r = 0; r < rows_in(unit); r++) {
      segment_weights_.in(thread.shared())[first + r] = any ? weight(r, thread.own()) : Weight();
    }
  }

  void gather(Unit unit, const Thread& thread) const {
    start_totals(unit, thread.own());
    for (int segment = 0; segment < segments_; segment++) {
      for (int r = 0; r < rows_in(unit); r++) {
        size_t at = partial(unit, segment) + r;
        add_to_total(r, segment_weights_.in(thread.shared())[at],
                     segment_values_.in(thread.shared()) + at * padded_size_, thread.own());
      }
    }
    write_totals(unit, thread.own());
  }

  void load_queries(Unit unit, const Scratch& scratch) const {
    for (int r = 0; r < rows_in(unit); r++) {
      const Query& query = unit.tile[r / group_];
      const float* from = node_.src[0]->row<float>(query.token, head_of(unit, r), query.slice);
      std::transform(from, from + key_size_, queries_.in(scratch) + r * key_size_,
                     [scale = scale_](float x) { return x * scale; });
    }
  }

  // A sink is a key that every token sees, and whose value is zero.
  void start_totals(Unit unit, const Scratch& scratch) const {
    const Tensor* sinks = node_.src[4];
    std::fill_n(total_values_.in(scratch), rows_in(unit) * padded_size_, 0.0f);
    for (int r = 0; r < rows_in(unit); r++) {
      total_weights_.in(scratch)[r] =
          sinks ? Weight{sinks->row<float>(0)[head_of(unit, r)] * LOG2_E, 1}
                : Weight{Softmax().top, 0};
    }
  }

  Weight weight(int row, const Scratch& scratch) const {
    const Softmax& softmax = softmax_.in(scratch)[row];
    return {softmax.top, total(softmax.sum)};
  }

  void add_to_total(int row, Weight weight, const float* values, const Scratch& scratch) const {
    fold(total_weights_.in(scratch)[row], matrix(total_values_, scratch)[row], weight, values,
         padded_size_);
  }

  void write_totals(Unit unit, const Scratch& scratch) const {
    for (int r = 0; r < rows_in(unit); r++) {
      const Query& query = unit.tile[r / group_];
      float sum = total_weights_.in(scratch)[r].sum, *from = matrix(total_values_, scratch)[r];
      std::transform(from, from + value_size_,
                     node_.row<float>(head_of(unit, r), query.token, query.slice),
                     [by = sum == 0 ? 0 : 1 / sum](float x) { return x * by; });
    }
  }

  // The first visit at or after this place and token. Its page is -1 if there is none.
  Visit find_visit(Tile tile, int place, int token) const {
    for (int size = int(tile.size()); place < map_.places; place++, token = 0) {
      for (; token < size; token++) {
        int page = map_.sight(tile[token], place).page, end = token + 1;
        if (page < 0) continue;
        while (end < size && map_.sight(tile[end], place).page == page) end++;
        return {place, page, token, end};
      }
    }
    return {place, -1, 0, 0};
  }

  // Returns whether any row has keys in the segment.
  bool sum_segment(Unit unit, int segment, Matrix values, const Scratch& scratch) const {
    int start = segment * SEGMENT_PAGES, end = start + SEGMENT_PAGES;
    auto reaches = [&](const Query& query) { return query.first < end && start < query.end; };
    if (std::ranges::none_of(unit.tile, reaches)) return false;
    std::fill_n(softmax_.in(scratch), rows_in(unit), Softmax());
    std::fill_n(values.data, rows_in(unit) * padded_size_, 0.0f);
    Visit visit = find_visit(unit.tile, start, 0);
    PageRows keys = locate(*node_.src[1], visit.page, unit.head);
    while (visit.page >= 0 && visit.place < end) {
      Visit next = find_visit(unit.tile, visit.place, visit.end);
      PageRows own_values = locate(*node_.src[2], visit.page, unit.head);
      Seen seen = list_seen(unit.tile, visit, seen_.in(scratch));
      score(visit.first * group_, seen, keys, own_values, scratch);
      keys = locate(*node_.src[1], next.page, unit.head);
      mix(values.from(visit.first * group_), seen, own_values, keys, scratch);
      visit = next;
    }
    return true;
  }

  // The keys that each row of a visit sees.
  Seen list_seen(Tile tile, Visit visit, uint64_t* list) const {
    uint64_t* end = list;
    for (int token = visit.first; token < visit.end; token++) {
      end = std::fill_n(end, group_, map_.sight(tile[token], visit.place).keys);
    }
    return {list, end};
  }

  PageRows locate(const Tensor& cache, int page, int head) const {
    PageRows rows;
    const char* base = cache.row(0, head);
    uint32_t stride = uint32_t(cache.nb[1]);
    std::ranges::transform(map_.pages[std::max(page, 0)], rows.begin(), [=](int32_t cell) {
      return cell == NO_CELL ? ZEROS : base + uint64_t(uint32_t(cell)) * stride;
    });
    return rows;
  }

  // Leaves each row's weights for the page in `scores_`.
  void score(int first_row, Seen seen, const PageRows& keys, const PageRows& next,
             const Scratch& scratch) const {
    Matrix queries = Matrix{queries_.in(scratch), key_size_}.from(first_row);
    Matrix scores{scores_.in(scratch), PAGE};
    RowsAhead ahead(next, Cache::bytes(value_size_));
    for (int key = 0; key < PAGE; key += STRIP) {
      auto range_of = [=, size = key_size_](uint64_t keys) {
        return Range{0, uint32_t(keys >> key) ? size : 0};
      };
      if (!range_of(any_of(seen)).end) continue;
      convert_keys<Cache>(keys.data() + key, key_size_, converted_.in(scratch), ahead);
      outer(queries, Converted{converted_.in(scratch)}, scores.from(0, key), nullptr, seen,
            range_of, ahead);
    }
    weigh(scores, seen, cap_, softmax_.in(scratch) + first_row, keep_.in(scratch));
  }

  // Adds the page's values, by those weights.
  void mix(Matrix values, Seen seen, const PageRows& page, const PageRows& next,
           const Scratch& scratch) const {
    Matrix weights{scores_.in(scratch), PAGE};
    RowsAhead ahead(next, Cache::bytes(key_size_));
    for (int d = 0; d < value_size_; d += STRIP) {
      auto add = [&](auto source) {
        auto range_of = [](uint64_t keys) { return Range::of(keys); };
        outer(weights, source, values.from(0, d), keep_.in(scratch), seen, range_of, ahead);
      };
      InCache<Cache> strips{page.data(), Cache::bytes(d)};
      if (seen.size() <= Cache::DIRECT_ROWS && d + STRIP <= value_size_) {
        add(strips);
      } else {
        convert_values(strips, Range::of(any_of(seen)), value_size_ - d, converted_.in(scratch));
        add(Converted{converted_.in(scratch)});
      }
    }
  }

  const Tensor& node_;
  const KeyMap& map_;
  int key_size_, value_size_, padded_size_, heads_, group_, segments_;
  float scale_, cap_;
  std::vector<Tile> tiles_;
  bool apart_;  // whether segments are separate items of work
  Slot<Strip> converted_;
  Slot<float> queries_, scores_, keep_, values_, total_values_, segment_values_;
  Slot<uint64_t> seen_;
  Slot<Softmax> softmax_;
  Slot<Weight> total_weights_, segment_weights_;
};

bool is_our_cache(const Tensor& cache) {
  bool typed = (cache.type == Type::F16 && cache.nb[0] == 2) || cache.type == Type::Q8_0;
  return typed && cache.ne[0] % 8 == 0 && cache.ne[0] <= MAX_HEAD && cache.ne[3] == 1;
}

}  // namespace

bool is_our_attention(const Tensor& node) {
  if (node.op != ggml::Op::FLASH_ATTN_EXT) return false;
  const Tensor &q = *node.src[0], &k = *node.src[1], &v = *node.src[2];
  const Tensor *mask = node.src[3], *cell_lists = node.src[5];
  bool alibi = node.float_param(1) != 0;
  // The mask is read before the graph runs, so it cannot be one that the graph computes.
  bool plain_mask = mask ? mask->op == ggml::Op::NONE && mask->type == Type::F16 &&
                               mask->ne[1] == q.ne[1] && mask->ne[2] == 1 && mask->ne[3] == q.ne[3]
                         : !cell_lists;
  return !alibi && plain_mask && (!cell_lists || cell_lists->op == ggml::Op::NONE) &&
         q.has_float_rows() && is_our_cache(k) && is_our_cache(v) && k.type == v.type &&
         k.ne[2] == v.ne[2];
}

std::unique_ptr<Step> plan_attention(const Tensor& node, const KeyMap& keys, int threads) {
  bool halves = node.src[1]->type == Type::F16;
  if (halves) return std::make_unique<Attention<CacheF16>>(node, keys, threads);
  return std::make_unique<Attention<CacheQ8_0>>(node, keys, threads);
}

}  // namespace kernels
