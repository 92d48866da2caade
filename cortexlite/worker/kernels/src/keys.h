// Which keys each token attends to, arranged by their position in its sequence.
//
// llama.cpp gives attention a mask over cache cells, and which cells a sequence got depends on all
// that ran before and beside it. Summing by position makes a token's result depend on its own
// sequence alone. It also shows which tokens share keys, so that those are read once.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "ggml.h"

namespace kernels {

constexpr int PAGE = 64;
// The cells of PAGE consecutive positions, from a multiple of PAGE. Missing ones are NO_CELL.
using Page = std::array<int32_t, PAGE>;
constexpr int32_t NO_CELL = -1;

// Each cell's position in its sequence. The graph does not say, so we keep count: a cell that was
// just written comes after all the others that its token sees.
class Positions {
 public:
  // A cell's position, by a hash of its key. A saved cell may be restored anywhere.
  struct Place {
    uint64_t key;
    int64_t position;
  };

  explicit Positions(int64_t cells) : of_cell_(cells, UNKNOWN) {}
  Positions(int64_t cells, const ggml::Tensor& first_layer, const ggml::Tensor& last_layer)
      : of_cell_(cells, UNKNOWN), caches_{first_layer, last_layer} {}
  void list(std::vector<Place>& places) const;
  void adopt(std::span<const Place> sorted);
  int64_t size() const { return int64_t(of_cell_.size()); }
  void forget(int64_t cell) { of_cell_[cell] = UNKNOWN; }

  // Puts the cells that a token sees in `ordered`, and returns the first one's position.
  int arrange(std::span<const int32_t> cells, std::span<int32_t> ordered);

 private:
  static constexpr int32_t UNKNOWN = -1;
  uint64_t key_of(int64_t cell) const;
  int64_t keyed_cells() const;

  std::vector<int32_t> of_cell_;
  ggml::Tensor caches_[2] = {};
};

// A mask, as pages. A page's `place` is its index in its sequence.
struct KeyMap {
  // What one token sees of one page.
  struct Sight {
    int page;
    uint64_t keys;  // a bit for each of the page's positions that the token sees
  };
  struct Query {
    int token, slice;  // as ggml indexes it
    int first, end;    // the places of its pages in its sequence
    size_t sights;     // where its sights start, one for each of those pages
  };

  std::vector<Page> pages;
  std::vector<Sight> sights;
  std::vector<Query> queries;  // those that share pages stand together
  int places = 0;              // pages in the longest sequence

  // False if the mask does more than hide keys.
  bool read(const ggml::Tensor& mask, const ggml::Tensor* cell_lists, Positions& positions);

  // With no mask, as in an image's encoder, every token sees every key.
  void see_all(const ggml::Tensor& tokens, int keys);

  // A page of -1 if the token sees nothing there.
  Sight sight(const Query& query, int place) const {
    bool sees = query.first <= place && place < query.end;
    return sees ? sights[query.sights + (place - query.first)] : Sight{-1, 0};
  }

 private:
  void add(Query query, int start, std::span<const int32_t> ordered, std::vector<int>& page_of);
};

}  // namespace kernels
