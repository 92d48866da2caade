// The heart of a matrix product: a block of rows times any number of columns.
//
// A panel of rows is unpacked a chunk at a time into scratch that stays in the first-level cache,
// and every column then passes over that chunk. One or two columns take each tile straight from the
// registers. A result is summed record by record, so it has the same bits either way.
#pragma once

#include <span>
#include <utility>

#include "formats.h"
#include "pairs.h"
#include "rows_apart.h"
#include "team.h"
#include "weights.h"

namespace kernels {

// Columns in one pass. With 32 registers, both their dot products and their totals stay in those:
// Intel's cores load little more than one 512-bit vector in a cycle, and multiply two.
constexpr int WIDTH = REGISTERS == 32 ? 4 : 6;
constexpr size_t CHUNK_BYTES = 21 << 10;
// Records in a chunk.
template <class W>
constexpr int CHUNK = CHUNK_BYTES / PANEL_TILES / sizeof(typename W::Tile);

template <class W>
using Chunk = typename W::Tile[PANEL_TILES][CHUNK<W>];
using Sums = Floats[PANEL_TILES];

// Fetches weights from inside the arithmetic, over so many calls and at most BYTES in each. It does
// so in up to MOST_STREAMS streams.
template <int BYTES>
class Ahead {
 public:
  Ahead(const char* from, size_t bytes, size_t calls)
      : at_(from), gap_(bytes / STREAMS), pace_(ceil_div(gap_, calls)) {}

  INLINE void fetch() {
    const char* stream = at_;
    UNROLL
    for (int s = 0; s < STREAMS; s++, stream += gap_) {
      pin(stream);
      UNROLL
      for (int line = 0; line < LINES_EACH; line++) prefetch(stream + line * CACHE_LINE);
    }
    at_ += pace_;
  }

 private:
  static constexpr int LINES = ceil_div(BYTES, CACHE_LINE);
  static constexpr int LINES_EACH = ceil_div(LINES, MOST_STREAMS);
  static constexpr int STREAMS = ceil_div(LINES, LINES_EACH);
  const char* at_;
  size_t gap_, pace_;
};

// Quantised columns, in the order that a panel reads them: by chunk, pass, record and column.
template <class W>
struct Columns : Quantities {
  int passes() const { return ceil_div(count, WIDTH); }
  // Passes are as even as they can be, since a narrow one does less for each load.
  int first_of(int pass) const {
    return pass * (count / passes()) + std::min(pass, count % passes());
  }
  int pass_of(int column) const {
    int narrow = count / passes(), wider = count % passes();
    return std::max(column / (narrow + 1), (column - wider) / narrow);
  }
  int depth(int chunk_start) const { return std::min(CHUNK<W>, records - chunk_start); }
  auto* at(int chunk_start, int first) const {
    return reinterpret_cast<typename W::Column*>(data) + int64_t(chunk_start) * count +
           int64_t(first) * depth(chunk_start);
  }
};

template <class W>
KERNEL void quantise_column(Quantities all, int column, const float* x) {
  Columns<W> columns{all};
  int pass = columns.pass_of(column);
  int first = columns.first_of(pass), width = columns.first_of(pass + 1) - first;
  for (int start = 0; start < all.records; start += CHUNK<W>) {
    auto* out = columns.at(start, first) + (column - first);
    for (int i = 0; i < columns.depth(start); i++) {
      const float* record = x + (start + i) * W::SIZE;
      if constexpr (IN_PAIRS<W>) {
        quantise_in_pairs<W>(record, out + i * width, column - first, width);
      } else {
        W::quantise(record, out[i * width]);
      }
    }
  }
}

template <class W>
INLINE void unpack(auto records, typename W::Tile& tile, auto ready) {
  if constexpr (W::PARTS > 1) {
    W::unpack(records, tile, ready);
  } else {
    W::unpack(records, tile), ready(0);
  }
}

constexpr int STEPS_TO_A_FETCH = 8;

// The micro-kernel: T tiles, STRIDE apart, by N columns.
template <class W, int T, int N, int STRIDE = 0>
struct Micro {
  const typename W::Tile* tiles;
  const typename W::Column* x;
  typename W::Total (&totals)[N][T];

  INLINE void add_steps(typename W::Dot (&dots)[N][T], int part, auto fetch) const {
    UNROLL
    for (int step = 0; step < W::STEPS; step++) {
      int index = part * W::STEPS + step;
      if (step % STEPS_TO_A_FETCH == 0) fetch();
      typename W::Dot w[T];
      UNROLL
      for (int t = 0; t < T; t++) w[t] = tiles[t * STRIDE].q[index];
      UNROLL
      for (int c = 0; c < N; c++) {
        auto value = W::step(x[c], part, step);
        UNROLL
        for (int t = 0; t < T; t++) {
          dots[c][t] =
              W::add(step ? dots[c][t] : typename W::Dot(W::start(x[c], part)), w[t], value);
          pin(dots[c][t]);
        }
      }
    }
  }

