#include "keys.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace kernels {
namespace {

constexpr uint16_t HIDDEN = 0xfc00;  // minus infinity

bool agree(const int32_t* page, std::span<const int32_t> cells) {
  int clashes = 0;
  for (size_t i = 0; i < cells.size(); i++) clashes |= (page[i] != NO_CELL) & (page[i] != cells[i]);
  return !clashes;
}

}  // namespace

// RoPE turns a key's first values, or with MLA its last. A first layer without RoPE gives a token
// the same key wherever it stands, and the last layer's tells those apart.
uint64_t Positions::key_of(int64_t cell) const {
  uint64_t hash = 0;
  for (const ggml::Tensor& cache : caches_) {
    uint64_t words[16] = {};
    size_t bytes = std::min(sizeof words / 2, cache.nb[1]);
    std::memcpy(words, cache.row(cell), bytes);
    std::memcpy(words + 8, cache.row(cell + 1) - bytes, bytes);
    for (uint64_t word : words) hash = std::rotl((hash ^ word) * 0x9e3779b97f4a7c15, 29);
  }
  return hash;
}

int64_t Positions::keyed_cells() const {
  return std::min({size(), caches_[0].ne[1], caches_[1].ne[1]});
}

void Positions::list(std::vector<Place>& places) const {
  for (int64_t cell = 0; cell < keyed_cells(); cell++) {
    if (of_cell_[cell] != UNKNOWN) places.push_back({key_of(cell), of_cell_[cell]});
  }
}

void Positions::adopt(std::span<const Place> sorted) {
  for (int64_t cell = 0; !sorted.empty() && cell < keyed_cells(); cell++) {
    uint64_t key = key_of(cell);
    auto found = std::ranges::lower_bound(sorted, key, {}, &Place::key);
    if (found != sorted.end() && found->key == key) of_cell_[cell] = int32_t(found->position);
  }
}

int Positions::arrange(std::span<const int32_t> cells, std::span<int32_t> ordered) {
  int end = 0, unknown = 0;
  for (int32_t cell : cells) {
    end = std::max(end, of_cell_[cell] + 1);
    unknown += of_cell_[cell] == UNKNOWN;
  }
  int start = end + unknown - int(cells.size());
  bool sound = start >= 0;
  std::fill(ordered.begin(), ordered.end(), NO_CELL);
  for (auto cell = cells.begin(); sound && cell != cells.end(); ++cell) {
    int32_t& position = of_cell_[*cell];
    if (position == UNKNOWN) position = end++;
    sound = position >= start && ordered[position - start] == NO_CELL;
    if (sound) ordered[position - start] = *cell;
  }
  if (sound) return start;
  // The positions are unknown, or the mask has holes. So use cell order: the sum is still right.
  for (size_t i = 0; i < cells.size(); i++) of_cell_[ordered[i] = cells[i]] = int32_t(i);
  return 0;
}

bool KeyMap::read(const ggml::Tensor& mask, const ggml::Tensor* cell_lists, Positions& positions) {
  std::vector<int32_t> cells(mask.ne[0] + 1), ordered(mask.ne[0]);
  std::vector<int> page_of(positions.size(), -1);
  for (int slice = 0; slice < mask.ne[3]; slice++) {
    const int32_t* list = cell_lists ? cell_lists->row<int32_t>(slice) : nullptr;
    for (int token = 0; token < mask.ne[1]; token++) {
      const uint16_t* row = mask.row<uint16_t>(token, 0, slice);
      size_t count = 0;
      int biased = 0;
      for (int i = 0; i < mask.ne[0]; i++) biased |= (row[i] != HIDDEN) & (row[i] << 17 != 0);
      if (biased) return false;
      for (int i = 0; i < mask.ne[0]; i++) {
        cells[count] = list ? list[i] : i;
        count += row[i] != HIDDEN;
      }
      int start = positions.arrange({cells.data(), count}, {ordered.data(), count});
      add({token, slice, 0, 0, sights.size()}, start, {ordered.data(), count}, page_of);
    }
  }
  auto seen = [&](const Query& q) { return std::span(sights).subspan(q.sights, q.end - q.first); };
  std::stable_sort(queries.begin(), queries.end(), [&](const Query& a, const Query& b) {
    return std::ranges::lexicographical_compare(seen(a), seen(b), {}, &Sight::page, &Sight::page);
  });
  return true;
}

void KeyMap::see_all(const ggml::Tensor& tokens, int keys) {
  std::vector<int32_t> cells(keys);
  std::vector<int> page_of(keys, -1);
  std::iota(cells.begin(), cells.end(), 0);
  add({}, 0, cells, page_of);
  queries.clear();
  for (int slice = 0; slice < tokens.ne[3]; slice++) {
    for (int token = 0; token < tokens.ne[1]; token++)
      queries.push_back({token, slice, 0, places, 0});
  }
}

// Cuts a token's cells into pages. It shares the latest page that holds the same first cell, unless
// one of that page's other cells differs.
void KeyMap::add(Query query, int start, std::span<const int32_t> ordered,
                 std::vector<int>& page_of) {
  query.first = query.end = start / PAGE;
  for (size_t lane = start % PAGE; !ordered.empty(); lane = 0, query.end++) {
    auto cells = ordered.first(std::min(PAGE - lane, ordered.size()));
    ordered = ordered.subspan(cells.size());
    int page = page_of[cells[0]];
    if (page < 0 || !agree(&pages[page][lane], cells)) {
      page = int(pages.size());
      pages.emplace_back().fill(NO_CELL);
    }
    if (!std::ranges::equal(cells, std::span(pages[page]).subspan(lane, cells.size()))) {
      std::ranges::copy(cells, &pages[page][lane]);
      for (int32_t cell : cells) page_of[cell] = page;
    }
    sights.push_back({page, ~uint64_t(0) >> (PAGE - cells.size()) << lane});
  }
  places = std::max(places, query.end);
  queries.push_back(query);
}

}  // namespace kernels
