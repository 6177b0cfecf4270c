// The microkernel: rows of staged activations times one weight tile, a register tile at a time.
//
// The first tile decodes the weights as it goes, on execution units that the multiplies leave idle.
// If other tiles follow, it leaves the decoded weights in the L1 cache for them.
#pragma once

#include "weights/weights.h"

// A block of weights that is decoded as it is used. If kKeep, `kept` gets a copy.
template <class Product, bool kKeep>
struct LazyBlock : PackedBlock {
  typename Product::Decoded* kept;

  INLINE typename Product::Operand operand(int word, int step, int v) const {
    const auto decoded = Product::decode(words[v][word], step, scales[v]);
    if constexpr (kKeep) kept->operands[word][step][v] = decoded;
    return decoded;
  }
};

template <class Product, bool kKeep>
struct LazyWeightTile {
  WeightTile weight_tile;
  typename Product::Decoded* kept;

  INLINE LazyBlock<Product, kKeep> operator[](int index) const {
    const LazyBlock<Product, kKeep> block{weight_tile[index], kept + index};
    if constexpr (kKeep) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) block.kept->scales[v] = block.scales[v];
    }
    return block;
  }
};

// The running totals of one row of a column tile.
using TileRow = Floats[kTileVectors];

// Each worker has its own.
template <class Product>
class Microkernel {
 public:
  using StagedKTile = typename Product::StagedKTile;

  // Of a register tile.
  static constexpr int kMostRows = kTileRows;
  // How many more rows of `x` than it is given must be readable.
  static constexpr int kRowsReadPastEnd = 0;

  explicit Microkernel(i64 /* most_rows */) {}

  // Adds to `totals`, or overwrites them if `first`. Both `x` and `totals` have one for each row.
  // `after_tile(first_row, rows)` is called as each tile's totals are ready.
  template <class AfterTile>
  static void multiply(const StagedKTile* x, int rows, const WeightTile& weight_tile,
                       const WeightTile& next, TileRow* totals, bool first,
                       const AfterTile& after_tile) {
    const int blocks = weight_tile.blocks(), tiles = int(ceil_div(rows, kTileRows));
    Prefetcher prefetcher(next, tiles);
    typename Product::Decoded decoded[Product::kBlocksPerKTile];
    if (tiles == 1) {
      const LazyWeightTile<Product, false> weights{weight_tile, decoded};
      tile<1>(rows, x, weights, blocks, prefetcher, totals, first);
      return after_tile(0, rows);
    }
    // The first tile leaves registers for decoding if it can. The others are as even as can be,
    // since a short one waits on its own sums.
    int row = max(min(rows / 2, kDecodingTileRows), rows - (tiles - 1) * kTileRows);
    const LazyWeightTile<Product, true> weights{weight_tile, decoded};
    tile<kLeastSharingRows>(row, x, weights, blocks, prefetcher, totals, first);
    for (int block = 0; block < blocks; ++block) decoded[block].complete();
    after_tile(0, row);
    for (int left = tiles - 1; left > 0; --left) {
      const int height = (rows - row) / left;
      tile<kLeastSharingRows>(height, x + row, decoded, blocks, prefetcher, totals + row, first);
      after_tile(row, height);
      row += height;
    }
  }

 private:
  static constexpr int kDecodingTileRows = kTileRows - 2;
  static constexpr int kLeastSharingRows = (kTileRows + 1) / 2;

  // `rows` is from kRows to kTileRows.
  template <int kRows, class Weights>
  INLINE static void tile(int rows, const StagedKTile* x, const Weights& weights, int blocks,
                          Prefetcher& prefetcher, TileRow* totals, bool first) {
    if constexpr (kRows < kTileRows) {
      if (rows > kRows) return tile<kRows + 1>(rows, x, weights, blocks, prefetcher, totals, first);
    }
    fixed_tile<kRows>(x, weights, blocks, prefetcher, totals, first);
  }

  template <int kRows, class Weights>
  [[gnu::noinline]] static void fixed_tile(const StagedKTile* x, const Weights& __restrict weights,
                                           int blocks, Prefetcher& __restrict prefetcher,
                                           TileRow* totals, bool first) {
    Floats sums[kRows][kTileVectors] = {};
    DO_NOT_UNROLL for (int block = 0; block < blocks; ++block) {
      prefetcher.step();
      Product::accumulate(sums, x, block, weights[block]);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        totals[row][v] = first ? sums[row][v] : totals[row][v] + sums[row][v];
      }
    }
  }
};