  INLINE void multiply(int part, auto fetch) const {
    typename W::Dot dots[N][T];
    if constexpr (IN_PAIRS<W>) {
      fetch();
      multiply_pairs<W, STRIDE>(dots, tiles, x, part);
    } else {
      add_steps(dots, part, fetch);
    }
    add_part(dots, part);
  }

  INLINE void add_part(const typename W::Dot (&dots)[N][T], int part) const {
    UNROLL
    for (int i = 0; i < N * T; i++) {
      auto& total = totals[i / T][i % T];
      if constexpr (W::PARTS > 1) {
        total = W::weigh(total, dots[i / T][i % T], tiles[i % T * STRIDE], part);
        pin(total);
      } else {
        total = dots[i / T][i % T];
      }
    }
  }

  INLINE void fold(Floats (&sums)[N][T]) const {
    UNROLL
    for (int i = 0; i < N * T; i++) {
      Floats& sum = sums[i / T][i % T];
      sum = W::fold(sum, totals[i / T][i % T], tiles[i % T * STRIDE], x[i / T]);
    }
    if constexpr (W::HAS_OFFSETS) {
      UNROLL
      for (int part = 0; part < W::PARTS; part++) {
        UNROLL
        for (int i = 0; i < N * T; i++) {
          Floats& sum = sums[i / T][i % T];
          Floats offset = tiles[i % T * STRIDE].offset[part];
          if constexpr (W::PARTS > 1) {
            sum = fma(offset, one_float(x[i / T].sum.data(), part), sum);
          } else {
            sum = fma(offset, x[i / T].sum[0], sum);
          }
          pin(sum);
        }
      }
    }
  }
};

// Bytes of a tile's rows that one part takes.
template <class W>
constexpr int PART_BYTES = LANES * W::BYTES / W::PARTS;

// One tile's rows by so few columns that it is not worth storing the unpacked weights.
template <class W, int N>
KERNEL void multiply_few(Records records, Columns<W> columns, float* const* results, int row,
                         Ahead<PART_BYTES<W>>& next) {
  auto ahead = next;
  Floats sums[N][1];
  for (auto& sum : sums) sum[0] = 0.0f;
  for (auto *x = columns.at(0, 0), *end = x + N * columns.records; x < end; x += N) {
    typename W::Tile tile;
    typename W::Total totals[N][1];
    for (auto& total : totals) total[0] = 0;
    Micro<W, 1, N> micro{&tile, x, totals};
    constexpr bool APART = N == 1 && BY_ROWS<W>;
    unpack<W>(RecordsIn<APART>{records.first, records.stride}, tile, [&](int part) {
      ahead.fetch();
      if constexpr (APART) {
        micro.add_part({{dots_by_rows<W>(tile, *x, part)}}, part);
      } else {
        micro.multiply(part, [] {});
      }
    });
    micro.fold(sums);
    records.first += W::BYTES;
  }
  for (int c = 0; c < N; c++) store(results[c] + row, sums[c][0]);
  next = ahead;
}

template <class W>
using WhileUnpacking = Ahead<ceil_div(2 * PART_BYTES<W>, 3)>;
constexpr int FETCH_BYTES = 4 * CACHE_LINE;
using WhileMultiplying = Ahead<FETCH_BYTES>;

template <class W>
KERNEL void unpack_chunk(Records records, int count, typename W::Tile* __restrict tiles,
                         WhileUnpacking<W>& next) {
  auto ahead = next;
  for (int i = 0; i < count; i++, records.first += W::BYTES) {
    unpack<W>(records, tiles[i], [&](int) { ahead.fetch(); });
  }
  next = ahead;
}

// Adds a chunk's products with N columns to their sums. It fetches ahead if it is given `next`.
template <class W, int N, int T = PANEL_TILES>
KERNEL void multiply_chunk(const Chunk<W>& tiles, const typename W::Column* x, int count,
                           Sums* sums, WhileMultiplying* next) {
  // A second set of accumulators stays in the registers too, if there is room.
  constexpr bool ROOMY = 2 * N * T + T + 2 <= REGISTERS;
  constexpr bool HOLDS_SUMS = ROOMY && W::PARTS == 1;
  auto copy = [](const Sums* from, Sums* to) {
    UNROLL
    for (int j = 0; j < N * T; j++) to[j / T][j % T].raw = from[j / T][j % T].raw;
  };
  WhileMultiplying ahead = next ? *next : WhileMultiplying(nullptr, 0, 1);
  Sums held[N];
  if constexpr (HOLDS_SUMS) copy(sums, held);
  for (int i = 0; i < count; i++, x += N) {
    typename W::Total totals[N][T];
    UNROLL
    for (int j = 0; j < N * T; j++) totals[j / T][j % T] = 0;
    Micro<W, T, N, CHUNK<W>> micro{tiles[0] + i, x, totals};
    NO_UNROLL
    for (int part = 0; part < W::PARTS; part++) {
      if constexpr (W::PARTS > 1 && !ROOMY) keep_in_memory(totals);
      micro.multiply(part, [&] {
        if (next) ahead.fetch();
      });
    }
    if constexpr (!HOLDS_SUMS) copy(sums, held);
    micro.fold(held);
    if constexpr (!HOLDS_SUMS) copy(held, sums), keep_in_memory(sums);
  }
  if constexpr (HOLDS_SUMS) copy(held, sums);
  if (next) *next = ahead;
}

template <class W>
constexpr auto MULTIPLY_CHUNK = []<int... N>(std::integer_sequence<int, N...>) {
  return std::array{multiply_chunk<W, N + 2>...};
}(std::make_integer_sequence<int, WIDTH - 1>());

template <class W>
Records records_of(const Block& block, int tile, int record = 0) {
  return {block.tile(tile) + record * W::BYTES, block.row_bytes};
}

template <class W, int N>
void multiply_tiles(const Block& block) {
  constexpr size_t LEAD = 32 << 10;  // bytes by which fetching runs ahead
  Columns<W> columns{block.columns};
  int most = int(ceil_div(LEAD, block.tile_bytes()));
  for (int top = 0; top < block.tiles; top += most) {
    size_t height = std::min(most, block.tiles - top);
    Ahead<PART_BYTES<W>> ahead(block.tile(top + int(height)), height * block.tile_bytes(),
                               height * columns.records * W::PARTS);
    for (int t = top; t < top + int(height); t++) {
      multiply_few<W, N>(records_of<W>(block, t), columns, block.results, t * LANES, ahead);
    }
  }
}

// The panel whose first tile is `top`. Where the block ends within it, the other sums go unused.
template <class W>
void multiply_panel(const Block& block, int top) {
  Columns<W> columns{block.columns};
  auto& tiles = *reinterpret_cast<Chunk<W>*>(block.scratch);
  Sums* sums = reinterpret_cast<Sums*>(block.scratch + CHUNK_BYTES);
  int height = std::min(PANEL_TILES, block.tiles - top);
  // Unpacking takes about as long as four columns, and fetches that share of the next panel. The
  // first few passes fetch the rest.
  size_t bytes = height * block.tile_bytes(), parts = size_t(columns.records) * W::PARTS;
  size_t calls = parts * ceil_div(W::STEPS, STEPS_TO_A_FETCH);
  int passes = columns.passes(), narrow = columns.count / passes, wider = columns.count % passes;
  int fetching = std::min(passes, int(ceil_div(bytes, calls * FETCH_BYTES)) + 1);
  size_t late =
      std::min(bytes * columns.count / (columns.count + 4), fetching * calls * FETCH_BYTES);
  WhileUnpacking<W> early(block.tile(top + height), bytes - late, height * parts);
  WhileMultiplying ahead(block.tile(top + height) + (bytes - late), late, fetching * calls);
  for (int start = 0; start < columns.records; start += CHUNK<W>) {
    int depth = columns.depth(start);
    for (int t = 0; t < height; t++) {
      unpack_chunk<W>(records_of<W>(block, top + t, start), depth, tiles[t], early);
    }
    for (int pass = 0, first = 0, end; pass < passes; pass++, first = end) {
      end = first + (pass < wider ? narrow + 1 : narrow);
      for (int c = first; c < end && !start; c++) std::fill_n(sums[c], PANEL_TILES, 0.0f);
      MULTIPLY_CHUNK<typename W::Arithmetic>[end - first - 2](
          tiles, columns.at(start, first), depth, sums + first, pass < fetching ? &ahead : nullptr);
      for (int c = first; c < end && start + depth == columns.records; c++) {
        for (int t = 0; t < height; t++) store(block.results[c] + (top + t) * LANES, sums[c][t]);
      }
    }
  }
}

template <class W>
void multiply_block(const Block& block) {
  if (block.columns.count == 1) return multiply_tiles<W, 1>(block);
  if (block.columns.count == 2) return multiply_tiles<W, 2>(block);
  for (int top = 0; top < block.tiles; top += PANEL_TILES) multiply_panel<W>(block, top);
}

}  // namespace kernels
