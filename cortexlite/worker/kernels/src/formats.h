// What a matrix product needs of a weight type, with the type itself left out.
#pragma once

#include "ggml.h"
#include "vector.h"

namespace kernels {

// A tile has a row in each lane, and a panel is the tiles that are multiplied together.
constexpr int PANEL_TILES = REGISTERS == 32 ? 3 : 2, PANEL_ROWS = PANEL_TILES * LANES;

// Some tokens' activations, quantised for one format.
struct Quantities {
  char* data;
  int count, records;
};

// Whole tiles of consecutive rows, times some columns.
struct Block {
  const char* weights;
  size_t row_bytes;
  int tiles;
  const char* next;  // the tile that will follow the last
  Quantities columns;
  float* const* results;  // for each column
  char* scratch;

  size_t tile_bytes() const { return LANES * row_bytes; }
  const char* tile(int index) const {
    return index < tiles ? weights + index * tile_bytes() : next;
  }
};

struct Format {
  int size, bytes;      // of a record: its weights, and its length
  size_t column_bytes;  // for one record
  void (*quantise)(Quantities all, int column, const float* x);
  void (*multiply)(const Block& block);
};

// Null for a type that stays with llama.cpp.
const Format* format_of(ggml::Type type);

size_t block_scratch_bytes(int columns);

void learn_formats(const ggml::TypeTraits* (*traits_of)(ggml::Type));

}  // namespace kernels
